import gc
import os
import subprocess
import uuid

import pytest
from hypothesis import settings

from commands import SQUALL_COMMAND, list_compose_commands

settings.register_profile("squall", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("squall")


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, which would otherwise scan them in every simulation."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start_command():
    """A function that starts a `squall` command in the background. Teardown kills the processes that still run."""
    processes = []

    def start_command(*arguments):
        command = [*SQUALL_COMMAND, *map(str, arguments)]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start_command
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def docker_client():
    """A Docker client. Without a Docker engine the test is skipped, or fails if `CI` is set."""
    from squall_core.errors import BadInput
    from squall_runtime.launchers.docker_containers import connect_docker

    try:
        return connect_docker()
    except BadInput as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture
def compose(docker_client):
    """A function that runs Compose in the working directory, under a unique project that teardown removes."""
    project, compose_commands = f"squall-test-{uuid.uuid4().hex[:8]}", list_compose_commands()

    def run_compose(*arguments, command_index=0, **variables):
        """Return the stdout of `list_compose_commands()[command_index]`, with additional environment `variables`."""
        command = [*compose_commands[command_index], "--project-name", project, *arguments]
        process = subprocess.run(command, capture_output=True, text=True, timeout=800, env=os.environ | variables)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    run_compose.inspect_containers = lambda: {
        container.labels["com.docker.compose.service"]: container.attrs
        for container in docker_client.containers.list(
            all=True, filters={"label": f"com.docker.compose.project={project}"}
        )
    }
    yield run_compose
    run_compose("--profile", "live", "down", "--volumes")
