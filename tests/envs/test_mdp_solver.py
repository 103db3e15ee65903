"""The exact MDP solver and the finite MDP tasks, against independent reference implementations."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, stats

import reference_mdps
from squall.planning.loader import load_plan
from squall_envs.mdp.solver import Mdp

MDP_FAMILIES = st.sampled_from(
    [
        reference_mdps.build_dense_mdp,
        reference_mdps.build_sparse_mdp,
        reference_mdps.build_commons_mdp,
        reference_mdps.build_ladder_mdp,
    ]
)
ACTION_COUNTS = st.lists(st.integers(2, 3), min_size=1, max_size=3).map(tuple)


def to_mdp(transitions, rewards):
    state_count = len(transitions)
    joint_transitions = transitions.reshape(state_count, -1, state_count)
    return Mdp(joint_transitions, rewards.mean(0).reshape(state_count, -1), transitions.shape[1:-1])


def solve_linear_program(mdp):
    """Return the optimal gain, from the linear program over occupancy measures with flow balance in every state."""
    state_count, action_count = mdp.team_reward.shape
    balance = np.repeat(np.eye(state_count), action_count, axis=0) - mdp.transitions.reshape(-1, state_count)
    constraints = np.vstack([balance.T, np.ones(state_count * action_count)])
    return -optimize.linprog(-mdp.team_reward.ravel(), A_eq=constraints, b_eq=np.eye(state_count + 1)[-1]).fun


@given(MDP_FAMILIES, st.integers(2, 6), ACTION_COUNTS, st.integers(0, 1000))
def test_policy_gain_and_optimal_gain_match_references(build_arrays, state_count, action_counts, seed):
    rng = np.random.default_rng(seed)
    transitions, rewards = build_arrays(rng, state_count, action_counts)
    mdp = to_mdp(transitions, rewards)
    policy = [rng.dirichlet(np.ones(count), state_count) for count in action_counts]
    assert mdp.compute_gain(policy) == pytest.approx(
        reference_mdps.evaluate_policy(transitions, rewards, policy)[0], abs=1e-6
    )
    assert mdp.optimal_gain == pytest.approx(solve_linear_program(mdp), abs=1e-5)


def test_optimal_gain_of_a_periodic_chain_is_its_mean_reward():
    transitions = np.array([[[0.0, 1.0]], [[1.0, 0.0]]])
    assert Mdp(transitions, np.array([[1.0], [3.0]]), (1,)).optimal_gain == pytest.approx(2)


@pytest.mark.parametrize("kind", ["microgrid", "random-mdp"])
def test_sampled_mean_reward_matches_the_exact_gain(kind):
    task, rng = load_plan({"agents": 4, "task": kind}).task, np.random.default_rng(0)
    env = task.environment(500, rng)
    env.reset()
    mean_rewards = [env.step(rng.integers(2, size=(500, 4))).rewards.mean() for _ in range(600)]
    assert np.mean(mean_rewards[100:]) == pytest.approx(task.get_reference_scores()["uniform"], abs=0.01)


def test_microgrid_generator_has_a_lower_immediate_reward_when_on():
    task = load_plan("microgrid").task
    states, actions = task.list_pairs()
    rewards = task.compute_mean_rewards(states, actions).reshape(6, task.state_count, *task.action_counts)
    for agent, agent_rewards in enumerate(rewards):
        assert (agent_rewards.take(1, axis=agent + 1) < agent_rewards.take(0, axis=agent + 1)).all()
    all_off_policy = [np.tile([1.0, 0.0], (task.state_count, 1))] * 6
    assert (
        task.mdp.compute_gain(all_off_policy) < task.get_reference_scores()["uniform"] < solve_linear_program(task.mdp)
    )


def test_random_mdp_rewards_are_uniform_uncorrelated_and_deterministic():
    task = load_plan({"task": "random-mdp"}).task
    pairs = task.sample_pairs(2000, np.random.default_rng(0))
    rewards = task.compute_mean_rewards(*pairs)
    assert task.pair_count == 20 * 2**20
    assert stats.kstest(rewards.ravel(), stats.uniform(0, 4).cdf).pvalue > 0.001
    assert np.abs(np.corrcoef(rewards) - np.eye(20)).max() < 0.1
    np.testing.assert_allclose(task.compute_transitions(*pairs).sum(1), 1)
    np.testing.assert_array_equal(load_plan({"task": "random-mdp"}).task.compute_mean_rewards(*pairs), rewards)


def test_mdp_table_is_read_in_the_documented_axis_order():
    transitions, rewards = reference_mdps.build_dense_mdp(np.random.default_rng(0), 3, (2, 4))
    task = load_plan({"task": reference_mdps.save_mdp(Path("t.npz"), np.asfortranarray(transitions), rewards)}).task
    states, actions = np.array([2]), np.array([[1, 3]])
    np.testing.assert_allclose(task.compute_transitions(states, actions)[0], transitions[2, 1, 3])
    np.testing.assert_array_equal(task.compute_mean_rewards(states, actions)[:, 0], rewards[:, 2, 1, 3])
