"""The base class of all parameter servers: worker channels, update validation, liveness checks and shutdown.

The subclasses in `schedulers` decide which workers get a TrainRequest, and when the global model takes a step.
"""

from abc import abstractmethod
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

import numpy as np

from squall_core.arrays import Floats, NamedArrays, add_prefix, encode_arrays, is_finite, unpack_vector
from squall_core.errors import RunError
from squall_core.interfaces.aggregator import WeightedMean
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect, Effects, Message, SetTimer
from squall_core.node.names import SERVER, format_agent_name, parse_agent_index
from squall_core.node.reliable_channel import PING_AFTER_SECONDS, ChannelTimer, ReliableChannel
from squall_core.node.reporting import REACHABLE_METRIC, ReportingNode, convert_metrics
from squall_core.parameter_server.settings import ParameterServerSettings
from squall_protos import wire_pb2 as wire
from squall_server.agent_group import AgentGroup
from squall_server.global_model import GlobalModel
from squall_server.sparse_downlink import SparseDownlink

# Peers get this long to acknowledge the final model, plus its transfer time at this rate.
_SHUTDOWN_TIMEOUT_SECONDS, _SHUTDOWN_PARAMETERS_PER_SECOND = 1.5, 1e6
_UNREACHABLE_TIMEOUT_SECONDS, _PING_RETRY_SECONDS = 300.0, 0.2
# These bounds keep the ratio of any two weights within the range of float32.
_MIN_SAMPLE_WEIGHT, _MAX_SAMPLE_WEIGHT = 1e-12, 1e15


class _Timer(Enum):
    SHUTDOWN_TIMEOUT = auto()
    TIME_LIMIT = auto()
    LIVENESS_CHECK = auto()
    START_DEADLINE = auto()


class ParameterServer(ReportingNode):
    """Sends the global model to the workers (the agents that train it), and aggregates the deltas they return.

    Like every node, it does no I/O: each handler takes the run's clock `now` and returns messages and timers.
    """

    reports_when_idle = True

    def __init__(self, context: BuildContext, group: AgentGroup, settings: ParameterServerSettings) -> None:
        super().__init__(SERVER, context.reporting)
        self._context, self._group, self._precision = context, group, settings.precision
        self._stop_criteria = context.get_server_stop_criteria(len(group.members))
        learning_rate = settings.resolve_learning_rate(context.traits, len(group.members))
        self._model = GlobalModel(group.learner.layout, group.learner.initial(), settings, learning_rate)
        self._workers = list(map(format_agent_name, group.members))
        self._channels = {name: ReliableChannel(SERVER, name) for name in self._workers}
        self._extensions = group.build_extensions(self._model, self.log)
        self._extension_by_peer = {peer: extension for extension in self._extensions for peer in extension.channels}
        self._channels |= {peer: extension.channels[peer] for peer, extension in self._extension_by_peer.items()}
        self._step_count_by_peer = dict.fromkeys(self._channels, 0)
        self._aggregator, self._buffer_aggregator = settings.aggregator(), WeightedMean()
        self._counters = dict.fromkeys(("rounds", "empty_rounds", "late_updates", "rejected_updates"), 0)
        self._sparse_downlink = settings.significance and SparseDownlink(settings.significance)
        self._last_reachable_at = self._last_event_at = 0.0
        self._has_started_training = self._is_shutting_down = False

    def _handle_start(self, now: float) -> Effects:
        self._last_reachable_at = self._last_event_at = now
        if self._has_reached_limit():
            return self._start_shutdown(now)
        extensions = () if self._counters["rounds"] else self._extensions
        effects = [effect for extension in extensions for effect in extension.on_start(now)]
        effects += self._start_training_if_ready(now)
        if time_limit := self._stop_criteria.time:
            effects.append(SetTimer(time_limit, _Timer.TIME_LIMIT))
        return [*effects, SetTimer(now + PING_AFTER_SECONDS, _Timer.LIVENESS_CHECK)]

    def _handle_message(self, now: float, message: Message) -> Effects:
        sender, packet = message.sender, message.body
        if type(packet) is not wire.ReliablePacket or sender not in self._channels:
            return ()
        self._on_packet(sender)
        is_new, effects = self._channels[sender].receive(now, packet)
        if self._is_shutting_down:
            is_acknowledged = all(channel.is_idle for channel in self._channels.values())
            return self._request_stop(wire.FINISHED) if is_acknowledged else effects
        update = packet.client_update if is_new and packet.HasField("client_update") else None
        if extension := self._extension_by_peer.get(sender):
            extension.on_peer_message(now, update, message.payload)
        if update is None:
            return effects
        self._step_count_by_peer[sender] = update.total_step_count
        if extension:
            effects += self._start_training_if_ready(now)
        elif self._has_started_training and self._channels[sender].is_response(packet):
            if self._sparse_downlink:
                self._sparse_downlink.on_response(sender, update)
            effects += self._on_client_update(now, sender, update, message.payload)
        else:
            self._counters["late_updates"] += 1
        return effects

    def _handle_timer(self, now: float, token: Any) -> Effects:
        if type(token) is ChannelTimer:
            return token.channel.on_timer(now, token)
        if token is _Timer.SHUTDOWN_TIMEOUT:
            return self._request_stop(wire.FINISHED)
        if self._is_shutting_down:
            return ()
        if token is _Timer.TIME_LIMIT:
            return self._start_shutdown(now)
        if token is _Timer.LIVENESS_CHECK:
            return self._check_liveness(now)
        if token is _Timer.START_DEADLINE:
            return self._start_training_if_ready(now)
        return self._on_scheduler_timer(now, token)

    def build_report(self, is_final: bool) -> wire.StatusReport:
        has_model = is_final and self._context.server_saves_model
        model = add_prefix("model", self._group.learner.model(self._model.get_vector())) if has_model else {}
        return wire.StatusReport(
            metrics=self._collect_metrics(), arrays=encode_arrays(model), links=self._traffic.encode()
        )

    def state(self) -> NamedArrays:
        return {
            **add_prefix("count", {name: np.array(count) for name, count in self._merge_counters().items()}),
            "steps": np.array(list(self._step_count_by_peer.values()), np.uint64),
            **self._model.state(),
            **self._traffic.state(),
        }

    def restore(self, state: NamedArrays) -> None:
        for counters in (self._counters, *(extension.counters for extension in self._extensions)):
            counters |= {name: int(state[f"count.{name}"]) for name in counters}
        self._step_count_by_peer = dict(zip(self._step_count_by_peer, state["steps"].tolist(), strict=True))
        self._model.restore(state)
        self._traffic.restore(state)

    @abstractmethod
    def _start_training(self, now: float) -> list[Effect]:
        """Send the first TrainRequests."""

    @abstractmethod
    def _on_client_update(
        self, now: float, sender: str, update: wire.ClientUpdate, payload: bytes | memoryview
    ) -> list[Effect]:
        """Handle a worker's response to the server's latest packet. `update` has not been validated yet."""

    def _on_scheduler_timer(self, now: float, token: Any) -> Effects:
        """Handle a timer that a subclass set."""
        return ()

    def _on_packet(self, sender: str) -> None:
        """Handle any packet from `sender`, including acknowledgments and duplicates."""

    def _on_liveness_check(self, now: float, reachable_workers: set[str]) -> list[Effect]:
        return []

    def _collect_metrics(self) -> dict[str, float]:
        return {
            **convert_metrics(self._aggregator.metrics()),
            **self._merge_counters(),
            "retries": sum(channel.retry_count for channel in self._channels.values()),
            REACHABLE_METRIC: len(self._find_reachable_workers(self._last_event_at)),
        }

    def _start_training_if_ready(self, now: float) -> list[Effect]:
        """Start training once. While an extension delays the start, set a timer for its deadline instead."""
        if self._has_started_training:
            return []
        if deadlines := [deadline for extension in self._extensions if (deadline := extension.get_start_deadline(now))]:
            return [SetTimer(max(deadlines), _Timer.START_DEADLINE)]
        self._has_started_training = True
        return self._start_training(now)

    def _send_model(self, now: float, peers: Iterable[str], request: wire.TrainRequest) -> list[Effect]:
        """Send `request` to `peers`, with the global model's buffers in it and its parameters as the payload."""
        request.buffers, effects = self._model.buffers.tobytes(), []
        for peer in peers:
            if self._sparse_downlink and not request.is_final:
                peer_request, payload = self._sparse_downlink.build_request(peer, request, self._model.parameters)
            else:
                peer_request, payload = request, self._model.get_payload()
            effects += self._channels[peer].send(now, payload, train_request=peer_request)
        return effects

    def _validate_and_add(self, sender: str, update: wire.ClientUpdate, payload: bytes | memoryview) -> bool:
        """Add `update` to the next step if it is valid and has a nonzero weight. Return whether it was added."""
        if not update.sample_weight:
            return False
        if (
            _MIN_SAMPLE_WEIGHT <= update.sample_weight <= _MAX_SAMPLE_WEIGHT
            and len(update.buffer_delta) == 8 * self._model.layout.buffer_size  # Buffers are float64.
            and is_finite(buffer_delta := np.frombuffer(update.buffer_delta))
            and self._add_update(sender, update, payload)
        ):
            self._buffer_aggregator.add(buffer_delta, update.sample_weight)
            return True
        self._counters["rejected_updates"] += 1
        return False

    def _add_update(self, sender: str, update: wire.ClientUpdate, payload: bytes | memoryview) -> bool:
        """Add the parameter delta in `payload` to the aggregator. Return False if it is malformed or not finite."""
        size, downlink = self._model.layout.parameter_count, self._sparse_downlink
        delta = downlink.decode_update(payload) if downlink else unpack_vector(payload, self._precision, size)
        if delta is None or not is_finite(delta):
            return False
        self._aggregator.add(delta, update.sample_weight)
        for extension in self._extensions:
            extension.on_update(parse_agent_index(sender), delta)
        if downlink:
            downlink.on_accepted(sender, update)
        return True

    def _step_model(self, now: float, delta: Floats | None, **log_fields: Any) -> list[Effect]:
        """Apply the aggregated `delta` [D], if any, and add a line with `log_fields` to rounds.jsonl."""
        buffer_delta, expected_shape = self._buffer_aggregator.take(), self._model.parameters.shape
        if delta is not None and np.shape(delta) != expected_shape:
            raise RunError(
                f"{type(self._aggregator).__name__}.take() returned shape {np.shape(delta)}; "
                f"expected one delta of shape {expected_shape}, or None."
            )
        is_empty = delta is None or buffer_delta is None or not self._model.step(delta, buffer_delta)
        self._counters["rounds"] += 1
        self._counters["empty_rounds"] += is_empty
        round_count = self._counters["rounds"]
        self.log.append({"log": "rounds", "round": round_count, "clock_seconds": now, **log_fields, "empty": is_empty})
        return [
            effect
            for extension in self._extensions
            for effect in extension.on_step(now, round_count, sum(self._step_count_by_peer.values()))
        ]

    def _merge_counters(self) -> dict[str, int]:
        return self._counters | {
            name: count for extension in self._extensions for name, count in extension.counters.items()
        }

    def _has_reached_limit(self) -> bool:
        step_count, round_count = sum(self._step_count_by_peer.values()), self._counters["rounds"]
        return self._stop_criteria.compute_progress(steps=step_count, rounds=round_count) >= 1

    def _check_liveness(self, now: float) -> Effects:
        """Ping idle workers, and fail the run if none has been reachable within the timeout.

        Workers acknowledge pings while they train, so a slow worker is not mistaken for a dead one.
        """
        if reachable_workers := self._find_reachable_workers(now):
            self._last_reachable_at = now
        elif (
            elapsed_seconds := now - self._last_reachable_at
        ) >= _UNREACHABLE_TIMEOUT_SECONDS + self._context.max_fault_seconds:
            return self._request_stop(wire.FAILED, f"no agent could be reached for {elapsed_seconds:.0f} s")
        pings = [ping for name in self._workers for ping in self._channels[name].ping(now)]
        expects_reply = any(type(ping) is Message and ping.receiver in reachable_workers for ping in pings)
        return [
            *pings,
            *self._on_liveness_check(now, reachable_workers),
            SetTimer(now + (_PING_RETRY_SECONDS if expects_reply else PING_AFTER_SECONDS), _Timer.LIVENESS_CHECK),
        ]

    def _find_reachable_workers(self, now: float) -> set[str]:
        return {name for name in self._workers if not self._channels[name].is_dead(now)}

    def _start_shutdown(self, now: float) -> list[Effect]:
        """Send the final model. The server finishes when all peers have acknowledged it, or at a timeout."""
        self._is_shutting_down = True
        final_requests = self._send_model(now, self._channels, wire.TrainRequest(is_final=True))
        deadline = now + _SHUTDOWN_TIMEOUT_SECONDS + self._model.parameters.size / _SHUTDOWN_PARAMETERS_PER_SECOND
        # Checkpoint first: workers exit on the final request, so a restarted server could not redo unsaved rounds.
        return [
            *self.emit_report(now, with_checkpoint=True),
            *final_requests,
            SetTimer(deadline, _Timer.SHUTDOWN_TIMEOUT),
        ]

    def _complete_event(self, now: float, effects: Effects, may_report: bool) -> Effects:
        self._last_event_at = now
        return super()._complete_event(now, effects, may_report)
