"""`fei.lora` on pretrained models and ONNX files, against the base model with the adapters merged by NumPy."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fei
from fei import sym
from fei.errors import BadArgument
from tests import tiny_models


def load(family, folder):
    tiny_models.write(family, folder)
    return fei.load_pretrained(folder)


def randomize(module):
    rng = np.random.default_rng(1)
    values = {name: rng.normal(0, 0.2, x.shape) for name, x in module.get_params().items() if ".lora_" in name}
    module.set_params(values)
    return values


def layers_of(net):
    return [x.removesuffix(".lora_A.weight") for x in net.outputs.list_arguments() if x.endswith(".lora_A.weight")]


@pytest.mark.parametrize("family", ["bert", "distilbert", "vit", "llama"])
def test_outputs_and_gradients_are_those_of_the_merged_model(family, tmp_path):
    base, batch = load(family, tmp_path), tiny_models.batch_for(family)
    net = fei.lora(base, rank=2, alpha=3)
    assert type(net) is type(base)
    assert len(layers_of(net)) == 8 and all("att" in layer for layer in layers_of(net))

    def gradients(net, params):
        y = next(iter(net.outputs.values()))
        graph = sym.group({"y": y, "loss": sym.sum(sym.sin(y))})
        executor = fei.bind(graph["loss"], data=net.inputs, params=params)
        return executor.forward(batch, train=False), executor.backward()

    adapters = randomize(fei.Module(net.outputs, data=net.inputs, params=net.params))
    pairs = {x: (adapters[f"{x}.lora_A.weight"], adapters[f"{x}.lora_B.weight"]) for x in layers_of(net)}
    merged = {f"{x}.weight": base.params[f"{x}.weight"] + 1.5 * b @ a for x, (a, b) in pairs.items()}
    (loss, low), (expected, full) = gradients(net, net.params | adapters), gradients(base, base.params | merged)
    np.testing.assert_allclose(*loss.values(), *expected.values(), rtol=1e-4)
    assert low.keys() == adapters.keys()
    for x, (a, b) in pairs.items():
        np.testing.assert_allclose(low[f"{x}.lora_A.weight"], 1.5 * b.T @ full[f"{x}.weight"], atol=1e-4)
        np.testing.assert_allclose(low[f"{x}.lora_B.weight"], 1.5 * full[f"{x}.weight"] @ a.T, atol=1e-4)


def test_adapters_follow_the_seed_and_a_new_head_trains(tmp_path):
    net = fei.lora(load("bert", tmp_path), targets=["*.0.*.query", "value"])
    assert len(layers_of(net)) == 3
    logits = sym.fully_connected(net.outputs["pooled"], 3, name="head")
    modules = [fei.Module(logits, data=net.inputs, params=net.params, seed=seed) for seed in (0, 0, 1)]
    first, again, other = (module.get_params()[f"{layers_of(net)[0]}.lora_A.weight"] for module in modules)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert 0.8 < abs(first).max() * 8**0.5 <= 1
    assert not modules[0].get_params()[f"{layers_of(net)[0]}.lora_B.weight"].any()
    assert {name for name in modules[0].binding.trained if ".lora_" not in name} == {"head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["*.qeury"]}, r"matches no linear layer.*\*\.query"),
        ({"targets": "encoder.layer.1.output.dens"}, "encoder.layer.1.output.dense"),
        ({"targets": []}, "globs of layer names"),
        ({"targets": 3}, "globs of layer names"),
        ({"rank": 0}, "rank"),
        ({"alpha": 0}, "alpha"),
    ],
)
def test_bad_arguments(options, message, tmp_path):
    with pytest.raises(BadArgument, match=message):
        fei.lora(load("bert", tmp_path), **options)


def test_models_that_cannot_be_adapted(tmp_path):
    with pytest.raises(BadArgument, match="already has LoRA"):
        fei.lora(fei.lora(load("bert", tmp_path / "bert")))
    with pytest.raises(BadArgument, match=r"no attention projections.*'classifier\.1'"):
        fei.lora(load("resnet", tmp_path / "resnet"))


def onnx_net(nodes, arrays, shape=("batch", 16)):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    nodes = [helper.make_node(op, a.split(), b.split(), **(rest[0] if rest else {})) for op, a, b, *rest in nodes]
    for node in (node for node in nodes if node.name):
        helper.set_metadata_props(node, {"pkg.torch.onnx.name_scopes": node.name})
    used = {name for node in nodes for name in node.input}
    stored = [numpy_helper.from_array(value, name) for name, value in arrays.items() if name in used]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "g", [x], [y], stored), opset_imports=opsets, ir_version=9)
    return fei.load_onnx(model)


RNG = np.random.default_rng(0)
W, Q = RNG.normal(size=(16, 12)).astype("float32"), RNG.integers(-99, 99, (16, 12)).astype("int8")
ARRAYS = {"onnx::MatMul_7": W, "a.q_proj.weight": W.T.copy(), "a.q_proj.weight_quantized": Q, "val_3": W}
ARRAYS |= {"scale": np.float32(0.01), "a.q_proj.bias": W[0]}
FORMS = {
    "path": [
        ("MatMul", "x onnx::MatMul_7", "/a/q_proj/MatMul_output_0"),
        ("Identity", "/a/q_proj/MatMul_output_0", "y"),
    ],
    "scopes": [("MatMul", "x val_3", "y", {"name": "['', 'a', 'a.q_proj', 'linear']"})],
    "bias": [("MatMul", "x val_3", "t"), ("Add", "t a.q_proj.bias", "y")],
    "gemm": [("Gemm", "x a.q_proj.weight a.q_proj.bias", "y", {"transB": 1})],
    "transpose": [("Transpose", "a.q_proj.weight", "w"), ("MatMul", "x w", "y")],
    "dequantize": [("DequantizeLinear", "a.q_proj.weight_quantized scale", "w"), ("MatMul", "x w", "y")],
    "integer": [
        ("DynamicQuantizeLinear", "x", "q s z"),
        ("MatMulInteger", "q a.q_proj.weight_quantized z", "i"),
        ("Cast", "i", "f", {"to": TensorProto.FLOAT}),
        ("Mul", "s scale", "both"),
        ("Mul", "f both", "y"),
    ],
}


@pytest.mark.parametrize("batch", ["batch", 1])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_linear_layer_in_onnx(form, batch):
    base = onnx_net(FORMS[form], ARRAYS, (batch, 16))
    net, x = fei.lora(base, rank=2, alpha=4, targets="*.q_proj"), RNG.normal(size=(5, 16))
    module = fei.Module(net.outputs, sym.sum(net.outputs["y"]), data={"x": (None, 16)}, params=net.params)
    a, b = (randomize(module)[f"a.q_proj.lora_{factor}.weight"] for factor in "AB")
    before = fei.Module(base.outputs, data={"x": (None, 16)}, params=base.params).predict(x)
    np.testing.assert_allclose(module.forward_backward({"x": x})["y"], before + 2 * x @ a.T @ b.T, atol=1e-4)
    gradients = module.get_gradients()
    assert len(gradients) == 2
    np.testing.assert_allclose(gradients["a.q_proj.lora_B.weight"], np.tile(2 * x.sum(0) @ a.T, (12, 1)), atol=1e-4)


def test_attention_is_found_by_structure_where_names_say_nothing():
    nodes = [("MatMul", "x w0", "h"), *(("MatMul", f"h w{i + 1}", name) for i, name in enumerate("qkv"))]
    nodes += [("Transpose", "k", "t", {"perm": [0, 2, 1]}), ("MatMul", "q t", "s"), ("Softmax", "s", "p")]
    nodes += [("MatMul", "p v", "m"), ("MatMul", "m w4", "o"), ("Add", "h o", "r"), ("MatMul", "r w5", "y")]
    arrays = {f"w{i}": RNG.normal(size=(16, 16)).astype("float32") for i in range(6)}
    assert layers_of(fei.lora(onnx_net(nodes, arrays, ("batch", 3, 16)))) == ["w1", "w2", "w3", "w4"]


def test_adapters_lie_inside_the_recomputed_regions(tmp_path):
    tiny_models.write("llama", tmp_path)
    results = []
    for recompute in (False, True):
        net = fei.lora(fei.load_pretrained(tmp_path, recompute=recompute))
        assert net.outputs["logits"].to_json().count('"op": "recompute_output"') == 2 * recompute
        assert "position_ids" in net.outputs.get_internals()
        module = fei.Module(net.outputs, sym.mean(sym.sin(net.outputs["logits"])), data=net.inputs, params=net.params)
        randomize(module)
        module.forward_backward(tiny_models.batch_for("llama"))
        results.append(module.get_gradients())
    for name, gradient in results[0].items():
        np.testing.assert_allclose(results[1][name], gradient, atol=1e-7)
