"""Applies `key=value` overrides to the raw settings of an experiment, before validation."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from squall.config.registry import FAMILIES
from squall.config.serialization import to_plain_data
from squall.config.yaml_io import parse_yaml
from squall_core.config.migrations import RENAMED_KEYS
from squall_core.config.settings import find_raw_key, normalize_key
from squall_core.errors import BadInput, BadSetting, prefix_error_key

_SHORTHAND_KEYS = dict.fromkeys(FAMILIES, "kind") | {"network": "preset", "practice": "sampling"}
"""By section name, the key that a bare string sets: `task: pong` means `task: {kind: pong}`."""


def is_base_directory_override(override: str) -> bool:
    return normalize_key(override.partition("=")[0]) == "folder"


def apply_override(tree: dict[str, Any], override: str) -> None:
    """Apply `override`, a dotted key, "=" and a YAML value, to `tree` in place."""
    dotted_key, separator, text = override.partition("=")
    if not (separator and dotted_key):
        raise BadInput(f"'{override}': expected an override of the form key=value, such as network.loss=20%.")
    *section_names, leaf_key = dotted_key.split(".")
    section = tree
    for name in section_names:
        section = _ensure_section(section, name, dotted_key)
    value = to_plain_data({dotted_key: parse_yaml(text, f"'{override}'")})[dotted_key]
    family, key = normalize_key(section_names[-1]) if section_names else "", normalize_key(leaf_key)
    if family in FAMILIES and key == "kind" and value is not None:
        _drop_keys_of_other_kinds(section, family, str(value))
    # A stored experiment has explicit values for the keys that a preset sets, and those would take precedence.
    replaced_keys = ["delay", "rate", "trace"] if key == "preset" else _list_aliases(section, section_names, key)
    for replaced_key in replaced_keys:
        section.pop(find_raw_key(section, replaced_key), None)
    section[find_raw_key(section, leaf_key)] = value


def _ensure_section(parent: dict[str, Any], name: str, dotted_key: str) -> dict[str, Any]:
    """Return the section `name` of `parent`. Create it if it is missing, and expand it if it is a shorthand."""
    key = find_raw_key(parent, name)
    value = parent.get(key)
    if value is None:
        parent[key] = {}
    elif isinstance(value, str) and normalize_key(key) in _SHORTHAND_KEYS:
        parent[key] = {_SHORTHAND_KEYS[normalize_key(key)]: value}
    elif not isinstance(value, dict):
        raise BadSetting(dotted_key, f"'{name}' is not a section. Override its whole value: {name}={json.dumps(value)}")
    return parent[key]


def _list_aliases(section: Mapping[str, Any], section_names: Sequence[str], key: str) -> list[str]:
    """Return the other name of a renamed `key`, so that an override under either name replaces the file's value."""
    path, kind = list(map(normalize_key, section_names)), str(section.get(find_raw_key(section, "kind")))
    is_renamed = any(key in pair for pair in RENAMED_KEYS.items())
    if not is_renamed or path not in (["learner"], ["learner", "practice"], ["exchange"]):
        return []
    renamed_keys = RENAMED_KEYS
    if ":" in kind:
        base, built_in_kinds = FAMILIES[path[0]]
        with prefix_error_key(path[0]):
            renamed_keys = base.find_class(kind, built_in_kinds).get_renamed_keys()
    return [alias for pair in renamed_keys.items() if key in pair for alias in pair if alias != key]


def _drop_keys_of_other_kinds(section: dict[str, Any], family: str, new_kind: str) -> None:
    """Remove the keys that belong to a built-in kind or to the previous kind, but not to `new_kind`.

    This lets `exchange.kind=none` apply to a file that sets `exchange.graph`. Misspelled keys stay, and fail later.
    """
    base, built_in_kinds = FAMILIES[family]

    def list_keys(kind: object) -> set[str]:
        settings_class = base.find_class(str(kind), built_in_kinds)
        return {*map(normalize_key, settings_class.model_fields), *settings_class.get_renamed_keys()}

    with suppress(BadSetting):  # Validation reports an unknown kind.
        valid_keys, known_keys = list_keys(new_kind), set().union(*map(list_keys, built_in_kinds))
        with suppress(BadSetting):
            known_keys |= list_keys(section.get(find_raw_key(section, "kind")))
        for key in [key for key in section if normalize_key(key) in known_keys - valid_keys]:
            del section[key]
