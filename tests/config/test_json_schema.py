import json
from pathlib import Path

from fei.config import schema

CONFIGS = Path(__file__).parents[2] / "configs"


def test_the_schema_is_current():
    saved = json.loads((CONFIGS / "schema.json").read_text())
    assert saved == schema(built_in_only=True), "Run: python -m fei.config > configs/schema.json"


def test_arguments_have_the_types_of_their_annotations():
    definitions = schema()["definitions"]
    sgd = definitions["optimizer"]["anyOf"][1]["properties"]["sgd"]["properties"]
    assert (sgd["momentum"], sgd["nesterov"]) == ({"type": "number"}, {"type": "boolean"})
    assert {"$ref": "#/definitions/schedule"} in sgd["lr"]["anyOf"]
    dense = definitions["layer"]["anyOf"][2]["properties"]["fully_connected"]["properties"]
    assert dense["units"] == {"anyOf": [{"type": "integer"}, {"type": "string", "pattern": "^\\$"}]}
