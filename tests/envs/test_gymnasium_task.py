"""The `gymnasium` task: creation, validation and assignment of environments."""

from pathlib import Path

import pytest

import squall
from gymnasium_envs import CountingEnv
from learner_experiments import run_without_report
from simulation import simulate
from squall.planning.loader import load_plan


def test_nonconforming_environment_receives_kwargs_is_closed_and_is_evaluated_without_a_gif():
    task = {"kind": "gymnasium", "env": "gymnasium_envs:Counting-v0", "kwargs": {"reward_by_step": {2: 7}}}
    initial_open_count = CountingEnv.open_count
    result = run_without_report({"task": task, "stop": {"rounds": 2}})
    assert result.score == 7
    assert CountingEnv.open_count == initial_open_count
    evaluation = squall.evaluate(result.folder, gif=True)
    assert evaluation.score == 7
    assert "render_mode" in evaluation.gif_error


def test_step_budget_is_reached_without_a_server_when_episode_lengths_differ():
    task = {"kind": "gymnasium", "env": ["CartPole-v1", "gymnasium_envs:ShortCartPole-v0"], "copies": 1}
    summary = simulate({"task": task, "learner": "actor-critic", "exchange": "none", "stop": {"steps": 8000}}).summary
    assert summary["steps"] >= 8000


def test_environments_are_assigned_to_agents_round_robin():
    task = load_plan({"agents": 3, "task": {"kind": "gymnasium", "env": ["CartPole-v1", "CartPole-v0"]}}).task
    assert [task.name_for(agent) for agent in range(3)] == ["CartPole-v1", "CartPole-v0", "CartPole-v1"]


@pytest.mark.parametrize(
    ("task_keys", "message"),
    [
        ({"env": "LunarLander-v2"}, "LunarLander-v3"),
        ({"env": "Cartpole-v1"}, "Did you mean: `CartPole`"),
        ({"env": "missing_module:Custom-v0"}, "No module named 'missing_module'"),
        (
            {"env": "gymnasium_envs:ContextualBandit-v0", "kwargs": {"observation_kind": "text"}},
            "unsupported observation space Text",
        ),
        (
            {"env": "gymnasium_envs:ContextualBandit-v0", "kwargs": {"action_kind": "tuple"}},
            "unsupported action space Tuple",
        ),
        ({"env": ["CartPole-v1", "Acrobot-v1"]}, "CartPole-v1 has the spaces.*but Acrobot-v1 has"),
    ],
)
def test_invalid_environment_is_rejected_before_the_run(task_keys, message):
    with pytest.raises(squall.BadInput, match=f"(?s)task.env: .*{message}"):
        squall.run({"task": {"kind": "gymnasium", **task_keys}})
    assert not Path("runs").exists()
