"""Generalized advantage estimation (GAE; Schulman et al., 2016)."""

import numpy as np

from squall_core.arrays import Bools, Floats


def compute_gae(
    rewards: Floats, values: Floats, terminated: Bools, done: Bools, discount: float, gae_lambda: float
) -> Floats:
    """Return the advantages A [T, B] of T time steps in B environments.

        delta[t] = r[t] + gamma (1 - terminated[t]) V[t + 1] - V[t]
        A[t] = delta[t] + gamma lambda (1 - done[t]) A[t + 1]

    `values` is [T + 1, B], and the other arrays are [T, B]. `done` is terminated or truncated, so a truncation ends
    the sum but still bootstraps from V[t + 1]. With lambda = 1, A + V is the discounted return.
    """
    advantages = rewards + discount * np.where(terminated, 0, values[1:]) - values[:-1]
    decay = discount * gae_lambda * ~done
    for t in range(len(advantages) - 2, -1, -1):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages
