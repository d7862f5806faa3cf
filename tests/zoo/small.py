import numpy as np

import fei
from fei import sym, zoo

# Each network at a small size, with the shapes of a batch and of its labels.
SMALL = {
    "mlp": (lambda x: zoo.mlp(x, 5), (6, 3, 4), (6,)),
    "tabm": (lambda x: zoo.tabm(sym.flatten(x), 5, numbers=4, members=3, width=32, dropout=0), (6, 3, 4), (6,)),
    "lenet": (lambda x: zoo.lenet(x, 5), (6, 1, 17, 18), (6,)),
    "vgg": (lambda x: zoo.vgg(x, 5, depth=11, width=6, hidden=32, dropout=0), (6, 3, 32, 32), (6,)),
    "resnet": (lambda x: zoo.resnet(x, 5, depth=8), (6, 3, 9, 10), (6,)),
    "resnext": (lambda x: zoo.resnext(x, 5, groups=2, width=2), (6, 3, 16, 16), (6,)),
    "mobilenet_v2": (lambda x: zoo.mobilenet_v2(x, 5, width=0.25, dropout=0), (6, 3, 33, 33), (6,)),
    "unet": (lambda x: zoo.unet(x, 5, width=12, depth=2).transpose(0, 2, 3, 1), (2, 3, 7, 6), (2, 7, 6)),
    "lstm_language_model": (lambda x: zoo.lstm_language_model(x, 12, width=16, hidden=48), (2, 6), (2, 6)),
    "gpt": (lambda x: zoo.gpt(x, 12, context=8, width=48, layers=2), (2, 6), (2, 6)),
}


def module_and_batch(name, **settings):
    build, shape, label_shape = SMALL[name]
    rng = np.random.default_rng(0)
    data = rng.permutation(12).reshape(shape) if len(shape) == 2 else rng.standard_normal(shape)
    batch = {"data": data, "label": rng.integers(5, size=label_shape)}
    logits = build(sym.variable("data"))
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data={"data": (None, *shape[1:])}, labels=["label"], threads=1, **settings)
    return module, batch
