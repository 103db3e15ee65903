"""The signal processing of over-the-air aggregation. Equation numbers refer to Xing et al.

Each of N agents transmits an update of D values as analog amplitudes, one per symbol, over a fading channel. An update
consists of K segments, each with its own scale factor. Under superposition the server receives the sum of all
signals. Otherwise it receives each on an orthogonal channel.
"""

import math
from collections.abc import Sequence

import numpy as np

from squall_core.arrays import Array, Floats

# Keeps a signal within its power budget after rounding to float32.
_HEADROOM_FACTOR = 1 - 1e-6


def sample_channel(
    symbol_count: int, mean_gain: float, estimation_error: float, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Return Rayleigh coefficients h ~ CN(0, g) and the agent's estimate of them, both complex64 [symbol_count].

    As for an MMSE estimate, h = estimate + error. The two terms are independent, with variances (1 - e) g and e g,
    where g is `mean_gain` and e is `estimation_error`.
    """

    def sample_complex_normal(variance: float) -> Array:
        return (generator.standard_normal(2 * symbol_count, np.float32) * math.sqrt(variance / 2)).view(np.complex64)

    estimate = sample_complex_normal((1 - estimation_error) * mean_gain)
    return (estimate + sample_complex_normal(estimation_error * mean_gain) if estimation_error else estimate), estimate


def invert_channel(update: Floats, estimate: Array, threshold: float, mean_gain: float) -> Array:
    """Return the signal u of truncated channel inversion at scale 1 (equation 14), complex128 [D].

    u = c 1[|h| >= h0] update / h, where h is `estimate` and h0 is `threshold`. The factor c = exp(h0^2 / mean_gain)
    is the inverse of the probability that a symbol is sent, so E[h u] = update.
    """
    is_sent = np.abs(estimate) >= max(threshold, math.ulp(0))
    signal = np.zeros(len(update), np.complex128)
    if is_sent.any():
        signal[is_sent] = update[is_sent].astype(np.float64) * math.exp(threshold**2 / mean_gain) / estimate[is_sent]
    return signal


def compute_truncated_fraction(update: Floats, signal: Array, estimate: Array, threshold: float) -> float:
    """Return the fraction of symbols that `signal` omits. A zero in `update` counts if |estimate| < `threshold`."""
    return float(np.where(update == 0, np.abs(estimate) < threshold, signal == 0).mean())


def compute_segment_powers(signal: Array, segment_sizes: Sequence[int]) -> list[float]:
    """Return the squared norm of each segment of `signal`, [K]."""
    return [float(np.vdot(segment, segment).real) for segment in np.split(signal, np.cumsum(segment_sizes)[:-1])]


def compute_scales(
    segment_powers: Floats,
    weights: Floats,
    power_budgets: Floats,
    segment_sizes: Sequence[int],
    *,
    superposed: bool,
    pooled: bool,
) -> Floats:
    """Return the scale factors a [N, K] that minimize the noise in the decoded mean within the power budgets.

                     per-agent budgets (equation 16)        pooled budget (equation 13)
        orthogonal   a^2 = P / E                            a^2 = P w / (sqrt(E) sum of w sqrt(E))
        superposed   a^2 = w^2 min of P / (w^2 E)           a^2 = w^2 P / (sum of w^2 E)

    Sums and minima run over the agents. The factor is 0 where these expressions divide by zero.

    Args:
        segment_powers: E [N, K], the power of each segment's signal at scale 1.
        weights: w [N], the agents' weights in the mean.
        power_budgets: [N], in watts. A segment's budget P is the fraction segment size / D of it.
        segment_sizes: [K], summing to D.
        superposed: whether the signals add up in one channel.
        pooled: whether the smallest of `power_budgets` bounds the total power of all agents.
    """
    budgets = (power_budgets.min() if pooled else power_budgets[:, None]) * np.divide(segment_sizes, sum(segment_sizes))
    w = weights[:, None]
    if superposed:
        budget_usage = w**2 * segment_powers / budgets
        inverse_squared_scales = (budget_usage.sum(0) if pooled else budget_usage.max(0)) / w**2
    elif pooled:
        inverse_squared_scales = np.sqrt(segment_powers) * (w * np.sqrt(segment_powers)).sum(0) / (w * budgets)
    else:
        inverse_squared_scales = segment_powers / budgets
    return _HEADROOM_FACTOR * np.where(inverse_squared_scales > 0, inverse_squared_scales, np.inf) ** -0.5


def compute_superposition_scales(scales: Floats, weights: Floats) -> list[float]:
    """Return the divisor [K] of a received sum: the maximum over agents of `scales` [N, K] / `weights` [N]."""
    return (scales / weights[:, None]).max(0).tolist()


def decode_signal(received: Floats, scales: Sequence[float], weight: float, segment_sizes: Sequence[int]) -> Floats:
    """Return one term of the decoded mean (equation 15): `received` [D] * `weight` / `scales` [K], per segment.

    A segment whose scale is 0 decodes to 0. For a superposition, `weight` is 1.
    """
    return received * np.repeat([weight / scale if scale else 0.0 for scale in scales], segment_sizes)


def compute_shannon_symbols(bit_count: int, gains: Floats, symbol_power: float, noise_power: float) -> float:
    """Return the number of symbols that a capacity-achieving code needs for `bit_count` bits.

    That is bit_count / mean(log2(1 + symbol_power |h|^2 / noise_power)), with the mean over the `gains` |h|^2 [D].
    """
    return bit_count * math.log(2) / float(np.log1p(gains.astype(np.float64) * (symbol_power / noise_power)).mean())
