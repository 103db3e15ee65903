"""Greedy rollouts of a trained model.

An EnvTask has single-agent Gymnasium environments. A SharedTask has one environment in which all agents act.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from squall.inference.model import Model
from squall_core.arrays import Array, Floats
from squall_core.interfaces.environment import Environment
from squall_core.interfaces.task import SharedTask
from squall_core.interfaces.task_protocols import EnvTask, MultiAgentTask
from squall_envs.pettingzoo_env.task import PettingZooTask

MAX_EPISODE_STEPS = 20_000
# A continuing task, such as a finite MDP, has no episodes. One sample of it is the mean reward after a burn-in.
BURN_IN_STEPS, MEASURED_STEPS = 200, 1000
_MAX_PARALLEL_ENVS = 50

_Steps = Iterator[tuple[Floats, Array]]
"""For each step, the rewards ([envs], or [agents, envs] in a shared environment) and the done flags [envs]."""


def compute_episode_scores(model: Model, episode_count: int, generator: np.random.Generator) -> dict[str, Floats]:
    """Return the scores [agents, episodes] by environment name or score name. An EnvTask has one row."""
    task = model.task
    if isinstance(task, EnvTask):
        rollouts = {name: partial(_run_vector_env, model, partial(task.vector, name)) for name in task.env_names}
    else:
        assert isinstance(task, SharedTask)
        # A plugin may define a score that is not the reward measured here.
        reward_name = "mean return per agent" if isinstance(task, MultiAgentTask) else "mean reward per step"
        name = task.score_name if type(task).__module__.startswith("squall_envs.") else reward_name
        rollouts = {name: partial(_run_shared_env, model, task.environment)}
    compute_scores = _compute_returns if isinstance(task, EnvTask | MultiAgentTask) else _compute_mean_rewards
    env_counts = [
        min(_MAX_PARALLEL_ENVS, episode_count - start) for start in range(0, episode_count, _MAX_PARALLEL_ENVS)
    ]
    return {
        name: np.concatenate([np.atleast_2d(compute_scores(run_envs(count, generator))) for count in env_counts], 1)
        for name, run_envs in rollouts.items()
    }


def record_video(model: Model, generator: np.random.Generator) -> tuple[Iterator[Array], float] | None:
    """Return the RGB frames of one episode and their rate in Hz, or None if the environment does not render."""
    task = model.task
    if isinstance(task, EnvTask):
        from gymnasium.vector import SyncVectorEnv

        with task.single(task.env_names[0]) as probe_env:
            if "rgb_array" not in probe_env.metadata.get("render_modes", ()):
                return None
        env = task.single(task.env_names[0], render_mode="rgb_array")
        steps = _run_vector_env(model, lambda _: SyncVectorEnv([lambda: env]), 1, generator)
        return _render_frames(env, steps), env.metadata.get("render_fps") or 30
    if isinstance(task, PettingZooTask) and "rgb_array" in task.make_env().metadata.get("render_modes", ()):
        task = copy.copy(task)
        task.make_env = partial(task.make_env, render_mode="rgb_array")
        shared_env = task.environment(1, generator)
        steps = _run_shared_env(model, lambda *_: shared_env, 1, generator)
        return _render_frames(shared_env.first_env, steps), shared_env.first_env.metadata.get("render_fps") or 10
    return None


def _run_vector_env(
    model: Model, create_envs: Callable[[int], Any], env_count: int, generator: np.random.Generator
) -> _Steps:
    with closing(create_envs(env_count)) as envs:
        observations, _ = envs.reset(seed=int(generator.integers(2**31)))
        for _ in range(MAX_EPISODE_STEPS):
            observations, rewards, terminated, truncated, _ = envs.step(model.predict(observations))
            yield rewards, terminated | truncated


def _run_shared_env(
    model: Model,
    create_environment: Callable[[int, np.random.Generator], Environment],
    env_count: int,
    generator: np.random.Generator,
) -> _Steps:
    environment = create_environment(env_count, generator)
    view = environment.reset()
    for _ in range(MAX_EPISODE_STEPS):
        action_masks: Any = view.allowed or [None] * len(view.observations)
        actions = [
            model.get_predictor(agent).select_actions(observations, action_mask)
            for agent, (observations, action_mask) in enumerate(zip(view.observations, action_masks, strict=True))
        ]
        outcome = environment.step(np.column_stack(actions))
        view = outcome.view
        yield outcome.rewards, outcome.episodes.get("ended", np.zeros(env_count, bool))


def _compute_returns(steps: _Steps) -> Floats:
    """Return the undiscounted return of each environment's first episode.

    Taking the first episodes to end in any environment would bias the sample toward short episodes.
    """
    returns: Any = 0.0
    is_active: Any = True
    for rewards, done in steps:
        returns, is_active = returns + np.where(is_active, rewards, 0).astype(float), is_active & ~done
        if not is_active.any():
            break
    return returns


def _compute_mean_rewards(steps: _Steps) -> Floats:
    return np.mean([next(steps)[0] for _ in range(BURN_IN_STEPS + MEASURED_STEPS)][BURN_IN_STEPS:], axis=0)


def _render_frames(env: Any, steps: _Steps) -> Iterator[Array]:
    for _, done in steps:
        yield env.render()
        if done[0]:
            return
