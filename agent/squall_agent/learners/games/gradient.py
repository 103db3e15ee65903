"""Projected policy gradient ascent for games: IGA, GIGA, WoLF-IGA and WPL.

In a state with policy x [A] and action values q [A], an update is x <- project(x + eta D(x, q)). The algorithms differ
in the direction D (see update_rules.py) and in the schedule of the learning rate eta.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from squall_agent.learners.games import update_rules
from squall_agent.learners.games.base import TabularGameLearner, Transitions
from squall_core.arrays import Floats, Ints, NamedArrays
from squall_core.interfaces.learner import Policy
from squall_core.interfaces.observability import TabularPolicy
from squall_core.randomness import stream
from squall_envs.games.interface import HasPayoffs
from squall_envs.mdp.base import DiscreteTask
from squall_envs.mdp.solver import compute_joint_policy
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.games.settings import GradientSettings

# Sampling noise biases WPL toward the uniform policy, so the batch size grows with every update.
_INITIAL_SAMPLES_PER_ACTION, _BATCH_GROWTH = 8, 0.15
# The default probability floor gives each action at least this many samples per batch, in expectation.
_MIN_EXPECTED_SAMPLES = 0.5
# In a matrix game, the default initial policy moves this much probability to one random action.
_INITIAL_BIAS = 0.6


class GradientLearner(TabularGameLearner):
    """Keeps a state's policy fixed for a batch of visits, and estimates q as each action's mean TD target in it."""

    def __init__(self, settings: "GradientSettings", task: DiscreteTask, agent: int, seed: int) -> None:
        super().__init__(task, agent, settings.resolve_discount(task))
        self._settings, self._compute_direction = settings, settings.build_direction(task, agent)
        self.q = np.full(self.probabilities.shape, np.nan)
        # Totals of the current batch, [S, A].
        self._target_sums, self._sample_counts = np.zeros((2, *self.q.shape))
        # All [S, 1]. A state's target scale is the targets' mean absolute deviation, averaged over its updates.
        self._deviation_sums, self._target_scales, self._update_counts = np.zeros((3, task.state_count, 1))
        if settings.start is not None:
            self.probabilities[:] = np.divide(settings.start, sum(settings.start))
        elif isinstance(task, HasPayoffs):
            # The uniform policy is the equilibrium of many games, so starting there would not test convergence.
            self.probabilities *= 1 - _INITIAL_BIAS
            self.probabilities[0, stream(seed, "start", agent).integers(self._action_count)] += _INITIAL_BIAS

    def state(self) -> NamedArrays:
        return super().state() | {
            "q": self.q,
            "sums": self._target_sums,
            "plays": self._sample_counts,
            "deviations": self._deviation_sums,
            "scale": self._target_scales,
            "steps": self._update_counts,
        }

    def train_on_ticks(self, ticks: Sequence[Transitions]) -> bool:
        batch = Transitions(*map(np.concatenate, zip(*ticks, strict=True)))
        targets, state_actions = batch.compute_targets(self.values)[:, 0], (batch.states, batch.actions[:, 0])
        np.add.at(self._target_sums, state_actions, targets)
        np.add.at(self._sample_counts, state_actions, 1)
        visit_counts = self._sample_counts.sum(1, keepdims=True)
        mean_targets = self._target_sums.sum(1, keepdims=True) / np.maximum(visit_counts, 1)
        np.add.at(self._deviation_sums[:, 0], batch.states, abs(targets - mean_targets[batch.states, 0]))
        if not len(states := np.flatnonzero(visit_counts >= self._compute_batch_size(self._update_counts))):
            return False
        # An action without samples in this batch keeps its last estimate, or gets the state's mean if it has none.
        q, counts = (
            np.where(np.isnan(self.q[states]), mean_targets[states], self.q[states]),
            self._sample_counts[states],
        )
        self.q[states] = np.divide(self._target_sums[states], counts, out=q, where=counts > 0)
        self._update_policy(states, q, self._deviation_sums[states] / visit_counts[states])
        self._target_sums[states] = self._sample_counts[states] = self._deviation_sums[states] = 0
        return True

    def _compute_batch_size(self, update_counts: Floats) -> Floats:
        return self._action_count * (_INITIAL_SAMPLES_PER_ACTION + _BATCH_GROWTH * update_counts)

    def _update_policy(self, states: Ints, q: Floats, deviations: Floats) -> None:
        """Take one gradient step in k `states`, given `q` [k, A] and the targets' mean absolute `deviations` [k, 1]."""
        x, floor = self.probabilities[states], self._settings.floor
        self._update_counts[states] = update_counts = self._update_counts[states] + 1
        self._target_scales[states] += (deviations - self._target_scales[states]) / update_counts
        self.values[states] = (x * q).sum(1, keepdims=True)
        floors = _MIN_EXPECTED_SAMPLES / self._compute_batch_size(update_counts) if floor is None else floor
        eta = self._compute_learning_rate(update_counts, self._target_scales[states])
        self.probabilities[states] = update_rules.project_onto_simplex(x + eta * self._compute_direction(x, q), floors)

    def _compute_learning_rate(self, update_counts: Floats, target_scales: Floats) -> Floats | float:
        """Return eta. The default is divided by `target_scales`, so that it does not depend on the reward's units."""
        decay = self._settings.compute_decay(update_counts)
        if self._settings.learning_rate is not None:
            return self._settings.learning_rate * decay
        # With more actions, each probability is smaller and each action value is noisier.
        initial_rate = self._settings.initial_learning_rate * (2 / self._action_count) ** 0.5
        return initial_rate * decay / np.where(target_scales > 0, target_scales, np.inf)


class ExactGradientLearner(GradientLearner):
    """Computes q from the payoffs of a matrix game and the other players' policies, without sampling.

    The update runs inside the policy, once per tick, so that all players step simultaneously from the same policies.
    """

    def train_on_ticks(self, ticks: Sequence[Transitions]) -> bool:
        return False

    def policy(self) -> Policy:
        return _GradientAscentPolicy(self)

    def apply_exact_gradient(self, strategies: Floats) -> None:
        """Take one gradient step. `strategies` is the concatenation of all players' action probabilities."""
        opponent_policies = np.split(strategies[None], np.cumsum(self._task.action_counts)[:-1], axis=1)
        del opponent_policies[self._agent]
        y, x = compute_joint_policy(opponent_policies)[0], self.probabilities[0]  # y [J], for J joint opponent actions.
        payoff_tensor = cast(HasPayoffs, self._task).payoffs[self._agent]
        payoffs = np.moveaxis(payoff_tensor, self._agent, 0).reshape(self._action_count, -1)  # [A, J]
        q = payoffs @ y
        deviation = x @ abs(payoffs - x @ q) @ y
        self._update_policy(np.zeros(1, int), q[None], deviation.reshape(1, 1))


class _GradientAscentPolicy(TabularPolicy):
    """Updates `learner` from the strategies in each step, and then samples from the updated policy."""

    def __init__(self, learner: ExactGradientLearner) -> None:
        super().__init__(learner.probabilities)
        self._learner = learner

    def __call__(self, step: Step, generator: np.random.Generator) -> Ints:
        if step.strategies:
            self._learner.apply_exact_gradient(np.frombuffer(step.strategies))
            super().__init__(self._learner.probabilities)
        return super().__call__(step, generator)
