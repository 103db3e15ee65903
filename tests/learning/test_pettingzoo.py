"""Convergence of the neural networked actor-critic in PettingZoo environments."""

import numpy as np
import pytest

import squall
from learner_experiments import build_networked_experiment, compute_random_spread_return, run_without_report
from simulation import simulate


def test_agents_learn_to_cooperate_only_if_they_exchange_critics():
    experiment = build_networked_experiment("SocialDilemmaEnv", 25_000)
    result = run_without_report(experiment)
    assert result.score > 22
    assert list(squall.load(result.folder).predict([0, 1, 2], agent=1)) == [1, 2, 3]
    assert simulate(experiment, "exchange.kind=none").summary["score"] < 3


def test_agents_learn_with_action_masks_heterogeneous_spaces_and_early_termination():
    result = run_without_report(build_networked_experiment("HeterogeneousSpacesEnv", 20_000))
    optimal_mean_return = (3 + 3 + 3 + 2 + 1 + 1) / 2
    assert result.score > 0.9 * optimal_mean_return
    model = squall.load(result.folder)
    batch = {"observation": np.float32([[0], [3]]), "action_mask": np.int8([[0, 1, 1, 1], [1, 1, 1, 0]])}
    assert list(model.predict(batch, agent=0)) == [3, 2]
    assert list(model.predict(np.zeros((2, 2, 3)), agent=1)) == [1, 1]


@pytest.mark.slow
def test_simple_spread_at_20_percent_loss_beats_a_random_policy_by_20_percent():
    summary = simulate("simple-spread").summary
    assert summary["score"] > 0.8 * compute_random_spread_return(500)
    assert summary["disagreement"] < 0.15
