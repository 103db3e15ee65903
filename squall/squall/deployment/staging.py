"""Prepares the command line, input files, certificates and file permissions of launched nodes.

A staging root has this layout:

    inputs/        The experiment, user code and shared input files, which all nodes can read.
    certs/NODE/    The key, certificate and private data files of one node.
"""

import copy
import math
import os
import posixpath
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from squall.config.dotted_keys import set_dotted_key
from squall.config.yaml_io import to_yaml
from squall.planning.inputs import list_input_files, list_private_files
from squall.planning.loader import convert_setting_errors
from squall.planning.plan import Plan
from squall.planning.stored_settings import dump_settings
from squall.plugins.data_files import find_kwargs_files, list_user_files
from squall.run_directory import EXPERIMENT_FILE
from squall_core.config.text_files import require_file
from squall_core.errors import BadSetting
from squall_core.node.names import MONITOR

INPUTS, CERTS = "inputs", "certs"
ORIGINAL_FILE = "original.yaml"
"""The experiment with the user's paths instead of the staged ones. The monitor stores it in the run directory."""
RUN_LINK, RUNS = "run", "runs"
"""In inputs/ under Compose: the symlink to this run's directory, and the mount point of its parent."""
_RESERVED_NAMES = (EXPERIMENT_FILE, ORIGINAL_FILE, RUN_LINK, RUNS)
CONTAINER_ROOT = Path("/squall")
_CONTAINER_PORT = 7400
_NON_ROOT_USER = (1000, 1000)


def build_node_arguments(
    plan: Plan, node: str, root: Path, addresses: Mapping[str, str], listen_address: str
) -> list[str]:
    """Return the `squall` arguments that run `node` from the staging `root`. `addresses` are by node name."""
    role, _, index = node.partition("-")
    return [
        role,
        *(["--id", index] if index else []),
        str(root / INPUTS / EXPERIMENT_FILE),
        *["--certs", str(root / CERTS)],
        *(["--listen", listen_address] if plan.topology.list_clients(node) else []),
        *(["--resume"] if node == MONITOR else []),
        *(f"--peer={peer}={addresses[peer]}" for peer in plan.topology.list_servers(node)),
    ]


def build_container_arguments(plan: Plan, node: str) -> list[str]:
    """Return the `squall` arguments that run `node` in a container. Each peer's hostname is its node name."""
    from squall_runtime.launchers.docker_containers import HEARTBEAT_FILE

    addresses = {peer: f"{peer}:{_CONTAINER_PORT}" for peer in plan.topology.list_servers(node)}
    arguments = build_node_arguments(plan, node, CONTAINER_ROOT, addresses, f"0.0.0.0:{_CONTAINER_PORT}")
    monitor_arguments = ["--original", str(CONTAINER_ROOT / INPUTS / ORIGINAL_FILE)] if node == MONITOR else []
    return [*arguments, *monitor_arguments, "--heartbeat", HEARTBEAT_FILE]


def stage_inputs(plan: Plan, root: Path, *, portable: bool) -> None:
    """Write the experiment and new certificates under `root`. If `portable`, also copy the user's files."""
    from squall_runtime.rpc.certificates import write_certificates

    files = collect_portable_files(plan) if portable else _serialize_experiment(dump_settings(plan))
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (root / name).write_bytes(content)
        else:
            shutil.copyfile(content, root / name)
    write_certificates(plan.topology.nodes, root / CERTS)


def collect_portable_files(plan: Plan) -> dict[str, Path | bytes]:
    """Return the source path or the content of each file to stage, by its path relative to the staging root.

    Paths in the staged experiment are rewritten relative to inputs/, the nodes' working directory.
    """
    settings = copy.deepcopy(original := dump_settings(plan))
    files: dict[str, Path | bytes] = {f"{INPUTS}/{ORIGINAL_FILE}": to_yaml(original).encode()}
    settings.pop("folder", None)
    with convert_setting_errors(plan.experiment.name):
        for user_path in list_user_files(plan):
            if (name := user_path.relative_to(plan.base_directory).parts[0]) in _RESERVED_NAMES:
                raise BadSetting("data", f"the name '{name}' is reserved in containers. Rename {user_path}.")
            for path in _list_files_recursively(user_path):
                files[f"{INPUTS}/{path.relative_to(plan.base_directory).as_posix()}"] = path
    for key, path in (list_input_files(plan) | find_kwargs_files(plan, settings)).items():
        staged_path = _choose_staged_path(key, path, plan.base_directory)
        set_dotted_key(settings, key, staged_path)
        files[posixpath.normpath(f"{INPUTS}/{staged_path}")] = path
    for node, (key, path) in list_private_files(plan).items():
        set_dotted_key(settings, key, f"../{CERTS}/{node}/data/{path.name}")
        with convert_setting_errors(f"{plan.experiment.name}: {key}"):
            require_file(path, math.inf)
        files[f"{CERTS}/{node}/data/{path.name}"] = path
    return files | _serialize_experiment(settings | {"data": []})


def _choose_staged_path(dotted_key: str, path: Path, base_directory: Path) -> str:
    """Return where to stage the file `path` that the setting `dotted_key` names, relative to inputs/."""
    section, subkey, *_ = dotted_key.split(".")
    if section == "task_per_agent":  # No other node can read this agent's certificate directory.
        return f"../{CERTS}/{subkey}/data/{dotted_key}/{path.name}"
    # A `kwargs` value stays unchanged if possible, since it may be a string that only happens to match a file name.
    parts = Path(os.path.relpath(path, base_directory)).parts
    keeps_path = subkey == "kwargs" and parts[0] not in ("..", *_RESERVED_NAMES)
    return "/".join(parts) if keeps_path else f"{dotted_key}/{path.name}"


def _list_files_recursively(root: Path) -> list[Path]:
    """Return `root` if it is a file, or else the files below it. Follow symlinks, and skip bytecode caches."""
    descendants = (Path(parent, name) for parent, _, names in os.walk(root, followlinks=True) for name in names)
    return [path for path in (root, *sorted(descendants)) if path.is_file() and "__pycache__" not in path.parts]


def _serialize_experiment(settings: Mapping[str, Any]) -> dict[str, Path | bytes]:
    """Return the staged experiment file by its path. `hosts` is cleared, because the launcher assigns addresses."""
    return {f"{INPUTS}/{EXPERIMENT_FILE}": to_yaml({**settings, "hosts": {}}).encode()}


def get_container_user() -> tuple[int, int]:
    """Return the UID and GID for containers: those of the current user, unless that is root."""
    return (os.getuid(), os.getgid()) if os.getuid() else _NON_ROOT_USER


def chown_recursive(root: Path, uid: int, gid: int) -> None:
    for path in (root, *root.rglob("*")):
        os.chown(path, uid, gid, follow_symlinks=False)


def grant_group_access(directory: Path, gid: int) -> None:
    """Make `directory` writable by the group `gid`, without changing its owner."""
    os.chown(directory, -1, gid)
    directory.chmod(directory.stat().st_mode | stat.S_IRWXG)
