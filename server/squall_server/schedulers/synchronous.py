"""The server of `exchange: rounds`: synchronous aggregation as in FedAvg, with client sampling and deadlines."""

from dataclasses import dataclass
from typing import Any

from squall_core.arrays import Floats
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect, Effects, SetTimer
from squall_core.node.names import parse_agent_index
from squall_core.parameter_server.rounds import BaseRoundsSettings
from squall_core.randomness import stream
from squall_protos import wire_pb2 as wire
from squall_server.agent_group import AgentGroup
from squall_server.parameter_server import ParameterServer

# The default deadline is the larger of this minimum and this multiple of the round's first response time.
MIN_DEADLINE_SECONDS, _DEADLINE_FACTOR = 10.0, 4
# While a worker is known to be training, the default deadline extends up to this multiple, one interval at a time.
_EXTENDED_DEADLINE_FACTOR, _EXTENSION_INTERVAL_SECONDS = 30, 1.0
# A worker that misses the extended deadline gets no extension for this multiple of the time waited.
_EXTENSION_COOLDOWN_FACTOR = 10


@dataclass(frozen=True)
class _RoundDeadline:
    request_id: int


class SynchronousServer(ParameterServer):
    """Closes a round when all requested workers have responded, or at the deadline if at least one has.

    A worker that misses a deadline is marked unresponsive: it still gets requests, but no round waits for it until
    another packet arrives from it. A worker that acknowledges requests but never responds, for example because its
    environment hangs, gets the extended deadline only after a cooldown.
    """

    def __init__(self, context: BuildContext, group: AgentGroup, settings: BaseRoundsSettings) -> None:
        super().__init__(context, group, settings)
        self._settings = settings
        self._counters |= {"slots": 0}
        self._unresponsive_workers: set[str] = set()
        self._pending_workers: set[str] = set()
        """The workers whose response to the current request is outstanding."""
        self._missing_workers: set[str] = set()
        """The workers that the current round stopped waiting for."""
        self._response_count = self._update_count = 0
        self._round_started_at = self._extended_deadline_at = 0.0
        self._cooldown_ends_at: dict[str, float] = {}

    @property
    def _request_id(self) -> int:
        """The number of attempts at all rounds so far. Only an analog uplink makes more than one per round."""
        return self._counters["slots"]

    def _start_training(self, now: float) -> list[Effect]:
        """Start a round with a sample of the workers."""
        workers, sample_size = self._workers, max(1, round(self._settings.participation * len(self._workers)))
        if sample_size < len(workers):
            # Unresponsive workers are requested in addition to the sample, so they cannot crowd out the others.
            responsive = [name for name in workers if name not in self._unresponsive_workers]
            order = stream(self._context.seed, "participation", self._counters["rounds"]).permutation(len(responsive))
            sampled = {responsive[index] for index in order[:sample_size]}
            workers = [name for name in workers if name in sampled or name in self._unresponsive_workers]
        self._missing_workers, self._update_count = set(), 0
        return self._send_requests(now, workers)

    def _send_requests(self, now: float, workers: list[str], is_retry: bool = False) -> list[Effect]:
        self._counters["slots"] += 1
        self._pending_workers, self._response_count, self._round_started_at = set(workers), 0, now
        request = wire.TrainRequest(round=self._counters["rounds"] + 1, request_id=self._request_id, is_retry=is_retry)
        return self._send_model(now, workers, request)

    def _on_packet(self, sender: str) -> None:
        self._unresponsive_workers.discard(sender)

    def _on_scheduler_timer(self, now: float, token: Any) -> Effects:
        if token != _RoundDeadline(self._request_id) or not self._pending_workers:
            return ()
        # An idle channel means that the worker has acknowledged the request.
        busy_workers = [
            name
            for name in self._pending_workers & self._find_reachable_workers(now)
            if self._channels[name].is_idle and self._cooldown_ends_at.get(name, 0) <= now
        ]
        if busy_workers and now < self._extended_deadline_at:
            return [SetTimer(min(now + _EXTENSION_INTERVAL_SECONDS, self._extended_deadline_at), token)]
        # A late timer means that the server itself was suspended, which is no evidence against the workers.
        is_on_time = now < self._extended_deadline_at + _EXTENSION_INTERVAL_SECONDS
        if is_on_time and self._extended_deadline_at > self._round_started_at + MIN_DEADLINE_SECONDS:
            self._cooldown_ends_at |= dict.fromkeys(
                busy_workers, now + _EXTENSION_COOLDOWN_FACTOR * (now - self._round_started_at)
            )
        return self._stop_waiting(now)

    def _on_client_update(
        self, now: float, sender: str, update: wire.ClientUpdate, payload: bytes | memoryview
    ) -> list[Effect]:
        if update.request_id != self._request_id or sender not in self._pending_workers:
            self._counters["late_updates"] += 1
            return []
        self._pending_workers.remove(sender)
        self._cooldown_ends_at.pop(sender, None)
        self._response_count += 1
        self._update_count += self._validate_and_add(sender, update, payload)
        if self._pending_workers <= self._unresponsive_workers:
            return self._stop_waiting(now)
        if self._response_count > 1:
            return []
        # The first response sets the deadline. An explicit `deadline` is never extended.
        elapsed, deadline = now - self._round_started_at, self._settings.deadline
        self._extended_deadline_at = self._round_started_at + (0 if deadline else _EXTENDED_DEADLINE_FACTOR * elapsed)
        timeout_seconds = deadline or max(MIN_DEADLINE_SECONDS, _DEADLINE_FACTOR * elapsed)
        return [SetTimer(self._round_started_at + timeout_seconds, _RoundDeadline(self._request_id))]

    def _stop_waiting(self, now: float) -> list[Effect]:
        self._unresponsive_workers |= self._pending_workers
        self._missing_workers |= self._pending_workers
        self._pending_workers = set()
        return self._on_all_responses(now)

    def _on_all_responses(self, now: float) -> list[Effect]:
        """Handle the end of the wait: every requested worker has responded or is missing."""
        return self._close_round(now, self._aggregator.take())

    def _close_round(self, now: float, delta: Floats | None, **log_fields: Any) -> list[Effect]:
        """Apply the aggregated `delta`, then start the next round or the shutdown."""
        missing = sorted(map(parse_agent_index, self._missing_workers))
        return self._step_model(now, delta, updates=self._update_count, missing=missing, **log_fields) + (
            self._start_shutdown(now) if self._has_reached_limit() else self._start_training(now)
        )

    def _on_liveness_check(self, now: float, reachable_workers: set[str]) -> list[Effect]:
        """Abandon a round that sampled only unreachable workers: without a first response it has no deadline."""
        pending = self._pending_workers
        is_stuck = pending and not self._response_count and reachable_workers and pending.isdisjoint(reachable_workers)
        return self._stop_waiting(now) if is_stuck else []
