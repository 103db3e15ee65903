"""The model of one directed link: a pipeline of impairments, and its mean delay, rate and energy."""

import math
from collections.abc import Mapping, Sequence

from squall_services.proxy.bandwidth_trace import PACKET_BYTES
from squall_services.proxy.impairments import IMPAIRMENT_BUILDERS, Route
from squall_services.proxy.settings import FADING, LinkSettings


class Link:
    """The built-in impairments that a route's settings enable, followed by its custom `faults`."""

    def __init__(self, route: Route) -> None:
        builders = *IMPAIRMENT_BUILDERS, *(fault.build for fault in route.settings.faults)
        self._stages = [stage for build_stage in builders if (stage := build_stage(route))]

    def compute_arrival_times(self, now: float, size: int) -> Sequence[float]:
        """Return one arrival time for each delivered copy of a message of `size` bytes. `now` must not decrease."""
        times: Sequence[float] = (now,)
        for stage in self._stages:
            times = (
                stage(times[0], size)  # Fast path.
                if len(times) == 1
                else [exits_at for enters_at in times for exits_at in stage(enters_at, size)]
            )
        return times


def compute_mean_costs(settings: LinkSettings, trace: Sequence[int]) -> tuple[float, float]:
    """Return a link's mean delay in seconds and its rate in bytes per second.

    Under `rate: fading`, the radio's nominal code rate stands in for the variable rate.
    """
    delay_seconds, radio = settings.delay.interpolate(0.5) + settings.reorder * settings.reorder_by, settings.radio
    if trace:
        return delay_seconds, 1000 * PACKET_BYTES * len(trace) / trace[-1]
    if settings.rate == FADING and radio:
        return delay_seconds, radio.bandwidth * radio.bits_per_symbol / 8
    return delay_seconds, settings.rate / 8 if isinstance(settings.rate, float) else math.inf


def compute_energy_per_message(routes: Mapping[tuple[str, str], Route]) -> dict[tuple[str, str], float]:
    """Return the joules per message, power / bandwidth, of each route that has a radio.

    A message divides the power among its symbols, each 1 / bandwidth seconds long, so its size cancels out. The result
    is empty if any route has `rate: fading`, where the number of symbols depends on the channel.
    """
    if any(route.settings.rate == FADING for route in routes.values()):
        return {}
    return {
        endpoints: radio.power / radio.bandwidth
        for endpoints, route in routes.items()
        if (radio := route.settings.radio)
    }
