"""Supervises the node processes of a run under any launcher: injects crashes and pauses, restarts and stops them."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from squall_core.faults import NodeDowntime
from squall_core.node.names import MONITOR, SERVICES

_POLL_INTERVAL_SECONDS = 0.05
_TERMINATE_TIMEOUT_SECONDS = 9.0
_MAX_RESTARTS = 5
EXIT_FINISHED, EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 0, 1, 2, 130


class ProcessHandle(Protocol):
    """A process or a container. `poll`, `terminate` and `kill` behave as in `subprocess.Popen`."""

    def poll(self) -> int | None: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def pause(self) -> None: ...

    def unpause(self) -> None: ...


StartNode = Callable[[str], ProcessHandle]
"""Starts the node with the given name."""


class RunStatus(NamedTuple):
    """The state of the run, as the launching process observes it."""

    is_interrupted: bool
    clock_seconds: float | None
    """None until the run has started."""


class Supervisor:
    """Restarts a service (server, proxy, world or monitor) that dies. A dead agent is left out, and the run continues.

    A node that exits with an error of its own, or dies before the run has started, ends the run.
    """

    def __init__(self, start_node: StartNode, downtimes: Iterable[NodeDowntime]) -> None:
        self._start_node, self._scheduled_downtimes = start_node, sorted(downtimes)
        self._processes: dict[str, ProcessHandle] = {}
        self._active_downtimes: dict[str, NodeDowntime] = {}
        self._restart_counts: Counter[str] = Counter()
        self.exit_cause: tuple[str, int] | None = None
        """The name and exit code of the node that ended the run. None if the user interrupted it."""

    def run(self, nodes: Sequence[str], poll_status: Callable[[], RunStatus]) -> None:
        """Start `nodes`, and return when all have exited. `poll_status` is called periodically, and after the end."""
        with ThreadPoolExecutor(4) as pool:
            self._processes = dict(zip(nodes, pool.map(self._start_node, nodes), strict=True))
        while self.exit_cause is None and not (status := poll_status()).is_interrupted:
            if status.clock_seconds is not None:
                self._inject_faults(status.clock_seconds)
            for node, process in list(self._processes.items()):
                if (exit_code := process.poll()) is not None:
                    self._on_exit(node, exit_code, has_run_started=status.clock_seconds is not None)
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._stop_processes()
        poll_status()

    def _inject_faults(self, clock_seconds: float) -> None:
        """End and start the downtimes that are due. A killed node restarts only after its exit has been observed."""
        for node, downtime in list(self._active_downtimes.items()):
            if downtime.end <= clock_seconds and not (downtime.is_crash and node in self._processes):
                del self._active_downtimes[node]
                if downtime.is_crash:
                    self._processes[node] = self._start_node(node)
                elif node in self._processes:
                    self._processes[node].unpause()
        for downtime in list(self._scheduled_downtimes):
            if downtime.start <= clock_seconds and downtime.node not in self._active_downtimes:
                self._scheduled_downtimes.remove(downtime)
                self._start_downtime(downtime)

    def _start_downtime(self, downtime: NodeDowntime) -> None:
        if (process := self._processes.get(downtime.node)) is not None:
            self._active_downtimes[downtime.node] = downtime
            process.kill() if downtime.is_crash else process.pause()
            if downtime.node == MONITOR and downtime.end == math.inf:
                self.exit_cause = MONITOR, -signal.SIGKILL

    def _on_exit(self, node: str, exit_code: int, has_run_started: bool) -> None:
        del self._processes[node]
        has_monitor_ended = node == MONITOR and exit_code in (EXIT_FINISHED, EXIT_INTERRUPTED)
        if exit_code == EXIT_FINISHED and node != MONITOR:
            self._active_downtimes.pop(node, None)
        elif has_monitor_ended or exit_code in (EXIT_FAILED, EXIT_BAD_INPUT) or not has_run_started:
            self.exit_cause = self.exit_cause or (node, exit_code)
        elif node in SERVICES and node not in self._active_downtimes:
            self._restart_counts[node] += 1
            if self._restart_counts[node] > _MAX_RESTARTS:
                self.exit_cause = self.exit_cause or (node, exit_code)
            else:
                self._processes[node] = self._start_node(node)

    def _stop_processes(self) -> None:
        """Terminate all processes, and kill those that are still running after the timeout."""
        # The monitor is terminated first, so that it does not record the other nodes as lost.
        for node, process in sorted(self._processes.items(), key=lambda item: item[0] != MONITOR):
            if node in self._active_downtimes:
                process.unpause()
            process.terminate()
        kill_at = time.monotonic() + _TERMINATE_TIMEOUT_SECONDS
        while running := [process for process in self._processes.values() if process.poll() is None]:
            if time.monotonic() > kill_at:
                for process in running:
                    process.kill()
            time.sleep(_POLL_INTERVAL_SECONDS)
