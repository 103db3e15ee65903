"""Converts an experiment, which may hold Python objects when given as a dict, to plain data."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from squall.config.yaml_io import MAX_DEPTH
from squall_core.config.plugins import get_reference
from squall_core.config.settings import ComponentSettings, normalize_key
from squall_core.errors import BadSetting

_MAX_VALUE_COUNT = 1_000_000
_INSTANCE_KEYS = {"env", "source"}
"""The keys whose value may be an object that is not callable, such as an environment or a data frame."""


def to_plain_data(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `tree` with only JSON types, the form in which settings are stored and compared.

    Classes, functions and instances become `module:attribute` references. May raise BadSetting.
    """
    value_count = 0

    def convert(value: Any, key: str, depth: int) -> Any:
        nonlocal value_count
        value_count += 1  # YAML aliases can expand a small file exponentially.
        if value_count > _MAX_VALUE_COUNT or depth > MAX_DEPTH:
            raise BadSetting(
                "", f"the settings exceed {_MAX_VALUE_COUNT:,} values or {MAX_DEPTH} levels of nesting. Reduce them."
            )
        if isinstance(value, ComponentSettings):
            value = value.to_section()
        elif _is_stored_by_reference(value, key):
            return get_reference(value)
        elif hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {
                name if isinstance(name, int | float) else str(name): convert(item, f"{key}.{name}", depth + 1)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple | range):
            return [convert(item, key, depth + 1) for item in value]
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, PathLike) or hasattr(value, "isoformat"):
            return str(value)
        hint = "Bind it with functools.partial." if ".kwargs." in key else "Use strings, numbers and lists."
        raise BadSetting(key[1:], f"cannot serialize a value of type {type(value).__name__}. {hint}")

    return convert(tree, "", 0)


def _is_stored_by_reference(value: Any, dotted_key: str) -> bool:
    """Return whether `value` is an object at a key where a YAML file would have `module:attribute`."""
    *section_names, leaf_key = map(normalize_key, dotted_key.split("."))
    if "kwargs" in section_names or value is None or isinstance(value, str | int | float):
        return False
    is_list_of_values = isinstance(value, list | tuple) and leaf_key != "source"
    return callable(value) or (leaf_key in _INSTANCE_KEYS and not is_list_of_values)
