"""Loading ONNX models, training them, and refusing damaged files."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node as node

import fei
from fei import sym
from fei.errors import ModelFileError, NoGradient


def rand(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def graph(nodes, inputs, outputs, arrays=None):
    def declare(name, shape):
        return helper.make_tensor_value_info(name, {"i": 7, "c": 9}.get(name[0], 1), shape)

    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (arrays or {}).items()]
    return helper.make_graph(
        nodes, "g", [declare(*x) for x in inputs.items()], [declare(x, None) for x in outputs], tensors
    )


def model(nodes, shape, arrays=None, opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
    return helper.make_model(graph(nodes, {"x": shape}, ["y"], arrays), opset_imports=opsets, ir_version=10, **options)


def reference(proto, x):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})[0]


def agrees(proto, x):
    net = fei.load_onnx(proto)
    executor = fei.bind(sym.from_json(net.outputs.to_json()), data=net.inputs, params=net.params, input_grads=["x"])
    np.testing.assert_allclose(executor.forward({"x": x})["y"], reference(proto, x), atol=1e-5)
    return executor


def trained(net, x, **options):
    loss = sym.mean(net.outputs["y"] ** 2)
    module = fei.Module(net.outputs, loss, data=net.inputs, params=net.params, **options)
    losses = [module.fit_and_eval({"x": x}, fei.optim.Adam(0.01))["loss"] for _ in range(5)]
    assert losses[-1] < losses[0]
    return module.get_params()


def resnet():
    nodes = [
        node("Identity", ["gamma"], ["var"]),
        node("Identity", ["mean"], ["beta"]),
        node("Conv", ["x", "w"], ["conv"], pads=[1] * 4),
        node("BatchNormalization", ["conv", "gamma", "beta", "mean", "var"], ["normed"]),
        node("Add", ["normed", "x"], ["added"]),
        node("Resize", ["added", "", "scales"], ["up"]),
        node("MaxPool", ["up"], ["down"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Concat", ["down", "x"], ["joined"], axis=1),
        node("Reshape", ["joined", "shape"], ["features"]),
        node("Mul", ["features", "half"], ["y"]),
    ]
    arrays = {"w": rand(2, 2, 3, 3), "gamma": np.ones(2, "f"), "mean": np.zeros(2, "f"), "shape": [0, -1]}
    return model(nodes, ["batch", 2, 3, 3], arrays | {"scales": np.float32([1, 1, 2, 2]), "half": np.float32(0.5)})


def test_a_residual_u_net_trains_with_merged_statistics_kept_apart():
    proto, x = resnet(), rand(4, 2, 3, 3)
    assert agrees(proto, x).backward({"y": rand(4, 36)}).keys() == {"x", "w", "gamma", "beta"}
    proto.graph.node.reverse()
    net = fei.load_onnx(proto)
    assert set(net.outputs.list_auxiliary_states()) == {"mean", "var"}
    after = trained(net, x)
    assert all((after[name] != net.params[name]).any() for name in ("w", "gamma", "beta", "mean", "var"))
    assert fei.load_onnx(proto, trainable="half", constants="w").params.keys() == {
        "gamma",
        "beta",
        "mean",
        "var",
        "half",
    }


def test_cut_add_a_head_freeze_fit_save_export_and_load_back(tmp_path):
    net, x = fei.load_onnx(resnet()), rand(4, 2, 3, 3)
    features = net.outputs.get_internals()["features"]
    logits = sym.fully_connected(features, 3, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module({"y": logits}, loss, data=net.inputs, labels=["label"], params=net.params, fixed=[features])
    module.fit_and_eval({"x": x, "label": [0, 1, 2, 0]}, fei.optim.AdamW(0.1))
    module.fit({"x": x, "label": [0, 1, 2, 0]})
    assert module.get_gradients().keys() == {"head.weight", "head.bias"}
    assert all((module.get_params()[name] == array).all() for name, array in net.params.items())
    module.save(tmp_path / "m.fei")
    fei.Module.load(tmp_path / "m.fei").export_onnx(tmp_path / "m.onnx")
    np.testing.assert_allclose(reference(onnx.load(tmp_path / "m.onnx"), x), module.predict(x), atol=1e-4)
    assert (trained(fei.load_onnx(tmp_path / "m.onnx"), x)["w"] != net.params["w"]).any()


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_weights_train(kind, gates):
    arrays = {"w": rand(1, gates * 2, 3), "r": rand(1, gates * 2, 2), "b": rand(1, gates * 4)}
    net = fei.load_onnx(model([node(kind, ["x", *arrays], ["", "y"], hidden_size=2)], ["t", "n", 3], arrays))
    after = trained(net, rand(3, 2, 3))
    assert all((after[name] != array).any() for name, array in arrays.items())


def test_a_node_with_no_gradient_blocks_nothing_when_frozen():
    nodes = [node("Mul", ["x", "a"], ["m"]), node("DeformConv", ["m", "w", "offset"], ["d"])]
    nodes.append(node("Mul", ["d", "b"], ["y"]))
    arrays = {"a": rand(2, 2), "w": rand(1, 1, 1, 1), "offset": rand(3, 2, 2, 2), "b": rand(2)}
    proto, x = model(nodes, [3, 1, 2, 2], arrays, opset=19), rand(3, 1, 2, 2)
    agrees(proto, x)
    trained(fei.load_onnx(proto), x, fixed=["a", "offset"])
    with pytest.raises(NoGradient, match="DeformConv"):
        trained(fei.load_onnx(proto), x)


def test_lengths_that_depend_on_values():
    agrees(model([node("Unique", ["x"], ["u"]), node("Neg", ["u"], ["y"])], ["n"]), np.float32([2, 1, 2]))


def test_one_error_lists_every_unsupported_node():
    nodes = [node("Odd", ["x"], ["a"], domain="own"), node("Nothing", ["a"], ["y"])]
    with pytest.raises(ModelFileError, match=r"(?s)own\.Odd.*'a'.*Nothing.*'y'"):
        fei.load_onnx(model(nodes, [2]))


def test_an_untaken_branch_does_not_reach_the_gradient():
    yes, no = (
        graph([node("Sqrt", ["x"], ["a"])], {}, ["a"]),
        graph([node("Mul", ["x", "w"], ["b"])], {}, ["b"], {"w": rand(2)}),
    )
    nodes = [node("ReduceMin", ["x"], ["m"], keepdims=0), node("Greater", ["m", "zero"], ["c"])]
    proto = model([*nodes, node("If", ["c"], ["y"], then_branch=yes, else_branch=no)], [2], {"zero": np.float32(0)})
    gradients = agrees(proto, np.float32([-1, 4])).backward({"y": np.ones(2)})
    np.testing.assert_allclose([gradients["x"], gradients["w"]], [rand(2), [-1, 4]])


def test_loops_scans_and_sequences():
    steps = [node("Mul", ["s", "x"], ["t"]), node("Identity", ["c"], ["c2"]), node("Neg", ["t"], ["row"])]
    loop = graph(steps, {"i": [], "c": [], "s": None}, ["c2", "t", "row"])
    scan = graph([node("Add", ["p", "q"], ["r"]), node("Tanh", ["r"], ["o"])], {"p": None, "q": None}, ["r", "o"])
    for output in scan.output:
        output.type.tensor_type.shape.dim.add(dim_value=2)
    nodes = [
        node("Loop", ["n", "go", "x"], ["last", "rows"], body=loop),
        node("Scan", ["last", "rows"], ["total", "z"], body=scan, num_scan_inputs=1, scan_input_directions=[1]),
        node("SplitToSequence", ["z"], ["parts"], keepdims=0),
        node("SequenceInsert", ["parts", "x"], ["more"]),
        node("ConcatFromSequence", ["more"], ["y"], axis=0),
    ]
    agrees(model(nodes, ["n_"], {"n": 3, "go": True}), rand(2))


def test_a_standard_function_body_replaces_a_missing_converter(monkeypatch):
    from fei.formats.from_onnx.converters.registry import CONVERTERS

    for kind in ("Selu", "LogSoftmax"):
        monkeypatch.delitem(CONVERTERS, kind)
    agrees(
        model([node("Selu", ["x"], ["a"], alpha=2.0), node("LogSoftmax", ["a"], ["y"])], [2, 3], opset=18), rand(2, 3)
    )


def test_local_functions():
    def calling(inner):
        function = helper.make_function(
            "own", "F", ["p"], ["q"], [inner, node("Neg", ["t"], ["q"])], [helper.make_opsetid("", 17)]
        )
        return model(
            [node("F", ["x"], ["a"], domain="own"), node("F", ["a"], ["y"], domain="own")], [2], functions=[function]
        )

    agrees(calling(node("Exp", ["p"], ["t"])), rand(2))
    with pytest.raises(ModelFileError, match="calls itself"):
        fei.load_onnx(calling(node("F", ["p"], ["t"], domain="own")))


def test_other_float_widths_leave_a_model_float32():
    nodes = [node("Cast", ["d"], ["a"], to=1), node("Cast", ["h"], ["b"], to=1), node("Sum", ["x", "a", "b"], ["y"])]
    net = fei.load_onnx(model(nodes, [1, 2], {"d": np.ones(2), "h": np.ones(2, "float16")}))
    module = fei.Module(sym.fully_connected(net.outputs["y"], 2), data=net.inputs, params=net.params)
    assert {value.dtype.name for value in module.get_params().values()} == {"float32"}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Neg", ["y"], ["a"]), node("Neg", ["a"], ["y"])], "cycle"),
        ([node("Neg", ["lost"], ["y"])], "lost"),
        ([node("Neg", ["x"], ["y"])] * 2, "two of its tensors"),
    ],
)
def test_broken_graphs(nodes, message):
    with pytest.raises(ModelFileError, match=message):
        fei.load_onnx(model(nodes, [2]))


def test_sizes_that_the_file_does_not_hold():
    proto = model([node("Add", ["x", "w"], ["y"])], [3])
    parts = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.array([1]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    assert fei.load_onnx(proto).params["w"].tolist() == [0, 5, 0]
    proto.graph.sparse_initializer[0].dims[0] = 1 << 40
    with pytest.raises(ModelFileError, match="too large"):
        fei.load_onnx(proto)
    proto.graph.sparse_initializer[0].values.dims[0] = 1 << 40
    with pytest.raises(ModelFileError, match="does not fit"):
        fei.load_onnx(proto)


def test_a_huge_fill_is_refused():
    with pytest.raises(ModelFileError, match="too large"):
        fei.load_onnx(model([node("ConstantOfShape", ["s"], ["y"])], [3], {"s": [1 << 20] * 3}))


def test_a_frozen_part_has_no_optimizer_state(tmp_path):
    net = fei.load_onnx(model([node("MatMul", ["x", "w"], ["y"])], [1, 200], {"w": rand(200, 200)}))
    loss = sym.mean(sym.fully_connected(net.outputs["y"], 1) ** 2)
    module = fei.Module(net.outputs, loss, data=net.inputs, params=net.params, fixed=[net.outputs["y"]])
    module.fit_and_eval({"x": rand(1, 200)}, fei.optim.Adam(0.01))
    module.save(tmp_path / "m.fei")
    assert (tmp_path / "m.fei").stat().st_size < 1.2 * net.params["w"].nbytes


def test_external_data_stays_in_its_folder(tmp_path):
    folder, blobs = tmp_path / "snapshot", tmp_path / "blobs"
    folder.mkdir(), blobs.mkdir()
    (blobs / "data").write_bytes(rand(2).tobytes())
    (folder / "link").symlink_to(blobs / "data")
    proto = model([node("Add", ["x", "w"], ["y"])], [2])
    entry = proto.graph.initializer.add(name="w", dims=[2], data_type=1, data_location=1).external_data.add(
        key="location"
    )
    for entry.value in ("lost", "../blobs/data", str(blobs / "data"), "link"):
        (folder / "m.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(ModelFileError, match="missing" if entry.value == "lost" else "outside"):
            fei.load_onnx(folder / "m.onnx")
    (folder / "m.onnx").rename(blobs / "model")
    (folder / "m.onnx").symlink_to(blobs / "model")
    assert (fei.load_onnx(folder / "m.onnx").params["w"] == rand(2)).all()


def test_the_ones_and_zeros_of_a_decomposed_group_norm_never_train(tmp_path):
    nodes = [
        node("Reshape", ["x", "groups"], ["grouped"]),
        node("InstanceNormalization", ["grouped", "ones", "zeros"], ["normed"]),
        node("InstanceNormalization", ["normed", "gamma", "beta"], ["y"]),
    ]
    ones, zeros = np.ones(2, "f"), np.zeros(2, "f")
    arrays = {"groups": [0, 2, -1], "ones": ones, "zeros": zeros, "gamma": ones, "beta": zeros}
    net = fei.load_onnx(model(nodes, [3, 4, 5], arrays))
    fei.Module(net.outputs, data=net.inputs, params=net.params).export_onnx(tmp_path / "m.onnx")
    for loaded in net, fei.load_onnx(tmp_path / "m.onnx"):
        after = trained(loaded, rand(3, 4, 5))
        assert {name for name in after if (after[name] != loaded.params[name]).any()} - {"beta"} == {"gamma"}


def with_like(last, code, stored):
    """A model whose last node reads `like`, which is of a low-precision type and has been moved."""
    zero, arrays = helper.make_tensor("zero", code, [1], [1]), {"scale": np.float32(0.1)}
    first = [] if stored else [node("Constant", [], ["zero"], value=zero)]
    proto = model([*first, node("Squeeze", ["zero"], ["like"]), *last], [9], arrays, opset=21)
    proto.graph.initializer.extend([zero] * stored)
    return proto


@pytest.mark.parametrize("stored", [True, False])
def test_a_zero_point_of_four_bits_sets_the_range(stored):
    nodes = [node("QuantizeLinear", ["x", "scale", "like"], ["q"])]
    nodes.append(node("DequantizeLinear", ["q", "scale", "like"], ["y"]))
    net, x = fei.load_onnx(with_like(nodes, onnx.TensorProto.INT4, stored)), np.linspace(-2, 2, 9, dtype="f")
    y = fei.bind(net.outputs, data=net.inputs).forward({"x": x})["y"]
    np.testing.assert_allclose(y, np.clip(x, -0.9, 0.6), atol=1e-6)


def test_the_result_of_a_cast_to_a_low_precision_type_passes_that_type_on():
    nodes = [node("CastLike", ["x", "like"], ["narrow"]), node("Neg", ["x"], ["negated"])]
    nodes.append(node("CastLike", ["negated", "narrow"], ["y"]))
    net, x = fei.load_onnx(with_like(nodes, onnx.TensorProto.FLOAT4E2M1, True)), np.arange(9, dtype="f")
    y = fei.bind(net.outputs, data=net.inputs).forward({"x": x})["y"]
    assert y.tolist() == [0, -1, -2, -3, -4, -4, -6, -6, -6]


@pytest.mark.parametrize(("first", "dtype"), [("Cast", "float32"), ("Sin", "float64")])
def test_a_float64_input_widens_new_layers_only_if_the_model_computes_in_it(first, dtype):
    nodes = [node("Cast", ["x"], ["y"], to=1) if first == "Cast" else node(first, ["x"], ["y"])]
    proto = model(nodes, [2, 3])
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    net = fei.load_onnx(proto)
    module = fei.Module(sym.fully_connected(net.outputs["y"], 2, name="head"), data=net.inputs)
    assert module.get_params()["head.weight"].dtype == dtype


def test_damaged_files_load_or_are_refused_by_name(tmp_path):
    file, data, rng = tmp_path / "m.onnx", resnet().SerializeToString(), np.random.default_rng(0)
    for content, message in [
        (b"", "empty"),
        (data[:99], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ModelFileError, match=rf"m\.onnx.*{message}"):
            fei.load_onnx(file)
    refused = 0
    for _ in range(400):
        changed = bytearray(data)
        changed[rng.integers(len(data))] = rng.integers(256)
        file.write_bytes(changed)
        try:
            fei.load_onnx(file)
        except ModelFileError:
            refused += 1
    assert 100 < refused < 400


def test_a_model_exported_with_one_sample_trains_on_several():
    nodes = [node("Reshape", ["x", "shape"], ["flat"]), node("MatMul", ["flat", "w"], ["y"])]
    proto, x = model(nodes, [1, 3, 1, 1], {"shape": [1, 3], "w": rand(3, 2)}), rand(4, 3, 1, 1)
    net = fei.load_onnx(proto)
    found = fei.Module(net.outputs, data=net.inputs, params=net.params).predict(x)
    np.testing.assert_allclose(found, np.concatenate([reference(proto, row[None]) for row in x]), atol=1e-6)
    trained(net, x)


def test_forgetting_the_files_weights_is_a_warning():
    net = fei.load_onnx(resnet())
    with pytest.warns(UserWarning, match=r"params=net\.params"):
        fei.Module(net.outputs, data=net.inputs)


def test_a_larger_fixed_batch_never_mixes_another_batchs_samples():
    proto = model([node("Reshape", ["x", "shape"], ["y"])], [2, 3, 4], {"shape": [2, -1, 2]})
    executor = agrees(proto, rand(2, 3, 4))
    with pytest.raises(fei.errors.ShapeNotAgree, match="batch of 2"):
        executor.forward({"x": rand(4, 3, 4)})
