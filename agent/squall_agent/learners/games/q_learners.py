"""Tabular Q-learning for games: independent Q-learning, joint-action learning, Minimax-Q and Nash-Q.

All apply Q(s, a) <- Q(s, a) + alpha (r + gamma V(s') - Q(s, a)), where a is this player's action or the joint action.
They differ in how they solve the stage game Q(s, .) for the value V(s) and the policy.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from squall_agent.learners.games import update_rules
from squall_agent.learners.games.base import TabularGameLearner, Transitions
from squall_core.arrays import Floats, NamedArrays
from squall_core.interfaces.learner import Policy
from squall_core.interfaces.observability import ObservableFields, TabularPolicy
from squall_envs.games.equilibria import solve_maximin, solve_nash
from squall_envs.mdp.base import DiscreteTask

if TYPE_CHECKING:
    from squall_agent.learners.games.settings import QSettings

# H in `compute_q_learning_rate`.
_FORGETTING = 5
# Relative to a state's range of Q-values. After a restart the players' tables differ, but must break ties alike.
_TIE_TOLERANCE = 1e-6
# The default epsilon is 1 / sqrt(1 + n / _EXPLORATION_VISITS), where n is the state's mean visit count per action.
_EXPLORATION_VISITS = 10


class QLearner(TabularGameLearner):
    """Epsilon-greedy Q-learning with T tables: one per player if all rewards are observed, and otherwise one."""

    solve_interval_fraction: ClassVar[float] = 0.0
    """A changed state is solved again once its visit count has grown by this fraction, which saves solver calls."""

    def __init__(self, settings: "QSettings", task: DiscreteTask, agent: int) -> None:
        table_count = task.agents if ObservableFields.REWARDS in settings.observable_fields else 1
        super().__init__(task, agent, settings.resolve_discount(task), table_count)
        self._settings, self._table_shape = settings, settings.get_table_shape(task, agent)
        self._entries_per_state = math.prod(self._table_shape[1:])
        self.q = np.zeros((task.state_count * self._entries_per_state, table_count))
        """[entries, T], where an entry is a flat index into (state, actions...)."""
        self._entry_visit_counts = np.zeros(len(self.q))
        self._state_visit_counts, self._solve_thresholds = np.zeros((2, task.state_count))
        self._has_changed = np.ones(task.state_count, bool)

    @abstractmethod
    def solve(self, q: Floats) -> tuple[Floats, Floats]:
        """Return this player's policy [k, A] and the values [k, T] of k states, given `q` [k, actions..., T]."""

    def state(self) -> NamedArrays:
        return super().state() | {
            "q": self.q,
            "visits": self._entry_visit_counts,
            "state_visits": self._state_visit_counts,
            "solve_at": self._solve_thresholds,
            "has_changed": self._has_changed,
        }

    def policy(self) -> Policy:
        exploration, mean_visits = (
            self._settings.exploration,
            self._state_visit_counts[:, None] / self._entries_per_state,
        )
        epsilon = (1 + mean_visits / _EXPLORATION_VISITS) ** -0.5 if exploration is None else exploration
        return TabularPolicy((1 - epsilon) * self.probabilities + epsilon / self._action_count)

    def train_on_ticks(self, ticks: Sequence[Transitions]) -> bool:
        """Update once per tick, so that players with the same observations have equal tables at any update rate."""
        return sum(map(self._train_on_tick, ticks)) > 0

    def _train_on_tick(self, batch: Transitions) -> bool:
        """Move each visited entry toward its mean target, and return whether any state was due to be solved."""
        sample_entries = np.ravel_multi_index((batch.states, *batch.actions.T), self._table_shape)
        entries, inverse, counts = np.unique(sample_entries, return_inverse=True, return_counts=True)
        td_errors = batch.compute_targets(self.values) - self.q[sample_entries]
        mean_errors = np.column_stack([np.bincount(inverse, column) / counts for column in td_errors.T])
        if (learning_rate := self._settings.learning_rate) is None:
            alpha = update_rules.compute_q_learning_rate(
                self._entry_visit_counts[entries], counts.astype(float), _FORGETTING
            )
        else:
            alpha = 1 - (1 - learning_rate) ** counts  # The effect of `counts` updates toward the same target.
        old_q = self.q[entries]
        self.q[entries] = new_q = old_q + alpha[:, None] * mean_errors
        self._has_changed[entries[(new_q != old_q).any(1)] // self._entries_per_state] = True
        self._entry_visit_counts[entries] += counts
        self._state_visit_counts += np.bincount(batch.states, minlength=len(self._state_visit_counts))
        if not len(due_states := np.flatnonzero(self._state_visit_counts > self._solve_thresholds)):
            return False
        self._solve_thresholds[due_states] = self._state_visit_counts[due_states] * (1 + self.solve_interval_fraction)
        if len(stale_states := due_states[self._has_changed[due_states]]):
            stage_games = self.q.reshape(*self._table_shape, -1)[stale_states]
            self.probabilities[stale_states], self.values[stale_states] = self.solve(stage_games)
            self._has_changed[stale_states] = False
        return True


class IndependentQ(QLearner):
    """V(s) = max_a Q(s, a) over this player's actions. The other players are treated as part of the environment."""

    def solve(self, q: Floats) -> tuple[Floats, Floats]:
        return np.eye(q.shape[1])[q[..., 0].argmax(1)], q.max(1)


class JointActionQ(QLearner):
    """V(s) = max_a Q(s, a) over joint actions. Each player takes its component of the first maximizing joint action."""

    def solve(self, q: Floats) -> tuple[Floats, Floats]:
        joint_q = q.reshape(len(q), -1)
        values = joint_q.max(1, keepdims=True)
        is_optimal = joint_q >= values - _TIE_TOLERANCE * np.ptp(joint_q, axis=1, keepdims=True)
        actions = np.unravel_index(is_optimal.argmax(1), self._task.action_counts)[self._agent]
        return np.eye(self._action_count)[actions], values


class MinimaxQ(QLearner):
    """Littman (1994): V(s) = max_x min_o sum_a x_a Q(s, a, o), over policies x and the opponent's actions o."""

    solve_interval_fraction = 1 / 64

    def solve(self, q: Floats) -> tuple[Floats, Floats]:
        payoffs = np.moveaxis(q[..., 0], 1 + self._agent, 1)  # [k, A, opponent's actions]
        x, _ = solve_maximin(payoffs)
        return x, np.einsum("ka,kao->ko", x, payoffs).min(1, keepdims=True)


class NashQ(QLearner):
    """Hu and Wellman (2003): V_j(s) = x^T Q_j(s) y for both players j, at one equilibrium (x, y) of the stage game."""

    solve_interval_fraction, runs_inline = 1 / 32, False

    def solve(self, q: Floats) -> tuple[Floats, Floats]:
        if not q.sum(-1).any():  # Zero-sum games can be solved as one batch.
            x, y = solve_maximin(q[..., 0])
        else:
            x, y = map(np.array, zip(*(solve_nash(game[..., 0], game[..., 1]) for game in q), strict=True))
        return (x, y)[self._agent], np.einsum("ka,kabj,kb->kj", x, q, y)
