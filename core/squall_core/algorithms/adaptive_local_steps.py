"""The controller of Wang, Tuor et al. (2019), which adapts FedAvg's number of local steps tau to a time budget.

Agent i has the loss F_i, and the model w_i at the end of a round. w is the weighted mean of the w_i, and F that of
the F_i. Each round, the server selects the tau that minimizes an upper bound on the final loss.
"""

import math
from typing import NamedTuple

import numpy as np

from squall_core.arrays import Floats

MAX_LOCAL_STEPS = 100
_MIN_SMOOTHNESS, _MAX_GROWTH_FACTOR = 1e-5, 10


class SmoothnessConstants(NamedTuple):
    """The estimates that the loss bound depends on, averaged over the agents."""

    lipschitz: float
    """rho, the Lipschitz constant of the loss."""
    smoothness: float
    """beta, the Lipschitz constant of the gradient."""
    gradient_divergence: float
    """delta, the distance between the agents' gradients and their mean."""
    learning_rate: float
    """eta for tau > 1."""
    single_step_learning_rate: float
    """eta for tau = 1."""


def estimate_smoothness(points: list[Floats], losses: list[float], gradients: list[Floats]) -> tuple[float, float]:
    """Return one agent's (rho_i, beta_i), from its `losses` and `gradients` [D] at the `points` w and w_i [D].

        rho_i = |F_i(w_i) - F_i(w)| / |w_i - w|
        beta_i = |grad F_i(w_i) - grad F_i(w)| / |w_i - w|

    In the first round there is no w_i, and both are 0.
    """
    if len(points) < 2:
        return 0.0, 0.0
    if (distance := float(np.linalg.norm(points[0] - points[1]))) <= 1e-10:
        return 0.0, _MIN_SMOOTHNESS
    beta = float(np.linalg.norm(gradients[0] - gradients[1])) / distance
    return abs(losses[0] - losses[1]) / distance, max(beta, _MIN_SMOOTHNESS)


def compute_gradient_divergence(gradients: Floats, weights: Floats) -> float:
    """Return delta, the mean of |grad F_i(w) - grad F(w)| for `gradients` [N, D] with `weights` [N]."""
    mean_gradient = np.average(gradients, 0, weights)
    return float(np.average(np.linalg.norm(gradients - mean_gradient, axis=1), weights=weights))


def compute_loss_bounds(
    constants: SmoothnessConstants,
    phi: float,
    step_seconds: float,
    aggregation_seconds: float,
    budget_seconds: float,
    max_steps: int,
) -> Floats:
    """Return the bound G(tau) on the final loss for tau = 1 to `max_steps`, [max_steps]. Overflow gives infinity.

    With c = `step_seconds`, b = `aggregation_seconds`, and R = `budget_seconds` for the whole run:

        h = max(0, (delta / beta) ((eta beta + 1)^tau - 1) - eta delta tau)
        A = (c tau + b) / ((R - b - c) tau)
        G = A / (2 eta phi) + sqrt(A^2 / (2 eta phi)^2 + rho h / (eta phi tau)) + rho h
    """
    (rho, beta, delta, *_), tau = constants, np.arange(1.0, max_steps + 1)
    eta = np.where(tau == 1, constants.single_step_learning_rate, constants.learning_rate)
    with np.errstate(all="ignore"):
        h = np.maximum(delta / beta * np.expm1(tau * np.log1p(eta * beta)) - eta * delta * tau, 0)
        a = (step_seconds * tau + aggregation_seconds) / ((budget_seconds - aggregation_seconds - step_seconds) * tau)
        cost_term = a / (2 * eta * phi)
        g = cost_term + np.sqrt(cost_term**2 + rho * h / (eta * phi * tau)) + rho * h
    return np.nan_to_num(g, nan=math.inf, posinf=math.inf)


def select_local_steps(
    constants: SmoothnessConstants,
    phi: float,
    step_seconds: float,
    aggregation_seconds: float,
    budget_seconds: float,
    current_steps: int,
) -> int:
    """Return the tau that minimizes `compute_loss_bounds`, up to 10 * `current_steps` and MAX_LOCAL_STEPS."""
    max_steps = min(_MAX_GROWTH_FACTOR * current_steps, MAX_LOCAL_STEPS)
    bounds = compute_loss_bounds(constants, phi, step_seconds, aggregation_seconds, budget_seconds, max_steps)
    return 1 + int(bounds.argmin())


def compute_final_local_steps(
    planned_steps: int, step_seconds: float, aggregation_seconds: float, remaining_seconds: float
) -> int | None:
    """Return tau for the last training round, or None if the next round need not be the last.

    A run ends with a one-step round that only evaluates the loss. If that would not fit into `remaining_seconds`
    after `planned_steps`, the result is the largest tau that does fit, but at least 1.
    """
    if step_seconds * (planned_steps + 1) + 2 * aggregation_seconds < remaining_seconds:
        return None
    max_steps = math.floor((remaining_seconds - 2 * aggregation_seconds - step_seconds) / step_seconds + 1e-9)
    return min(max(max_steps, 1), planned_steps)
