"""Tabular stochastic (Markov) games: their vector environment, and the exact exploitability of the players' policies.

Shapes use N players, S states, A_i actions of player i, and B copies of the environment. `policies` have one table
[S, A_i] of action probabilities per player.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from squall_core.arrays import Floats, Ints, NamedArrays
from squall_core.interfaces.environment import Environment, Outcome, View
from squall_core.randomness import compute_cdf, sample_categorical
from squall_envs.mdp.base import DiscreteTask
from squall_envs.mdp.solver import compute_joint_policy

_TOLERANCE = 1e-7


class Game(DiscreteTask):
    """A task whose solutions can be mixed policies, so that evaluation samples actions instead of taking the argmax."""

    lower_is_better = True

    @abstractmethod
    def evaluate_policies(
        self, policies: Sequence[Floats], episode_count: int, generator: np.random.Generator
    ) -> dict[str, Floats]:
        """Run `episode_count` episodes that sample actions from `policies`. Return per-episode values by metric."""

    def describe_policies(self, policies: Sequence[Floats]) -> list[str]:
        """Return the notes to print with the results of `evaluate_policies`."""
        return self.get_notes()


def sample_actions(policies: Sequence[Floats], observations: Sequence[Ints], generator: np.random.Generator) -> Ints:
    """Sample joint actions [B, N], given each player's `observations` [B]."""
    pairs = zip(policies, observations, strict=True)
    return np.column_stack([sample_categorical(compute_cdf(policy)[states], generator) for policy, states in pairs])


class TransitionModel(NamedTuple):
    """The K equally likely outcomes of each state and each of J joint actions. Player 0's action varies slowest."""

    successors: Ints
    """The next states, shape [S, J, K]. The value S marks the end of the episode."""
    rewards: Floats
    """Each player's rewards, shape [N, S, J, K]."""


class Exploitability(NamedTuple):
    """One entry per player, for the initial state. The field names are keys of summary.json."""

    values: list[float]
    """The expected discounted return under the current policies."""
    gains: list[float]
    """The additional return of a best response to the other players' policies."""


class TabularGame(Game):
    """A fully observable game whose initial state is 0. The score is 0 at a Nash equilibrium."""

    score_name = "most that a player could gain by deviating"
    action_names: Sequence[Sequence[str]]
    has_exploring_starts = False
    """If true, training episodes start in a uniformly random state, so that every state is visited."""
    _exploitability_cache: tuple[list[bytes], Exploitability] | None = None
    """The bytes of the most recently scored policies, and their exploitability."""

    @cached_property
    @abstractmethod
    def dynamics(self) -> TransitionModel: ...

    def environment(self, env_count: int, generator: np.random.Generator) -> Environment:
        return TabularGameEnvironment(self, env_count, generator, self.has_exploring_starts)

    def score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> float | None:
        return max(details["gains"]) if (details := self.get_summary_details(agent_arrays).get("game")) else None

    def get_summary_details(self, agent_arrays: Sequence[NamedArrays]) -> dict[str, Any]:
        if not all("policy" in arrays for arrays in agent_arrays):
            return {}
        policies = [arrays["policy"] for arrays in agent_arrays]
        cache_key = [policy.tobytes() for policy in policies]
        if self._exploitability_cache is None or self._exploitability_cache[0] != cache_key:
            self._exploitability_cache = cache_key, self.compute_exploitability(policies)
        initial_state_policies = [
            dict(zip(names, policy[0].tolist(), strict=True))
            for names, policy in zip(self.action_names, policies, strict=True)
        ]
        return {"game": {**self._exploitability_cache[1]._asdict(), "policies": initial_state_policies}}

    def compute_exploitability(self, policies: Sequence[Floats]) -> Exploitability:
        values, best_values = np.array([self._compute_values(player, policies) for player in range(self.agents)]).T
        is_rounding_error = best_values - values <= 1e-14 * np.abs(self.dynamics.rewards).max()
        return Exploitability(values.tolist(), np.where(is_rounding_error, 0, best_values - values).tolist())

    def evaluate_policies(
        self, policies: Sequence[Floats], episode_count: int, generator: np.random.Generator
    ) -> dict[str, Floats]:
        """Return each player's discounted returns [episode_count], from the initial state."""
        environment = TabularGameEnvironment(self, episode_count, generator, has_exploring_starts=False)
        view, returns, discounts = environment.reset(), np.zeros((self.agents, episode_count)), np.ones(episode_count)
        while discounts.max() > _TOLERANCE:
            outcome = environment.step(sample_actions(policies, view.observations, generator))
            returns += discounts * outcome.rewards
            view, discounts = outcome.view, discounts * self.discount * ~outcome.episodes["terminated"]
        return {f"player {player}": player_returns for player, player_returns in enumerate(returns)}

    def describe_policies(self, policies: Sequence[Floats]) -> list[str]:
        return [
            f"Player {player} has an exact expected return of {value:.4g}, and could gain {gain:.3g} by deviating."
            for player, (value, gain) in enumerate(zip(*self.compute_exploitability(policies), strict=True))
        ]

    def _compute_values(self, player: int, policies: Sequence[Floats]) -> tuple[float, float]:
        """Return the value of the initial state for `player`, under its own policy and under a best response.

        With the other policies fixed, the player faces an MDP with Q(s, a) = R(s, a) + discount * E[V(s')]. Policy
        evaluation, V(s) = sum over a of pi(a|s) Q(s, a), and value iteration, V(s) = max over a of Q(s, a), run
        together as the two columns of `values` [S, 2].
        """
        from scipy.sparse import csr_array  # Imported lazily, because only scoring needs it.

        successors, state_count, action_count = self.dynamics.successors, self.state_count, self.action_counts[player]
        # The probability [S, J, K] of each joint action and outcome, given the player's own action.
        factors = [np.ones_like(policy) if index == player else policy for index, policy in enumerate(policies)]
        probabilities = np.broadcast_to(
            compute_joint_policy(factors)[..., None] / successors.shape[2], successors.shape
        )
        # The player's MDP has one row per action a and state s, at the index a * S + s.
        actions = np.unravel_index(np.arange(math.prod(self.action_counts)), self.action_counts)[player]
        rows = np.broadcast_to((actions * state_count + np.arange(state_count)[:, None])[..., None], successors.shape)
        rewards = np.bincount(rows.ravel(), (probabilities * self.dynamics.rewards[player]).ravel())
        is_nonterminal = (successors < state_count) & (probabilities > 0)
        discounted_transitions = csr_array(
            (self.discount * probabilities[is_nonterminal], (rows[is_nonterminal], successors[is_nonterminal])),
            (len(rewards), state_count),
        )
        values, policy = np.zeros((state_count, 2)), policies[player].T
        while True:
            q = (rewards[:, None] + discounted_transitions @ values).reshape(action_count, state_count, 2)
            previous_values, values = values, np.column_stack(((policy * q[..., 0]).sum(0), q[..., 1].max(0)))
            if not self.discount * np.abs(values - previous_values).max() > _TOLERANCE:  # NaN also ends the loop.
                return values[0, 0], values[0, 1]


class TabularGameEnvironment(Environment):
    """Steps `env_count` copies of a TabularGame, and resets a copy in the step in which its episode ends."""

    def __init__(
        self, game: TabularGame, env_count: int, generator: np.random.Generator, has_exploring_starts: bool
    ) -> None:
        self._game, self._env_count, self._generator = game, env_count, generator
        self._initial_state_count = game.state_count if has_exploring_starts else 1

    def reset(self) -> View:
        self._states: Ints = self._generator.integers(self._initial_state_count, size=self._env_count)
        return View([self._states] * self._game.agents)

    def step(self, actions: Ints) -> Outcome:
        game, states, (successors, rewards) = self._game, self._states, self._game.dynamics
        outcomes = self._generator.integers(successors.shape[2], size=self._env_count)
        joint_actions = np.ravel_multi_index(tuple(actions.T), game.action_counts)
        self._states = successors[states, joint_actions, outcomes]
        done = self._states == game.state_count
        self._states[done] = self._generator.integers(self._initial_state_count, size=done.sum())
        view = View([self._states] * game.agents)
        return Outcome(states, rewards[:, states, joint_actions, outcomes], view, {"terminated": done, "ended": done})

    def metrics(self) -> dict[str, float]:
        return {}  # The score is computed from the policies, not measured.
