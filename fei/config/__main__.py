"""`python -m fei.config > configs/schema.json` renews the schema."""

from fei.config.json_schema import as_text, schema

if __name__ == "__main__":
    print(as_text(schema()))
