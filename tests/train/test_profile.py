import numpy as np

import fei
from fei import sym


def test_counts_each_layers_work_and_leaves_the_module_alone(path):
    x = sym.flatten(sym.convolution(sym.variable("x"), 6, 3, name="[conv]"))
    y = sym.fully_connected(x, 40, name="fc")
    module = fei.Module(y, sym.mean_squared_error(y, sym.variable("t")), data={"x": (None, 2, 9, 9)}, labels=["t"])
    before = module.get_params()
    result = fei.profile(module, {"x": np.ones((50, 2, 9, 9)), "t": np.ones((50, 40))}, fei.optim.Adam(), steps=2)
    layers = {layer.name: layer for layer in result.layers}
    conv, fc = 2 * 50 * 49 * 6 * 18, 2 * 50 * 294 * 40
    assert [(layer.forward_flops, layer.backward_flops) for layer in (layers["[conv]"], layers["fc"])] == [
        (conv, conv),
        (fc, 2 * fc),
    ]
    assert min(layers["[conv]"].forward, layers["[conv]"].backward, layers["fc"].backward, result.update) > 0
    assert "[conv]" in str(result)
    np.testing.assert_equal(module.get_params(), before)
    assert module.num_updates == 0
