"""Small experiments for the tests of the built-in learners, and helpers that build and train them."""

from contextlib import contextmanager

import numpy as np

import squall
from project_paths import ROOT
from squall.planning.loader import load_plan
from squall.runner import RunOptions, execute_plan

CARTPOLE_TASK = {"kind": "gymnasium", "env": "CartPole-v1"}
SOCIAL_DILEMMA_TASK = {"kind": "pettingzoo", "env": "pettingzoo_envs:SocialDilemmaEnv"}
SMALL_PONG_EXPERIMENT = {
    "task": {"kind": "pong", "copies": 4},
    "learner": {"filters": [8, 8, 8], "hidden": [16], "horizon": 4},
    "exchange": {"analyze_every": 5},
    "stop": {"rounds": 20},
}

ASYMMETRIC_PAYOFFS = np.array([[3, -1], [-2, 1]])
"""A zero-sum game with value 1/7. The equilibrium is (3/7, 4/7) for the rows and (2/7, 5/7) for the columns."""
MATCHING_PENNIES_PAYOFFS = np.array([[1, -1], [-1, 1]])
THREE_PLAYER_PAYOFFS = np.random.default_rng(0).normal(size=(3, 2, 3, 2))
_INITIAL_POLICIES = {2: ([0.8, 0.2], [0.3, 0.7]), 3: ([0.1, 0.8, 0.1], [0.8, 0.1, 0.1])}

OVER_THE_AIR_EXCHANGE = {"kind": "rounds", "uplink": "over-the-air"}
OPTIMAL_TEAM_ACTIONS = [[0, 1, 2], [1, 2, 0]] * 2
"""The optimal action in TwoTeamEnv, by agent and context."""

CUSTOM_ENVIRONMENTS_PAGE = ROOT / "docs/own-environments.md"
MEMORYLESS_REGATTA_RETURN = -1.5
"""Approximately the best return without an observation history: heading 0 has a mean cost of 1/2 for three steps."""


def build_learner(experiment, *overrides, agent=0, seed=0):
    plan = load_plan(experiment, overrides)
    return plan.experiment.learner.build(plan.task, agent, seed)


def run_without_report(experiment, *overrides, output_directory=None):
    """Like `squall.run` in the simulator, but on one core and without rendering report.html."""
    result = execute_plan(load_plan(experiment, overrides), "sim", output_directory, RunOptions(cores=1, report=False))
    assert result.status == "finished", result.summary["reason"]
    return result


@contextmanager
def limit_torch_threads():
    """Use one torch thread, as the simulator does. Idle threads busy-wait, which is slow under parallel tests."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def build_neural_experiment(kind, steps, task=CARTPOLE_TASK, **learner_keys):
    """Return an experiment with 2 agents, unless `task` fixes the agent count."""
    return {
        "agents": None if task["kind"] == "pettingzoo" else 2,
        "task": task,
        "learner": {"kind": kind, **learner_keys},
        "stop": {"steps": steps},
    }


def build_bandit_experiment(learner="ppo", **env_kwargs):
    """Return an experiment on ContextualBanditEnv that stops at 90% of the optimal return."""
    task = {"kind": "gymnasium", "env": "gymnasium_envs:ContextualBandit-v0", "kwargs": env_kwargs}
    stop = {"score": 3.6 * env_kwargs.get("reward_scale", 1), "steps": 200_000}
    return {"agents": 2, "task": task, "learner": learner, "stop": stop}


def build_networked_experiment(env_name, steps, **env_kwargs):
    """Return an experiment for the networked actor-critic on the class `env_name` of pettingzoo_envs."""
    task = {"kind": "pettingzoo", "env": f"pettingzoo_envs:{env_name}", "kwargs": env_kwargs}
    return {"task": task, "learner": {"hidden": [32]}, "network": {"loss": "20%"}, "stop": {"steps": steps}}


def build_multi_agent_ppo_experiment(env_name, steps, exchange="push-sum", **task_keys):
    """Return an experiment for PPO on the class `env_name` of pettingzoo_envs."""
    return {
        "task": {"kind": "pettingzoo", "env": f"pettingzoo_envs:{env_name}", "copies": 16, **task_keys},
        "learner": {"kind": "ppo", "hidden": [16], "horizon": 4, "learning_rate": 0.01, "epochs": 4},
        "exchange": exchange,
        "network": {"loss": "10%"},
        "stop": {"steps": steps},
    }


def build_two_team_experiment(exchange, steps=1600):
    """Return an experiment for PPO on TwoTeamEnv, in which one agent of each team never acts."""
    return build_multi_agent_ppo_experiment(
        "TwoTeamEnv", steps, exchange, kwargs={"inactive_agents": ["red_1", "blue_1"]}
    )


def predict_team_actions(run_directory):
    """Return the greedy action of a TwoTeamEnv run, by agent and context."""
    model = squall.load(run_directory)
    return [model.predict([0, 1, 2], agent=agent).tolist() for agent in range(4)]


def build_game_experiment(game, learner, steps, **task_keys):
    """Return an experiment on `game`, which is the name of a built-in game or one payoff table per player."""
    game_keys = {"name": game} if isinstance(game, str) else {"payoffs": game}
    return {"task": {"kind": "game", **game_keys, **task_keys}, "learner": learner, "stop": {"steps": steps}}


def build_player_pair(action_count, **learner_keys):
    """Return the learner sections of two players with different non-uniform initial policies."""
    return [learner_keys | {"start": policy} for policy in _INITIAL_POLICIES[action_count]]


def compute_random_spread_return(episode_count):
    """Return the mean return of the uniform random policy on simple_spread."""
    from mpe2 import simple_spread_v4

    env, rng, total_return = simple_spread_v4.parallel_env(), np.random.default_rng(0), 0.0
    for episode in range(episode_count):
        env.reset(seed=episode)
        while env.agents:
            rewards = env.step({name: rng.integers(5) for name in env.agents})[1]
            total_return += np.mean(list(rewards.values()))
    return total_return / episode_count
