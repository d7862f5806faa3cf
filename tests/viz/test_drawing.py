import re
from pathlib import Path
from xml.etree import ElementTree

import graphviz
import pygraphviz
import pytest
from PIL import Image

import fei
from fei import sym, zoo
from fei.errors import BackendError, BadArgument
from fei.viz import draw, summary

SVG = "{http://www.w3.org/2000/svg}"


def read(drawing):
    """The lines of text in each box, and each visible edge by the headings of its ends."""
    graph = pygraphviz.AGraph(string=drawing.source)
    lines = {node: re.findall(r">([^<>]+)<", node.attr["label"]) for node in graph.nodes()}
    visible = [edge for edge in graph.edges() if edge.attr["style"] != "invis"]
    edges = [(lines[edge[0]][0], lines[edge[1]][0], edge.attr["label"].strip()) for edge in visible]
    return {text[0]: text[1:] for text in reversed(lines.values())}, edges


def small():
    x = sym.batch_norm(sym.convolution(sym.variable("x"), 4, 3, stride=2, name="conv"), name="norm")
    return sym.fully_connected(sym.flatten(x) * 0.5, 2, name="fc")


DATA = {"x": (None, 3, 7, 7)}


def test_split_then_merge_with_a_free_parameter():
    left, right = sym.split(sym.fully_connected(sym.variable("x"), 6, name="fc"), 2, axis=1)
    y = sym.concatenate([sym.relu(left), right + sym.variable("free", shape=(3,))], 1)
    drawing = draw(y, data={"x": (None, 4)})
    assert sorted(read(drawing)[1]) == [
        ("add0", "concatenate0", "N×3"),
        ("concatenate0", "output", "N×6"),
        ("fc", "split0", "N×6"),
        ("free", "add0", "3"),
        ("relu0", "concatenate0", "N×3"),
        ("split0", "add0", "N×3"),
        ("split0", "relu0", "N×3"),
        ("x", "fc", "N×4"),
    ]
    assert "33 parameters" in drawing.source
    assert summary(y, data={"x": (None, 4)}).parameters == 33


def test_every_format_renders_with_no_dot_program(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", "")
    for name in ("a.svg", "new/a.PNG", "a.pdf", "a.dot"):
        drawing = draw(small(), data=DATA, path=tmp_path / name, direction="LR")
    assert isinstance(drawing, graphviz.Digraph)
    assert "N×4×3×3" in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    with Image.open(tmp_path / "new/a.PNG") as image:
        assert image.width > 3 * image.height
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "a.dot").read_text(encoding="utf-8") == drawing.source
    assert Path(drawing.render("b", tmp_path, format="png", cleanup=True)) == tmp_path / "b.png"
    assert sorted(file.name for file in tmp_path.glob("b*")) == ["b.png"]
    assert "<svg" in drawing._repr_mimebundle_()["image/svg+xml"]
    assert capfd.readouterr() == ("", "")


def test_attributes_constants_weights_and_frozen_layers():
    boxes, _ = read(draw(small(), data=DATA, fixed="conv"))
    assert boxes["conv"] == ["convolution 3×3/2, 4", "frozen"]
    assert boxes["multiply0"] == ["x * 0.5"]
    assert set(boxes) == {"x", "conv", "norm", "flatten0", "multiply0", "fc"}
    graph = pygraphviz.AGraph(string=draw(fei.bind(small(), data=DATA, fixed="conv"), weights=True).source)
    fills = {node.attr["tooltip"]: node.attr["fillcolor"] for node in graph.nodes()}
    kinds = {"x": "placeholder", "conv.bias": "fixed", "fc.bias": "gradient", "norm.running_var": "auxiliary"}
    assert len({fills[name] for name in kinds}) == 4
    for name, kind in kinds.items():
        assert re.search(f'BGCOLOR="{fills[name]}"[^>]*>{kind}<', graph.graph_attr["label"])


def test_without_shapes_and_in_notebooks():
    assert ("x", "conv", "") in read(draw(small()))[1]
    assert ">conv<" in sym.group({"y": small()})._repr_svg_()
    assert (sym.variable("a", shape=(2,)) + sym.variable("b", shape=(3,)))._repr_svg_() is None


def test_backward_stops_where_nothing_is_trained():
    y = small()
    loss = sym.softmax_cross_entropy(y, sym.variable("label"), name="error")
    boxes, edges = read(draw(fei.Module(y, loss, data=DATA, labels=["label"], fixed="conv"), backward=True))
    assert {name[2:] for name in boxes if name[0] == "∂"} == {"norm", "flatten0", "multiply0", "fc", "error"}
    assert ("∂ norm", "∂ flatten0", "N×4×3×3") in edges


def test_scopes_collapse_to_fit_a_page():
    net, data = zoo.resnet(sym.variable("x"), depth=50), {"x": (None, 3, 224, 224)}
    drawing = draw(net, data=data)
    assert read(draw(net, data=data, expand="stem"))[0]["block2 … block6"] == ["5 × 10 layers, 5.59 M parameters"]
    assert ("block1", "add0", "N×256×56×56") in read(drawing)[1]  # the skip connection of the second block
    assert int(re.search(r'height="(\d+)pt"', drawing.pipe("svg", encoding="utf-8"))[1]) < 1200
    assert set(read(draw(net, depth=1))[0]) == {"x", "stem", "stage1", "stage2", "stage3", "stage4", "pooled", "head"}
    assert draw(net, depth=1, expand="stage2.block1").source.count("subgraph cluster") == 2
    assert draw(net, depth=None).source.count("subgraph cluster") == 21


def test_a_layer_between_two_of_a_scope_is_drawn_in_it():
    y = sym.fully_connected(sym.relu(sym.fully_connected(sym.variable("x"), 4, name="mlp.a")), 4, name="mlp.b")
    assert set(read(draw(y, depth=1))[0]) == {"x", "mlp", "mlp.b"}


def test_a_large_drawing_has_notes_for_its_longest_edges():
    y = x = sym.variable("x")
    for _ in range(120):
        y = sym.relu(y)
    assert ("from x", "add0", "") in read(draw(y + x, depth=None))[1]


def test_hostile_names_stay_text():
    names = [
        'a"b',
        "a:b:n",
        "<b>x<",
        "back\\",
        "\\N\\G\\n\\l",
        "]",
        "]]>",
        "&amp;",
        "&#60;",
        "&unknown;",
        "{a|b}",
        "数据 שלום",
        "node",
    ]
    shown = {name: name for name in [*names, "a--b", "%s", "'"]} | {"\x1b[2J\0\n\ud800": "\\x1b[2J\\x00\\n\\ud800"}
    outputs, x = {}, sym.variable(" ")
    for name in shown:
        with sym.scope(name):
            x = outputs[name] = sym.relu(sym.fully_connected(x, 2, name=name))
    root = ElementTree.fromstring(draw(outputs, data={" ": (None, 2)}, depth=None, weights=True).pipe("svg"))
    texts = [element.text for element in root.iter(f"{SVG}text")]
    tips = [element.get("{http://www.w3.org/1999/xlink}title") for element in root.iter(f"{SVG}a")]
    for text in shown.values():
        assert texts.count(text) == 3, text  # the cluster, the layer and the output
        assert f"{text}.{text}" in tips


@pytest.mark.parametrize(
    "mistake", [{"path": "a.txt"}, {"depth": 0}, {"direction": "up"}, {"expand": "nowhere"}, {"data": {"z": (1,)}}]
)
def test_mistakes_are_named(mistake):
    with pytest.raises(BadArgument, match=r"a\.txt|depth|direction|nowhere|'z'"):
        draw(small(), **mistake)


def test_an_unknown_format_is_named():
    with pytest.raises(BackendError, match="doc"):
        draw(small()).pipe("doc")
