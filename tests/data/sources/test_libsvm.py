import pytest

from fei import data
from fei.errors import DataError
from tests.data.helpers import predicted, read_all


def test_libsvm(tmp_path):
    (tmp_path / "a").write_text("# note\n+1 qid:2 3:1.5 1:2\r\n\n-1\n1 2:1e1 # more\n")
    train = data.libsvm(tmp_path / "a")
    assert read_all(train)["data"].tolist() == [[2, 0, 1.5], [0, 0, 0], [0, 10, 0]]
    assert read_all(train)["label"].tolist() == [1, 0, 1]
    (tmp_path / "b").write_text("1 1:4")
    assert read_all(data.libsvm(tmp_path / "b", like=train))["label"].tolist() == [1]
    (tmp_path / "b").write_text("2:4")
    assert predicted(train, tmp_path / "b").tolist() == [[0, 4, 0]]
    for line, message in [("1 2:", "line 1"), ("1 2:nan", "line 1"), ("1 99999999999:1", "seems"), ("2:1", "no label")]:
        (tmp_path / "b").write_text(line)
        with pytest.raises(DataError, match=message):
            data.libsvm(tmp_path / "b")
