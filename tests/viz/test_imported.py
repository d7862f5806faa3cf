import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fei
from fei import sym
from fei.viz import draw, style, summary
from tests.viz.test_drawing import read


def residual_net(tmp_path, exporter, blocks=12):
    """Blocks of x = act(x + act(fc(x))), with the names that an exporter would give. `act` is one module, run twice."""
    nodes, arrays = [], []

    def add(op, inputs, *module):
        name, metadata = f"node_{len(nodes)}", {}
        scopes = [".".join(module[:end]) for end in range(len(module) + 1)]
        if exporter == "script":
            name = "/".join(["", *module, f"{op}_{len(nodes)}"])
        elif exporter == "tensorflow":
            name = "/".join([*module, f"{op}_{len(nodes)};other/fused"])
        elif exporter == "name_scopes":
            metadata = {"pkg.torch.onnx.name_scopes": str([*scopes, name])}
        elif exporter == "namespace":
            metadata = {"namespace": "/".join(f"{scope}: some.Class" for scope in [*scopes, name])}
        nodes.append(helper.make_node(op, inputs, [f"val_{len(nodes)}"], name))
        helper.set_metadata_props(nodes[-1], metadata)
        return nodes[-1].output[0]

    x, rng = "x", np.random.default_rng(0)
    for block in (f"block{i}" for i in range(blocks)):
        weight, bias = f"onnx::MatMul_{len(nodes)}", f"{block}_b" if exporter == "none" else f"{block}.fc.bias"
        for name, shape in ((weight, (4, 4)), (bias, (4,))):
            arrays.append(numpy_helper.from_array(rng.normal(size=shape).astype("float32"), name))
        y = add("Add", [add("MatMul", [x, weight], block, "fc"), bias], block, "fc")
        x = add("Relu", [add("Add", [x, add("Relu", [y], block, "act")], block)], block, "act")
    nodes[-1].output[0] = "y"
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 4])] for name in "xy"]
    graph = helper.make_graph(nodes, "net", *ends, arrays)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "net.onnx")
    return fei.load_onnx(tmp_path / "net.onnx")


@pytest.mark.parametrize("exporter", ["script", "tensorflow", "name_scopes", "namespace", "parameters"])
def test_nodes_are_grouped_by_module_also_in_a_saved_graph(tmp_path, exporter):
    net = residual_net(tmp_path, exporter)
    drawing = draw(net)
    boxes, edges = read(drawing)
    activations = {"Relu"} if exporter == "parameters" else {"act", "act#2"}
    assert set(boxes) == {"x", "fc", "Add", *activations, "block1 … block11", "y"}
    assert boxes["fc"] == ["MatMul, Add"]
    assert style.COLOURS["dense"][0] in drawing.source
    assert ("x", "Add", "N×4") in edges
    saved = sym.from_json(net.outputs.to_json())
    assert read(draw(saved, data=net.inputs, params=net.params)) == (boxes, edges)


def test_a_long_graph_with_no_paths_is_cut_between_its_blocks(tmp_path):
    net = residual_net(tmp_path, "none", blocks=60)
    boxes, edges = read(draw(net, depth="auto"))
    assert len(edges) < 40
    assert not any(name.startswith("val_") for name in boxes)
    assert read(draw(net, expand="part2"))[0]["part1"] == ["25 layers, 100 parameters", "MatMul, Add, Relu"]
    assert ("x", "Add", "N×4") in edges
    assert len(read(draw(net, depth=None))[1]) == 6 * 60 + 1


def test_an_export_is_drawn_with_its_layers(tmp_path):
    x = sym.variable("x")
    with sym.scope("encoder"):
        x = sym.multi_head_attention(x, 2, name="attention")
    fei.Module(sym.fully_connected(x, 2, name="head"), data={"x": (None, None, 4)}).export_onnx(tmp_path / "net.onnx")
    boxes, _ = read(draw(fei.load_onnx(tmp_path / "net.onnx"), depth=1))
    assert set(boxes) == {"x", "encoder", "head"}
    assert boxes["head"] == ["MatMul, Add"]


def test_a_summary_has_headings_and_keeps_the_tensors_names(tmp_path):
    table = summary(residual_net(tmp_path, "name_scopes", blocks=1))
    assert [layer.name for layer in table.layers] == ["x", "val_0", "val_1", "val_2", "val_3", "y"]
    firsts = [line.split()[0] for line in str(table).splitlines()[2:8]]
    assert firsts == ["x", "block0.fc:", "val_0", "val_1", "block0.act:", "val_2"]
