"""The launcher for `--on docker`, which runs each node in a container."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from squall.deployment import staging
from squall.deployment.launcher import Launcher, build_wait_arguments
from squall.planning.plan import Plan
from squall.run_directory import RUN_FILES
from squall_core.node.names import MONITOR
from squall_runtime.launchers.supervisor import StartNode

if TYPE_CHECKING:
    from docker import DockerClient


def create_docker_launcher(plan: Plan) -> Launcher:
    """Return the launcher. The image is built here, so that a failed build leaves no run directory."""
    from squall_runtime.launchers import docker_containers

    wait_arguments, client = build_wait_arguments(plan), docker_containers.connect_docker()
    staging.collect_portable_files(plan)  # Report a missing file before building the image.
    image, (uid, gid) = ensure_image(plan, client), staging.get_container_user()

    def build_spec(node: str, staging_root: Path, run_directory: Path) -> docker_containers.ContainerSpec:
        directories = (Path(staging.INPUTS), Path(staging.CERTS, node))
        read_only = {str(staging.CONTAINER_ROOT / directory): staging_root / directory for directory in directories}
        writable = {str(staging.CONTAINER_ROOT / "run"): run_directory} if node == MONITOR else {}
        return docker_containers.ContainerSpec(
            [*staging.build_container_arguments(plan, node), *wait_arguments, *(f"--out={path}" for path in writable)],
            str(staging.CONTAINER_ROOT / staging.INPUTS),
            read_only,
            writable,
        )

    @contextmanager
    def launch(run_directory: Path) -> Iterator[StartNode]:
        with tempfile.TemporaryDirectory(prefix="squall-") as root, _grant_container_access(run_directory, uid, gid):
            staging.stage_inputs(plan, Path(root), portable=True)
            for directory in Path(root).iterdir():
                staging.chown_recursive(directory, uid, gid)
            specs = {node: build_spec(node, Path(root), run_directory) for node in plan.topology.nodes}
            with docker_containers.launch_containers(client, image, f"{uid}:{gid}", specs) as start_node:
                yield start_node

    return launch


def ensure_image(plan: Plan, client: "DockerClient") -> str:
    """Build the image unless it is up to date, and return its name. User code is mounted, so it causes no rebuild."""
    from squall_runtime.launchers import docker_images

    build_context = docker_images.write_build_context(plan.extras, plan.experiment.requirements)
    base_image = plan.experiment.image or docker_images.select_base_image(client, plan.extras)
    image = docker_images.format_image_name(build_context, base_image)
    if not docker_images.is_image_current(client, image, base_image):
        print(f"Building the image {image}. Later runs reuse it.", file=sys.stderr)
        docker_images.build_image(client, build_context, base_image)
    return image


@contextmanager
def _grant_container_access(run_directory: Path, uid: int, gid: int) -> Iterator[None]:
    """Let the container user write to `run_directory`, and restore its ownership and mode on exit.

    This is needed only under root, since any other user's containers run as that user.
    """
    if uid == os.getuid():
        yield
        return
    original = run_directory.stat()
    staging.grant_group_access(run_directory, gid)
    _chown_run_files(run_directory, uid, gid)
    try:
        yield
    finally:
        os.chown(run_directory, -1, original.st_gid)
        run_directory.chmod(original.st_mode)
        _chown_run_files(run_directory, original.st_uid, original.st_gid)


def _chown_run_files(run_directory: Path, uid: int, gid: int) -> None:
    for name in RUN_FILES:
        if (run_directory / name).exists():
            staging.chown_recursive(run_directory / name, uid, gid)
