"""Runs one experiment across a Ray cluster, with one actor per node.

The monitor, the node that writes the run directory, runs on the user's machine. Nodes communicate over gRPC; Ray
only schedules them.
"""

import math
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from squall.deployment import staging
from squall.deployment.ray import file_transfer
from squall.deployment.ray.node_actor import NodeActor, NodeLocation
from squall.planning.plan import Plan
from squall_core.errors import BadInput
from squall_core.node.names import MONITOR
from squall_runtime.launchers.local_processes import launch_processes
from squall_runtime.launchers.supervisor import ProcessHandle, StartNode

_MAX_ACTOR_RESTARTS = 5
_SCHEDULING_NOTICE_SECONDS = 15
_RESOURCE_UNITS_PER_CPU = 10_000
"""Ray's resolution for fractional resources."""


class RayLauncher:
    """Schedules the actors and tracks each node's location, which changes when a machine fails."""

    def __init__(self, plan: Plan, wait_arguments: list[str]) -> None:
        self._plan, self._wait_arguments = plan, wait_arguments
        self._staging_directory = tempfile.TemporaryDirectory(prefix="squall-")
        root, uploader = Path(self._staging_directory.name), file_transfer.FileUploader()
        staging.stage_inputs(plan, root, portable=True)
        self._bundles = {
            node: uploader.upload(file_transfer.list_files(root, staging.INPUTS, f"{staging.CERTS}/{node}"))
            for node in plan.topology.nodes
            if node != MONITOR
        }
        actor_class = ray.remote(NodeActor).options(
            num_cpus=_compute_cpus_per_actor(len(self._bundles)),
            scheduling_strategy="SPREAD",
            runtime_env=file_transfer.build_runtime_env(plan),
            max_restarts=_MAX_ACTOR_RESTARTS,
            max_task_retries=-1,
            max_concurrency=4,  # `send_signal` must run while `read_output` blocks.
        )
        self.actors: dict[str, Any] = {node: actor_class.remote() for node in self._bundles}
        self._locations = self._wait_for_actors()
        self._locations[MONITOR] = NodeLocation(root, *self._allocate_monitor_address())
        self._processes: dict[str, _RemoteProcess] = {}
        self._lock = threading.Lock()

    @contextmanager
    def launch(self, run_directory: Path) -> Iterator[StartNode]:
        monitor_arguments = [
            *self.build_arguments(MONITOR),
            f"--out={run_directory.absolute()}",
            f"--original={staging.ORIGINAL_FILE}",
        ]
        with (
            self._staging_directory,
            launch_processes(
                {MONITOR: monitor_arguments}, working_directory=self._locations[MONITOR].inputs_directory
            ) as start_locally,
        ):

            def start_node(node: str) -> ProcessHandle:
                if node == MONITOR:
                    return start_locally(node)
                with self._lock:
                    self._processes[node] = _RemoteProcess(self, node)
                    return self._processes[node]

            try:
                yield start_node
            finally:
                for process in self._processes.values():
                    process.kill()
                for actor in self.actors.values():
                    ray.kill(actor)

    def build_arguments(self, node: str) -> list[str]:
        """Return the Python arguments that run `node`, with the current addresses of its peers."""
        location = self._locations[node]
        addresses = {peer: self._locations[peer].address for peer in self._plan.topology.list_servers(node)}
        arguments = staging.build_node_arguments(self._plan, node, location.root, addresses, location.address)
        return ["-m", "squall", *arguments, *self._wait_arguments]

    def refresh_location(self, node: str) -> None:
        """Wait until the actor of `node` is scheduled. If it has moved, restart the nodes that connect to it."""
        location = ray.get(self._prepare_actor(node))
        with self._lock:
            if location != self._locations[node]:
                print(f"The actor of {node} was lost, and Ray has restarted it on {location.host}.", file=sys.stderr)
                self._locations[node] = location
                for client in self._processes.keys() & self._plan.topology.list_clients(node):
                    self._processes[client].restart()

    def _prepare_actor(self, node: str) -> Any:
        """Return an ObjectRef of the node's NodeLocation."""
        return self.actors[node].prepare.remote(self._bundles[node])

    def _wait_for_actors(self) -> dict[str, NodeLocation]:
        refs = list(map(self._prepare_actor, self.actors))
        if pending := ray.wait(refs, num_returns=len(refs), timeout=_SCHEDULING_NOTICE_SECONDS)[1]:
            print(f"Waiting for Ray to schedule {len(pending)} nodes. See `ray status`.", file=sys.stderr)
        try:
            return dict(zip(self.actors, ray.get(refs), strict=True))
        except RayError as error:
            raise BadInput(f"{self._plan.experiment.name}: {file_transfer.describe_ray_error(error)}") from None

    def _allocate_monitor_address(self) -> tuple[str, int]:
        """Return a free port on the interface that routes to the cluster, if every machine can connect to it."""
        actor_by_host = {location.host: self.actors[node] for node, location in self._locations.items()}
        with suppress(OSError):
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((next(iter(actor_by_host)), 1))  # On a UDP socket, this selects a route without sending.
                listener = socket.create_server((probe.getsockname()[0], 0))
            with listener:
                address = listener.getsockname()
                if all(ray.get([actor.can_connect.remote(*address) for actor in actor_by_host.values()])):
                    return address
        raise BadInput(
            "--on ray: the cluster's machines cannot connect to this machine, which runs the monitor. "
            "Allow them in its firewall, or start the run on one of them."
        )


def _compute_cpus_per_actor(actor_count: int) -> float:
    """Return at most 1 CPU, and at most half of the cluster in total, which leaves room to restart actors elsewhere."""
    cpus = max(ray.cluster_resources().get("CPU", 0), 1) / (2 * actor_count)
    return min(1, math.floor(cpus * _RESOURCE_UNITS_PER_CPU) / _RESOURCE_UNITS_PER_CPU)


class _RemoteProcess:
    """The ProcessHandle of a node on a Ray actor. A restart on another machine does not count as an exit."""

    def __init__(self, launcher: RayLauncher, node: str) -> None:
        self._launcher, self._node, self._actor = launcher, node, launcher.actors[node]
        self._launch_id = ""
        self._exit_code: int | None = None
        self._needs_restart = self._is_stopping = False
        threading.Thread(target=self._run_until_exit, daemon=True).start()

    def poll(self) -> int | None:
        return self._exit_code

    def terminate(self) -> None:
        self._is_stopping = True
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._is_stopping = True
        self._send_signal(signal.SIGKILL)
        self._exit_code = -signal.SIGKILL  # The machine may never respond.

    def pause(self) -> None:
        self._send_signal(signal.SIGSTOP)

    def unpause(self) -> None:
        self._send_signal(signal.SIGCONT)

    def restart(self) -> None:
        """Restart the node from its checkpoint, with the current addresses of its peers."""
        self._needs_restart = True
        self._send_signal(signal.SIGKILL)

    def _send_signal(self, signal_number: int) -> None:
        if self._exit_code is None:
            self._actor.send_signal.remote(self._launch_id, signal_number)

    def _run_until_exit(self) -> None:
        exit_code = None
        try:
            while exit_code is None and not self._is_stopping:
                exit_code = self._run_once()
        except RayError as error:
            if not self._is_stopping:
                print(f"{self._node}: {error}", file=sys.stderr)
        finally:
            self._exit_code = -signal.SIGKILL if exit_code is None else exit_code

    def _run_once(self) -> int | None:
        """Start the process and relay its output to stderr. Return its exit code, or None if it must restart."""
        self._launcher.refresh_location(self._node)
        self._launch_id, self._needs_restart = secrets.token_hex(4), False
        ray.get(self._actor.start.remote(self._launch_id, self._launcher.build_arguments(self._node)))
        if self._needs_restart or self._is_stopping:  # The signal may have arrived before the process existed.
            self._actor.send_signal.remote(self._launch_id, signal.SIGKILL)
        while isinstance(output := ray.get(self._actor.read_output.remote(self._launch_id)), str):
            print(output, end="", file=sys.stderr, flush=True)
        return None if self._needs_restart and output == -signal.SIGKILL else output
