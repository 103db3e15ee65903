"""The update rules of the networked actor-critic, against closed forms."""

import numpy as np
import pytest
import torch

from squall_agent.learners.networked import update_rules
from squall_agent.learners.networked.losses import compute_td_errors


def test_sampled_actor_gradient_matches_finite_differences_of_the_expected_value():
    logits, q_values = np.log([[0.2, 0.3, 0.5]]), np.array([1.0, -2.0, 0.5])
    policy, actions = update_rules.compute_boltzmann_policy(logits), np.repeat([0, 1, 2], [2, 3, 5])
    advantages = update_rules.compute_local_advantages(np.tile(q_values, (10, 1)), np.tile(policy, (10, 1)))
    gradient = update_rules.compute_sampled_gradient(advantages, policy, np.zeros(10, int), actions)
    perturbed_policies = update_rules.compute_boltzmann_policy(logits + 1e-6 * np.eye(3))
    expected = (perturbed_policies @ q_values - policy @ q_values) / 1e-6
    np.testing.assert_allclose(gradient[0], expected, atol=1e-5)


def test_learning_rate_for_one_transition_is_capped_at_weight_over_squared_feature_norm():
    phi, learning_rate, td_error, weight = np.array([1.0, 2.0]), 0.5, np.array([3.0]), 0.2
    fraction = update_rules.compute_safe_step_fraction(td_error, learning_rate * td_error * (phi @ phi), weight)
    assert fraction * learning_rate == pytest.approx(weight / (phi @ phi))


def test_td_error_bootstraps_on_truncation_but_not_on_termination():
    rewards, values, next_values = torch.ones(2), torch.zeros(2), torch.full((2,), 10.0)
    terminated = torch.tensor([False, True])
    assert compute_td_errors(rewards, values, next_values, terminated, 0.9).tolist() == [10, 1]
