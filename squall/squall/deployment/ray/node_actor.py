"""The Ray actor that reserves a port on a cluster machine and runs one node there as a subprocess."""

import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray

from squall.deployment import staging
from squall.deployment.ray import file_transfer
from squall_runtime.launchers.local_processes import launch_processes

_CONNECT_TIMEOUT_SECONDS = 5


class NodeLocation(NamedTuple):
    root: Path
    """The staging root on that machine, with the inputs and this node's certificate and private files."""
    host: str
    port: int

    @property
    def inputs_directory(self) -> Path:
        return self.root / staging.INPUTS

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


class NodeActor:
    """Runs at most one process at a time, identified by a `launch_id` that the caller chooses.

    An actor that Ray has restarted has lost its state. It ignores `start` until `prepare` is called again.
    """

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._location: NodeLocation | None = None
        self._processes: dict[str, Any] = {}

    def prepare(self, bundle: file_transfer.FileBundle) -> NodeLocation:
        """Unpack `bundle` and reserve a port on the first call, and return the location."""
        if self._location is None:
            root = self._resources.enter_context(file_transfer.unpack_bundle(bundle))
            self._port_reservation = socket.create_server((ray.util.get_node_ip_address(), 0))
            self._location = NodeLocation(root, *self._port_reservation.getsockname())
        return self._location

    def can_connect(self, host: str, port: int) -> bool:
        with suppress(OSError), socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS):
            return True
        return False

    def start(self, launch_id: str, arguments: list[str]) -> None:
        """Kill the previous process, if any, and start Python with `arguments`."""
        if self._location is not None:
            for process in self._processes.values():
                process.kill()
                process.wait()
            self._port_reservation.close()
            launcher = launch_processes(
                {launch_id: arguments}, output=subprocess.PIPE, working_directory=self._location.inputs_directory
            )
            start_process = self._resources.enter_context(launcher)
            self._processes = {launch_id: start_process(launch_id)}

    def read_output(self, launch_id: str) -> str | int | None:
        """Wait for the process's next output line, or its exit code. Return None if `launch_id` is unknown."""
        if (process := self._processes.get(launch_id)) is None:
            return None
        return process.stdout.readline().decode(errors="replace") or process.wait()

    def send_signal(self, launch_id: str, signal_number: int) -> None:
        if (process := self._processes.get(launch_id)) is not None:
            process.send_signal(signal_number)
