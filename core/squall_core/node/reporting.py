"""The base class of the nodes that report to the monitor, the node that records the run and stores checkpoints."""

import json
import reprlib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from squall_core.errors import RunError
from squall_core.node.base import Effect, Effects, Finish, Message, Node
from squall_core.node.checkpoints import compute_checkpoint_interval, serialize_arrays
from squall_core.node.names import MONITOR, WORLD
from squall_core.node.traffic_counters import TrafficCounters
from squall_protos import wire_pb2 as wire

REACHABLE_METRIC = "reachable"
"""The number of agents that a node can reach, from which the monitor derives `connected`."""


def convert_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Convert `metrics` from a plugin to floats, and drop None values. Raise RunError if one is not a number."""
    try:
        return {str(name): float(value) for name, value in metrics.items() if value is not None}
    except (TypeError, ValueError, AttributeError):
        raise RunError(
            f"cannot record metrics={reprlib.repr(metrics)}; expected a dict with one number for each name."
        ) from None


@dataclass(frozen=True)
class ReportingOptions:
    report_seconds: float
    """The interval between periodic reports."""
    has_proxy: bool
    """If true, messages pass through a proxy node, which counts the traffic instead of the endpoints."""
    sends_checkpoints: bool
    """If false, the node sends only its final checkpoint, and the runtime takes the periodic ones."""


class ReportingNode(Node):
    """A node with periodic reports and checkpoints, traffic counters and a graceful shutdown.

    A subclass implements `build_report`, and overrides the `_handle_*` methods instead of the `on_*` handlers. It
    sets `_is_job_running` whenever it returns a RunJob, and calls `_request_stop` to finish.
    """

    counts_traffic: ClassVar[bool] = True
    """False for a node whose messages do not cross the links of `network`, or are counted elsewhere."""
    reports_when_idle: ClassVar[bool] = False
    """If true, a due report is also sent after a message or timer while no job runs. Otherwise, only after a job."""

    def __init__(self, name: str, options: ReportingOptions) -> None:
        self.name = name
        self._report_seconds, self._sends_checkpoints = options.report_seconds, options.sends_checkpoints
        self._traffic, self._counts_traffic = TrafficCounters(), self.counts_traffic and not options.has_proxy
        self._checkpoint_due_at = compute_checkpoint_interval(0, 0)
        self.next_report_at = 0.0
        self._is_job_running = False
        self._pending_stop: tuple[wire.Status, str] | None = None
        """The status and reason to finish with as soon as no job is running."""
        self.log: list[dict[str, Any]] = []
        """JSON objects to send with the next report. The key "log" of each names the file that it is appended to."""

    def on_start(self, now: float) -> Effects:
        return self._complete_event(now, self._handle_start(now), may_report=True)

    def on_message(self, now: float, message: Message) -> Effects:
        if type(message.body) is wire.StopRequest:
            return self.on_stop(now, message.body.status) if self._accepts_stop(message) else ()
        if self._counts_traffic and message.sender != WORLD:
            self._traffic.count_delivered(message)
        may_report = self.reports_when_idle and not self._is_job_running
        return self._complete_event(now, self._handle_message(now, message), may_report)

    def on_timer(self, now: float, token: Any) -> Effects:
        may_report = self.reports_when_idle and not self._is_job_running
        return self._complete_event(now, self._handle_timer(now, token), may_report)

    def on_job_done(self, now: float, result: Any) -> Effects:
        self._is_job_running = False
        return self._complete_event(now, self._handle_job_result(now, result), may_report=True)

    @abstractmethod
    def build_report(self, is_final: bool) -> wire.StatusReport:
        """Return the node's status, including its model if `is_final`. Like `state`, never called during a job."""

    def emit_report(self, now: float, with_checkpoint: bool = False) -> list[Effect]:
        """Return a report, and a checkpoint if one is due or `with_checkpoint` is true. Advance `next_report_at`."""
        self.next_report_at = (now // self._report_seconds + 1) * self._report_seconds
        effects: list[Effect] = [self._build_report_message(self.build_report(is_final=False))]
        if self._sends_checkpoints and (with_checkpoint or now >= self._checkpoint_due_at):
            checkpoint = self.serialize_checkpoint(now)
            effects.append(Message(self.name, MONITOR, wire.Checkpoint(), checkpoint))
            self._checkpoint_due_at = now + compute_checkpoint_interval(now, len(checkpoint))
        return effects

    def finish(self, now: float, status: wire.Status, reason: str = "") -> list[Effect]:
        """Return the final checkpoint, the final report and the Finish effect."""
        report = self.build_report(is_final=True)
        report.status, report.reason = status, reason
        checkpoint = Message(self.name, MONITOR, wire.Checkpoint(), self._serialize_with_report(now, report))
        return [checkpoint, self._build_report_message(report), Finish(status, reason)]

    def serialize_checkpoint(self, now: float) -> bytes:
        return self._serialize_with_report(now, self.build_report(is_final=True))

    def on_stop(self, now: float, status: wire.Status, reason: str = "") -> Effects:
        return self._complete_event(now, self._request_stop(status, reason), may_report=False)

    def on_failure(self, now: float, reason: str) -> Effects:
        report = wire.StatusReport(status=wire.FAILED, reason=reason)
        return [Message(self.name, MONITOR, report), Finish(wire.FAILED, reason)]

    def _handle_start(self, now: float) -> Effects:
        return ()

    def _handle_message(self, now: float, message: Message) -> Effects:
        return ()

    def _handle_timer(self, now: float, token: Any) -> Effects:
        return ()

    def _handle_job_result(self, now: float, result: Any) -> Effects:
        return ()

    def _accepts_stop(self, request: Message) -> bool:
        """Return whether the sender of the StopRequest `request` may stop this node."""
        return request.sender in (MONITOR, WORLD)

    def _request_stop(self, status: wire.Status, reason: str = "") -> list[Effect]:
        """Finish as soon as no job is running, with the `status` of the first call. Return no effects."""
        self._pending_stop = self._pending_stop or (status, reason)
        return []

    def _complete_event(self, now: float, effects: Effects, may_report: bool) -> Effects:
        """Count the messages in a handler's `effects`, and add the pending shutdown or a due report."""
        if self._counts_traffic:
            self._traffic.count_sent(effects)
        if self._pending_stop and not self._is_job_running:
            return [*effects, *self.finish(now, *self._pending_stop)]
        return [*self.emit_report(now), *effects] if may_report and now >= self.next_report_at else effects

    def _build_report_message(self, report: wire.StatusReport) -> Message:
        """Move the lines of `log` into `report`, and address it to the monitor."""
        report.log_lines.extend(map(json.dumps, self.log))
        self.log.clear()
        return Message(self.name, MONITOR, report)

    def _serialize_with_report(self, now: float, report: wire.StatusReport) -> bytes:
        """Return a checkpoint that embeds `report`, from which the monitor recovers the model of a crashed node."""
        arrays = self.state() | {"report": np.frombuffer(report.SerializeToString(), np.uint8)}
        return serialize_arrays(arrays, node=self.name, clock_seconds=now)
