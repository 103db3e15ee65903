"""Convergence of the game learners. All checks are on last iterates, not on time averages."""

from functools import cache

import numpy as np
import pytest

from learner_experiments import (
    ASYMMETRIC_PAYOFFS,
    MATCHING_PENNIES_PAYOFFS,
    THREE_PLAYER_PAYOFFS,
    build_game_experiment,
    build_player_pair,
)
from simulation import simulate

slow = pytest.mark.slow
ACTION_COUNTS = {"matching-pennies": 2, "tricky": 2, "rock-paper-scissors": 3, "shapley": 3}


def compute_final_gaps(run):
    """Return the max-norm distance from the uniform policy, for every metrics row in the last quarter of `run`."""
    rows = run.rows[-len(run.rows) // 4 :]
    policies = np.array([[list(policy.values()) for policy in row["game"]["policies"]] for row in rows])
    return abs(policies - 1 / policies.shape[2]).max((1, 2))


@slow
@pytest.mark.parametrize(
    ("game", "expected_gaps"),
    [
        ("matching-pennies", (0.50, 0.44, 0.000, 0.011)),
        ("tricky", (0.50, 0.38, 0.000, 0.016)),
        ("rock-paper-scissors", (0.34, 0.33, 0.34, 0.012)),
        ("shapley", (0.67, 0.67, 0.65, 0.43)),
    ],
)
def test_exact_gradients_give_the_reference_gaps(game, expected_gaps):
    learners = [("iga", 0.01, 0), ("giga", 0.1, 0), ("wolf-iga", 0.01, 0), ("wpl", 0.01, 0.001)]
    for (kind, learning_rate, floor), expected_gap in zip(learners, expected_gaps, strict=True):
        players = build_player_pair(
            ACTION_COUNTS[game], kind=kind, gradient="exact", learning_rate=learning_rate, floor=floor
        )
        gap = compute_final_gaps(simulate(build_game_experiment(game, players, 20_000, copies=1))).max()
        assert gap == pytest.approx(expected_gap, rel=0.1, abs=0.002), kind


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 5))])
@pytest.mark.parametrize("game", ["matching-pennies", "rock-paper-scissors", "tricky"])
def test_wpl_converges_from_sampled_rewards_where_iga_cycles(game, seed):
    def measure_gaps(kind, steps):
        players = build_player_pair(ACTION_COUNTS[game], kind=kind)
        return compute_final_gaps(simulate(build_game_experiment(game, players, steps), f"seed={seed}"))

    wpl_gaps = measure_gaps("wpl", 500_000)
    assert wpl_gaps[-1] < 0.06
    assert wpl_gaps.max() < 0.08
    assert measure_gaps("iga", 100_000).max() > 0.25


@slow
@pytest.mark.parametrize("shape", [(2, 5), (4, 6), (8, 8), (20, 20)])
@pytest.mark.parametrize("seed", range(3))
def test_defaults_converge_on_random_zero_sum_games(shape, seed):
    payoffs = 50 * np.random.default_rng(seed).normal(size=shape) + 300
    for kind, tolerance in (("wpl", 0.02), ("minimax-q", 1e-9), ("nash-q", 1e-9)):
        run = simulate(build_game_experiment([payoffs, -payoffs], kind, 1_000_000), f"seed={seed}")
        row_policy, column_policy = run.model["policy"]
        duality_gap = (payoffs @ column_policy[: shape[1]]).max() - (row_policy[: shape[0]] @ payoffs).min()
        assert duality_gap < 2 * tolerance * np.ptp(payoffs), kind


@cache
def train_on_affine_payoffs(kind, scale=1, offset=0):
    """Return the final policies in the zero-sum game ASYMMETRIC_PAYOFFS, with all payoffs scaled and offset."""
    payoffs = np.array([ASYMMETRIC_PAYOFFS, -ASYMMETRIC_PAYOFFS]) * scale + offset
    return simulate(build_game_experiment(payoffs, kind, 6000)).model["policy"]


@pytest.mark.parametrize("kind", ["wpl", "wolf-iga", "minimax-q", "nash-q"])
@pytest.mark.parametrize(("scale", "offset"), [(1e6, 0), (1e-6, 0), (1, -1e4)])
def test_policy_is_invariant_to_affine_payoff_transformations(kind, scale, offset):
    np.testing.assert_allclose(train_on_affine_payoffs(kind, scale, offset), train_on_affine_payoffs(kind), atol=1e-6)


def test_minimax_q_finds_the_exact_value_against_a_non_equilibrium_opponent():
    payoffs = np.array([[3, -1, 5], [-2, 1, 4]]) - 2
    model = simulate(build_game_experiment([payoffs, -payoffs], ["minimax-q", "independent-q"], 10_000)).model
    np.testing.assert_allclose([*model["policy"][0], model["value"][0]], [3 / 7, 4 / 7, 0, 1 / 7 - 2])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 5))])
def test_minimax_q_converges_to_the_value_of_soccer(seed):
    run = simulate("soccer", f"seed={seed}", "stop.steps=1000000")
    np.testing.assert_allclose(run.model["value"][:, 0], [0.2185, -0.2185], atol=0.02)
    assert run.summary["score"] < 0.08 < 0.5 < run.rows[0]["score"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 10))])
def test_nash_q_finds_an_equilibrium_of_the_first_grid_game(seed):
    run = simulate("grid-game", f"seed={seed}", "speeds=[1, 0.3]", "stop.steps=150000", "task.copies=2048")
    np.testing.assert_allclose([run.summary["game"]["values"], run.model["value"][:, 0]], 97.03, atol=0.01)
    assert run.summary["score"] < 1e-4


@slow
@pytest.mark.parametrize("seed", range(5))
def test_nash_q_finds_an_equilibrium_of_the_second_grid_game(seed):
    game = simulate(build_game_experiment("grid-game-2", "nash-q", None), f"seed={seed}").summary["game"]
    np.testing.assert_allclose([sorted(game["values"]), game["gains"]], [[49.005, 98.01], [0, 0]], atol=1e-3)


def test_joint_action_learners_outperform_independent_learners_in_the_climbing_game():
    def measure_value(kind):
        return simulate(build_game_experiment("climbing", kind, 30_000)).summary["game"]["values"][0]

    assert measure_value("independent-q") <= 7
    assert measure_value("joint-action-q") == 11


def test_three_joint_action_learners_maximize_the_mean_reward():
    policy = simulate(build_game_experiment(THREE_PLAYER_PAYOFFS, "joint-action-q", 5000)).model["policy"]
    mean_payoffs = THREE_PLAYER_PAYOFFS.mean(0)
    assert mean_payoffs[tuple(policy.argmax(1))] == mean_payoffs.max()


@pytest.mark.parametrize("kind", ["independent-q", "iga", "giga", "wolf-iga", "wpl", "minimax-q", "nash-q"])
def test_self_interested_learners_defect_in_the_prisoners_dilemma(kind):
    assert simulate(build_game_experiment("prisoners-dilemma", kind, 30_000)).model["policy"][:, 1].min() > 0.9


def test_minimax_q_finds_the_values_of_a_custom_stochastic_game():
    """Player 0's reward is 1 in state 1. The next state is 1 if the two actions match, and otherwise 0."""
    transitions = np.stack([np.stack([MATCHING_PENNIES_PAYOFFS < 0, MATCHING_PENNIES_PAYOFFS > 0], -1)] * 2)
    rewards = np.stack([np.zeros((2, 2)), np.ones((2, 2))])
    np.savez("game", transitions=transitions.astype(float), rewards=[rewards, -rewards])
    task = {"kind": "table", "file": "game.npz"}
    run = simulate({"task": task, "learner": "minimax-q", "exchange": "none", "stop": {"steps": 100_000}})
    np.testing.assert_allclose(run.model["value"], [[4.5, 5.5], [-4.5, -5.5]], atol=0.2)


@slow
def test_crashed_player_restores_its_q_tables():
    run = simulate("grid-game", "stop={time: 8s}", "faults=[{at: 6s, for: 1.9s, crash: 1}]")
    assert run.summary["world"]["repeated_actions"] > 0
    np.testing.assert_allclose(run.model["value"][:, 0], 97.03, atol=0.05)
