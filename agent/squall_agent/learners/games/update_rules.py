"""The update rules of the game learners, as pure functions.

Policies x and action values q have the shape [k, A], for k states and A actions. x.q is the dot product of each row.
"""

from collections.abc import Callable

import numpy as np

from squall_core.arrays import Floats

Direction = Callable[[Floats, Floats], Floats]
"""Maps (x, q) to the ascent direction of x, [k, A]."""


def project_onto_simplex(points: Floats, floor: Floats | float = 0.0) -> Floats:
    """Return the Euclidean projection of each row of `points` [k, A] onto {x : sum(x) = 1, x >= floor}.

    The result is max(points - theta, floor), with theta chosen per row to make the sum 1. `floor` is [k, 1] or scalar.
    """
    action_count = points.shape[1]
    excess = (-np.sort(-points, axis=1) - floor).cumsum(1) - (1 - action_count * floor)
    theta = (excess / np.arange(1, action_count + 1)).max(1, keepdims=True)
    return np.maximum(points - theta, floor)


def compute_advantages(x: Floats, q: Floats) -> Floats:
    """Return D = q - x.q, the direction of IGA and GIGA. After projection it gives the same step as the gradient q."""
    return q - (x * q).sum(1, keepdims=True)


def compute_wolf_direction(x: Floats, q: Floats, equilibrium: Floats, losing_factor: float) -> Floats:
    """Return the WoLF direction: D = q - x.q if x.q > equilibrium.q (winning), and otherwise `losing_factor` * D."""
    advantages = compute_advantages(x, q)
    return np.where((equilibrium * advantages).sum(1, keepdims=True) < 0, advantages, losing_factor * advantages)


def compute_wpl_direction(x: Floats, q: Floats) -> Floats:
    """Return the WPL direction: with D = q - x.q, it is D (1 - x) where D > 0, and D x elsewhere."""
    advantages = compute_advantages(x, q)
    return advantages * np.where(advantages > 0, 1 - x, x)


def compute_q_learning_rate(visit_counts: Floats, sample_counts: Floats, forgetting: float) -> Floats:
    """Return alpha = (H + 1) m / ((H + 1) m + n), for a step toward the mean of m new targets of each entry.

    n is `visit_counts` before the step, m is `sample_counts`, and H is `forgetting`. With H = 0, Q is the mean of all
    targets. A larger H discounts the early targets, which were bootstrapped from poor value estimates.
    """
    weight = (forgetting + 1) * sample_counts
    return weight / (weight + visit_counts)
