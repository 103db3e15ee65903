"""Restricts the modules and paths in settings that `squall join` receives over the network to those in --allow.

The check runs on the raw settings, before anything is imported. It inspects every value regardless of its section,
so it also covers the keys of plugins.
"""

import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from squall.config.experiment import MAX_AGENTS
from squall_core.config.settings import normalize_key
from squall_core.errors import BadInput

_IGNORED_KEYS = {"name", "hosts", "image", "data"}
"""The top-level keys whose values a joining node never imports or opens."""
_NON_PATH_KEYS = {"kind", "label", "partition", "ignore", "text", "decimal"}
"""The keys of a section whose value is not a path, even if a file of that name exists."""


def require_allowed(tree: Mapping[str, Any], node: str, allowlist: Sequence[str], label: str) -> None:
    """Raise BadInput if the raw settings `tree` would make `node` import or open something outside `allowlist`.

    An entry of `allowlist` is a module, a `module:attribute`, a file or a directory. Paths are relative to the
    working directory. The error message starts with `label`.
    """
    allowed_paths = [Path(entry).expanduser().resolve() for entry in allowlist]
    violations: dict[str, str] = {}  # A description of each, by the entry that would allow it.
    for keys, text in _iterate_values(_select_node_settings(tree, node), ()):
        module, dotted_key = _find_module(text, keys), ".".join(keys)
        # A dotted attribute, as in rules:os.system, can reach any module, so it needs an exact entry.
        if module and "." in text.partition(":")[2] and text not in allowlist:
            violations.setdefault(text, f"{dotted_key} accesses a nested attribute of {module}")
        elif module and not _is_module_allowed(module, text, allowlist, allowed_paths):
            violations.setdefault(module, f"{dotted_key} imports {module}")
        if (path := _resolve_path(text, keys)) and not any(map(path.is_relative_to, allowed_paths)):
            violations.setdefault(text, f"{dotted_key} opens {text}")
    if violations:
        flags = shlex.join(f"--allow={entry}" for entry in violations)
        raise BadInput(
            f"{label}: {_escape_unprintable('; '.join(violations.values()))}. That is not in this device's allowlist. "
            f"If you trust it, add: {_escape_unprintable(flags)}"
        )


def _select_node_settings(tree: Mapping[str, Any], node: str) -> dict[str, Any]:
    """Return `tree` without the ignored keys and the settings that only other agents open.

    Only the canonical spellings are dropped, so a key in any other spelling is still checked.
    """
    settings = {key: value for key, value in tree.items() if key not in _IGNORED_KEYS}
    if isinstance(per_agent := settings.get("task_per_agent"), Mapping):
        other_agents = {f"agent-{index}" for index in range(MAX_AGENTS)} - {node}
        settings["task_per_agent"] = {name: section for name, section in per_agent.items() if name not in other_agents}
    task = settings.get("task")
    if isinstance(task, Mapping) and task.get("kind") == "dataset" and isinstance(files := task.get("file"), list):
        settings["task"] = {**task, "file": [name for index, name in enumerate(files) if node == f"agent-{index}"]}
    return settings


def _iterate_values(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the normalized key path and the string form of each scalar in `value`, except None."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iterate_values(item, (*keys, normalize_key(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_values(item, keys)
    elif value is not None:
        yield keys, str(value)


def _find_module(text: str, keys: Sequence[str]) -> str | None:
    """Return the module that `text` names, if it is importable here. That excludes strings such as `host:port`."""
    module, colon, _ = text.partition(":")
    top_level = module.strip().partition(".")[0]
    if not ((colon or keys[-1] == "env") and top_level):
        return None
    return module.strip() if top_level in sys.modules or importlib.util.find_spec(top_level) else None


def _is_module_allowed(module: str, text: str, allowlist: Sequence[str], allowed_paths: Sequence[Path]) -> bool:
    """Return whether `allowlist` has `text`, `module` or a parent package, or the module is in `allowed_paths`."""
    if text in allowlist or any(f"{module}.".startswith(f"{entry}.") for entry in allowlist):
        return True
    top_level = module.partition(".")[0]
    spec = None if top_level in sys.modules else importlib.util.find_spec(top_level)
    return bool(spec and spec.has_location and any(map(Path(str(spec.origin)).resolve().is_relative_to, allowed_paths)))


def _resolve_path(text: str, keys: Sequence[str]) -> Path | None:
    """Return the real path of `text` if it names an existing file or may point outside the working directory."""
    name = os.path.expanduser(text)  # noqa: PTH111 (Path's methods raise on some strings)
    is_existing_path = os.path.exists(name) and (len(keys) != 2 or keys[1] not in _NON_PATH_KEYS)  # noqa: PTH110
    may_escape = Path(name).is_absolute() or ".." in Path(name).parts
    return Path(os.path.realpath(name)) if (is_existing_path or may_escape) and "\0" not in name else None


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
