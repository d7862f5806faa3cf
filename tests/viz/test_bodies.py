"""Loops and branches in drawings, summaries and profiles."""

import numpy as np
import pygraphviz

import fei
from fei import sym
from tests.formats.from_onnx.converters.test_control_flow import MODELS, nested, parse
from tests.viz.test_drawing import read

DATA = {"x": (None, 12, 3)}


def inner_clusters(graph):
    return [child for child in graph.subgraphs() if (child.name or "").startswith("cluster")]


def clusters(graph):
    """The title of each cluster, with the headings of its own boxes and then its inner clusters."""
    found = {}
    for cluster in inner_clusters(graph):
        inner = {node for child in inner_clusters(cluster) for node in child}
        names = sorted(node.attr["label"].split("<B>")[1].split("<")[0] for node in cluster if node not in inner)
        found[" ".join(cluster.graph_attr["label"].replace("<B>", "").replace("</B>", "").strip("<>").split())] = (
            names,
            clusters(cluster),
        )
    return found


def recurrent():
    x = sym.variable("x")

    def step(h, row):
        once = sym.fully_connected(x[:, 0], 5, name="once")
        h = sym.fully_connected(row, 5, name="input") + sym.fully_connected(h, 5, name="hidden") + once
        return h, None

    first = sym.variable("first", shape=(1, 5))
    return sym.fully_connected(sym.scan(step, first, sym.swapaxes(x, 0, 1), name="rnn")[0], 2, name="rnn.head")


def test_nested_bodies_are_nested_boxes():
    drawing = fei.draw(nested(sym.variable("x")), data=DATA, depth=None)
    ((title, (boxes, inner)),) = clusters(pygraphviz.AGraph(string=drawing.source)).items()
    assert title == "scan0 12 steps" and {"carry", "row", "cell", "outputs"} < set(boxes)
    assert inner == {
        "cond0": (["outputs"], {"if true": (["yes"], {}), "if false": (["multiply1"], {})}),
        "while_loop0 up to 20 steps": (
            ["carry", "multiply2", "outputs", "shrink", "sigmoid0"],
            {"condition": (["abs0", "greater1", "max0"], {})},
        ),
    }
    edges = read(drawing)[1]
    assert {("carry", "multiply2", "next"), ("greater0", "outputs", "condition"), ("swapaxes0", "row", "12×N×3")} < {
        *edges
    }
    assert "body_" not in drawing.source and "function" not in drawing.source


def test_a_layer_named_like_the_inside_of_a_loop_stays_outside():
    drawing = fei.draw(recurrent(), data={"x": (1, 12, 3)}, backward=True, weights=True)
    ((boxes, _),) = clusters(pygraphviz.AGraph(string=drawing.source)).values()
    assert "hidden" in boxes and not any("head" in name for name in boxes)
    assert "∂ first" in read(drawing)[0]


def test_a_summary_counts_each_layer_as_often_as_it_runs():
    table = fei.summary(recurrent(), data={"x": (1, 12, 3)})
    rows = {layer.name: (layer.parameters, layer.multiply_adds) for layer in table.layers if layer.parameters}
    assert rows == {
        "once": (20, 15),
        "input": (20, 12 * 15),
        "hidden": (30, 12 * 25),
        "rnn": (5, 0),
        "rnn.head": (12, 10),
    }
    assert (table.parameters, table.multiply_adds) == (87, 505)
    assert not {layer.type for layer in table.layers} & {"size", "function", "Port", "body_start", "body_capture"}
    assert "\nrnn:" in str(table) and "\n  hidden " in str(table)


def test_the_total_is_the_most_that_a_pass_can_take():
    x = sym.variable("x")
    twice = lambda x: sym.fully_connected(sym.fully_connected(x, 3), 3)  # noqa: E731
    assert fei.summary(sym.cond(x.sum() > 0, lambda x: x @ np.eye(3), twice, x), data={"x": (2, 3)}).multiply_adds == 36
    assert fei.summary(nested(x), data=DATA).multiply_adds == 12 * (18 + 9 + 20 * 9)
    assert fei.summary(sym.while_loop(lambda x: x.sum() > 0, twice, x), data={"x": (2, 3)}).multiply_adds is None


def test_onnx_subgraphs_are_shown_too():
    net = fei.load_onnx(parse(MODELS["if in a loop"][1]))
    drawing = fei.draw(net, depth=None)
    boxes, inner = clusters(pygraphviz.AGraph(string=drawing.source))["Loop"]
    assert {"carry h", "step", "MatMul", "Tanh"} < set(boxes)
    assert inner["If"][1] == {"if true": (["MatMul"], {}), "if false": (["Neg"], {})}
    assert ("Add", "Tanh", "N×3") in read(drawing)[1]
    table = fei.summary(net, data=DATA)
    assert (table.parameters, table.multiply_adds) == (9, 12 * 18) and "Tanh" in {layer.type for layer in table.layers}


def test_a_profile_counts_a_loop_once(path):
    y = recurrent()
    module = fei.Module(y, sym.mean(y * y), data={"x": (1, 12, 3)})
    layers = {layer.name: layer for layer in fei.profile(module, np.ones((1, 12, 3)), steps=1).layers}
    assert not layers.keys() & {"input", "hidden"} and layers["rnn"].forward > 0
    assert layers["rnn"].forward_flops == 2 * 12 * (15 + 25)
