import math

import numpy as np
import pytest

import fei
from fei import sym, zoo
from tests.zoo.small import module_and_batch

LARGE, CIFAR = (None, 3, 224, 224), (None, 3, 32, 32)


@pytest.mark.parametrize("name", zoo.__all__)
def test_overfits_a_tiny_batch(name):
    module, batch = module_and_batch(name)
    for _ in range(300):
        scores = module.train_step(batch, fei.optim.Adam(3e-3), ["accuracy"])
        if scores["loss"] < 0.05 and scores["accuracy"] == 1:
            break
    assert scores["loss"] < 0.05
    assert scores["accuracy"] == 1


@pytest.mark.parametrize(
    ("network", "settings", "shape", "count"),
    [
        (zoo.resnet, {"depth": 18}, LARGE, 11_689_512),
        (zoo.resnet, {"depth": 34}, LARGE, 21_797_672),
        (zoo.resnet, {"depth": 50}, LARGE, 25_557_032),
        (zoo.resnet, {"depth": 101}, LARGE, 44_549_160),
        (zoo.resnet, {"depth": 152}, LARGE, 60_192_808),
        (zoo.resnet, {"depth": 20, "classes": 10}, CIFAR, 269_722),
        (zoo.resnet, {"depth": 20, "classes": 10, "shortcut": "projection"}, CIFAR, 272_474),
        (zoo.resnet, {"depth": 56, "classes": 10}, CIFAR, 853_018),
        (zoo.resnet, {"depth": 110, "classes": 10}, CIFAR, 1_727_962),
        (zoo.resnext, {}, LARGE, 25_028_904),
        (zoo.mobilenet_v2, {}, LARGE, 3_504_872),
        (zoo.vgg, {}, LARGE, 138_357_544),
        (
            zoo.gpt,
            {"vocabulary": 50257, "context": 1024, "width": 768, "heads": 12, "layers": 12},
            (None, None),
            124_439_808,
        ),
    ],
)
def test_has_the_published_number_of_parameters(network, settings, shape, count):
    shapes = network(sym.variable("data"), **settings).infer_shape(data=shape).arguments
    assert sum(math.prod(dims) for name, dims in shapes.items() if name != "data") == count


def test_gpt_cannot_see_later_tokens():
    module = fei.Module(zoo.gpt(sym.variable("ids"), 9, context=6, width=8, layers=1), data={"ids": (None, None)})
    first, second = module.predict(np.array([[1, 2, 3, 4], [1, 2, 8, 4]]))
    np.testing.assert_allclose(first[:2], second[:2], rtol=1e-6)
    assert np.abs(first[3] - second[3]).max() > 1e-4
    with pytest.raises(fei.FeiError, match="positions"):
        module.predict(np.ones((1, 7), int))
