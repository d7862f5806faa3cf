"""Parsers from YAML, JSON and TOML to entries that carry their source location."""
