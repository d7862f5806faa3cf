import numpy as np
import pytest

from fei import data
from fei.errors import DataError
from tests.data.helpers import predicted


def test_predicting_from_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("x,kind\n1,a\n3,b\n")
    (tmp_path / "b.csv").write_text("x,kind\n5,unheard of\n")
    np.save(tmp_path / "b.npy", [[5.0]])
    train = data.csv(tmp_path / "a.csv", "kind")
    assert predicted(train, tmp_path / "b.csv").tolist() == predicted(train, tmp_path / "b.npy").tolist() == [[3]]
    with pytest.raises(DataError, match="no codes"):
        data.for_prediction(None, tmp_path / "a.csv")
