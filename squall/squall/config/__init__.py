"""The experiment file: its settings model, YAML parsing, overrides and JSON Schema."""
