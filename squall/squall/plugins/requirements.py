"""The `requirements` key: the pip packages that an experiment's user code needs."""

import importlib.metadata
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from squall_core.config.settings import find_raw_key
from squall_core.config.text_files import read_text
from squall_core.errors import BadSetting, prefix_error_key

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_MAX_FILE_BYTES = 1 << 20


def validate_requirement(text: str) -> str:
    if _parse_requirement(text) is None:
        raise ValueError(
            f"invalid requirement '{text}'. Expected a package name with an optional version, such as pyserial>=3.5. "
            "For pip options, use a custom `image`."
        )
    return text


@contextmanager
def expand_requirements(tree: dict[str, Any], base_directory: Path) -> Iterator[None]:
    """Replace each requirements file in the raw settings `tree` with its lines.

    If the block raises a BadSetting caused by a missing module, append the pip command that installs the missing
    requirements to its message.
    """
    key = find_raw_key(tree, "requirements")
    raw_value = tree.get(key) or []
    entries = raw_value if isinstance(raw_value, list) else [raw_value]
    tree[key] = [line for entry in entries for line in _expand_entry(entry, base_directory)]
    try:
        yield
    except BadSetting as error:
        if not _is_caused_by_missing_module(error) or not (missing := list(filter(_is_missing, map(str, tree[key])))):
            raise
        raise BadSetting(
            error.key, f"{error} Install the `requirements` on this machine too: pip install {shlex.join(missing)}"
        ) from error.__cause__


def _expand_entry(entry: Any, base_directory: Path) -> list[Any]:
    """Return the lines of `entry` without comments if it names a .txt file, and otherwise `[entry]`."""
    if not (isinstance(entry, str) and entry.lower().endswith(".txt")):
        return [entry]
    with prefix_error_key("requirements"):
        lines = read_text(base_directory / Path(entry).expanduser(), _MAX_FILE_BYTES).splitlines()
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))


def _is_missing(text: str) -> bool:
    """Return whether the requirement `text` applies to this platform and no version of it is installed."""
    if (requirement := _parse_requirement(text)) is None or (requirement.marker and not requirement.marker.evaluate()):
        return False
    return not any(importlib.metadata.distributions(name=requirement.name))


def _parse_requirement(text: str) -> "Requirement | None":
    from packaging.requirements import InvalidRequirement, Requirement  # Lazy: most experiments have no requirements.

    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def _is_caused_by_missing_module(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ModuleNotFoundError) or _is_caused_by_missing_module(error.__cause__)
    )
