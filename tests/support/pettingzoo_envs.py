"""Small PettingZoo environments with known optimal returns."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class SocialDilemmaEnv(ParallelEnv):
    """An agent cooperates by matching the context, which gives it a reward of -1 and every other agent 3.

    The return per agent is 0 if all defect, and 25 if all cooperate. Step number `fail_at` raises RuntimeError.
    """

    metadata = {"name": "social_dilemma"}  # noqa: RUF012

    def __init__(self, fail_at=None):
        self.possible_agents = ["a", "b", "c"]
        self._fail_at, self._step_count = fail_at, 0

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self._rng, self._timestep, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self._sample_context(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self._timestep, self._step_count = self._timestep + 1, self._step_count + 1
        if self._step_count == self._fail_at:
            raise RuntimeError("injected step failure")
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        cooperated = {agent: action == self._context + 1 for agent, action in actions.items()}
        rewards = {agent: 3.0 * sum(cooperated.values()) - 4.0 * cooperates for agent, cooperates in cooperated.items()}
        observations, is_truncated = self._sample_context(), self._timestep == 5
        self.agents = [] if is_truncated else self.agents
        return observations, rewards, dict.fromkeys(cooperated, False), dict.fromkeys(cooperated, is_truncated), {}

    def _sample_context(self):
        self._context = int(self._rng.integers(3))
        return dict.fromkeys(self.possible_agents, self._context)


class HeterogeneousSpacesEnv(ParallelEnv):
    """Two agents with different spaces. One has an enforced action mask, and the other terminates at step 2 of 4."""

    metadata = {"name": "heterogeneous_spaces"}  # noqa: RUF012

    def __init__(self):
        self.possible_agents = ["masked", "short_lived"]

    def observation_space(self, agent):
        if agent == "short_lived":
            return spaces.Box(0, 9, (2, 3))
        return spaces.Dict(observation=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(4))

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "masked" else 2)

    def reset(self, seed=None, options=None):
        self._timestep, self.agents = 0, list(self.possible_agents)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert actions["masked"] != self._timestep
        self._timestep += 1
        observations = self._observe()
        terminated = {agent: self._timestep == (4 if agent == "masked" else 2) for agent in actions}
        self.agents = [agent for agent in actions if not terminated[agent]]
        rewards = {agent: float(action) for agent, action in actions.items()}
        return observations, rewards, terminated, dict.fromkeys(actions, False), {}

    def _observe(self):
        mask = (np.arange(4) != self._timestep).astype(np.int8)
        masked_observation = {"observation": np.float32([self._timestep]), "action_mask": mask}
        observations = {"masked": masked_observation, "short_lived": np.full((2, 3), self._timestep, np.float32)}
        return {agent: observations[agent] for agent in self.agents}


class TwoTeamEnv(ParallelEnv):
    """Two teams observe one context. Red is rewarded for action = context, and blue for (context + 1) mod 3."""

    metadata = {"name": "two_teams"}  # noqa: RUF012

    def __init__(self, inactive_agents=()):
        """The agents in `inactive_agents` never act, so they can learn only through their team's shared parameters."""
        self.possible_agents, self._inactive_agents = ["red_0", "blue_0", "red_1", "blue_1"], inactive_agents

    def observation_space(self, agent):
        return spaces.Discrete(3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self._context = seed % 3
        self.agents = [agent for agent in self.possible_agents if agent not in self._inactive_agents]
        return dict.fromkeys(self.agents, self._context), {}

    def step(self, actions):
        rewards = {agent: float(action == (self._context + (agent[0] == "b")) % 3) for agent, action in actions.items()}
        self.agents = []
        return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


class VariableLifetimeEnv(ParallelEnv):
    """The reward is 1 and the observation is the timestep. One agent terminates, one is truncated, one joins late."""

    metadata = {"name": "variable_lifetimes"}  # noqa: RUF012
    possible_agents = ("dies", "times_out", "joins")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Box(-2, 2, (2,)) if agent == "dies" else spaces.MultiDiscrete([2, 3])

    def reset(self, seed=None, options=None):
        self._timestep, self.agents = 0, ["dies", "times_out"]
        return self._observe(self.agents), self._build_infos()

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        assert actions.get("joins", [1, 2])[1] == 2
        self._timestep += 1
        terminated = {agent: agent == "dies" and self._timestep == 2 for agent in actions}
        truncated = {agent: self._timestep == (3 if agent == "times_out" else 4) for agent in actions}
        self.agents = [agent for agent in actions if not (terminated[agent] or truncated[agent])]
        self.agents += ["joins"] * (self._timestep == 1)
        observations = self._observe({*actions, *self.agents})
        return observations, dict.fromkeys(actions, 1.0), terminated, truncated, self._build_infos()

    def _observe(self, agents):
        return dict.fromkeys(agents, np.float32([self._timestep]))

    def _build_infos(self):
        return {"joins": {"action_mask": (np.int8([1, 1]), np.int8([0, 0, 1]))}}
