import io

import numpy as np
import pytest
from rich.console import Console

import fei
from fei import sym, zoo
from fei.errors import BadArgument, UnknownShape
from fei.graph.core import Op
from fei.viz import summary


def test_resnet_50_has_its_published_counts_and_fits_80_columns(monkeypatch):
    monkeypatch.setattr("fei.backend.buffers.HostBuffer.__init__", lambda *_: pytest.fail("allocated a buffer"))
    net = zoo.resnet(sym.variable("data"), depth=50)
    table = summary(net, data={"data": (None, 3, 224, 224)})
    assert (table.parameters, table.auxiliary, table.multiply_adds) == (25_557_032, 53_120, 4_089_184_256)
    variables = {*net.list_arguments(), *net.list_auxiliary_states()} - {"data"}
    names = [name for name in net.get_internals() if name not in variables]
    assert [layer.name for layer in table.layers] == names
    lines = str(table).splitlines()
    assert [line.split()[0] for line in lines[2 : 2 + len(names)]] == names
    assert max(map(len, lines)) <= 80
    assert "4.09 G" in lines[-1]


class CustomMatmul(Op):
    def expand(self, x, w):
        return x @ w

    def gradient(self, head, y, x, w):
        return [head @ w.T, x.T @ head]


@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (lambda x: sym.fully_connected(x, 7), (4, 3, 5), 4 * 3 * 5 * 7),
        (lambda x: x.T @ x, (6, 5), 5 * 5 * 6),
        (lambda x: sym.convolution(x, 6, 3, stride=2, groups=2), (None, 4, 9, 7), 6 * 4 * 3 * 2 * 9),
        (lambda x: sym.conv_transpose(x, 6, 2, stride=2), (None, 4, 5, 3), 4 * 5 * 3 * 6 * 4),
        (lambda x: sym.lstm(x, 7), (None, 3, 5), 3 * 4 * 7 * (5 + 7)),
        (lambda x: sym.gru(x, 7, bidirectional=True), (2, 3, 5), 2 * 2 * 3 * 3 * 7 * (5 + 7)),
        (lambda x: sym.attention(x, x, x, 2), (None, 5, 6), 2 * 5 * 5 * 6),
        (lambda x: CustomMatmul()(x, sym.variable("w", shape=(5, 3))), (None, 5), 15),
        (lambda x: sym.lstm(x, 7), (None, None, 5), None),
        (sym.relu, (None, None), 0),
    ],
)
def test_multiply_adds(build, shape, expected):
    assert summary(build(sym.variable("x")), data={"x": shape}).multiply_adds == expected


def test_a_tied_weight_counts_once():
    net = zoo.gpt(sym.variable("ids"), 11, context=8, width=4, heads=2, layers=1)
    table = summary(net, data={"ids": (None, 8)})
    assert table.parameters == sum(x.parameters for x in table.layers) == 11 * 4 + 8 * 4 + 12 * 16 + 13 * 4 + 8
    assert "tied" in str(table)


def test_modules_and_executors_bring_their_shapes_and_kinds():
    y = sym.fully_connected(sym.batch_norm(sym.fully_connected(sym.variable("x"), 4, name="a"), name="n"), 2, name="b")
    loss = sym.softmax_cross_entropy(y, sym.variable("label"))
    options = {"data": {"x": (None, 3)}, "fixed": "a"}
    module = fei.Module(y, loss, labels=["label"], **options)
    for table in (summary(module), summary(fei.bind(y, **options)), summary(loss, **options)):
        assert (table.trainable, table.fixed, table.auxiliary, table.multiply_adds) == (18, 16, 8, 20)
    assert summary(module, data={"x": (5, 3)}).multiply_adds == 100
    rows = [line.split() for line in str(summary(module, weights=True)).splitlines()]
    assert ["a.weight", "fixed", "4×3", "12"] in rows
    assert ["n.running_var", "auxiliary", "4", "4"] in rows


def test_params_give_shapes_and_mistakes_are_named():
    y, data = sym.variable("x") + sym.variable("b"), {"x": (None, 3)}
    for value in (np.zeros(3), (3,), [0.0, 1.0, 2.0]):
        assert summary(y, data=data, params={"b": value, "extra": (1,)}).parameters == 3
    with pytest.raises(UnknownShape, match="shape of b"):
        summary(y, data=data)
    with pytest.raises(UnknownShape, match="None"):
        summary(sym.fully_connected(sym.variable("x"), 2), data={"x": (None, None)})
    with pytest.raises(BadArgument, match="params"):
        summary(y, data=data, params={"c": (3,)})
    with pytest.raises(BadArgument, match="Module"):
        summary("model.onnx")


def test_names_are_escaped_and_never_truncated():
    long, hostile = "/backbone/layer1/layer1.0/downsample/downsample.0/Conv_output_0", "[red]<b>:smile:\x1b[2J\n数据"
    y = sym.relu(sym.fully_connected(sym.variable("x"), 2, name=long), name=hostile)
    table, file = summary(y, data={"x": (None, 3)}), io.StringIO()
    Console(file=file, width=80).print(table)
    for text in (str(table), file.getvalue()):
        assert long in text
        assert "[red]<b>:smile:\\x1b[2J\\n数据" in text
        assert max(map(len, text.splitlines())) <= 80
    assert "[red]&lt;b&gt;" in table._repr_html_()


def test_a_shape_without_its_name_is_explained():
    with pytest.raises(BadArgument, match=r"as in data=\{'image': \(1, 4\)\}"):
        summary(zoo.mlp(sym.variable("image")), data=(1, 4))
