"""Parsing YAML, JSON and TOML into nodes that know their location."""
