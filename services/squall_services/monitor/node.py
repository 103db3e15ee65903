"""The monitor: the node that collects all other nodes' reports and checkpoints, and coordinates the end of a run.

It does no I/O. It returns Record effects, which the runtime writes to the run directory.
"""

import json
from collections.abc import Collection, Sequence
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from squall_core.arrays import NamedArrays, select_prefix
from squall_core.config.practice import PRACTICE_ROLE
from squall_core.faults import NodeDowntime
from squall_core.interfaces.node_spec import BuildContext, NodeSpec
from squall_core.node import checkpoints
from squall_core.node.base import Effect, Effects, Finish, Message, Node, Record, SetTimer
from squall_core.node.names import MONITOR, PROXIES, PROXY, SERVER, format_agent_name
from squall_core.node.reporting import REACHABLE_METRIC
from squall_protos import wire_pb2 as wire
from squall_services.monitor import records
from squall_services.monitor.membership import NodeMembership
from squall_services.monitor.metrics_aggregator import MetricsAggregator
from squall_services.monitor.over_the_air_summary import OverTheAirSummary

# While draining, stragglers are stopped after the longer of this time and this fraction of the run without a step.
_MIN_STRAGGLER_TIMEOUT_SECONDS, _STRAGGLER_TIMEOUT_FRACTION = 2.0, 0.25
# Timeouts for the final reports. A successful run waits much longer, so as not to lose a slow step or a large model.
_ABORT_TIMEOUT_SECONDS, _GRACEFUL_TIMEOUT_SECONDS = 5.0, 3600.0
_RECONNECT_TIMEOUT_SECONDS = 60.0
# Added to the time in a timer handler, since a timer may fire slightly before its deadline.
_TIMER_TOLERANCE_SECONDS = 1e-6


class _Phase(IntEnum):
    """The monitor only moves forward through these, in `_enter_phase`. It may skip DRAINING."""

    TRAINING = auto()
    DRAINING = auto()
    """A node has finished. The others continue for as long as they make progress toward their limits."""
    STOPPING = auto()
    """The nodes were sent a stop request, and their final reports are awaited."""


class _Timer(Enum):
    SAMPLE = auto()
    MEMBERSHIP_CHECK = auto()
    STRAGGLER_CHECK = auto()
    FINAL_REPORT_TIMEOUT = auto()
    RECONNECT_TIMEOUT = auto()


class Monitor(Node):
    name = MONITOR

    def __init__(
        self,
        context: BuildContext,
        nodes: Sequence[str],
        exchange_nodes: Sequence[NodeSpec],
        downtimes: Sequence[NodeDowntime],
        notes: list[str],
        waits_indefinitely: bool,
    ) -> None:
        """Create the monitor of `nodes`, which are all the other nodes.

        Args:
            exchange_nodes: The nodes that the exchange adds, such as a parameter server.
            downtimes: The scheduled crashes and pauses.
            notes: Remarks for the user, which are copied to the summary.
            waits_indefinitely: If true, a lost node never fails the run, and gets a grace period to reconnect when
                the run ends.
        """
        self._context, self._report_seconds = context, context.reporting.report_seconds
        self._nodes, self._notes, self._waits_indefinitely = nodes, notes, waits_indefinitely
        self._required_nodes = {spec.name for spec in exchange_nodes if spec.is_required}
        self._is_split_model = any(spec.holds_model_partition for spec in exchange_nodes)
        agents = list(map(format_agent_name, range(context.task.agents)))
        self._membership = NodeMembership(nodes, agents, self._required_nodes, downtimes)
        practice_node = next((spec.name for spec in exchange_nodes if spec.role == PRACTICE_ROLE), "")
        self._metrics = MetricsAggregator(
            context.task, nodes, practice_node, context.stop_criteria, self._membership.lost
        )
        self._air_summary = OverTheAirSummary()
        self._reported_at_by_node: dict[str, float] = {}
        self._status, self._reason = wire.FINISHED, ""
        self._phase, self._needs_sample = _Phase.TRAINING, False
        self._last_report_at = self._next_checkpoint_at = 0.0
        self._step_count_at_last_check = self._rejected_report_count = 0
        self._reconnect_deadline: float | None = None
        self._scores_at_target: dict[str, Any] = {}

    def on_start(self, now: float) -> Effects:
        self._last_report_at = now
        return [
            _build_event_record(now, MONITOR, "resumed" if self.is_restarted else "started"),
            # Sample halfway between the nodes' reports, so that all the reports in a sample have the same age.
            SetTimer(now + self._report_seconds / 2, _Timer.SAMPLE),
        ]

    def on_message(self, now: float, message: Message) -> Effects:
        sender, body = message.sender, message.body
        if sender not in self._membership.running:
            return ()
        if type(body) is wire.Checkpoint and self._add_checkpoint_report(sender, message.payload):
            return [Record(records.CheckpointRecord(sender, message.payload))]
        if type(body) is not wire.StatusReport or not self._add_status_report(sender, body):
            self._rejected_report_count += 1
            return ()
        self._reported_at_by_node[sender] = now
        if sender not in PROXIES:
            self._last_report_at, self._needs_sample = now, True
        effects = self._record_log_lines(body.log_lines) if body.log_lines and sender in (SERVER, PROXY) else []
        return effects if body.status == wire.RUNNING else [*effects, *self._on_final_report(now, sender, body)]

    def on_peer_change(self, now: float, peer: str, is_connected: bool) -> Effects:
        if peer not in self._membership.running or is_connected == (peer not in self._membership.lost):
            return ()
        self._needs_sample = True
        if is_connected:
            del self._membership.lost[peer]
            stop_requests = self._send_stop_requests({peer}) if self._phase is _Phase.STOPPING else []
            return [_build_event_record(now, peer, "back"), *stop_requests]
        if self._metrics.reports[peer].status == wire.FINISHED:  # The peer finished before this monitor restarted.
            return self._on_final_report(now, peer, self._metrics.reports[peer])
        return [
            _build_event_record(now, peer, "lost"),
            SetTimer(self._membership.mark_lost(now, peer), _Timer.MEMBERSHIP_CHECK),
            *self._advance_shutdown(now),
        ]

    def on_timer(self, now: float, token: Any) -> Effects:
        if token is _Timer.STRAGGLER_CHECK:
            if self._step_count_at_last_check < self._metrics.count_steps() < (self._context.stop_criteria.steps or 0):
                return [self._schedule_straggler_check(now)]
            return self._stop_all_nodes(now, _GRACEFUL_TIMEOUT_SECONDS)
        if token is _Timer.FINAL_REPORT_TIMEOUT:
            nodes = ", ".join(sorted(self._membership.connected_nodes))
            self._escalate_status(wire.FAILED, f"timed out waiting for the final report of {nodes}")
            return self._finish_run()
        if token is _Timer.RECONNECT_TIMEOUT:
            return self._advance_shutdown(now + _TIMER_TOLERANCE_SECONDS)
        if self._phase is _Phase.STOPPING:
            return ()
        if token is _Timer.MEMBERSHIP_CHECK:
            tolerates_loss = self._phase is _Phase.DRAINING or self._waits_indefinitely
            reason = "" if tolerates_loss else self._membership.find_fatal_loss(now + _TIMER_TOLERANCE_SECONDS)
            return self.on_stop(now, wire.FAILED, reason) if reason else ()
        return [
            SetTimer(now + self._report_seconds, _Timer.SAMPLE),
            *(self._sample_metrics(now) if self._needs_sample else ()),
        ]

    def on_stop(self, now: float, status: wire.Status, reason: str = "") -> Effects:
        self._escalate_status(status, reason)
        return self._stop_all_nodes(now, _ABORT_TIMEOUT_SECONDS)

    def on_failure(self, now: float, reason: str) -> Effects:
        self._escalate_status(wire.FAILED, reason)
        return [*self._send_stop_requests(self._membership.running), Finish(self._status, self._reason)]

    def state(self) -> NamedArrays:
        return {"air": np.frombuffer(json.dumps(self._air_summary.state()).encode(), np.uint8)}

    def restore(self, state: NamedArrays) -> None:
        """Restore `state`, which also has the report from each node's checkpoint under "report.NODE"."""
        if "air" in state:
            self._air_summary.restore(json.loads(state["air"].tobytes()))
        for node, report in select_prefix("report", state).items():
            self._metrics.add_report(node, wire.StatusReport.FromString(report.tobytes()))

    def _add_checkpoint_report(self, node: str, checkpoint: bytes | memoryview) -> bool:
        """Add the report that `checkpoint` contains. Return whether both are valid."""
        try:
            report = wire.StatusReport.FromString(checkpoints.parse_checkpoint(checkpoint).arrays["report"].tobytes())
        except (checkpoints.CorruptCheckpointError, KeyError, DecodeError):
            return False
        return self._metrics.add_report(node, report)

    def _add_status_report(self, node: str, report: wire.StatusReport) -> bool:
        """Return whether `report` is valid. A bare failure report is not added, so the node's last metrics remain."""
        is_bare_failure = report.status == wire.FAILED and not report.metrics
        return report.status in wire.Status.values() and (is_bare_failure or self._metrics.add_report(node, report))

    def _sample_metrics(self, now: float) -> list[Effect]:
        """Record a row of metrics.jsonl, then check connectivity, the checkpoint interval and the target score."""
        self._needs_sample, row = False, self._build_row(now)
        effects: list[Effect] = [Record(records.MetricsRecord(row, partial(self._build_live_summary, row)))]
        reachable_counts = [
            metrics[REACHABLE_METRIC]
            for node in self._membership.connected_nodes
            if REACHABLE_METRIC in (metrics := self._metrics.reports[node].metrics)
        ]
        if self._phase is _Phase.TRAINING and self._membership.update_connectivity(now, reachable_counts):
            effects.append(_build_event_record(now, "", "split" if self._membership.is_partitioned else "connected"))
        if self._context.reporting.sends_checkpoints and now >= self._next_checkpoint_at:
            effects.append(Record(records.CheckpointRecord(MONITOR, checkpoint := self.serialize_checkpoint(now))))
            self._next_checkpoint_at = now + checkpoints.compute_checkpoint_interval(now, len(checkpoint))
        if self._metrics.has_reached_target(now):
            self._scores_at_target = {key: row[key] for key in ("score", "scores")}
            effects += self._stop_all_nodes(now, _GRACEFUL_TIMEOUT_SECONDS)
        return effects

    def _build_row(self, now: float) -> dict[str, Any]:
        row = self._metrics.build_row(now)
        energies = [joules for joules in (row["network"].get("energy"), self._air_summary.energy) if joules is not None]
        return row | {"energy": sum(energies) if energies else None}

    def _build_summary(self, row: dict[str, Any]) -> dict[str, Any]:
        return {
            **self._metrics.build_summary(row),
            **self._air_summary.build_summary(),
            "notes": self._notes,
            "lost": sorted(self._membership.lost),
            "connected": not self._membership.is_partitioned,
            "refused_reports": self._rejected_report_count,
        }

    def _build_live_summary(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the summary with the run's progress and each node's health, for the live report page."""
        lost, running = self._membership.lost, self._membership.running
        health = {
            node: {
                "state": "lost" if node in lost else "running" if node in running else "ended",
                "heard": self._reported_at_by_node.get(node),
                "steps": self._metrics.reports[node].step_count,
            }
            for node in self._nodes
        }
        return self._build_summary(row) | {"done": row["done"], "nodes": health}

    def _enter_phase(self, now: float, phase: _Phase) -> list[Effect]:
        """Advance to `phase`, and return the effects of the transition. An earlier phase is ignored."""
        if phase <= self._phase:
            return []
        self._phase = phase
        if phase is _Phase.DRAINING:
            return [self._schedule_straggler_check(now)]
        return self._send_stop_requests(self._membership.running - {*PROXIES})

    def _schedule_straggler_check(self, now: float) -> SetTimer:
        self._step_count_at_last_check = self._metrics.count_steps()
        timeout_seconds = max(_MIN_STRAGGLER_TIMEOUT_SECONDS, _STRAGGLER_TIMEOUT_FRACTION * now)
        return SetTimer(now + self._report_seconds + timeout_seconds, _Timer.STRAGGLER_CHECK)

    def _stop_all_nodes(self, now: float, timeout_seconds: float) -> list[Effect]:
        return [
            *self._enter_phase(now, _Phase.STOPPING),
            SetTimer(now + timeout_seconds, _Timer.FINAL_REPORT_TIMEOUT),
            *self._advance_shutdown(now),
        ]

    def _on_final_report(self, now: float, sender: str, report: wire.StatusReport) -> Effects:
        if report.status == wire.INTERRUPTED and self._phase is not _Phase.STOPPING:  # The node may restart.
            return self.on_peer_change(now, sender, is_connected=False)
        self._membership.running.remove(sender)
        self._membership.lost.pop(sender, None)
        if report.status == wire.FAILED:
            return self.on_stop(now, wire.FAILED, report.reason and f"{sender}: {report.reason}")
        # An agent that was disconnected has missed the server's final request, and would never finish by itself.
        if sender == SERVER and self._waits_indefinitely:
            return self._stop_all_nodes(now, _GRACEFUL_TIMEOUT_SECONDS)
        return [*self._enter_phase(now, _Phase.DRAINING), *self._advance_shutdown(now)]

    def _advance_shutdown(self, now: float) -> list[Effect]:
        """After training, stop the supporting nodes once only they remain, and finish once none remain."""
        if self._phase is _Phase.TRAINING:
            return []
        if remaining := self._membership.connected_nodes:
            if not remaining <= {*PROXIES, *self._required_nodes}:
                return []
            # The proxies stop last, so that they count every message.
            return self._send_stop_requests(remaining - {*PROXIES} or remaining)
        if self._waits_indefinitely and self._membership.lost and self._status == wire.FINISHED:
            self._reconnect_deadline = self._reconnect_deadline or now + _RECONNECT_TIMEOUT_SECONDS
            if now < self._reconnect_deadline:
                return [SetTimer(self._reconnect_deadline, _Timer.RECONNECT_TIMEOUT)]
        return self._finish_run()

    def _record_log_lines(self, json_lines: Sequence[str]) -> list[Effect]:
        lines_by_log: dict[str, list[dict[str, Any]]] = {name: [] for name in records.LOG_NAMES}
        for line in map(json.loads, json_lines):
            lines_by_log[line.pop("log")].append(line)
        for line in lines_by_log["air"]:
            self._air_summary.add_slot(line)
        return [Record(records.LogLines(name, lines)) for name, lines in lines_by_log.items() if lines]

    def _escalate_status(self, status: wire.Status, reason: str) -> None:
        """Keep the first status other than FINISHED and the first failure reason, since later ones are consequences."""
        if self._status == wire.FINISHED:
            self._status = status
        if self._status == wire.FAILED:
            self._reason = self._reason or reason

    def _send_stop_requests(self, nodes: Collection[str]) -> list[Effect]:
        return [Message(MONITOR, node, wire.StopRequest(status=self._status)) for node in sorted(nodes)]

    def _finish_run(self) -> list[Effect]:
        """Record the final checkpoint, metrics row, summary and model, and finish."""
        row = self._build_row(self._last_report_at)
        if not self._metrics.has_reached_target(self._last_report_at):
            row |= self._scores_at_target  # Updates that were in flight at the stop must not undo a reached target.
        finish = Finish(self._status, self._reason)
        summary = {"status": finish.status_name, "reason": finish.reason, **self._build_summary(row)}
        return [
            *self._send_stop_requests(self._membership.running),
            Record(records.CheckpointRecord(MONITOR, self.serialize_checkpoint(self._last_report_at))),
            Record(records.MetricsRecord(row)),
            Record(records.FinalResultRecord(summary, self._metrics.build_model(self._is_split_model))),
            finish,
        ]


def _build_event_record(now: float, node: str, event: str) -> Record:
    return Record(records.LogLines("events", [{"clock_seconds": now, "node": node, "event": event}]))
