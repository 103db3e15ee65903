"""The game learners: update rules against closed forms, observability, and the saved model."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

import squall
from learner_experiments import (
    ASYMMETRIC_PAYOFFS,
    build_game_experiment,
    build_learner,
    build_player_pair,
    run_without_report,
)
from simulation import simulate
from squall_agent.learners.games import update_rules
from squall_agent.node import Agent
from squall_core.interfaces.learner import Shared
from squall_protos.wire_pb2 import Step


def test_simplex_projection_is_euclidean_and_not_clipping():
    np.testing.assert_allclose(update_rules.project_onto_simplex(np.array([[0.9, 0.5, -0.1]])), [[0.7, 0.3, 0]])


@given(arrays(float, (1, 5), elements=st.floats(-100, 100)), st.floats(0, 0.19))
def test_simplex_projection_is_feasible_and_satisfies_the_optimality_condition(point, floor):
    projection = update_rules.project_onto_simplex(point, floor)
    vertices = floor + (1 - 5 * floor) * np.eye(5)
    assert projection.sum() == pytest.approx(1)
    assert projection.min() >= floor
    assert ((vertices - projection) @ (point - projection).T).max() < 1e-9


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("iga", (0.76, 0.24)), ("giga", (0.76, 0.24)), ("wolf-iga", (0.64, 0.24)), ("wpl", (0.768, 0.282))],
)
def test_exact_gradient_step_on_matching_pennies_matches_closed_form(kind, expected):
    players = build_player_pair(2, kind=kind, gradient="exact", learning_rate=0.1, floor=0)
    run = simulate(build_game_experiment("matching-pennies", players, 2, copies=1))
    np.testing.assert_allclose(run.model["policy"][:, 0], expected)


def apply_one_transition(kind, next_payoffs, rewards):
    """Update Q = 0 on a transition from state 0 to state 1, whose 2x2 stage game has the tables `next_payoffs`.

    Return the policy and the values in state 1, and the updated Q(0, 0, 0).
    """
    learner_keys = {"kind": kind, "learning_rate": 0.5, "discount": 0.9}
    learner = build_learner(build_game_experiment("grid-game-1", learner_keys, 1))
    # The grid game has 4 actions per player. Duplicating both actions does not change the stage game's value.
    stage_game = np.tile(np.moveaxis(next_payoffs, 0, -1), (2, 2, 1))[None].astype(float)
    policy, learner.values[1] = learner.solve(stage_game)
    reward_fields = {"rewards" if len(rewards) > 1 else "reward": np.array(rewards, float).tobytes()}
    steps = [
        Step(tick=0, observation=np.int64([0]).tobytes()),
        Step(tick=1, observation=np.int64([1]).tobytes(), actions=bytes(4), **reward_fields),
    ]
    learner.improve(Shared(np.zeros(0), 0), steps)
    return policy.reshape(2, 2).sum(0), learner.values[1], learner.q[0]


def test_minimax_q_update_matches_closed_form():
    policy, values, q_values = apply_one_transition("minimax-q", [ASYMMETRIC_PAYOFFS], [1])
    np.testing.assert_allclose([*policy, *values, *q_values], [3 / 7, 4 / 7, 1 / 7, 0.564286], atol=1e-6)


def test_nash_q_update_matches_closed_form():
    _, values, q_values = apply_one_transition("nash-q", [[[2, 0], [0, 1]], [[1, 0], [0, 2]]], [1, 0])
    np.testing.assert_allclose([values, q_values], [[2, 1], [1.4, 0.45]])


@pytest.mark.parametrize(
    ("learner", "extra_fields", "observed_action_count"),
    [
        ("independent-q", set(), 1),
        ("wpl", set(), 1),
        ("wolf-iga", set(), 1),
        ({"kind": "iga", "gradient": "exact"}, {"strategies"}, 1),
        ("minimax-q", set(), 2),
        ("nash-q", {"rewards"}, 2),
    ],
)
def test_step_contains_only_observable_fields(monkeypatch, learner, extra_fields, observed_action_count):
    steps, select_action = [], Agent._select_action

    def record_step(agent, step):
        if agent.name == "agent-0":
            steps.append(step)
        return select_action(agent, step)

    monkeypatch.setattr(Agent, "_select_action", record_step)
    simulate(build_game_experiment([np.full((2, 2), 3), np.full((2, 2), 7)], [learner, "nash-q"], 10, copies=1))

    local_fields = {"tick", "observation", "actions", "reward", "terminated", "ended"}
    assert {field.name for step in steps for field, _ in step.ListFields()} == local_fields | extra_fields
    assert len(steps[-1].actions) == 2 * observed_action_count
    assert np.frombuffer(steps[-1].reward) == 3


def test_custom_game_resumes_loads_and_is_evaluated_with_mixed_strategies():
    payoffs = np.array([[3, -1, 5], [-2, 1, 4]])
    experiment = build_game_experiment([payoffs, -payoffs], ["minimax-q", "wpl"], 20_000)
    initial = run_without_report(experiment, output_directory=Path("run"))
    policy_before_resume = squall.load("run").arrays["policy"]

    resumed = squall.resume("run", overrides=["stop.steps=20200"])

    model = squall.load("run")
    assert resumed.steps > initial.steps
    assert model.arrays["policy"].shape == (2, 3)
    np.testing.assert_allclose(model.arrays["policy"], policy_before_resume, atol=0.05)
    np.testing.assert_allclose(model.policy(0), [[3 / 7, 4 / 7]])
    assert model.predict([0, 0], agent=0).tolist() == [1, 1]

    expected_value = (model.policy(0) @ payoffs @ model.policy(1).T).item()
    evaluation = squall.evaluate("run", episodes=50_000)
    assert evaluation.scores["player 0"].mean() == pytest.approx(expected_value, abs=0.04)
    assert json.loads(Path("run/summary.json").read_text())["game"]["values"][0] == pytest.approx(expected_value)
    for title in ("Paths through the policy simplex", "Gain from deviating"):
        assert title in resumed.report.read_text()
