"""The JSON form of a node's attributes, which saved graphs hold."""

import json

from fei.formats.from_onnx import ir

NEG = {"@": "Step", "op_type": "Neg", "opset": 17, "inputs": ["x"], "outputs": ["y"], "attributes": {}}
STORED = json.dumps({"body": {"@": "Body", "inputs": [], "outputs": ["y"], "steps": [NEG], "captured": ["x"]}})


def test_a_subgraph_keeps_its_stored_tags_and_keys():
    attributes = ir.decode(STORED)
    assert [(node.op_type, node.inputs) for node in attributes["body"].nodes] == [("Neg", ["x"])]
    assert ir.encode(attributes) == STORED
