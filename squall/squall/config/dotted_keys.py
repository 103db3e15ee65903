"""Access to nested mappings by dotted keys such as `network.loss`."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any


def flatten_mapping(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of `tree`. A list is a leaf."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def set_dotted_key(tree: Any, dotted_key: str, value: Any) -> None:
    """Set `dotted_key` in place. Its parents must exist, and a numeric component is a list index."""
    *parent_keys, leaf_key = (int(key) if key.isdecimal() else key for key in dotted_key.split("."))
    reduce(getitem, parent_keys, tree)[leaf_key] = value
