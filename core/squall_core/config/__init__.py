"""Parsing and validation of experiment files: the settings base classes, units, plugins and format migrations."""
