"""The controller of `local_steps: adaptive`, against values computed by hand."""

import numpy as np
import pytest

import squall
from squall.planning.loader import load_plan
from squall_core.algorithms.adaptive_local_steps import (
    SmoothnessConstants,
    compute_final_local_steps,
    compute_gradient_divergence,
    compute_loss_bounds,
    estimate_smoothness,
    select_local_steps,
)
from table_files import build_task_section

CONSTANTS = SmoothnessConstants(
    lipschitz=5, smoothness=10, gradient_divergence=2, learning_rate=0.01, single_step_learning_rate=0.01
)


def test_smoothness_estimates_match_closed_form_for_quadratic_losses():
    losses, gradients = (lambda w: w**2 / 2, lambda w: (w - 3) ** 2), (lambda w: w, lambda w: 2 * (w - 3))
    local_models, mean_model, sample_counts = np.array([[0.0], [0.6]]), np.array([0.45]), np.array([1, 3])
    estimates = [
        estimate_smoothness([w, mean_model], [loss(w[0]), loss(0.45)], [gradient(w), gradient(mean_model)])
        for w, loss, gradient in zip(local_models, losses, gradients, strict=True)
    ]
    assert np.average(estimates, 0, sample_counts) == pytest.approx([3.76875, 1.75])
    gradients_at_mean = np.array([gradient(mean_model) for gradient in gradients])
    assert compute_gradient_divergence(gradients_at_mean, sample_counts) == pytest.approx(2.08125)


def test_loss_bounds_and_selected_steps_match_closed_form():
    bounds = compute_loss_bounds(CONSTANTS, 0.025, 0.01, 0.1, 15, 5)
    assert bounds == pytest.approx([29.550034, 17.285883, 14.523895, 14.049677, 14.369687])
    selected_steps = [
        select_local_steps(
            CONSTANTS._replace(gradient_divergence=divergence), 0.025, 0.01, aggregation_seconds, 15, 100
        )
        for divergence, aggregation_seconds in [(2, 0.1), (20, 0.1), (0, 0.1), (2, 1), (2, 0)]
    ]
    assert selected_steps == [4, 2, 100, 13, 1]
    assert select_local_steps(CONSTANTS._replace(smoothness=1e9), 0.025, 0.01, 0.1, 15, 100) == 1
    assert compute_final_local_steps(4, 0.01, 0.1, remaining_seconds=15 - 14.765) == 2
    assert compute_final_local_steps(4, 0.01, 0.1, remaining_seconds=1) is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "'adaptive' needs a time budget"),
        (["stop={time: 9s}", "learner=k-means"], "'adaptive' needs a loss, which learner 'k-means' cannot evaluate"),
    ],
    ids=["no-time-budget", "no-loss"],
)
def test_adaptive_steps_without_time_budget_or_loss_are_rejected(overrides, message):
    with pytest.raises(squall.BadInput, match=f"exchange.local_steps: {message}"):
        load_plan({"task": build_task_section("iris"), "exchange": {"local_steps": "adaptive"}}, overrides)
