import copy
import json

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import GraphError


def network():
    with sym.scope("body"):
        x = sym.batch_norm(sym.convolution(sym.variable("x_in"), 2, (3, 1), pad=(1, 0)))
    x = sym.flatten(x) * sym.variable("scale", init=0.25, shape=(), lr_mult=0.1, trainable=False)
    return sym.group({"y": sym.fully_connected(sym.maximum(x, -np.inf), 3) + np.arange(3.0), "x": x})


def test_a_round_trip_keeps_text_attributes_and_results():
    saved = network()
    loaded = sym.from_json(saved.to_json())
    assert loaded.to_json() == saved.to_json()
    assert loaded.attr_dict() == saved.attr_dict()
    x = np.random.default_rng(0).normal(size=(2, 1, 4, 4))
    np.testing.assert_equal(*(fei.bind(graph, data={"body.x_in": x.shape}).forward(x) for graph in (saved, loaded)))


def test_saving_pins_names():
    loaded = sym.from_json(sym.fully_connected(sym.variable("x"), 2, bias=False).to_json())
    longer = loaded.substitute({"x": sym.fully_connected(sym.variable("u"), 5, bias=False)})
    shapes = longer.infer_shape(u=(1, 3)).arguments
    assert shapes == {"u": (1, 3), "fully_connected0.weight": (2, 5), "fully_connected1.weight": (5, 3)}


@pytest.mark.parametrize("text", ["", "[]", "{}", "null", '{"format": "fei-graph"}', b"\xff", None])
def test_other_text_is_refused(text):
    with pytest.raises(GraphError, match="fei graph"):
        sym.from_json(text)


@pytest.mark.parametrize(
    ("node", "change"),
    [
        (-1, {"op": "rleu"}),
        (-1, {"inputs": [[1, 0]]}),
        (-1, {"inputs": [[-1, 0]]}),
        (-1, {"inputs": [[0, 1]]}),
        (-1, {"inputs": []}),
        (-1, {"settings": {"colour": 1}}),
        (0, {"settings": {"attrs": 3}}),
        (0, {"settings": {"attrs": {"__shape__": [2]}}}),
    ],
)
def test_a_damaged_node_is_refused(node, change):
    saved = json.loads(sym.relu(sym.variable("x")).to_json())
    saved["nodes"][node] |= change
    with pytest.raises(GraphError, match="not a whole fei graph"):
        sym.from_json(json.dumps(saved))


def test_a_newer_format_is_refused():
    with pytest.raises(GraphError, match="newer fei"):
        sym.from_json(json.dumps(json.loads(sym.variable("x").to_json()) | {"version": 99}))


def test_a_long_chain_does_not_recurse():
    y = sym.variable("x")
    for _ in range(10_000):
        y = sym.tanh(y)
    assert repr(y) == "<Symbol tanh>"
    loaded = sym.from_json(copy.deepcopy(y).to_json())
    assert len(loaded.get_internals()) == 10_001
    assert loaded.substitute({"x": sym.variable("u")}).infer_shape(u=(None, 3)).outputs == {"output": (None, 3)}
