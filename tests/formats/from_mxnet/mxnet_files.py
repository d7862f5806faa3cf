"""Writes MXNet's files by hand."""

import json
import struct

import numpy as np

import fei

DTYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]


def array_bytes(array, version):
    rank, shape = array.ndim, array.shape
    if version == 0:
        head = struct.pack(f"<I{rank}I", rank, *shape)
    elif version == 1:
        head = struct.pack(f"<II{rank}q", 0xF993FAC8, rank, *shape)
    else:
        head = struct.pack(f"<Iii{rank}q", 0xF993FAC7 + version, 0, rank, *shape)
    return head + struct.pack("<3i", 1, 0, DTYPES.index(array.dtype.name)) + array.tobytes()


def params_bytes(arrays, version=2):
    """An array may also be the bytes of an entry."""
    entries = [x if isinstance(x, bytes) else array_bytes(x, version) for x in arrays.values()]
    names = [struct.pack("<Q", len(name.encode())) + name.encode() for name in arrays]
    return b"".join([struct.pack("<3Q", 0x112, 0, len(arrays)), *entries, struct.pack("<Q", len(names)), *names])


class Model:
    """An input is a variable's name, a node's number, or (number, output)."""

    def __init__(self):
        self.nodes, self.variables = [], {}

    def add(self, op, *inputs, name=None, subgraphs=(), **attrs):
        references = [self.refer(source) for source in inputs]
        text = {key: str(value) for key, value in attrs.items()}
        self.nodes.append({"op": op, "name": name or f"n{len(self.nodes)}", "attrs": text, "inputs": references})
        if subgraphs:
            self.nodes[-1]["subgraphs"] = [json.loads(text) for text in subgraphs]
        if op == "null":
            self.variables[name] = len(self.nodes) - 1
        return len(self.nodes) - 1

    def refer(self, item):
        if isinstance(item, str):
            item = self.variables[item] if item in self.variables else self.add("null", name=item)
        return [item, 0, 0] if isinstance(item, int) else list(item)

    def text(self, heads=None):
        return json.dumps({"nodes": self.nodes, "heads": [self.refer(x) for x in heads or [len(self.nodes) - 1]]})

    def load(self, folder, params=None, heads=None):
        (folder / "m-symbol.json").write_text(self.text(heads))
        if params is None:
            return fei.load_mxnet(folder / "m-symbol.json")
        arrays = {f"arg:{name}": np.asarray(x, "float32") for name, x in params.items()}
        (folder / "m-0000.params").write_bytes(params_bytes(arrays))
        return fei.load_mxnet(folder / "m-symbol.json", folder / "m-0000.params")


def run(net, feed):
    executor = fei.bind(net.outputs, data={name: x.shape for name, x in feed.items()}, params=net.params)
    return list(executor.forward(feed).values())


def run_export(module, folder, feed):
    import onnxruntime

    module.export_onnx(folder / "m.onnx")
    session = onnxruntime.InferenceSession(folder / "m.onnx", providers=["CPUExecutionProvider"])
    dtypes = {value.name: "int64" if "int64" in value.type else "float32" for value in session.get_inputs()}
    return session.run(None, {name: x.astype(dtypes[name]) for name, x in feed.items()})
