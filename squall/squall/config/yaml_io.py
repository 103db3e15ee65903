"""Reads and writes YAML, with limits on file size and nesting depth."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from squall_core.errors import BadInput

_MAX_FILE_BYTES = 4 << 20
MAX_DEPTH = 32


def load_yaml(path: Path) -> Mapping[str, Any]:
    """Read a file whose top level is a mapping. May raise BadInput."""
    try:
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            raise BadInput(f"{path}: {size:,} bytes exceed the limit of {_MAX_FILE_BYTES >> 20} MiB. Shorten the file.")
        tree = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"{path}: cannot read the file: {error.strerror}. Check its permissions.") from None
    if not isinstance(tree, Mapping):
        raise BadInput(f"{path}: expected `key: value` lines, such as `task: {{kind: microgrid}}`.")
    return tree


def parse_yaml(text: str | bytes, label: str) -> Any:
    """Parse YAML 1.2, in which 1e-6 is a number, `no` is a string and a duplicate key is an error.

    Raise BadInput with a message that starts with `label`.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        return yaml.load(text)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"line {mark.line + 1}: " if mark else ""
        message = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise BadInput(
            f"{label}: {location}{message.strip()}. Expected YAML in UTF-8, indented with spaces, with unique keys."
        ) from None


def to_yaml(tree: Mapping[str, Any]) -> str:
    """Serialize `tree` in insertion order, with collections of scalars in flow style."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.representer.sort_base_mapping_type_on_output = False
    output = io.StringIO()
    yaml.dump(tree, output)
    return output.getvalue()
