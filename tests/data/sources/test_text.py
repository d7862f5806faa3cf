import pytest

from fei import data
from fei.errors import DataError
from tests.data.helpers import predicted, read_all


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_text(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café €5\r\nok".encode(encoding))
    dataset = data.text(tmp_path / "a.txt", 3)

    def words(ids):
        return ["".join(dataset.preprocessing["vocabulary"][i] for i in row) for row in ids]

    assert words(read_all(dataset)["data"]) == ["caf", "é €", "5\no"]
    assert words(read_all(dataset)["label"]) == ["afé", " €5", "\nok"]
    (tmp_path / "b.txt").write_text("foka")
    assert words(predicted(dataset, tmp_path / "b.txt")) == ["fok", "oka"]
    (tmp_path / "b.txt").write_text("ok\nokz")
    with pytest.raises(DataError, match=r"line 2.*'z'"):
        data.text(tmp_path / "b.txt", like=dataset)
