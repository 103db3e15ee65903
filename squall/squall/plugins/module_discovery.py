"""Finds the user's modules in an experiment's base directory, and makes them importable."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_RESERVED_MODULE_NAMES = {"squall", *sys.stdlib_module_names}
_added_path_entries: set[str] = set()


def make_importable(directory: Path) -> None:
    """Add `directory` to sys.path, after the installed packages and before the directories of earlier experiments.

    In that position a user's file cannot shadow a library. Modules imported from an earlier experiment's directory
    are removed from sys.modules if `directory` has a module of the same name.
    """
    new_entry = str(directory)
    local_names = {path.stem for path in directory.glob("*") if path.stem in sys.modules}
    if shadowed_prefixes := tuple(
        f"{entry}{os.sep}{name}"
        for name in local_names
        if _find_module_paths(directory, name)
        for entry in _added_path_entries - {new_entry}
    ):
        for name, module in list(sys.modules.items()):
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            if name.partition(".")[0] in local_names and file.startswith(shadowed_prefixes):
                del sys.modules[name]
    if new_entry in _added_path_entries or new_entry not in sys.path:
        entries = [entry for entry in sys.path if entry != new_entry]
        position = next((index for index, entry in enumerate(entries) if entry in _added_path_entries), len(entries))
        sys.path[:] = [*entries[:position], new_entry, *entries[position:]]
        _added_path_entries.add(new_entry)


def find_local_modules(directory: Path, module_names: Iterable[str]) -> list[Path]:
    """Return the modules and packages in `directory` that are in `module_names`, or that those import transitively."""
    paths: set[Path] = set()
    pending, visited = list(module_names), set()
    while pending:
        if (top_level := pending.pop().partition(".")[0]) not in visited:
            visited.add(top_level)
            for path in _find_module_paths(directory, top_level):
                paths.add(path)
                for file in path.rglob("*.py") if path.is_dir() else [path]:
                    pending += _iterate_imports(file)
    return sorted(paths)


def _find_module_paths(directory: Path, name: str) -> list[Path]:
    """Return the package and the module file called `name` in `directory`. A package must contain a .py file."""
    if not name.isidentifier() or name in _RESERVED_MODULE_NAMES:
        return []
    package, module = directory / name, directory / f"{name}.py"
    return [package] * (package.is_dir() and any(package.rglob("*.py"))) + [module] * module.is_file()


def _iterate_imports(file: Path) -> Iterator[str]:
    """Yield the module names of the absolute imports in `file`."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Importing the file reports the error, if it is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
