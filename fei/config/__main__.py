"""`python -m fei.config > configs/schema.json` regenerates the schema."""

from fei.config.json_schema import format_schema, schema

if __name__ == "__main__":
    print(format_schema(schema()))
