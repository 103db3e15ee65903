"""Standardization, and the running statistics that normalize observations and rewards."""

import numpy as np

from squall_core.arrays import Floats, NamedArrays


def standardize(values: Floats, group_ids: np.ndarray | None = None) -> Floats:
    """Return (x - mean) / std of `values` [n]. With `group_ids` [n], each group has its own mean and std."""
    groups = np.zeros(len(values), int) if group_ids is None else np.unique(group_ids, return_inverse=True)[1]
    counts = np.bincount(groups)
    centered = values - (np.bincount(groups, values) / counts)[groups]
    return centered / (np.sqrt(np.bincount(groups, centered**2) / counts)[groups] + 1e-8)


def compute_moments(samples: Floats) -> Floats:
    """Return the moments [1 + 2 d] of `samples` [n, d]: n, the sums, and the sums of squares.

    Moments are additive, so those of different agents can be merged in any order and after any delay.
    """
    samples = samples.astype(np.float64)
    return np.concatenate(([len(samples)], samples.sum(0), np.square(samples).sum(0)))


def compute_mean_and_scale(moments: Floats) -> tuple[Floats, Floats]:
    """Return the mean [d] and 1 / std [d] from `compute_moments`. The scale is 1 where all samples were 0."""
    mean, mean_square = moments[1:].reshape(2, -1) / (moments[0] or 1)
    variance = np.maximum(mean_square - mean**2, 1e-10 * np.abs(mean_square))
    return mean, np.where(variance > 0, variance, 1) ** -0.5


class RunningMeanStd:
    """The running mean and variance of a stream of vectors."""

    def __init__(self, size: int) -> None:
        self._statistics = {"count": np.array(0.0), "mean": np.zeros(size), "variance": np.ones(size)}

    def update(self, samples: Floats) -> None:
        """Merge in `samples` [n, size], with the parallel variance formula of Chan et al."""
        count, mean, variance = self._statistics["count"], self._statistics["mean"], self._statistics["variance"]
        weight = len(samples) / (count + len(samples))
        delta = samples.mean(0, dtype=np.float64) - mean
        self._statistics = {
            "count": np.array(count + len(samples)),
            "mean": mean + weight * delta,
            "variance": (1 - weight) * variance
            + weight * samples.var(0, dtype=np.float64)
            + weight * (1 - weight) * delta**2,
        }

    def to_arrays(self) -> NamedArrays:
        """Return "mean" and "scale" (1 / std) in float32, as `normalize_inputs` takes them."""
        scale = 1 / np.sqrt(self._statistics["variance"] + 1e-8)
        return {"mean": self._statistics["mean"].astype(np.float32), "scale": scale.astype(np.float32)}

    def state(self) -> NamedArrays:
        return self._statistics

    def restore(self, state: NamedArrays) -> None:
        self._statistics = state
