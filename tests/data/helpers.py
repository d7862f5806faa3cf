import json

import numpy as np

from fei import data


def read_all(dataset):
    return dataset.read(np.arange(dataset.rows))


def predicted(dataset, path):
    (batch,) = data.for_prediction(dataset and json.loads(json.dumps(dataset.preprocessing)), path)
    assert list(batch) == ["data"]
    return batch["data"]
