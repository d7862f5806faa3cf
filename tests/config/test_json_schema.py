import json
from pathlib import Path

from fei.config import schema

CONFIGS = Path(__file__).parents[2] / "configs"


def test_the_schema_is_current():
    saved = json.loads((CONFIGS / "schema.json").read_text())
    assert saved == schema(built_in_only=True), "Run: python -m fei.config > configs/schema.json"
