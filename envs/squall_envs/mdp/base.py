"""The base classes of tasks with finitely many states and actions, and their vector environments.

Shapes use N agents, S states, A_i actions of agent i, and a batch of n pairs of a state and a joint action.
"""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from squall_core.arrays import Floats, Ints, NamedArrays
from squall_core.interfaces.environment import Environment, Outcome, View
from squall_core.interfaces.task import SharedTask
from squall_core.randomness import compute_cdf, sample_categorical
from squall_envs.mdp.solver import Mdp

MAX_SOLVABLE_ENTRIES = 2_000_000
"""The size of the largest transition table that is solved exactly."""
SCORE_WINDOW_STEPS = 20_000
"""The number of most recent environment steps over which a task without episodes measures its score."""


class DiscreteTask(SharedTask):
    """Each agent observes an integer in [0, state_count), and reports its policy as the array "policy" [S, A_i]."""

    state_count: int
    discount = 0.9
    """The discount factor for learners that maximize the discounted return."""

    def is_valid_snapshot(self, agent: int, arrays: NamedArrays) -> bool:
        if (policy := arrays.get("policy")) is None:
            return True
        has_expected_shape = policy.shape == (self.state_count, self.action_counts[agent])
        return has_expected_shape and policy.min() >= 0 and np.abs(policy.sum(1) - 1).max() < 1e-6


class FiniteTask(DiscreteTask):
    """A fully observable multi-agent MDP without episodes. Methods take `states` [n] and joint `actions` [n, N]."""

    score_name = "team reward per step"
    feature_count: int | None = None
    """The length K of the critic's feature vector, if the task defines one."""
    reward_noise: float = 0.0
    """The half-width of the uniform noise that is added to each mean reward."""

    @abstractmethod
    def compute_mean_rewards(self, states: Ints, actions: Ints) -> Floats:
        """Return each agent's expected reward, shape [N, n]."""

    @abstractmethod
    def compute_transitions(self, states: Ints, actions: Ints) -> Floats:
        """Return the probabilities of the next state, shape [n, S]."""

    def compute_features(self, states: Ints, actions: Ints) -> Floats:
        """Return the critic's features, shape [n, K]. Only tasks that set `feature_count` implement this."""
        raise NotImplementedError

    def get_actor_features(self, agent: int) -> Floats | None:
        """Return the m features of each state and action of `agent`, shape [S, A_i, m], or None for a tabular actor."""
        return None

    @property
    def pair_count(self) -> int:
        """The number of pairs of a state and a joint action."""
        return self.state_count * math.prod(self.action_counts)

    def list_pairs(self) -> tuple[Ints, Ints]:
        """Return the states and joint actions of all pairs, in the row-major order of a table [S, A_1, ..., A_N]."""
        indices = np.indices((self.state_count, *self.action_counts)).reshape(self.agents + 1, -1)
        return indices[0], indices[1:].T

    def sample_pairs(self, count: int, generator: np.random.Generator) -> tuple[Ints, Ints]:
        """Sample `count` states and joint actions uniformly."""
        states = generator.integers(self.state_count, size=count)
        return states, generator.integers(self.action_counts, size=(count, self.agents))

    def compute_pair_indices(self, states: Ints, actions: Ints) -> Ints:
        """Return the index of each pair in `list_pairs`, shape [n]."""
        return states * self._strides[0] + actions.dot(self._strides[1])

    @cached_property
    def _strides(self) -> tuple[int, Ints]:
        """The stride of the state, and the strides [N] of the actions, in the order of `list_pairs`."""
        strides = np.cumprod((1, *self.action_counts[::-1]))[::-1]
        return int(strides[0]), strides[1:].copy()

    @property
    def is_solvable(self) -> bool:
        """Whether the transition table is small enough to store and to solve exactly."""
        return self.pair_count * self.state_count <= MAX_SOLVABLE_ENTRIES

    @cached_property
    def mdp(self) -> Mdp:
        """The task as dense tables. Access it only if `is_solvable`."""
        pairs = self.list_pairs()
        return Mdp(
            self.compute_transitions(*pairs).reshape(self.state_count, -1, self.state_count),
            self.compute_mean_rewards(*pairs).mean(0).reshape(self.state_count, -1),
            self.action_counts,
        )

    def environment(self, env_count: int, generator: np.random.Generator) -> Environment:
        return (TabulatedEnvironment if self.is_solvable else FiniteEnvironment)(self, env_count, generator)

    def score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> float | None:
        """Return the average team reward per step: exact if `is_solvable` and all policies are known, else measured."""
        if self.is_solvable and all("policy" in arrays for arrays in agent_arrays):
            return self.mdp.compute_gain([arrays["policy"] for arrays in agent_arrays])
        return super().score(world_metrics, agent_arrays)

    def get_reference_scores(self) -> dict[str, float]:
        if not self.is_solvable:
            return {}
        return {"uniform": self.mdp.compute_gain(self.mdp.build_uniform_policy()), "optimal": self.mdp.optimal_gain}


class FiniteEnvironment(Environment):
    """Steps `env_count` copies of a FiniteTask, and computes their rewards and transitions on demand."""

    def __init__(self, task: FiniteTask, env_count: int, generator: np.random.Generator) -> None:
        self._task, self._env_count, self._generator = task, env_count, generator
        self._recent_reward_sums: deque[Floats] = deque(maxlen=math.ceil(SCORE_WINDOW_STEPS / env_count))
        """For each recent step, the rewards summed over agents, shape [env_count]."""

    def reset(self) -> View:
        self._states: Ints = self._generator.integers(self._task.state_count, size=self._env_count)
        return View([self._states] * self._task.agents)

    def step(self, actions: Ints) -> Outcome:
        states = self._states
        rewards, next_state_cdf = self._compute_dynamics(states, actions)
        if noise := self._task.reward_noise:
            rewards += self._generator.uniform(-noise, noise, rewards.shape)
        self._recent_reward_sums.append(rewards.sum(0))
        self._states = sample_categorical(next_state_cdf, self._generator)
        return Outcome(states, rewards, View([self._states] * self._task.agents))

    def metrics(self) -> dict[str, float]:
        if not self._recent_reward_sums:
            return {}
        return {"score": float(np.concatenate(self._recent_reward_sums).mean()) / self._task.agents}

    def state(self) -> NamedArrays:
        return {"recent": np.array(self._recent_reward_sums)}

    def restore(self, state: NamedArrays) -> None:
        self._recent_reward_sums.extend(state["recent"])

    def _compute_dynamics(self, states: Ints, actions: Ints) -> tuple[Floats, Floats]:
        """Return the mean rewards [N, n] and the CDF of the next state [n, S]."""
        return (
            self._task.compute_mean_rewards(states, actions),
            compute_cdf(self._task.compute_transitions(states, actions)),
        )


class TabulatedEnvironment(FiniteEnvironment):
    """Precomputes the rewards and transitions of all pairs, so that a step needs only two table lookups."""

    def __init__(self, task: FiniteTask, env_count: int, generator: np.random.Generator) -> None:
        super().__init__(task, env_count, generator)
        self._rewards, self._next_state_cdf = super()._compute_dynamics(*task.list_pairs())

    def _compute_dynamics(self, states: Ints, actions: Ints) -> tuple[Floats, Floats]:
        indices = self._task.compute_pair_indices(states, actions)
        return self._rewards.take(indices, axis=1), self._next_state_cdf.take(indices, axis=0)
