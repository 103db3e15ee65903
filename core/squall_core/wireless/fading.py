"""The radio model of a link: Rayleigh block fading with distance-dependent path loss."""

import math

from pydantic import Field, field_validator

from squall_core.config.settings import Settings
from squall_core.config.units import LENGTH, DistanceRange, Duration, Frequency, Power, Range
from squall_core.randomness import stream

_BLOCKS_PER_CHUNK = 256


class RadioSettings(Settings):
    """The `network.radio` section."""

    power: Power = "1W"  # type: ignore[assignment]
    """The transmit power budget for one message, summed over all of its symbols."""
    noise: Power = "1e-13W"  # type: ignore[assignment]
    """The receiver's noise power per symbol."""
    distance: DistanceRange = "30m..50m"  # type: ignore[assignment]
    """The distance between two nodes. A range is sampled uniformly, once for each pair."""
    path_loss_exponent: float = Field(2.2, gt=0, le=10)
    """The path loss exponent n: the mean channel gain at a distance of d meters is 1 / d^n."""
    coherence: Duration = "20ms"  # type: ignore[assignment]
    """The coherence time, for which the fading gain of a digital link stays constant."""
    bandwidth: Frequency = "1MHz"  # type: ignore[assignment]
    """The symbol rate of an analog uplink, and the bandwidth of a link with `rate: fading`."""
    bits_per_symbol: float = Field(2.0, gt=0, le=32)
    """The spectral efficiency at which digital messages are coded."""

    @field_validator("distance")
    @classmethod
    def _validate_distance(cls, distance: Range) -> Range:
        if not 1e-3 <= distance.low <= distance.high <= 1e12:
            raise ValueError(f"must be at least 0.001m and at most 1e9km, but is {LENGTH.format_range(distance)}.")
        return distance


def sample_distance(radio: RadioSettings, edge: tuple[int, int], seed: int) -> float:
    """Return the distance in meters between the endpoints of `edge`. It is the same in both directions."""
    return radio.distance.interpolate(stream(seed, "distance", *sorted(edge)).random())


def compute_outage_threshold(radio: RadioSettings, distance: float, size_bytes: int) -> float:
    """Return the minimum fading gain |h|^2 at which a message of `size_bytes` can be decoded.

    Decoding succeeds if the capacity log2(1 + |h|^2 mean_snr) reaches R = `radio.bits_per_symbol`. The threshold is
    therefore (2^R - 1) / mean_snr, and the outage probability under Rayleigh fading is 1 - exp(-threshold).
    """
    return (2**radio.bits_per_symbol - 1) / compute_mean_snr(radio, distance, size_bytes)


def compute_mean_snr(radio: RadioSettings, distance: float, size_bytes: int) -> float:
    """Return the mean signal-to-noise ratio per symbol, (P / n) distance^-alpha / noise.

    A message of `size_bytes` divides the power P equally among its n symbols, and alpha is the path loss exponent.
    """
    symbol_count = max(1, math.ceil(8 * size_bytes / radio.bits_per_symbol))
    return radio.power / (radio.noise * symbol_count * distance**radio.path_loss_exponent)


class BlockFading:
    """The fading gain |h|^2 of one link: exponential with mean 1, and independent between coherence blocks.

    The gain depends on the time and not on the traffic, so algorithms that run with the same seed see the same fading.
    """

    def __init__(self, seed: int, link_name: str, coherence_seconds: float) -> None:
        self._seed, self._link_name, self._coherence_seconds = seed, link_name, coherence_seconds
        self._chunk_index = -1

    def get_gain(self, now: float) -> float:
        return self.get_block_gain(int(now / self._coherence_seconds))

    def get_block_gain(self, block_index: int) -> float:
        # Each chunk of blocks has its own random stream, so blocks can be accessed in any order.
        chunk_index, offset = divmod(block_index, _BLOCKS_PER_CHUNK)
        if chunk_index != self._chunk_index:
            self._chunk_index = chunk_index
            self._gains = stream(self._seed, "fades", self._link_name, chunk_index).exponential(size=_BLOCKS_PER_CHUNK)
        return self._gains[offset]
