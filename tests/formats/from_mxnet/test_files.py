import json
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

import fei
from fei.errors import ModelFileError
from fei.formats.from_mxnet.params_file import parse_params
from tests.formats.from_mxnet.mxnet_files import DTYPES, Model, params_bytes


def random_arrays(rng, version):
    shapes = [rng.integers(1, 4, rng.integers(version < 3, 4)) for _ in range(rng.integers(1, 5))]
    return {
        f"wé{i}": np.asarray(rng.integers(0, 99, shape)).astype(rng.choice(DTYPES)) for i, shape in enumerate(shapes)
    }


def dense():
    model = Model()
    model.add("FullyConnected", "data", "fc_weight", "fc_bias", name="fc", num_hidden=2)
    return model


@pytest.mark.parametrize("version", range(4))
def test_params_of_every_version_come_back(version):
    rng = np.random.default_rng(version)
    for _ in range(50):
        arrays = random_arrays(rng, version)
        prefixed = {rng.choice(["arg:", "aux:", ""]) + name: x for name, x in arrays.items()}
        found = parse_params(params_bytes(prefixed, version))
        assert list(found) == list(arrays)
        for name, x in arrays.items():
            np.testing.assert_array_equal(found[name], x, strict=True)
            assert found[name].flags.writeable


@pytest.mark.parametrize("version", range(4))
def test_damaged_params_are_refused_without_large_allocations(version):
    rng, refused = np.random.default_rng(version), 0
    data = params_bytes(random_arrays(rng, version), version)
    for end in range(len(data)):
        with pytest.raises(ModelFileError):
            parse_params(data[:end])
    tracemalloc.start()
    for _ in range(400):
        changed, at = bytearray(data), rng.integers(len(data) - 4)
        changed[at : at + 4] = [rng.bytes(4), b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)][rng.integers(4)]
        try:
            assert sum(x.nbytes for x in parse_params(bytes(changed)).values()) <= len(data)
        except ModelFileError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 50 and peak < 2**20


def test_empty_entries_and_gradients_are_skipped():
    x = np.ones(2, "float32")
    assert list(parse_params(params_bytes({"e": struct.pack("<Iii", 0xF993FAC9, 0, 0), "w": x, "w__grad": x}))) == ["w"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (pickle.dumps({}), r"\.states"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (params_bytes({"w": struct.pack("<Ii", 0xF993FAC9, 1)}), "sparse"),
        (params_bytes({"fc_weight": np.ones((2, 3))}), "no value for 'fc_bias'"),
        (b"", "cut short"),
    ],
)
def test_the_wrong_params_file_is_named(tmp_path, data, reason):
    (tmp_path / "s.json").write_text(dense().text())
    (tmp_path / "p").write_bytes(data)
    with pytest.raises(ModelFileError, match=reason):
        fei.load_mxnet(tmp_path / "s.json", tmp_path / "p")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_any_unicode_encoding_is_read(tmp_path, encoding):
    (tmp_path / "s.json").write_text(dense().text(), encoding=encoding)
    assert fei.load_mxnet(str(tmp_path / "s.json")).inputs == {"data": None}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param("[" * 100_000, "deeply", id="deep"),
        (dense().text()[:40], "not whole JSON"),
        ("{}", "not an MXNet symbol"),
        (dense().text().replace("[1, 0, 0]", "[3, 0, 0]"), "cycle"),
        (dense().text().replace("[1, 0, 0]", "[1, 5, 0]"), "no such output"),
        (dense().text().replace("[1, 0, 0], ", ""), "2 inputs"),
    ],
)
def test_a_damaged_symbol_file_is_refused(tmp_path, text, reason):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(ModelFileError, match=reason):
        fei.load_mxnet(tmp_path / "s.json")


def test_any_value_anywhere_gives_a_graph_or_a_clear_error(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    model = dense()
    parts = model.add("SliceChannel", 3, num_outputs=2, axis=1)
    model.add("null", name="y", __shape__=(0,), __init__="zeros", __lr_mult__=1)
    model.add("SoftmaxOutput", model.add("Reshape", (parts, 1), shape=(0, -1)), "y", grad_scale=1)
    values = [None, -1, 2**70, 0.5, "", "null", "(", "(0, -4)", "1e999", "9" * 400, [], [[]], {}, {"a": []}, True]
    for _ in range(300):
        saved = place = json.loads(model.text())
        while True:
            key = list(place if isinstance(place, dict) else range(len(place)))[rng.integers(len(place))]
            if not (isinstance(place[key], dict | list) and place[key]) or rng.random() < 0.1:
                break
            place = place[key]
        place[key] = values[rng.integers(len(values))]
        (tmp_path / "s.json").write_text(json.dumps(saved))
        try:
            net = fei.load_mxnet(tmp_path / "s.json")
        except ModelFileError:
            outcomes.add("refused")
            continue
        try:
            outcomes.add(len(net.outputs.infer_shape(data=(2, 3)).outputs))
        except fei.FeiError:
            outcomes.add("no shapes")
    assert {"refused", 1} <= outcomes


def test_one_error_lists_every_unsupported_node(tmp_path):
    model = Model()
    x = model.add("Custom", model.add("Custom", "data", name="a"), name="b")
    x = model.add("Pooling", x, name="c", pooling_convention="same", kernel=(2,))
    model.add("relu", x, name="d", surprise=1)
    with pytest.raises(ModelFileError, match=r"(?s)Custom.*'a', 'b'.*same.*'c'.*surprise.*'d'"):
        model.load(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelFileError, match=r"gone\.json: there is no such file"):
        fei.load_mxnet(tmp_path / "gone.json")


@pytest.mark.parametrize("tail", [("_contrib_MultiBoxDetection",), ("WarpCTC", "label")])
def test_a_model_is_cut_before_an_unsupported_tail(tmp_path, tail):
    model, x, w = Model(), np.float32([[1, 2]]), [[3, 4]]
    model.add(tail[0], model.add("FullyConnected", "data", "w", name="fc", num_hidden=1, no_bias=True), *tail[1:])
    net = model.load(tmp_path, {"w": w})
    assert net.inputs.keys() == {"data"}
    assert (
        fei.Module(net.outputs.get_internals()["fc_output"], data={"data": (1, 2)}, params=net.params).predict(x) == 11
    )
    with pytest.raises(ModelFileError, match=tail[0]):
        fei.Module(net.outputs, data={"data": (1, 2)}, labels=dict.fromkeys(net.labels, (1,)), params=net.params)
