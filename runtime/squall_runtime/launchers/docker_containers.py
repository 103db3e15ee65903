"""The `docker` launcher: one container for each node, on an internal network with no external access."""

import itertools
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
import docker.errors
from docker.types import Mount
from docker.utils.socket import frames_iter

from squall_core.errors import BadInput
from squall_runtime.launchers.supervisor import ProcessHandle, StartNode

HEARTBEAT_FILE = "/tmp/heartbeat"
# A shell command, because starting Python for every check would use more CPU than a small agent does.
HEALTH_TEST = ["CMD-SHELL", f"find {HEARTBEAT_FILE} -newermt '-20 seconds' | grep -q ."]
HEALTH_INTERVAL_SECONDS = 10
_RUN_LABEL = "org.squall.run"


@dataclass(frozen=True)
class ContainerSpec:
    arguments: Sequence[str]
    working_directory: str
    read_only_mounts: Mapping[str, Path]
    """Host directories, by their path in the container."""
    writable_mounts: Mapping[str, Path]


def connect_docker() -> docker.DockerClient:
    try:
        return docker.from_env(max_pool_size=1024, timeout=600)
    except docker.errors.DockerException as error:
        raise BadInput(f"cannot connect to a Docker engine ({error}). Start one, or use --on local.") from None


@contextmanager
def launch_containers(
    client: docker.DockerClient, image: str, user: str, specs: Mapping[str, ContainerSpec]
) -> Iterator[StartNode]:
    """Yield a function that starts the container of a node in `specs`. Remove the containers and network on exit.

    A container's host name on the network is its node's name. Its stdin closes if this process dies.
    """
    run_name, container_indices = f"squall-{secrets.token_hex(4)}", itertools.count()
    with suppress(docker.errors.APIError):  # A launcher that was killed leaves its empty network behind.
        client.networks.prune({"label": _RUN_LABEL, "until": "10m"})
    with ExitStack() as stack:
        stack.callback(client.networks.create(run_name, internal=True, labels={_RUN_LABEL: run_name}).remove)

        def start_node(node: str) -> ProcessHandle:
            container = _Container(
                client.api,
                _create_container(client.api, run_name, node, next(container_indices), image, user, specs[node]),
            )
            stack.callback(container.remove)
            container.start()
            return container

        yield start_node


def _create_container(
    api: docker.APIClient, run_name: str, node: str, index: int, image: str, user: str, spec: ContainerSpec
) -> str:
    """Return the ID of a new unprivileged container. `index` keeps the name of a restarted node's container unique."""
    host_config = api.create_host_config(
        auto_remove=True,
        cap_drop=["ALL"],
        init=True,
        mounts=[
            Mount(target, str(source.absolute()), "bind", read_only=is_read_only)
            for mounts, is_read_only in ((spec.read_only_mounts, True), (spec.writable_mounts, False))
            for target, source in mounts.items()
        ],
        network_mode=run_name,
        read_only=True,
        security_opt=["no-new-privileges:true"],
        tmpfs={"/tmp": ""},
    )
    endpoints: Any = {run_name: api.create_endpoint_config(aliases=[node])}
    return api.create_container(
        image,
        list(spec.arguments),
        name=f"{run_name}-{index}-{node}",
        user=user,
        working_dir=spec.working_directory,
        # Without `detach`, this sets StdinOnce: stdin closes when the attached client disconnects.
        stdin_open=True,
        labels={_RUN_LABEL: run_name, "org.squall.node": node},
        healthcheck={"test": HEALTH_TEST, "interval": HEALTH_INTERVAL_SECONDS * 10**9},
        host_config=host_config,
        networking_config=api.create_networking_config(endpoints),
    )["Id"]


class _Container:
    """The ProcessHandle of a container. Signals ignore API errors, since the container can exit at any time."""

    def __init__(self, api: docker.APIClient, container_id: str) -> None:
        self._api, self._id = api, container_id
        self._exit_code: int | None = None
        self._wait_thread = threading.Thread(target=self._wait_for_exit, daemon=True)

    def start(self) -> None:
        self._socket = self._api.attach_socket(self._id, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
        threading.Thread(target=_forward_output, args=[self._socket], daemon=True).start()
        self._wait_thread.start()
        self._api.start(self._id)

    def poll(self) -> int | None:
        return self._exit_code

    def terminate(self) -> None:
        self._try_request(self._api.kill, signal="SIGTERM")

    def kill(self) -> None:
        self._try_request(self._api.kill, signal="SIGKILL")

    def pause(self) -> None:
        self._try_request(self._api.pause)

    def unpause(self) -> None:
        self._try_request(self._api.unpause)

    def remove(self) -> None:
        self._try_request(self._api.remove_container, force=True)
        if self._wait_thread.ident is not None:
            self._wait_thread.join()
            self._socket.close()

    def _try_request(self, api_method: Callable[..., Any], **options: Any) -> None:
        with suppress(docker.errors.APIError):
            api_method(self._id, **options)

    def _wait_for_exit(self) -> None:
        try:
            self._exit_code = self._api.wait(self._id, condition="removed")["StatusCode"]
        except OSError:  # The connection to the engine was lost.
            self._exit_code = 1


def _forward_output(socket: Any) -> None:
    """Copy a container's stdout and stderr to this process's stderr until `socket` closes."""
    with suppress(OSError, ValueError):
        for _, data in frames_iter(socket, tty=False):
            print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)
