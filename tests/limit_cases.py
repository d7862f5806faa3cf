"""Input just past each limit of docs/limits.md, or far past it. test_limits.py runs this under a memory cap."""

import gzip
import hashlib
import io
import json
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import fei
from fei import data, sym
from fei.config import read_model

HUGE = 10**12
DEEP = "[" * 100_000 + "]" * 100_000


def file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def config(text, suffix="yaml"):
    read_model(file(f"c.{suffix}", text))


def model(layers, blocks=None):
    config(json.dumps({"model": {"inputs": {"data": [1, 4]}, "blocks": blocks, "layers": layers}}), "json")


def chained(count, line):
    """Lines that each refer to the one before."""
    return "".join(line.format(this=number + 1, last=number) + "\n" for number in range(count))


def bases():
    for number in range(52):
        file(f"{number}.yaml", f"base: {number + 1}.yaml")
    read_model("0.yaml")


def png(side, padding=0):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    file("images/a/1.png", b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + bytes(padding)))
    data.image_folder("images")


def npy(shape):
    np.lib.format.write_array_header_1_0(out := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return out.getvalue()


def zeros_npz(mebibytes, **options):
    """A compressed array of that size, beside a small one."""
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy((1,)) + bytes(4))
        archive.writestr("zeros.npy", npy(((mebibytes << 20) // 4,)))
        archive.getinfo("zeros.npy").file_size += mebibytes << 20  # only the claim is needed, and it is quicker
    data.npz("a.npz", **options)


def npz(content):
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("x.npy", content)
    data.npz("a.npz")


def checkpoint(header):
    fei.Module.load(file("a.fei", struct.pack("<Q", len(header)) + header.encode()))


def deep_checkpoint():
    digest = hashlib.sha256(DEEP.encode()).hexdigest()
    checkpoint(
        json.dumps({"__metadata__": {"format": "fei-checkpoint", "version": "1", "document": DEEP, "sha256": digest}})
    )


def graph(symbol, **settings):
    saved = json.loads(symbol.to_json())
    saved["nodes"][-1]["settings"] |= settings
    sym.from_json(json.dumps(saved))


def node(op, inputs=("x",), outputs=("y",), **attributes):
    return helper.make_node(op, inputs, outputs, **attributes)


def value(name, dtype=TensorProto.FLOAT, shape=(1,)):
    return helper.make_tensor_value_info(name, dtype, shape)


def load_onnx(nodes, functions=(), **arrays):
    body = helper.make_graph(nodes, "g", [value("x")], [value("y")], **arrays)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    onnx.save(helper.make_model(body, opset_imports=opsets, functions=functions), "a.onnx")
    return fei.load_onnx("a.onnx")


def nested_functions(depth, calls):
    def function(level):
        op, domain = (f"F{level - 1}", "own") if level else ("Relu", "")
        names = ["x", *(f"t{level}" for level in range(calls - 1)), "y"]
        nodes = [node(op, [names[level]], [names[level + 1]], domain=domain) for level in range(calls)]
        return helper.make_function("own", f"F{level}", ["x"], ["y"], nodes, [helper.make_opsetid("", 21)])

    load_onnx([node(f"F{depth - 1}", domain="own")], [function(level) for level in range(depth)])


def sparse_tensor():
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    load_onnx([node("Add", ["x", "w"])], sparse_initializer=[helper.make_sparse_tensor(*parts, [HUGE])])


def long_loop():
    inputs = [value("i", TensorProto.INT64, ()), value("go", TensorProto.BOOL, ()), value("a")]
    body = helper.make_graph([node("Identity", ["a"], ["b"])], "b", inputs, [inputs[1], value("b")])
    trips = numpy_helper.from_array(np.array(HUGE), "n")
    net = load_onnx([node("Loop", ["n", "", "x"], body=body)], initializer=[trips])
    fei.summary(net.outputs, data=net.inputs)


def nested_subgraphs():
    graph = {"nodes": [{"op": "null", "name": "x", "inputs": []}], "heads": [[0, 0]]}
    for _ in range(51):
        graph = {"nodes": [{"op": "_cond", "name": "c", "inputs": [], "subgraphs": [graph]}], "heads": [[0, 0]]}
    fei.load_mxnet(file("a-symbol.json", json.dumps(graph).encode()))


def long_file():
    with Path("long.onnx").open("wb") as out:
        out.truncate(1 << 31)  # which takes no room on the disk
    fei.load_onnx("long.onnx")


def mxnet(splits=(), params=None):
    nodes = [{"op": "null", "name": "data", "inputs": []}]
    for number, count in enumerate(splits):
        nodes.append({"op": "SliceChannel", "name": f"s{number}", "attrs": {"num_outputs": count}, "inputs": [[0, 0]]})
    text = json.dumps({"nodes": nodes, "heads": [[number, 0] for number in range(len(nodes))]})
    fei.load_mxnet(file("a-symbol.json", text), params and file("a.params", struct.pack("<QQ", 0x112, 0) + params))


def mxnet_array(*shape):
    mxnet(params=struct.pack(f"<QIii{len(shape)}q3i", 1, 0xF993FAC9, 0, len(shape), *shape, 1, 0, 0))


# By name: what the error says, and what raises it.
CASES = {
    "config bytes": ("1,000,000 bytes", lambda: config("#" * 1_000_001)),
    "aliases": (
        "100,000 values",
        lambda: config("a0: &a0 x\n" + chained(40, "a{this}: &a{this} [*a{last}, *a{last}]")),
    ),
    "yaml depth": ("50 deep", lambda: config(DEEP)),
    "json depth": ("50 deep", lambda: config(DEEP, "json")),
    "toml depth": ("50 deep", lambda: config(f"a = {DEEP}", "toml")),
    "toml dotted key": ("50 deep", lambda: config("a" + ".a" * 100_000 + " = 1", "toml")),
    "depth 51": ("50 deep", lambda: config("[" * 52 + "]" * 52)),
    "config number": ("too large", lambda: config(f"a: {2**64}")),
    "bases": ("50 bases", bases),
    "blocks": ("20 deep", lambda: model(["b0"], {f"b{n}": {"layers": [f"b{n + 1}"]} for n in range(22)})),
    "repeats": ("10,000 layers", lambda: model([{"relu": {"repeat": HUGE}}])),
    "network depth": ("10,000 layers", lambda: model([{"resnet": {"depth": 6 * HUGE + 2}}])),
    "split in a config": ("10,000 layers", lambda: model([{"split": {"indices_or_sections": HUGE}}])),
    "backward chain": (
        "in the order",
        lambda: model([{"relu": {"name": f"r{n}", "inputs": f"r{n + 1}"}} for n in range(2000)]),
    ),
    "parameters": ("20,000,000,000", lambda: model([{"fully_connected": {"units": HUGE}}])),
    "cell": ("131,072", lambda: data.csv(file("a.csv", "x,y\n1," + "b" * 131_073))),
    "categories": ("1,001 different", lambda: data.csv(file("a.csv", "x\n" + chained(1001, "u{this}") * 2))),
    "late header": ("line 201", lambda: data.csv(file("a.csv", "title\n" * 200 + "x,y\n1,2\n"))),
    "float32": ("too large for float32", lambda: data.csv(file("a.csv", "x\n1e39"))),
    "libsvm features": ("2,097,153 features", lambda: data.libsvm(file("a.svm", f"1 {2**21 + 1}:1"))),
    "image header": ("cannot hold", lambda: png(9000)),
    "image pixels": ("exceeds limit", lambda: png(40_000, padding=200_000)),
    "npy shape": ("but it holds 0", lambda: data.npy(file("a.npy", npy((HUGE,))))),
    "npy header": ("Header info length", lambda: data.npy(file("a.npy", npy((1,) * 4000)))),
    "npz shape": ("but it holds 0", lambda: npz(npy((HUGE,)))),
    "idx shape": ("only 0", lambda: data.read_idx(file("a.gz", gzip.compress(b"\0\0\x08\2" + b"\xff" * 8)))),
    "npz unpacked": ("the limit is 1 GiB", lambda: zeros_npz(1024, data="zeros")),
    "npz memory": ("not enough memory", lambda: zeros_npz(1000, data="zeros")),
    "idx unpacked": (
        "the limit is 1 GiB",
        lambda: data.read_idx(file("a.gz", gzip.compress(b"\0\0\x08\1\x40\0\0\1" + bytes(1 << 25), 1))),
    ),
    "idx axes": ("no IDX header", lambda: data.read_idx(file("a.idx", b"\0\0\x08\x21"))),
    "record": ("past the end", lambda: data.RecordFile(file("a.rec", struct.pack("<II", 0xCED7230A, 2**29 - 1)))),
    "graph depth": ("not a whole fei graph", lambda: sym.from_json(DEEP)),
    "graph constant": ("not a whole fei graph", lambda: graph(sym.constant([1.0]), shape=[HUGE])),
    "graph outputs": ("500,000 outputs", lambda: graph(sym.split(sym.variable("x"), 2)[0], count=HUGE)),
    "checkpoint depth": ("cannot be read", deep_checkpoint),
    "checkpoint header": ("not a whole", lambda: fei.Module.load(file("a.fei", struct.pack("<Q", 10**8 + 1) + b"{}"))),
    "checkpoint array": (
        "not a whole",
        lambda: checkpoint(json.dumps({"w": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}})),
    ),
    "onnx bytes": ("larger than", long_file),
    "onnx depth": ("50 deep", lambda: nested_functions(52, calls=1)),
    "onnx nodes": ("500000 nodes", lambda: nested_functions(40, calls=2)),
    "onnx outputs": ("too many outputs", lambda: load_onnx([node("Split", outputs=["y", *map(str, range(2**16))])])),
    "onnx tensor": (
        "does not fit",
        lambda: load_onnx([node("Add", ["x", "w"])], initializer=[TensorProto(name="w", data_type=1, dims=[HUGE])]),
    ),
    "onnx sparse": ("too large", sparse_tensor),
    "onnx fill": (
        "too large",
        lambda: load_onnx([node("Expand", ["x", "n"])], initializer=[numpy_helper.from_array(np.int64([HUGE]), "n")]),
    ),
    "onnx loop": ("16777216 steps", long_loop),
    "mxnet depth": ("too deeply", lambda: fei.load_mxnet(file("a-symbol.json", DEEP))),
    "mxnet subgraphs": ("50 deep", nested_subgraphs),
    "mxnet outputs of a node": ("100001 outputs", lambda: mxnet([100_001])),
    "mxnet outputs in all": ("200000 outputs", lambda: mxnet([100_000] * 3)),
    "mxnet arrays": ("cannot fit", lambda: mxnet(params=struct.pack("<Q", HUGE))),
    "mxnet axes": ("33 axes", lambda: mxnet_array(*[1] * 33)),
    "mxnet shape": ("bytes are needed", lambda: mxnet_array(HUGE)),
}
