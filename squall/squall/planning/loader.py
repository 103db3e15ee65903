"""Loads an experiment from a file, a bundled example or a dict, applies overrides, and returns a validated plan."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from squall.config.example_registry import list_example_paths
from squall.config.experiment import Experiment
from squall.config.hosts import require_agents_exist
from squall.config.overrides import apply_override, is_base_directory_override
from squall.config.registry import LEARNERS
from squall.config.serialization import to_plain_data
from squall.config.yaml_io import load_yaml
from squall.planning.inputs import list_private_files, read_bandwidth_traces
from squall.planning.plan import Plan
from squall.planning.plugin_validation import validate_plugins
from squall.planning.resolution import resolve_plan
from squall.planning.schema_negotiation import negotiate_locally
from squall.planning.task_overrides import validate_task_overrides
from squall.plugins.data_files import list_user_files
from squall.plugins.module_discovery import make_importable
from squall.plugins.requirements import expand_requirements
from squall_core.config.plugins import wrap_plugin_errors
from squall_core.config.settings import normalize_choice
from squall_core.errors import BadInput, BadSetting, format_suggestion, prefix_error_key
from squall_core.interfaces.learner import LearnerSettings
from squall_core.interfaces.task_protocols import NegotiatesSchema

ExperimentSource = str | PathLike[str] | Mapping[str, Any]


def load_plan(source: ExperimentSource, overrides: Iterable[str] = (), *, check_data: bool = True) -> Plan:
    """Load and validate an experiment. May raise BadInput.

    Args:
        source: The path of a YAML file, the name of a bundled example, or a dict of settings.
        overrides: `key=value` strings with dotted keys.
        check_data: Whether to also read the input files and build each plugin once.
    """
    if isinstance(source, Mapping):
        label, base_directory, name, raw_settings = "the experiment", Path.cwd(), "experiment", source
    else:
        path = find_experiment_file(str(source))
        label, name, raw_settings = str(source), path.stem, load_yaml(path)
        # The overrides of a bundled example refer to files and modules in the working directory.
        base_directory = path.parent.absolute() if Path(source).expanduser().is_file() else Path.cwd()
    with convert_setting_errors(label):
        tree, overrides = {"name": name} | to_plain_data(raw_settings), list(overrides)
        # The base directory is resolved first, because applying another override may import a plugin from it.
        for override in filter(is_base_directory_override, overrides):
            apply_override(tree, override)
        make_importable(base_directory := base_directory / str(tree.get("folder") or ""))
        for override in itertools.filterfalse(is_base_directory_override, overrides):
            apply_override(tree, override)
        with expand_requirements(tree, base_directory):
            plan = resolve_plan(Experiment.validate_section("", tree), base_directory)
            if check_data:
                plan = check_inputs(plan)
                validate_task_overrides(plan)
                list_user_files(plan)  # Validates `data`.
                require_agents_exist(plan.experiment.hosts, len(plan.topology.agents), "hosts")
    return plan


def check_inputs(plan: Plan) -> Plan:
    """Read the input files and build each plugin once. May raise BadSetting.

    The returned plan has its dataset schema, unless the data is in files that only their agents may open.
    """
    with prefix_error_key("task"), wrap_plugin_errors(plan.experiment.task.kind, "`check`"):
        plan.task.check()
    read_bandwidth_traces(plan)
    if not isinstance(plan.task, NegotiatesSchema):
        validate_plugins(plan)
    return plan if list_private_files(plan) else negotiate_locally(plan)


def read_learner(path: Path) -> LearnerSettings:
    """Read the `learner` section of the stored experiment at `path`, without opening its task."""
    tree = load_yaml(path)
    make_importable(path.parent.absolute() / tree.get("folder", ""))
    with convert_setting_errors(str(path)), prefix_error_key("learner"):
        return LearnerSettings.parse(tree["learner"], LEARNERS)


@contextmanager
def convert_setting_errors(label: str) -> Iterator[None]:
    """Re-raise a BadSetting as a BadInput with the message "LABEL: KEY: MESSAGE"."""
    try:
        yield
    except BadSetting as error:
        raise BadInput(": ".join(filter(None, (label, error.key, str(error))))) from error.__cause__


def find_experiment_file(source: str) -> Path:
    """Return the file at `source`, or else the bundled example of that name. May raise BadInput."""
    path, examples = Path(source).expanduser(), list_example_paths()
    if path.is_file():
        return path
    if normalize_choice(source) in examples:
        return examples[normalize_choice(source)]
    if path.is_dir():
        raise BadInput(f"{source}: expected an experiment file, got a directory. Pass the YAML file in it.")
    raise BadInput(f"{source}: no such file or bundled example. {format_suggestion(path.stem, examples)}")
