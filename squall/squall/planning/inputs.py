"""Lists and reads the input files and modules that an experiment's settings name."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from squall.config.experiment import Experiment
from squall.planning.plan import Plan
from squall_core.config.plugins import IN_PROCESS_PREFIX
from squall_core.config.settings import iterate_components
from squall_core.errors import BadInput, prefix_error_key
from squall_core.node.names import format_agent_name
from squall_services.proxy.bandwidth_trace import read_trace


def list_input_files(plan: Plan) -> dict[str, Path]:
    """Return the input files that all nodes share, by dotted key."""
    sections: list[tuple[str, Any]] = [*iterate_components(plan.experiment), ("network", plan.experiment.network)]
    return {
        f"{section_key}.{key}": plan.base_directory / Path(name).expanduser()
        for section_key, settings in sections
        for key, name in settings.files().items()
    }


def list_private_files(plan: Plan) -> dict[str, tuple[str, Path]]:
    """Return the dotted key and the path of each data file that only one agent may open, by node name."""
    return {
        format_agent_name(agent): (f"task.{key}", plan.base_directory / Path(name).expanduser())
        for agent, (key, name) in plan.experiment.task.list_private_files().items()
    }


def require_importable(plan: Plan, importer: str) -> None:
    """Raise BadInput if the settings hold an object that exists only in this process. The message names `importer`."""
    for key, module in list_named_modules(plan.experiment):
        if f"{module}:" == IN_PROCESS_PREFIX:
            raise BadInput(
                f"{plan.experiment.name}: {key}: contains an object defined in this script or notebook, which "
                f"{importer} cannot import. Move it to a module, or run in the simulator."
            )


def list_named_modules(experiment: Experiment) -> list[tuple[str, str]]:
    """Return (section key, module name) for each module that the settings refer to."""
    components = list(iterate_components(experiment))
    modules = [(key, settings.kind.partition(":")[0]) for key, settings in components if settings.is_plugin]
    modules += [(key, module) for key, settings in components for module in settings.list_modules()]
    return modules + [
        (f"task_per_agent.{agent}", item.partition(":")[0])
        for agent, overrides in experiment.task_per_agent.items()
        for value in overrides.values()
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, str) and ":" in item
    ]


def read_bandwidth_traces(plan: Plan) -> dict[str, Sequence[int]]:
    """Read each trace file of the `network` section once, and return the traces by file name. May raise BadSetting."""
    traces: dict[str, Sequence[int]] = {}
    for key, name in plan.experiment.network.files().items():
        with prefix_error_key(f"network.{key}"):
            traces[name] = traces.get(name) or read_trace(plan.base_directory / Path(name).expanduser())
    return traces


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
