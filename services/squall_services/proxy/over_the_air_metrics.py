"""The aggregation error, energy and airtime of one slot (a round's analog transmission), as a line of air.jsonl."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from squall_core.arrays import Array, Floats
from squall_core.wireless import over_the_air
from squall_core.wireless.fading import RadioSettings
from squall_protos.wire_pb2 import TransmitGrant

_DIGITAL_BITS_PER_VALUE = 32


class SlotMetrics:
    """Decodes the received signals as the server does, and compares the result with the agents' true deltas.

    For deltas d_i [D] with weights w_i, error = |decoded - sum_i w_i d_i| / sqrt(sum_i w_i |d_i|^2). The norm of the
    mean delta would be a poor divisor, since it tends to 0 as training converges.
    """

    def __init__(self, segment_sizes: list[int]) -> None:
        self.segment_sizes = segment_sizes
        self.by_agent: dict[int, dict[str, Any]] = {}
        """The metrics of each agent that has transmitted."""
        self._grants: list[TransmitGrant] = []
        self._true_mean, self._decoded_mean = np.zeros((2, sum(segment_sizes)))
        self._mean_squared_norm, self._channel_use_count, self._airtime_seconds = 0.0, 0, 0.0

    def record_signal(
        self, agent: int, grant: TransmitGrant, true_delta: Floats, received: Floats, costs: dict[str, float]
    ) -> None:
        """Record one agent's transmission. Under superposition, `received` is its faded signal without noise."""
        squared_norm = float(np.square(true_delta, dtype=np.float64).sum())
        self._true_mean += grant.aggregation_weight * true_delta
        self._mean_squared_norm += grant.aggregation_weight * squared_norm
        self._grants.append(grant)
        error = over_the_air.decode_signal(received, grant.scales, 1.0, self.segment_sizes) - true_delta
        self.by_agent[agent] = {"error": _compute_relative_error(error, squared_norm), **costs}

    def record_reception(self, grant: TransmitGrant, received: Floats, airtime_seconds: float) -> None:
        """Record a signal that the server receives: one agent's, or the superposition of all."""
        if grant.superposed:
            scales = over_the_air.compute_superposition_scales(
                np.array([sender_grant.scales for sender_grant in self._grants]),
                np.array([sender_grant.aggregation_weight for sender_grant in self._grants]),
            )
            grant = TransmitGrant(scales=scales, aggregation_weight=1)
        self._decoded_mean += over_the_air.decode_signal(
            received, grant.scales, grant.aggregation_weight, self.segment_sizes
        )
        self._channel_use_count += len(received)
        self._airtime_seconds += airtime_seconds

    def build_log_line(self, radios: Sequence[RadioSettings]) -> dict[str, Any]:
        agents = sorted(self.by_agent)
        columns = {name: [self.by_agent[agent][name] for agent in agents] for name in self.by_agent[agents[0]]}
        return {
            "error": _compute_relative_error(self._decoded_mean - self._true_mean, self._mean_squared_norm),
            "silenced": sum(columns["silenced"]) / len(agents),
            "energy": sum(columns["energy"]),
            "channel_uses": self._channel_use_count,
            "airtime_seconds": self._airtime_seconds,
            "digital_energy": sum(columns["digital_energy"]),
            "digital_airtime_seconds": sum(
                self.by_agent[agent]["digital_channel_uses"] / radios[agent].bandwidth for agent in agents
            ),
            "agents": {"id": agents, **columns},
        }


def compute_signal_costs(
    radio: RadioSettings, distance: float, signal: Array, channel: Array, truncated_fraction: float
) -> dict[str, float]:
    """Return the costs of transmitting `signal` [D] through `channel` [D].

    The "digital_" baseline sends the same D values as float32 at the Shannon rate, with `radio.power` / D per symbol.
    """
    symbol_count = len(signal)
    (power,) = over_the_air.compute_segment_powers(signal.astype(np.complex128), [symbol_count])
    symbol_power = radio.power / symbol_count
    digital_symbol_count = over_the_air.compute_shannon_symbols(
        _DIGITAL_BITS_PER_VALUE * symbol_count, np.abs(channel) ** 2, symbol_power, radio.noise
    )
    return {
        "distance": distance,
        "power": power,
        "energy": power / radio.bandwidth,
        "silenced": truncated_fraction,
        "channel_uses": symbol_count,
        "digital_channel_uses": digital_symbol_count,
        "digital_energy": digital_symbol_count * symbol_power / radio.bandwidth,
    }


def _compute_relative_error(error: Floats, reference_squared_norm: float) -> float | None:
    return float(np.linalg.norm(error)) / math.sqrt(reference_squared_norm) if reference_squared_norm else None
