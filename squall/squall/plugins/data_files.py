"""Lists the user code and data files that containers and Ray workers need copies of."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from squall_core.errors import BadSetting

if TYPE_CHECKING:
    from squall.planning.plan import Plan


def list_user_files(plan: "Plan") -> list[Path]:
    """Return the paths in `data` and the user's modules. May raise BadSetting.

    If the experiment names a local module or has `task_per_agent`, this includes every module and package in the
    base directory, since user code may import them dynamically.
    """
    paths, base_directory = list(plan.user_modules), plan.base_directory
    if paths or plan.experiment.task_per_agent:
        paths += [*base_directory.glob("*.py"), *(path.parent for path in base_directory.glob("*/__init__.py"))]
    for name in plan.experiment.data:
        parts = Path(os.path.normpath(name)).parts
        if Path(name).is_absolute() or not parts or parts[0] == "..":
            raise BadSetting(
                "data", f"'{name}' is not a relative path inside the experiment's directory. Add a symlink there."
            )
        if not (path := base_directory.joinpath(*parts)).exists():
            raise BadSetting("data", f"{path}: no such file or directory. Check the path.")
        paths.append(path)
    return sorted(set(paths))


def find_kwargs_files(plan: "Plan", settings: Mapping[str, Any]) -> dict[str, Path]:
    """Return the files that `kwargs` values name and that `data` does not cover, by dotted key."""
    agent_sections = {f"task_per_agent.{agent}": section for agent, section in settings["task_per_agent"].items()}
    data_paths = [plan.base_directory / name for name in plan.experiment.data]
    return {
        f"{section_key}.kwargs.{key}": path
        for section_key, section in {"task": settings["task"], "learner": settings["learner"], **agent_sections}.items()
        for key, value in (section.get("kwargs") or {}).items()
        if isinstance(value, str)
        and str(key).isidentifier()
        and os.path.isfile(path := plan.base_directory / value)  # noqa: PTH113 (Path.is_file raises on long names)
        and (Path(value).is_absolute() or not any(map(path.is_relative_to, data_paths)))
    }
