"""The stages of the link model: partitions, rate limits, loss, fading, duplication, delay and reordering.

Each `build_*` function returns its stage for one link, or None if the link's settings do not enable it.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from squall_core.distributions import UNIT_MEAN_DISTRIBUTIONS
from squall_core.graphs import Edge
from squall_core.randomness import create_uniform_sampler, stream
from squall_core.wireless.fading import (
    BlockFading,
    RadioSettings,
    compute_mean_snr,
    compute_outage_threshold,
    sample_distance,
)
from squall_services.proxy.bandwidth_trace import TraceRateLimiter
from squall_services.proxy.settings import FADING, LinkSettings

Impairment = Callable[[float, int], Sequence[float]]
"""Maps the time at which a message enters a stage, and its size in bytes, to its exit times: none if it is lost."""
RateLimiter = Callable[[float, float, int], float]
"""Maps a message's arrival time, the time at which the link is free, and its size in bytes to its departure time."""
# Under `rate: fading`, a message that would take more coherence intervals than this is dropped.
_MAX_FADING_BLOCKS = 100_000


@dataclass(frozen=True)
class Route:
    """One directed link. It is the argument of `LinkFaultSettings.build`."""

    settings: LinkSettings
    edge: Edge
    """The sender's and the receiver's agent index. The server's index is -1."""
    seed: int
    cuts: Sequence[tuple[float, float]] = ()
    """The (start, end) times, in seconds, during which the link drops every message."""
    trace: Sequence[int] = ()
    """The timestamps of the link's bandwidth trace, in milliseconds."""
    previously_sent_count: int = 0
    """The messages sent before the proxy restarted. It is part of the seed, so that random draws do not repeat."""
    counts: Counter[str] = field(default_factory=Counter)
    """Counters shared by all links of the proxy, which are recorded under `network` in the run's metrics."""

    def stream(self, purpose: str) -> np.random.Generator:
        """Return a random generator that is seeded from the run's seed, this link and `purpose`."""
        restart_key = [self.previously_sent_count] if self.previously_sent_count else []
        return stream(self.seed, purpose, *self.edge, *restart_key)

    def build_fading(self, radio: RadioSettings) -> tuple[float, BlockFading]:
        """Return the link's length in meters and its Rayleigh fading process."""
        return sample_distance(radio, self.edge, self.seed), BlockFading(self.seed, str(self.edge), radio.coherence)


def build_cut(route: Route) -> Impairment | None:
    """Drop every message during the windows in `route.cuts`."""
    if not (windows := sorted(route.cuts, reverse=True)):
        return None

    def apply_cut(now: float, size: int) -> Sequence[float]:
        while windows and windows[-1][1] <= now:
            windows.pop()
        return () if windows and windows[-1][0] <= now else (now,)

    return apply_cut


def build_bottleneck(route: Route) -> Impairment | None:
    """Pass messages through a rate-limited drop-tail queue, which admits a message of any size unless it is full."""
    if (rate_limiter := _build_rate_limiter(route)) is None:
        return None
    queue, queued_bytes = deque[tuple[float, int]](), 0  # Each entry is (departure time, size).

    def enqueue_message(now: float, size: int) -> Sequence[float]:
        nonlocal queued_bytes
        while queue and queue[0][0] <= now:
            queued_bytes -= queue.popleft()[1]
        if queued_bytes >= route.settings.queue:
            return ()
        if (departs_at := rate_limiter(now, queue[-1][0] if queue else now, size)) == math.inf:
            return ()
        queue.append((departs_at, size))
        queued_bytes += size
        return (departs_at,)

    return enqueue_message


def _build_rate_limiter(route: Route) -> RateLimiter | None:
    rate, radio = route.settings.rate, route.settings.radio
    if route.trace:
        return TraceRateLimiter(route.trace)
    if isinstance(rate, float):
        return lambda now, free_at, size: free_at + 8 * size / rate
    if rate != FADING or radio is None:
        return None
    distance, fading = route.build_fading(radio)

    def transmit_at_capacity(now: float, free_at: float, size: int) -> float:
        """Send at the Shannon capacity of each fading block, bandwidth * log2(1 + SNR |h|^2) bits per second."""
        remaining_bits, snr = 8.0 * size, compute_mean_snr(radio, distance, size)
        if remaining_bits > _MAX_FADING_BLOCKS * radio.coherence * radio.bandwidth * math.log2(1 + snr):
            return math.inf
        first_block = int(free_at / radio.coherence)
        for block in range(first_block, first_block + _MAX_FADING_BLOCKS):
            capacity = radio.bandwidth * math.log2(1 + snr * fading.get_block_gain(block))
            block_ends_at = (block + 1) * radio.coherence
            if remaining_bits < (block_bits := capacity * (block_ends_at - free_at)):
                return free_at + remaining_bits / capacity
            remaining_bits, free_at = remaining_bits - block_bits, block_ends_at
        return math.inf

    return transmit_at_capacity


def build_loss(route: Route) -> Impairment | None:
    """Drop messages independently, or in bursts that follow the two-state Gilbert-Elliott model.

    For a mean burst length B and an overall loss L, the bad state drops everything and the good state nothing, with
    P(bad -> good) = 1 / B and P(good -> bad) = L / ((1 - L) B).
    """
    loss, burst = route.settings.loss, route.settings.burst
    if not (loss or burst):
        return None
    sample_uniform = create_uniform_sampler(route.stream("loss"))
    if burst is None or loss == 1:
        return lambda now, size: () if sample_uniform() < loss else (now,)
    # Both pairs are indexed by `is_bad`.
    if burst.length:
        transition_probabilities, loss_probabilities = (loss / (1 - loss) / burst.length, 1 / burst.length), (0.0, 1.0)
    else:
        transition_probabilities, loss_probabilities = (burst.enter or 0, burst.leave or 0), (loss, burst.bad_loss)
    is_bad = False

    def apply_burst_loss(now: float, size: int) -> Sequence[float]:
        nonlocal is_bad
        is_lost = sample_uniform() < loss_probabilities[is_bad]
        is_bad ^= sample_uniform() < transition_probabilities[is_bad]
        return () if is_lost else (now,)

    return apply_burst_loss


def build_outage(route: Route) -> Impairment | None:
    """Drop a message if the channel gain is below its outage threshold, unless the rate adapts to the fading."""
    if (radio := route.settings.radio) is None or route.settings.rate == FADING:
        return None
    distance, fading = route.build_fading(radio)
    return lambda now, size: (now,) if fading.get_gain(now) >= compute_outage_threshold(radio, distance, size) else ()


def build_duplication(route: Route) -> Impairment | None:
    if not (probability := route.settings.duplicate):
        return None
    sample_uniform = create_uniform_sampler(route.stream("duplicate"))
    return lambda now, size: (now, now) if sample_uniform() < probability else (now,)


def build_delay(route: Route) -> Impairment | None:
    """Delay each message by max(0, d + j): d is uniform in the range `delay`, and j has mean 0 and std `jitter`."""
    settings = route.settings
    if not (settings.delay.high or settings.jitter):
        return None
    generator, interpolate_delay = route.stream("delay"), settings.delay.interpolate
    distribution = UNIT_MEAN_DISTRIBUTIONS[settings.distribution]
    if not (jitter_scale := settings.jitter / distribution.std):
        sample_uniform = create_uniform_sampler(generator)
        return lambda now, size: (now + interpolate_delay(sample_uniform()),)
    return lambda now, size: (
        now + max(0.0, interpolate_delay(generator.random()) + jitter_scale * (distribution.sample(generator) - 1)),
    )


def build_reordering(route: Route) -> Impairment | None:
    """Delay a fraction `reorder` of the messages by `reorder_by`, so that later ones overtake them."""
    if not (probability := route.settings.reorder):
        return None
    sample_uniform, delay_seconds = create_uniform_sampler(route.stream("reorder")), route.settings.reorder_by
    return lambda now, size: (now + delay_seconds if sample_uniform() < probability else now,)


IMPAIRMENT_BUILDERS = (
    build_cut,
    build_bottleneck,
    build_loss,
    build_outage,
    build_duplication,
    build_delay,
    build_reordering,
)
"""In the order in which a message passes the stages."""
