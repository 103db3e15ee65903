"""Link settings, each with a statistic of the delivered messages and its closed-form value.

A statistic is a function of `send_times` [count] and `arrivals` [n, 2], as the senders in fake_agents return them.
"""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from scipy import special, stats

SCIPY_DISTRIBUTIONS = {
    "normal": stats.norm(),
    "uniform": stats.uniform(),
    "exponential": stats.expon(),
    "lognormal": stats.lognorm(1),
    "pareto": stats.pareto(2.5),
}
# The offered load is 8 Mbit/s.
_MESSAGE_COUNT, _MESSAGE_BYTES, _INTERVAL_SECONDS = 4000, 1000, 0.001
_RADIO = {"power": "20mW", "distance": "500m", "coherence": "1ms", "bandwidth": "2MHz"}
# A message is 4,000 symbols, which share the transmit power.
_MEAN_SNR = 0.02 / 4000 * 500**-2.2 / 1e-13


class LinkModel(NamedTuple):
    network: dict[str, Any]
    compute_statistic: Callable[[np.ndarray, np.ndarray], Any]
    expected: Any


def compute_loss_mask(send_times, arrivals):
    return ~np.isin(np.arange(len(send_times)), arrivals[:, 0])


def compute_loss_statistics(send_times, arrivals):
    """Return the fraction of messages that were lost, and the mean length of a burst of losses."""
    loss_mask = compute_loss_mask(send_times, arrivals)
    return loss_mask.mean(), np.mean([len(list(burst)) for is_lost, burst in itertools.groupby(loss_mask) if is_lost])


def compute_delays(send_times, arrivals):
    return arrivals[:, 1] - send_times[arrivals[:, 0].astype(int)]


def compute_bit_rate(send_times, arrivals):
    return 8 * _MESSAGE_BYTES * (len(arrivals) - 1) / np.ptp(arrivals[:, 1])


def build_jitter_model(name):
    distribution, quartiles = SCIPY_DISTRIBUTIONS[name], [0.25, 0.5, 0.75]
    return LinkModel(
        {"delay": "100ms", "jitter": "30ms", "distribution": name},
        lambda *timings: np.quantile(compute_delays(*timings), quartiles),
        pytest.approx(0.1 + 0.03 * (distribution.ppf(quartiles) - distribution.mean()) / distribution.std(), abs=0.004),
    )


LINK_MODELS = {
    **{name: build_jitter_model(name) for name in SCIPY_DISTRIBUTIONS},
    "loss": LinkModel({"loss": "25%"}, compute_loss_statistics, pytest.approx((0.25, 4 / 3), rel=0.08)),
    "burst": LinkModel({"loss": "40%", "burst": 4}, compute_loss_statistics, pytest.approx((0.4, 4), rel=0.13)),
    "duplicate": LinkModel(
        {"duplicate": "30%"},
        lambda send_times, arrivals: len(arrivals) / len(send_times),
        pytest.approx(1.3, abs=0.025),
    ),
    "reorder": LinkModel(
        {"reorder": "20%", "reorder_by": "300ms"},
        lambda *timings: (compute_delays(*timings) > 0.29).mean(),
        pytest.approx(0.2, abs=0.02),
    ),
    "rate-and-queue": LinkModel(
        {"rate": "2Mbit/s", "queue": "50kB"},
        lambda *timings: (compute_bit_rate(*timings), np.median(compute_delays(*timings))),
        pytest.approx((2e6, 50e3 * 8 / 2e6), rel=0.04),
    ),
    "trace": LinkModel({"trace": "link.trace", "queue": "50kB"}, compute_bit_rate, pytest.approx(4.8e6, rel=0.02)),
    "fading-rate": LinkModel(
        {"rate": "fading", "radio": _RADIO | {"bandwidth": "1MHz"}, "queue": "50kB"},
        compute_bit_rate,
        pytest.approx(1e6 * math.exp(1 / _MEAN_SNR) * special.exp1(1 / _MEAN_SNR) / math.log(2), rel=0.03),
    ),
    "outage": LinkModel(
        {"radio": _RADIO},
        lambda *timings: compute_loss_mask(*timings).mean(),
        pytest.approx(1 - math.exp(-3 / _MEAN_SNR), abs=0.015),
    ),
}


def measure_link_model(model, send_messages):
    """Return the statistic of `model`, measured with the sender `send_messages`. Print it for `pytest -rP`."""
    Path("link.trace").write_text("1\n1\n4\n10\n")
    measured = model.compute_statistic(*send_messages(model.network, _MESSAGE_COUNT, _INTERVAL_SECONDS, _MESSAGE_BYTES))
    print(measured)
    return measured
