"""The server's side of over-the-air aggregation (Xing et al.): workers transmit their deltas as analog signals.

A slot is one attempt at a round's transmission. The proxy node simulates the radio channel.

1. Each worker responds to the TrainRequest with the power that its signal needs, instead of its delta.
2. The power control rule computes a scale a_i for each worker, which the server sends in a TransmitGrant.
3. The proxy delivers the noisy signals y_i [D]. With aggregation weights w_i, the mean delta is estimated as the sum
   of y_i w_i / a_i. Under superposition there is a single signal, the sum, which is divided by max(a_i / w_i).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from squall_core.arrays import Floats, NamedArrays, add_prefix, select_prefix, unpack_vector
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect, Effects, Message, SetTimer
from squall_core.node.names import PROXY, parse_agent_index
from squall_core.node.reporting import convert_metrics
from squall_core.parameter_server.rounds import BaseRoundsSettings
from squall_core.wireless.over_the_air import compute_superposition_scales, decode_signal
from squall_core.wireless.power_control import Bids, compute_validated_scales
from squall_protos import wire_pb2 as wire
from squall_server.agent_group import AgentGroup
from squall_server.schedulers.synchronous import MIN_DEADLINE_SECONDS, SynchronousServer

# Per round. Each retry doubles the timeout.
_MAX_SLOT_RETRIES = 6


@dataclass(frozen=True)
class _SlotTimeout:
    slot: int


class OverTheAirServer(SynchronousServer):
    """A synchronous server that sees the workers' deltas only through the analog channel.

    A signal cannot be added to a superposition afterward, so a slot with a missing signal is repeated in full.
    """

    def __init__(self, context: BuildContext, group: AgentGroup, settings: BaseRoundsSettings) -> None:
        super().__init__(context, group, settings)
        self._counters["repeated_slots"] = 0
        self._segment_sizes = group.learner.layout.parameter_segment_sizes
        self._power_control, self._slot_retry_count = settings.air.power_control.build(), 0
        self._power_requests: dict[str, wire.ClientUpdate] = {}
        self._pending_grants: dict[str, wire.TransmitGrant] = {}
        """The grant that decodes each outstanding ReceivedSignal, by its `agent`, which is "" for a superposition."""
        self._estimated_delta: Floats = np.zeros(0)

    def _handle_message(self, now: float, message: Message) -> Effects:
        if message.sender == PROXY and type(message.body) is wire.ReceivedSignal:
            return self._on_received_signal(now, message.body, message.payload)
        return super()._handle_message(now, message)

    def state(self) -> NamedArrays:
        return super().state() | add_prefix("rule", self._power_control.state())

    def restore(self, state: NamedArrays) -> None:
        super().restore(state)
        self._power_control.restore(select_prefix("rule", state))

    def _collect_metrics(self) -> dict[str, float]:
        return convert_metrics(self._power_control.metrics()) | super()._collect_metrics()

    def _on_scheduler_timer(self, now: float, token: Any) -> Effects:
        if token == _SlotTimeout(self._request_id):
            return self._retry_slot(now)
        return super()._on_scheduler_timer(now, token)

    def _start_training(self, now: float) -> list[Effect]:
        self._slot_retry_count = 0
        return super()._start_training(now)

    def _send_requests(self, now: float, workers: list[str], is_retry: bool = False) -> list[Effect]:
        self._power_requests = {}
        return super()._send_requests(now, workers, is_retry)

    def _add_update(self, sender: str, update: wire.ClientUpdate, payload: bytes | memoryview) -> bool:
        """Store `update` as a power request if it has a finite, non-negative power for each segment."""
        powers = update.segment_powers
        if is_valid := len(powers) == len(self._segment_sizes) and all(0 <= power < math.inf for power in powers):
            self._power_requests[sender] = update
        return is_valid

    def _on_all_responses(self, now: float) -> list[Effect]:
        """Send the grants, or close the round as empty if no worker can transmit."""
        if all(request.all_symbols_truncated for request in self._power_requests.values()):
            return self._close_round(now, None)
        senders = sorted(self._power_requests)
        bids = self._build_bids(senders)
        scales = compute_validated_scales(self._power_control, bids)
        grants = {
            sender: wire.TransmitGrant(
                slot=self._request_id,
                scales=sender_scales,
                aggregation_weight=weight,
                sender_count=len(senders),
                superposed=bids.superposed,
                issued_at=now,
                group=self._group.index,
            )
            for sender, sender_scales, weight in zip(senders, scales, bids.shares, strict=True)
        }
        sum_grant = wire.TransmitGrant(scales=compute_superposition_scales(scales, bids.shares), aggregation_weight=1)
        self._pending_grants = {"": sum_grant} if bids.superposed else dict(grants)
        self._estimated_delta = np.zeros(sum(self._segment_sizes))
        bandwidth = min(self._context.radios[agent].bandwidth for agent in bids.agents)
        airtime_seconds = len(self._pending_grants) * sum(self._segment_sizes) / bandwidth
        # The time that the power requests took is an estimate of the signals' round trip.
        timeout_seconds = (MIN_DEADLINE_SECONDS + now - self._round_started_at) * 2**self._slot_retry_count
        return [
            *(effect for sender, grant in grants.items() for effect in self._channels[sender].send(now, grant=grant)),
            SetTimer(now + 2 * airtime_seconds + timeout_seconds, _SlotTimeout(self._request_id)),
        ]

    def _build_bids(self, senders: list[str]) -> Bids:
        """Return the power requests of `senders` as arrays, the input of the power control rule."""
        agents, settings = list(map(parse_agent_index, senders)), self._settings.air
        weights = np.array([self._power_requests[sender].sample_weight for sender in senders])
        return Bids(
            agents=agents,
            costs=np.array([self._power_requests[sender].segment_powers for sender in senders]),
            shares=weights / weights.sum(),
            budgets=np.array([self._context.radios[agent].power for agent in agents]),
            noise=np.array([self._context.radios[agent].noise for agent in agents]),
            sizes=self._segment_sizes,
            superposed=settings.form == "superposition",
            pooled=settings.budget == "total",
        )

    def _on_received_signal(self, now: float, header: wire.ReceivedSignal, payload: bytes | memoryview) -> Effects:
        is_expected = (
            not self._is_shutting_down and header.slot == self._request_id and header.agent in self._pending_grants
        )
        if not is_expected or (signal := unpack_vector(payload, "float32", sum(self._segment_sizes))) is None:
            return ()
        grant = self._pending_grants.pop(header.agent)
        self._estimated_delta += decode_signal(signal, grant.scales, grant.aggregation_weight, self._segment_sizes)
        return () if self._pending_grants else self._close_round(now, self._estimated_delta)

    def _retry_slot(self, now: float) -> Effects:
        if self._slot_retry_count == _MAX_SLOT_RETRIES:
            return self._request_stop(
                wire.FAILED,
                f"round {self._counters['rounds'] + 1} was missing an analog signal in {_MAX_SLOT_RETRIES + 1} "
                "consecutive slots. Check the agents' links to the proxy, or set exchange.uplink='digital'.",
            )
        self._slot_retry_count += 1
        self._counters["repeated_slots"] += 1
        self._buffer_aggregator.take()  # Discard the buffer deltas, which the workers send again.
        self._pending_grants, self._update_count = {}, 0
        # The retry includes the model, so that a worker that has lost its update can still respond.
        return self._send_requests(now, sorted(self._power_requests), is_retry=True)
