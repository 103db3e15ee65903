"""The components of `ppo` and `actor-critic`, against closed forms and torch.distributions."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy import stats

from learner_experiments import CARTPOLE_TASK, build_learner, limit_torch_threads
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_agent.rl.advantages import compute_gae
from squall_agent.rl.losses import compute_clipped_loss
from squall_agent.rl.normalization import compute_mean_and_scale, compute_moments, standardize


def build_ppo_learner(env_id, **env_kwargs):
    task = {"kind": "gymnasium", "env": f"gymnasium_envs:{env_id}", "copies": 2, "kwargs": env_kwargs}
    return build_learner({"task": task, "learner": "ppo"})


def test_gae_bootstraps_on_truncation_but_not_on_termination_and_stops_at_resets():
    rewards, values = np.array([[1.0, 1.0], [77.0, 77.0]]), np.array([[0.0, 0.0], [10.0, 10.0], [55.0, 55.0]])
    terminated, done = np.array([[False, True], [False, False]]), np.array([[True, True], [False, False]])
    assert compute_gae(rewards, values, terminated, done, 0.9, 0.95)[0].tolist() == [10, 1]


@given(st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_gae_is_the_discounted_sum_of_td_errors(discount, gae_lambda, seed):
    rng, done = np.random.default_rng(seed), np.zeros((6, 1), bool)
    rewards, values = rng.normal(size=(6, 1)), rng.normal(size=(7, 1))
    td_errors = (rewards + discount * values[1:] - values[:-1])[:, 0]
    expected = [sum((discount * gae_lambda) ** k * error for k, error in enumerate(td_errors[t:])) for t in range(6)]
    advantages = compute_gae(rewards, values, done, done, discount, gae_lambda)
    np.testing.assert_allclose(advantages[:, 0], expected, atol=1e-12)


def test_rollout_keeps_final_observations_and_masks_reset_steps():
    learner = build_ppo_learner("Counting-v0")
    env_runner = learner._env_runner
    first, second = (env_runner.collect_rollout(learner._network, tick_count, 0.0) for tick_count in (3, 5))
    assert first.observations[:, 0, 0].tolist() == [0, 1, 2, 3]
    assert second.valid[:, 0].tolist() == [False, True, True, True, False]
    assert [episode_return for _, episode_return in env_runner.episodes] == [6] * 4
    assert env_runner.step_count == 12


@limit_torch_threads()
def test_actor_critic_uses_every_step_once_and_only_complete_episodes():
    learner = build_node(load_plan({"task": CARTPOLE_TASK, "learner": "actor-critic"}), "agent-0")._learner
    rollouts = [learner._collect_rollout(0.0) for _ in range(5)]
    # In CartPole, an episode's return is its length.
    step_count = sum(episode_return for _, episode_return in learner._env_runner.episodes)
    assert sum(rollout.valid.sum() for rollout in rollouts) == step_count
    assert all((rollout.done & rollout.valid).sum() >= 8 for rollout in rollouts)


def test_returns_are_standardized_per_episode():
    returns, episode_ids = np.array([1.0, 50, 3, 10, 8, 7]), np.array([9, 2, 9, 2, 9, 4])
    standardized = standardize(returns, episode_ids)
    np.testing.assert_allclose(standardized[episode_ids == 9], stats.zscore([1, 3, 8]), atol=1e-6)
    np.testing.assert_allclose(standardized[[1, 3, 5]], [1, -1, 0], atol=1e-6)


def test_summed_batch_moments_give_the_pooled_mean_and_scale():
    samples, moments = np.random.default_rng(0).normal([1e4, 0], [0.5, 1e-6], (900, 2)), np.zeros(5)
    for batch in np.split(samples, [10, 500]):
        moments += compute_moments(batch)
    np.testing.assert_allclose(compute_mean_and_scale(moments), [samples.mean(0), 1 / samples.std(0)], rtol=1e-5)


def test_clipping_zeroes_the_gradient_only_beyond_the_clip_range_in_the_advantage_direction():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    compute_clipped_loss(log_ratio, torch.tensor([1.0, -1, 1, -1, 1]), 0.2).backward()
    np.testing.assert_allclose(-5 * log_ratio.grad, [0, -1.5, 0.5, 0, 1.1], rtol=1e-6)


@pytest.mark.parametrize("action_space", ["discrete", "multi", "box"])
@limit_torch_threads()
def test_samples_log_probabilities_and_entropy_match_torch(action_space):
    network, rng = build_ppo_learner("ContextualBandit-v0", action_kind=action_space)._network, np.random.default_rng(0)
    with torch.no_grad():
        network.policy[-1].bias[:] = torch.linspace(-1, 1, network.decoder.size)
        observations = np.zeros((20_000, 3), np.float32)
        actions = torch.from_numpy(network.select_actions(observations, network.sample_noise((20_000,), rng)))
        outputs = network(network.normalize(torch.from_numpy(observations)))[0]
        log_probabilities, entropy = network.evaluate_actions(outputs, actions)
        if action_space == "box":
            marginals = [torch.distributions.Normal(outputs[:, 0], network.log_deviation.exp())]
        else:
            split_logits = outputs.split(network.decoder.counts, 1)
            marginals = [torch.distributions.Categorical(logits=logits) for logits in split_logits]
        expected = sum(marginal.log_prob(column) for marginal, column in zip(marginals, actions.T, strict=True))
        expected_entropy = sum(marginal.entropy().mean() for marginal in marginals)
        np.testing.assert_allclose(log_probabilities, expected, atol=1e-5)
        assert float(entropy) == pytest.approx(float(expected_entropy), abs=1e-4)
        assert -float(expected.mean()) == pytest.approx(float(entropy), abs=0.02)


def test_merged_network_of_the_paper_saves_one_hidden_layer():
    def count_parameters(networks):
        server = build_node(load_plan("wireless", [f"learner.networks={networks}"]), "server")
        return server._model.layout.parameter_count

    merged_count = count_parameters("merged")
    assert merged_count == 9 * 256 + 257 * 4 + 257
    assert count_parameters("separate") == merged_count + 9 * 256
