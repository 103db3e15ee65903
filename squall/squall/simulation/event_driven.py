"""Runs a plan's nodes in the discrete-event simulator, with fault injection and checkpointing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from threadpoolctl import threadpool_limits

from squall.planning.node_factory import NodeFactory
from squall.planning.plan import Plan
from squall.run_directory.checkpoint_store import build_monitor_checkpoint, parse_optional_checkpoint
from squall_agent.node import Agent
from squall_core.errors import RunError
from squall_core.node.base import Finish, Node
from squall_core.node.names import MONITOR
from squall_protos.wire_pb2 import FAILED
from squall_runtime.simulator import Simulator
from squall_services.monitor.records import CheckpointRecord, MonitorRecord

_MIN_SAVE_INTERVAL_SECONDS, _MAX_SAVE_INTERVAL_SECONDS = 0.5, 15.0
_SAVE_INTERVAL_FRACTION, _TARGET_SAVE_OVERHEAD = 0.25, 0.05


class Simulation:
    """One simulated run.

    A crashed node restarts from a checkpoint taken in virtual time, so runs with faults are reproducible.

    Args:
        plan: The resolved experiment.
        on_record: Receives the output of the monitor node: metrics, log lines, checkpoints and the final result.
        checkpoints: Each node's checkpoint by node name, to resume a run.
    """

    def __init__(
        self, plan: Plan, on_record: Callable[[MonitorRecord], None], checkpoints: Mapping[str, bytes] | None = None
    ) -> None:
        self._plan, self._on_record = plan, on_record
        self._factory = NodeFactory(plan, sends_checkpoints=bool(plan.downtimes))
        self._checkpoints: dict[str, bytes | memoryview] = dict(checkpoints or {})
        clock_seconds = build_monitor_checkpoint(plan.topology.nodes, self._get_checkpoint).clock_seconds
        nodes = map(self._restart_node if checkpoints else self._factory.build, plan.topology.nodes)
        self.simulator = Simulator(nodes, plan.topology.router, self._handle_record, clock_seconds)
        self.simulator.schedule_downtimes(
            plan.list_remaining_downtimes(clock_seconds) if checkpoints else plan.downtimes, self._restart_node
        )

    def run(self, core_count: int = 1) -> Finish:
        """Run until the monitor finishes. The result does not depend on `core_count`."""
        with _limit_to_one_thread(), self._create_executors(core_count) as self.simulator.executors:
            self.simulator.run()
        assert self.simulator.result is not None
        return self.simulator.result

    @contextmanager
    def save_periodically(self, save: Callable[[str, bytes], None]) -> Iterator[None]:
        """Call `save(node_name, checkpoint)` for all running nodes at wall-clock intervals.

        Virtual time can run far faster or slower than the wall clock. The interval is a fraction of the elapsed
        time, and grows if saving takes more than _TARGET_SAVE_OVERHEAD of it.
        """
        started_at, stopped, save_seconds = time.monotonic(), threading.Event(), 0.0

        def save_all() -> None:
            nonlocal save_seconds
            save_started_at = time.monotonic()
            try:
                for name, node in self.simulator.running.items():
                    save(name, node.serialize_checkpoint(self.simulator.now))
            except RunError as error:
                self.simulator.result = Finish(FAILED, str(error))
            save_seconds = time.monotonic() - save_started_at

        def request_saves() -> None:
            while True:
                interval_seconds = max(
                    _MIN_SAVE_INTERVAL_SECONDS,
                    _SAVE_INTERVAL_FRACTION * (time.monotonic() - started_at),
                    save_seconds / _TARGET_SAVE_OVERHEAD,
                )
                if stopped.wait(min(interval_seconds, _MAX_SAVE_INTERVAL_SECONDS + save_seconds)):
                    return
                self.simulator.request_action(save_all)

        threading.Thread(target=request_saves, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _create_executors(self, core_count: int) -> AbstractContextManager[dict[Node, Executor]]:
        """Move the learners to forked processes if their local updates can overlap in virtual time."""
        agents = [node for node in self.simulator.running.values() if isinstance(node, Agent)]
        process_count = min(core_count, len(agents))
        if self._factory.context.step_lasts_period and self._plan.has_independent_torch_updates and process_count > 1:
            from squall.simulation import learner_processes

            if learner_processes.can_fork(self._plan):
                return learner_processes.fork_learners(agents, process_count)
        return nullcontext({})

    def _restart_node(self, name: str) -> Node:
        checkpoint = (
            build_monitor_checkpoint(self._plan.topology.nodes, self._get_checkpoint)
            if name == MONITOR
            else parse_optional_checkpoint(self._get_checkpoint(name))
        )
        return self._factory.build(name).restore_after_restart(checkpoint.arrays)

    def _get_checkpoint(self, name: str) -> bytes | memoryview:
        return self._checkpoints.get(name, b"")

    def _handle_record(self, record: MonitorRecord) -> None:
        if self._plan.downtimes and isinstance(record, CheckpointRecord):
            self._checkpoints[record.node] = record.data
        self._on_record(record)


@contextmanager
def _limit_to_one_thread() -> Iterator[None]:
    """Limit torch and BLAS to one thread, because the order of a parallel sum changes its rounding."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(1))
        yield
