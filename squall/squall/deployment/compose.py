"""Generates Docker Compose files, and implements the `setup` service that prepares each `docker compose up`."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from squall.config.example_registry import list_example_paths
from squall.deployment import staging
from squall.planning.inputs import list_input_files, list_private_files
from squall.planning.loader import convert_setting_errors, find_experiment_file, load_plan
from squall.planning.plan import Plan
from squall.planning.stored_settings import dump_settings
from squall.plugins.data_files import find_kwargs_files, list_user_files
from squall.run_directory import CHECKPOINT_DIRECTORY
from squall.run_directory.allocation import reserve_directory
from squall_core.errors import BadInput
from squall_core.node.names import MONITOR, PROXY
from squall_runtime.launchers import docker_containers, docker_images

# Paths inside the containers.
_PROJECT_PATH, _RUNS_PATH = Path("/squall/project"), Path("/squall/runs")
_INPUTS_PATH, _CERTS_PATH = staging.CONTAINER_ROOT / staging.INPUTS, staging.CONTAINER_ROOT / staging.CERTS
_RUN_LINK_PATH = _INPUTS_PATH / staging.RUN_LINK


def render_compose_file(experiment: str, overrides: Sequence[str]) -> str:
    """Return a Compose file that builds the installed version of squall and bind-mounts the user's files."""
    plan, experiment_path = load_plan(experiment, overrides), find_experiment_file(experiment).absolute()
    _reject_downtimes(plan, experiment)
    base_image = docker_images.PUBLIC_BASE_IMAGE
    with suppress(BadInput):  # Without a Docker engine, there is no locally built base image to prefer.
        base_image = docker_images.select_base_image(docker_containers.connect_docker(), plan.extras)
    base_image = plan.experiment.image or base_image
    build_context = docker_images.write_build_context(plan.extras, plan.experiment.requirements)
    uid, gid = staging.get_container_user()
    with convert_setting_errors(experiment):
        needs_base_directory = bool(list_user_files(plan) or plan.experiment.requirements)
    is_bundled = experiment_path in list_example_paths().values()
    mounted_paths = [
        *([] if is_bundled else [experiment_path]),
        *list_input_files(plan).values(),
        *(path for _, path in list_private_files(plan).values()),
        *find_kwargs_files(plan, dump_settings(plan)).values(),
        *([plan.base_directory] if needs_base_directory else []),
    ]
    return _render_template(
        [plan],
        image=docker_images.format_image_name(build_context, base_image),
        build_context=_quote_value(build_context),
        base_image=base_image,
        has_custom_base=bool(plan.experiment.image),
        user=f"{uid}:{gid}",
        experiment_arguments=map(_quote_value, [experiment_path.stem if is_bundled else experiment_path, *overrides]),
        bind_mounts=[(_quote_value(path.resolve()), _quote_value(os.path.normpath(path))) for path in mounted_paths],
    )


def render_repository_compose_file() -> str:
    """Return the checked-in docker-compose.yml, which builds from the repository and runs the example $EXPERIMENT."""
    return _render_template(
        [load_plan("microgrid"), load_plan("ota"), load_plan("a3c")],
        image='"squall:checkout-${EXPERIMENT:-light}"',
        build_context=".",
        base_image=docker_images.PUBLIC_BASE_IMAGE,
        is_repository_file=True,
        user="1000:1000",
        experiment_arguments=['"${EXPERIMENT:-microgrid}"'],
        bind_mounts=[],
    )


def prepare_compose_run(experiment: str, overrides: Sequence[str], user: str) -> None:
    """Create the run directory, stage the inputs and certificates, and make them accessible to `user` (UID:GID).

    This runs as root in the `setup` service, which mounts every node's volume.
    """
    plan = load_plan(experiment, overrides)
    _reject_downtimes(plan, experiment)
    # Unused services exit at once. An unused proxy is an error, because the other commands would route through it.
    services = {directory.name for directory in _CERTS_PATH.iterdir()}
    if not services >= set(plan.topology.nodes) or (PROXY in services) != plan.topology.has_proxy:
        raise BadInput(
            f"{experiment}: its nodes do not match the services of this Compose file. "
            "Generate a file for it with `squall compose`."
        )
    if not all(part.isdecimal() for part in user.partition(":")[::2]):
        raise BadInput(f"SQUALL_USER: expected a numeric UID:GID, such as 1000:1000; got '{user}'.")
    uid, gid = map(int, user.split(":"))
    for stale in (*_INPUTS_PATH.iterdir(), *_CERTS_PATH.glob("*/*")):
        shutil.rmtree(stale) if stale.is_dir() and not stale.is_symlink() else stale.unlink()
    staging.stage_inputs(plan, staging.CONTAINER_ROOT, portable=True)
    project_stat, run_directory = _PROJECT_PATH.stat(), reserve_directory(None, plan.experiment.name, _RUNS_PATH)
    if _RUNS_PATH.stat().st_uid == 0:  # Docker creates a missing bind mount source as root.
        os.chown(_RUNS_PATH, project_stat.st_uid, project_stat.st_gid)
    # The project's owner owns both directories, and so can move or delete the files that the containers write.
    (run_directory / CHECKPOINT_DIRECTORY).mkdir()
    staging.chown_recursive(run_directory, project_stat.st_uid, project_stat.st_gid)
    for directory in (run_directory, run_directory / CHECKPOINT_DIRECTORY) if project_stat.st_uid != uid else ():
        staging.grant_group_access(directory, gid)
    (_INPUTS_PATH / staging.RUNS).mkdir()  # The mount point of ./runs in the monitor's container.
    _RUN_LINK_PATH.symlink_to(Path(staging.RUNS, run_directory.name))
    for volume in (_INPUTS_PATH, *_CERTS_PATH.iterdir()):
        staging.chown_recursive(volume, uid, gid)


def _reject_downtimes(plan: Plan, experiment: str) -> None:
    if plan.downtimes:
        raise BadInput(f"{experiment}: faults: Compose cannot crash or pause a node. Use `squall run --on docker`.")


def _render_template(plans: Sequence[Plan], **variables: Any) -> str:
    """Render a service for each node of `plans`. A node's command comes from the first plan that has it."""
    commands: dict[str, list[str]] = {}
    for plan in plans:
        commands |= {
            node: [*staging.build_container_arguments(plan, node), "--optional-node"]
            for node in plan.topology.nodes
            if node not in commands
        }
    commands[MONITOR].append(f"--out={_RUN_LINK_PATH}")
    template = Path(__file__).with_name("compose.yaml.jinja").read_text()
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        commands={node: json.dumps(command) for node, command in commands.items()},
        health_test=json.dumps(docker_containers.HEALTH_TEST),
        health_seconds=docker_containers.HEALTH_INTERVAL_SECONDS,
        project=_PROJECT_PATH,
        runs=_RUNS_PATH,
        inputs=_INPUTS_PATH,
        certs=_CERTS_PATH,
        **variables,
    )


def _quote_value(value: object) -> str:
    """Return `value` as a quoted YAML string, escaped against Compose's variable interpolation."""
    return json.dumps(str(value), ensure_ascii=False).replace("$", "$$")
