"""A synchronous vector environment over B copies of a PettingZoo parallel environment, with same-step autoreset."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import flatten

from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.environment import Environment, Outcome, View
from squall_core.interfaces.task import SCORE_WINDOW_EPISODES

if TYPE_CHECKING:
    from squall_envs.pettingzoo_env.task import PettingZooTask


class _SubEnvironment:
    """One environment, with per-agent lists in the order of `possible_agents` instead of dicts by name.

    An agent for which the environment returns nothing gets an all-zero observation and a reward of 0.
    """

    def __init__(self, task: "PettingZooTask") -> None:
        self._task, self.env = task, task.make_env()

    def reset(self, generator: np.random.Generator) -> None:
        self.returns = np.zeros(self._task.agents)
        self._histories = [deque[Array](maxlen=self._task.history_length) for _ in self._task.agent_names]
        observations, infos = self.env.reset(seed=int(generator.integers(2**31)))
        self._store_observations(observations, infos, done_names=set())

    def step(self, actions: Sequence[Any]) -> tuple[list[float], list[bool], bool, bool]:
        """Apply the `actions` of the active agents, and return (rewards, agent_terminated, terminated, done).

        The first two have one entry per agent. `done` is true if no agent is left, and `terminated` if, in addition,
        every agent that acted in this step was terminated rather than truncated.
        """
        names, active_names = self._task.agent_names, set(self.env.agents)
        action_by_name = {name: action for name, action in zip(names, actions, strict=True) if name in active_names}
        observations, reward_by_name, terminations, truncations, infos = self.env.step(action_by_name)
        done_names = {name for name in action_by_name if terminations.get(name) or truncations.get(name)}
        self._store_observations(observations, infos, done_names)
        rewards = [float(reward_by_name.get(name, 0.0)) for name in names]
        self.returns += rewards
        done = not any(self.is_active)
        # An inactive agent without a final observation has no value to bootstrap from, so it counts as terminated.
        agent_terminated = [
            bool(terminations.get(name)) or not (is_active or name in observations)
            for name, is_active in zip(names, self.is_active, strict=True)
        ]
        return rewards, agent_terminated, done and all(terminations.get(name, False) for name in action_by_name), done

    def _store_observations(
        self, observations: Mapping[str, Any], infos: Mapping[str, Any], done_names: set[Any]
    ) -> None:
        """Set `is_active`, `observations`, `action_masks` and `state` from the results of a reset or a step."""
        task, active_names = self._task, set(self.env.agents)
        self.is_active = [name in active_names and name not in done_names for name in task.agent_names]
        self.observations = [
            self._append_to_history(agent, observations[name]) if name in observations else np.zeros(size, np.float32)
            for agent, (name, size) in enumerate(zip(task.agent_names, task.observation_sizes, strict=True))
        ]
        self.action_masks = [
            decoder.find_action_mask(observations.get(name), infos.get(name))
            if is_active
            else decoder.first_action_mask
            for name, decoder, is_active in zip(task.agent_names, task.decoders, self.is_active, strict=True)
        ]
        if not task.is_state_observed:
            self.state = np.zeros(0)
        elif task.has_state:
            self.state = np.ravel(self.env.state()).copy()
        else:
            self.state = np.concatenate(self.observations)

    def _append_to_history(self, agent: int, observation: Any) -> Array:
        """Append `observation` to the history of `agent`, and return the flattened history, oldest first.

        The first observation of an episode fills the whole history.
        """
        flat_observation: Any = flatten(self._task.single_observation_spaces[agent], observation)
        if self._task.history_length == 1:
            return flat_observation
        history = self._histories[agent]
        history.extend([flat_observation] * (1 if history else self._task.history_length))
        return np.concatenate(history)


class PettingZooEnvironment(Environment):
    """Steps the sub-environments in lockstep, and tracks the returns of their most recent episodes."""

    def __init__(self, task: "PettingZooTask", env_count: int, generator: np.random.Generator) -> None:
        self._task, self._generator = task, generator
        self._envs = [_SubEnvironment(task) for _ in range(env_count)]
        self._action_split_indices = list(accumulate(task.action_widths[:-1]))
        self._agents_by_metric = {"score": list(range(task.agents))} | {
            f"score.{group}": members for group, members in task.groups.items()
        }
        self._recent_returns: deque[list[float]] = deque(maxlen=SCORE_WINDOW_EPISODES)
        """For each recent episode, the mean return of the agents of each entry of `_agents_by_metric`."""
        self._episode_count = 0

    def reset(self) -> View:
        for env in self._envs:
            env.reset(self._generator)
        return self._build_view()

    def step(self, actions: Array) -> Outcome:
        states = self._stack_states(self._envs)
        actions_by_agent = [
            decoder.decode_to_list(decoder.replace_masked_actions(raw_actions, action_masks))
            for decoder, raw_actions, action_masks in zip(
                self._task.decoders, np.split(actions, self._action_split_indices, 1), self._action_masks, strict=True
            )
        ]
        results = [env.step(joint_action) for env, *joint_action in zip(self._envs, *actions_by_agent, strict=True)]
        rewards, agent_terminated, terminated, done = map(np.array, zip(*results, strict=True))
        done_envs = [self._envs[index] for index in np.flatnonzero(done)]
        episodes = {"terminated": terminated, "ended": done, "final_state": self._stack_states(done_envs)}
        per_agent: dict[str, Sequence[Array]] = {
            "retired": list(agent_terminated.T),
            "final_observation": self._stack_observations(done_envs),
        }
        for env in done_envs:
            self._episode_count += 1
            self._recent_returns.append([env.returns[agents].mean() for agents in self._agents_by_metric.values()])
            env.reset(self._generator)
        return Outcome(states, rewards.T, self._build_view(), episodes, per_agent)

    def close(self) -> None:
        for sub_env in self._envs:
            sub_env.env.close()

    def metrics(self) -> dict[str, float]:
        if not self._recent_returns:
            return {}
        scores = dict(zip(self._agents_by_metric, np.mean(self._recent_returns, 0).tolist(), strict=True))
        return scores | {"episodes": self._episode_count}

    def state(self) -> NamedArrays:
        return {"returns": np.ravel(self._recent_returns), "episodes": np.array(self._episode_count)}

    def restore(self, state: NamedArrays) -> None:
        self._recent_returns.extend(state["returns"].reshape(-1, len(self._agents_by_metric)).tolist())
        self._episode_count = int(state["episodes"])

    @property
    def first_env(self) -> Any:
        """The first copy's `ParallelEnv`, for rendering."""
        return self._envs[0].env

    @staticmethod
    def _stack_states(envs: list[_SubEnvironment]) -> Floats:
        return np.array([env.state for env in envs], np.float32)

    def _stack_observations(self, envs: list[_SubEnvironment]) -> list[Array]:
        """Return one array [len(envs), observation size] per agent."""
        return [np.array([env.observations[agent] for env in envs], np.float32) for agent in range(self._task.agents)]

    def _build_view(self) -> View:
        """Return what the agents act on next, and store its action masks for the next `step`."""
        self._action_masks = [
            np.array([env.action_masks[agent] for env in self._envs]) for agent in range(self._task.agents)
        ]
        is_active = np.array([env.is_active for env in self._envs])
        return View(self._stack_observations(self._envs), self._action_masks, list(is_active.T))
