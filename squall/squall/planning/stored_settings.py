"""Serializes a plan's settings: in full for experiment.yaml, and as a fingerprint for comparison."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from squall.config.dotted_keys import flatten_mapping, set_dotted_key
from squall.config.experiment import DEPLOYMENT_KEYS
from squall.planning.inputs import hash_file, list_input_files, list_private_files
from squall.planning.plan import Plan
from squall_core.config.migrations import to_format_1_experiment
from squall_core.errors import BadInput


def dump_settings(plan: Plan) -> dict[str, Any]:
    """Return the resolved settings as an experiment that loads from any directory on this machine."""
    tree = plan.experiment.model_dump(mode="json", exclude={"folder"})
    tree["task_per_agent"] = plan.experiment.task_per_agent
    for name in ("task", "learner"):
        if "kwargs" in tree[name]:
            # Keep the original dict, because JSON would convert numeric keys to strings.
            tree[name]["kwargs"] = getattr(plan.experiment, name).kwargs
    has_inputs = tree["data"] or tree["task_per_agent"] or list_input_files(plan) or list_private_files(plan)
    return tree | {"folder": str(plan.base_directory)} if has_inputs or plan.user_modules else tree


def compute_fingerprint(
    plan: Plan, compute_digest: Callable[[Path], str] = hash_file, *, for_storage: bool = False
) -> dict[str, str]:
    """Return the settings that must be equal on all nodes, as JSON values by dotted key.

    The path of an input file is replaced with a hash of its content. With `for_storage`, the keys are those of
    format 1, so that the fingerprints in existing sweep and state directories still match.
    """
    tree = plan.experiment.model_dump(mode="json", exclude={"name", "folder", *DEPLOYMENT_KEYS})
    if for_storage:
        tree = to_format_1_experiment(tree)
    for key, path in list_input_files(plan).items():
        if not os.access(path, os.R_OK):
            raise BadInput(f"{path}: {key}: cannot read the file. Copy it to this path on every node.")
        set_dotted_key(tree, key, f"a file with SHA-256 {compute_digest(path)[:16]}")
    return {key: json.dumps(value, sort_keys=True) for key, value in flatten_mapping(tree)}
