"""The simulated analog uplink from the agents to the server: Rayleigh fading, superposition and Gaussian noise.

A slot is one transmission by all of a round's agents. Agent i sends x_i through the channel h_i, both complex [D]. The
server receives Re(h_i x_i) + noise for each agent on orthogonal channels, or sum_i Re(h_i x_i) + noise if superposed.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from squall_core.arrays import Array, Floats, as_payload
from squall_core.interfaces.analog_channel import AnalogChannel
from squall_core.node.base import Message
from squall_core.node.names import PROXY, SERVER, SERVER_INDEX, format_agent_name, parse_agent_index
from squall_core.randomness import stream
from squall_core.wireless import over_the_air
from squall_core.wireless.fading import RadioSettings, sample_distance
from squall_core.wireless.settings import OverTheAirSettings
from squall_protos.wire_pb2 import Pilot, PilotRequest, ReceivedSignal, TransmittedSignal
from squall_services.proxy.over_the_air_metrics import SlotMetrics, compute_signal_costs

_MAX_SYMBOLS = 150_000_000
# Per group of agents. A slot with a missing signal stays open until newer ones evict it.
_MAX_OPEN_SLOTS = 3
Deliveries = Sequence[tuple[float, Message]]
"""Messages, each with its arrival time."""


@dataclass
class _Slot:
    metrics: SlotMetrics
    signal_sum: Floats
    """Under superposition, the sum [D] of the faded signals so far."""
    free_at: float = 0.0
    """The time at which the slot's latest transmission ends."""


class OverTheAirChannel(AnalogChannel):
    def __init__(self, settings: OverTheAirSettings, radios: Sequence[RadioSettings], seed: int) -> None:
        self._settings, self._radios, self._seed = settings, radios, seed
        self._agent_names = set(map(format_agent_name, range(len(radios))))
        self._distances = [sample_distance(radio, (agent, SERVER_INDEX), seed) for agent, radio in enumerate(radios)]
        self._open_slots: defaultdict[int, dict[tuple[int, float], _Slot]] = defaultdict(dict)
        """By group, since each has a separate frequency band, and then by the grant's (slot, issued_at)."""
        self.log = []

    def transmit(self, now: float, message: Message) -> Deliveries:
        """Handle an agent's PilotRequest or TransmittedSignal. Any other or invalid `message` is ignored."""
        if message.sender not in self._agent_names:
            return ()
        agent, body = parse_agent_index(message.sender), message.body
        if type(body) is PilotRequest and 0 < body.symbol_count <= _MAX_SYMBOLS:
            _, channel_estimate = self._sample_channel(agent, body.slot, body.symbol_count)
            pilot = Pilot(slot=body.slot, mean_gain=self._compute_estimated_gain(agent))
            return [(now, Message(PROXY, message.sender, pilot, as_payload(channel_estimate)))]
        if type(body) is TransmittedSignal and _is_valid_header(body, len(message.payload), len(self._radios)):
            return self._transmit_signal(now, agent, body, message.payload)
        return ()

    def _transmit_signal(
        self, now: float, agent: int, header: TransmittedSignal, payload: bytes | memoryview
    ) -> Deliveries:
        """Return the server's ReceivedSignal, or nothing while a superposition still lacks signals.

        `payload` holds the signal, complex64 [D], and then the true delta, float32 [D], which only the metrics use.
        """
        grant, radio, symbol_count = header.grant, self._radios[agent], sum(header.segment_sizes)
        slot = self._get_or_open_slot(header)
        if agent in slot.metrics.by_agent or list(header.segment_sizes) != slot.metrics.segment_sizes:
            return ()
        signal = np.frombuffer(payload, np.complex64, symbol_count)
        channel, channel_estimate = self._sample_channel(agent, grant.slot, symbol_count)
        received = (channel * signal).real
        if not grant.superposed:
            received = self._add_noise(received, radio.noise, agent, grant.slot)

        true_delta = np.frombuffer(payload, np.float32, offset=signal.nbytes)
        threshold = self._settings.compute_threshold(self._compute_estimated_gain(agent))
        truncated_fraction = over_the_air.compute_truncated_fraction(true_delta, signal, channel_estimate, threshold)
        costs = compute_signal_costs(radio, self._distances[agent], signal, channel, truncated_fraction)
        slot.metrics.record_signal(agent, grant, true_delta, received, costs)
        is_complete = len(slot.metrics.by_agent) == grant.sender_count

        airtime_seconds = symbol_count / radio.bandwidth
        if grant.superposed:
            slot.signal_sum += received
            if not is_complete:
                return ()
            # Use the senders' worst noise and bandwidth, so that the result does not depend on the arrival order.
            noise_variance = max(self._radios[sender].noise for sender in slot.metrics.by_agent)
            airtime_seconds = symbol_count / min(self._radios[sender].bandwidth for sender in slot.metrics.by_agent)
            received = self._add_noise(slot.signal_sum, noise_variance, SERVER_INDEX - grant.group, grant.slot)
        slot.metrics.record_reception(grant, received, airtime_seconds)
        if is_complete:
            del self._open_slots[grant.group][grant.slot, grant.issued_at]
            self.log.append({"log": "air", "slot": grant.slot, **slot.metrics.build_log_line(self._radios)})
        slot.free_at = max(slot.free_at, now) + airtime_seconds
        source = "" if grant.superposed else format_agent_name(agent)
        reception = ReceivedSignal(slot=grant.slot, group=grant.group, agent=source)
        return [(slot.free_at, Message(PROXY, SERVER, reception, as_payload(received)))]

    def _get_or_open_slot(self, header: TransmittedSignal) -> _Slot:
        slots, key = self._open_slots[header.grant.group], (header.grant.slot, header.grant.issued_at)
        if key not in slots:
            if len(slots) == _MAX_OPEN_SLOTS:
                del slots[next(iter(slots))]
            slots[key] = _Slot(SlotMetrics(list(header.segment_sizes)), np.zeros(sum(header.segment_sizes)))
        return slots[key]

    def _sample_channel(self, agent: int, slot: int, symbol_count: int) -> tuple[Array, Array]:
        """Return the channel h [D] and the agent's estimate of it.

        The seed depends only on `agent` and `slot`, so the pilot and the signal get the same h without storing it.
        """
        generator, mean_gain = stream(self._seed, "air", agent, slot), self._compute_mean_gain(agent)
        return over_the_air.sample_channel(symbol_count, mean_gain, self._settings.estimation_error, generator)

    def _compute_mean_gain(self, agent: int) -> float:
        """Return the mean of |h|^2, which path loss determines."""
        return self._distances[agent] ** -self._radios[agent].path_loss_exponent

    def _compute_estimated_gain(self, agent: int) -> float:
        """Return the mean squared magnitude of the agent's channel estimate."""
        return (1 - self._settings.estimation_error) * self._compute_mean_gain(agent)

    def _add_noise(self, signal: Floats, variance: float, channel_id: int, slot: int) -> Floats:
        noise = stream(self._seed, "noise", channel_id, slot).standard_normal(len(signal))
        return (signal + math.sqrt(variance) * noise).astype(np.float32)


def _is_valid_header(header: TransmittedSignal, payload_bytes: int, agent_count: int) -> bool:
    grant = header.grant
    return (
        0 < payload_bytes == 12 * sum(header.segment_sizes)  # One complex64 and one float32 for each symbol.
        and len(grant.scales) == len(header.segment_sizes)
        and 0 < grant.aggregation_weight <= 1
        and grant.group < agent_count
        and math.isfinite(grant.issued_at)
    )
