"""Parsing of a sweep's grid, and its expansion to the Cartesian product of the values of its keys."""

import io
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RepresenterError

from squall.config.yaml_io import parse_yaml
from squall_core.config.settings import normalize_key
from squall_core.errors import BadInput

MAX_RUNS = 100_000
Grid = Mapping[str, Any]
"""The values to sweep, by dotted key."""
Point = dict[str, str]
"""One value for each key of a grid, as the inline YAML of a `key=value` override."""


def parse_grid(arguments: Iterable[str]) -> dict[str, list[Any]]:
    """Parse `key=a,b,c` arguments. A comma inside brackets, braces or quotes does not separate values."""
    grid = {}
    for argument in arguments:
        key, _, values = argument.partition("=")
        if key in grid:
            raise _create_duplicate_key_error(key)
        if re.fullmatch(r"[\d,]*\d,0\d[\d,]*", values):
            raise BadInput(f"'{argument}': commas separate values, not digit groups. Write 1000 or 1_000.")
        grid[key] = parse_yaml(f"[{values}]", f"'{argument}'")
    return grid


def expand_grid(grid: Grid, runs_per_point: int) -> list[Point]:
    """Return every combination of the distinct values in `grid`. A string, mapping, path or scalar is one value.

    Raises:
        BadInput: if a key is repeated or has no values, or if the sweep would exceed MAX_RUNS.
    """
    axes: dict[str, list[str]] = {}
    for raw_key, values in grid.items():
        if (key := normalize_key(raw_key)) in axes:
            raise _create_duplicate_key_error(key)
        is_single_value = isinstance(values, str | Mapping | PathLike) or not isinstance(values, Iterable)
        bounded_values = [values] if is_single_value else itertools.islice(values, MAX_RUNS + 1)
        axes[key] = list(dict.fromkeys(format_inline_yaml(value, raw_key) for value in bounded_values))
        if not (key and axes[key]):
            raise BadInput(f"'{raw_key}': expected a key and at least one value, such as network.loss=0%,20%,40%.")
    if (run_count := runs_per_point * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise BadInput(f"the sweep has {run_count:,} runs, and the limit is {MAX_RUNS:,}. Sweep fewer values.")
    raw_keys = [str(key).strip() for key in grid]  # Reports show the user's spelling.
    return [dict(zip(raw_keys, values, strict=True)) for values in itertools.product(*axes.values())]


def format_inline_yaml(value: Any, key: str) -> str:
    """Return `value` as one line of YAML. `key` names it in the error for an unsupported type."""
    yaml, buffer = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 1 << 30
    builtin_value = value.tolist() if hasattr(value, "tolist") else str(value) if isinstance(value, PathLike) else value
    try:
        yaml.dump([builtin_value], buffer)  # Inside a list, commas get quoted and there is no end-of-document marker.
    except RepresenterError:
        raise BadInput(
            f"{key}: cannot convert this {type(value).__name__} to YAML; a sweep accepts strings, numbers, lists "
            "and mappings. Refer to code as 'module:attribute'."
        ) from None
    return buffer.getvalue().strip()[1:-1]


def _create_duplicate_key_error(key: str) -> BadInput:
    return BadInput(f"{key}: this key is given twice. List its values once, as {key}=a,b,c.")
