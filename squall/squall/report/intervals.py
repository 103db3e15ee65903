"""Means over seeds, with 95% confidence intervals from Student's t-distribution."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from squall.report.run_comparison import RunRecord
from squall.run_directory.metrics import DIVERGENCE_THRESHOLD
from squall_core.arrays import Floats

BAND_POINT_COUNT = 120
X_AXIS_LABELS = {
    "steps": "steps",
    "clock_seconds": "run clock (s)",
    "messages.bytes": "bytes sent",
    "energy": "energy sent (J)",
}
"""The cumulative metrics that can be the x-axis of a curve, with their labels."""


@dataclass(frozen=True)
class ConfidenceBand:
    """The band `mean` +/- `margin` at the points `x`. All three have shape [BAND_POINT_COUNT]."""

    x: Floats
    mean: Floats
    margin: Floats
    seed_count: int


def compute_mean_and_margin(values: Floats) -> tuple[Floats, Floats]:
    """Return the mean of `values` [n, ...] over axis 0, and the half-width of its 95% confidence interval.

    The half-width is t(0.975, n - 1) * s / sqrt(n), where s is the sample standard deviation. It is NaN for n = 1.
    """
    if (n := len(values)) == 1:
        return values[0], np.full_like(values[0], np.nan)
    from scipy.special import stdtrit  # Deferred: it is slow to import, and a report on one run does not need it.

    return values.mean(0), stdtrit(n - 1, 0.975) * values.std(0, ddof=1) / np.sqrt(n)


def compute_final_interval(runs: Iterable[RunRecord], metric: str) -> tuple[float, float]:
    """Return the mean and margin over seeds of the final value of `metric`, or NaNs if no run has it."""
    values = _average_by_seed((run.seed, run.final_metrics[metric]) for run in runs if metric in run.final_metrics)
    mean, margin = compute_mean_and_margin(values) if len(values) else (np.nan, np.nan)
    return float(mean), float(margin)


def compute_band(runs: Sequence[RunRecord], metric: str, x_metric: str) -> ConfidenceBand | None:
    """Interpolate each run's curve of `metric` against `x_metric` onto a common grid, and average over seeds.

    A run that ends early keeps its last value. Otherwise the runs that reach a target first would leave the mean.
    """
    curves = [(run.seed, curve) for run in runs if (curve := extract_curve(run, metric, x_metric))]
    if not curves:
        return None
    grid = np.linspace(max(x[0] for _, (x, _) in curves), max(x[-1] for _, (x, _) in curves), BAND_POINT_COUNT)
    values = _average_by_seed((seed, np.interp(grid, *curve)) for seed, curve in curves)
    return ConfidenceBand(grid, *compute_mean_and_margin(values), len(values))


def extract_curve(run: RunRecord, metric: str, x_metric: str) -> tuple[Floats, Floats] | None:
    """Return (x, y) without missing or diverged points, or None if no point with a nonzero x remains."""
    if not {metric, x_metric} <= run.curves.keys():
        return None
    x, y = run.curves[x_metric], run.curves[metric]
    is_valid = np.isfinite(x) & (abs(y) < DIVERGENCE_THRESHOLD)
    # Make x non-decreasing: a resumed run's counters can fall back to those of its checkpoint.
    return (np.maximum.accumulate(x[is_valid]), y[is_valid]) if x[is_valid].any() else None


def _average_by_seed(samples: Iterable[tuple[int, float | Floats]]) -> Floats:
    """Return one mean for each seed in the (seed, value) `samples`, because runs with one seed are not independent."""
    values_by_seed = defaultdict(list)
    for seed, value in samples:
        values_by_seed[seed].append(value)
    return np.array([sum(values) / len(values) for values in values_by_seed.values()], float)
