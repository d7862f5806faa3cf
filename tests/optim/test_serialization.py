import json

import numpy as np
import pytest

from fei import optim
from fei.optim import Warmup, describe, rebuild


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "adamax", "lamb", "rmsprop", "adagrad", "adadelta"])
def test_optimizers_survive_json(name):
    optimizer = optim.OPTIMIZERS[name](np.float32(0.5), clip_norm=2)
    assert rebuild(json.loads(json.dumps(describe(optimizer)))) == optimizer


def test_what_is_not_registered_is_described_but_not_rebuilt():
    class Mine(optim.SGD):
        def __init__(self):
            self.table, self.limit = np.ones(3), np.inf

    rule = optim.from_function(lambda update, scales=[1, 2]: update.weight)
    for optimizer in (Mine(), rule(), optim.SGD(lambda done: 1), optim.Adam(Warmup(np.exp, 3))):
        assert rebuild(json.loads(json.dumps(describe(optimizer), allow_nan=False))) is None
