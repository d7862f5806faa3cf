import pytest

from fei import sym
from fei.errors import BadArgument, BadShapeValue, ShapeNotAgree, UnknownShape


@pytest.mark.parametrize("batch", [5, None])
def test_a_network_is_sized_from_its_input(batch):
    x = sym.batch_norm(sym.convolution(sym.variable("x"), 4, 3, name="conv"), name="bn")
    logits = sym.fully_connected(sym.flatten(sym.max_pool(x, 2)), 3, name="fc")
    outputs = sym.group({"logits": logits, "loss": sym.softmax_cross_entropy(logits, sym.variable("label"))})
    shapes = outputs.infer_shape(x=(batch, 2, 8, 8))
    assert shapes.outputs == {"logits": (batch, 3), "loss": ()}
    assert shapes.auxiliary == {"bn.running_mean": (4,), "bn.running_var": (4,)}
    assert [shapes.arguments[name] for name in ("conv.weight", "fc.weight", "label")] == [
        (4, 2, 3, 3),
        (3, 36),
        (batch,),
    ]


def test_shapes_flow_back_from_a_target_and_through_a_transpose():
    loss = sym.mean_squared_error(sym.variable("p"), sym.variable("t"))
    assert loss.infer_shape(t=(4, 2)).arguments["p"] == (4, 2)
    y = sym.fully_connected(sym.variable("x"), 3, weight=sym.variable("w").T)
    assert y.infer_shape(x=(None, 5)).arguments["w"] == (5, 3)


@pytest.mark.parametrize("text", ["[2, 3]", "(2, 3)", "(2,3)"])
def test_a_shape_attribute(text):
    assert sym.variable("w", attrs={"__shape__": text}).T.infer_shape().outputs == {"output": (3, 2)}


def test_declared_and_given_shapes_combine():
    x = sym.variable("x", shape=(None, 3))
    assert x.infer_shape({"x": (7, None)}).outputs == {"x": (7, 3)}
    with pytest.raises(ShapeNotAgree, match=r"\(7, 4\).*\(None, 3\)"):
        x.infer_shape(x=(7, 4))


@pytest.mark.parametrize("text", ["wide", "(2, -3)", "(2.5,)", "[[2]]", ""])
def test_a_bad_shape_attribute_points_at_its_variable(text):
    with pytest.raises(BadShapeValue, match=r"(?s)weights.*sym\.variable"):
        odd = sym.variable("weights", attrs={"__shape__": text})
        odd.infer_shape()


def test_broadcasting_settles_nothing():
    with pytest.raises(UnknownShape, match="shape of b"):
        (sym.variable("x") + sym.variable("b")).infer_shape(x=(2, 3))


def test_size_is_resolved_late():
    x = sym.variable("x")
    assert x.reshape(sym.size(x, 0), -1).infer_shape(x=(None, 2, 3)).outputs == {"output": (None, 6)}


def test_a_misspelt_name():
    with pytest.raises(BadArgument, match="Did you mean 'data'"):
        sym.variable("data").infer_shape(date=(1,))
