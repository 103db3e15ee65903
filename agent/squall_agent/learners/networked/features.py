"""The K features phi(s, a) of a linear critic, Q(s, a) = z . phi(s, a).

The MDP has S states and N agents, of which agent i has A_i actions. Methods take the weights z as `critic` [K], and
n state-action pairs: either `states` [n] and joint `actions` [n, N], or the `encoded_pairs` that `encode` returns.
Phi is the feature matrix [n, K] of those pairs.
"""

from abc import ABC, abstractmethod

import numpy as np

from squall_core.arrays import Array, Floats, Ints
from squall_envs.mdp.base import FiniteTask

# Above this many array entries, whitening uses a sample of the state-action pairs instead of all of them.
_MAX_EXACT_WHITENING_ENTRIES = 20_000_000
_MIN_WHITENING_SAMPLES = 4096
# The largest fraction of its TD error by which a single transition moves Q.
_MAX_STEP_SIZE = 0.1
_FREQUENCY_WINDOW_BATCHES = 50
_FREQUENCY_UPDATE_BATCHES = 4


class Features(ABC):
    size: int
    """K."""
    frequency: Floats = np.zeros(0)
    """The moving average of each feature's activations per batch, [K]. Empty unless step sizes depend on it."""

    def __init__(self, task: FiniteTask) -> None:
        self._task = task

    @abstractmethod
    def encode(self, states: Ints, actions: Ints) -> Array:
        """Return this class's representation of Phi, with one row per pair."""

    @abstractmethod
    def compute_q_values(self, critic: Floats, encoded_pairs: Array) -> Floats:
        """Return Phi z, shape [n]."""

    @abstractmethod
    def compute_gradient(self, encoded_pairs: Array, td_errors: Floats) -> Floats:
        """Return the TD update direction Phi^T delta, shape [K], for `td_errors` delta [n]."""

    @abstractmethod
    def compute_step_sizes(
        self, encoded_pairs: Array, learning_rate: float, batch_count: float, batch_size: int
    ) -> Floats | float:
        """Return a step size, or [K] of them, with which a batch removes about `learning_rate` of Q's error.

        `encoded_pairs` make up `batch_count` batches of `batch_size` transitions. Step sizes depend only on states
        and actions, which all agents observe, so that all agents' rewards have the same weight in the critic.
        """

    def export_weights(self, critic: Floats) -> Floats:
        """Return `critic` as weights of the features before any whitening."""
        return critic

    def compute_counterfactual_values(self, critic: Floats, states: Ints, actions: Ints, agent: int) -> Floats:
        """Return Q(s, b, a^-i) [n, A_i] for every action b of `agent`, with the others' actions a^-i held fixed."""
        action_count = self._task.action_counts[agent]
        joint_actions = actions.repeat(action_count, axis=0)
        joint_actions.reshape(len(states), action_count, -1)[:, :, agent] = np.arange(action_count)
        encoded_pairs = self.encode(states.repeat(action_count), joint_actions)
        return self.compute_q_values(critic, encoded_pairs).reshape(-1, action_count)

    def compute_action_values(self, critic: Floats, states: Ints, actions: Ints, agent: int) -> Floats:
        """Return the mean counterfactual values in each state, [S, A_i], up to a constant per state."""
        action_count = self._task.action_counts[agent]
        table_indices = (states[:, None] * action_count + np.arange(action_count)).ravel()
        q_values = self.compute_counterfactual_values(critic, states, actions, agent).ravel()
        sums = np.bincount(table_indices, q_values, self._task.state_count * action_count).reshape(-1, action_count)
        return sums / np.maximum(np.bincount(states, minlength=len(sums)), 1)[:, None]


class TaskFeatures(Features):
    """The dense features that the task defines, unchanged. Encoded pairs are Phi itself."""

    def __init__(self, task: FiniteTask) -> None:
        super().__init__(task)
        assert task.feature_count is not None
        self.size = task.feature_count

    def encode(self, states: Ints, actions: Ints) -> Array:
        return self._task.compute_features(states, actions)

    def compute_q_values(self, critic: Floats, encoded_pairs: Array) -> Floats:
        return encoded_pairs @ critic

    def compute_gradient(self, encoded_pairs: Array, td_errors: Floats) -> Floats:
        return td_errors @ encoded_pairs

    def compute_step_sizes(
        self, encoded_pairs: Array, learning_rate: float, batch_count: float, batch_size: int
    ) -> Floats | float:
        return min(learning_rate / batch_size, _MAX_STEP_SIZE / self.size)


class WhitenedFeatures(TaskFeatures):
    """The task's features, centered and decorrelated, so that step sizes do not depend on their scale or correlation.

    Centering keeps the TD fixed point: a constant cancels in Q(s', a') - Q(s, a), and the TD error has mean 0.
    """

    def __init__(self, task: FiniteTask, generator: np.random.Generator) -> None:
        super().__init__(task)
        is_exact = task.pair_count * (self.size + task.agents) <= _MAX_EXACT_WHITENING_ENTRIES
        pairs = task.list_pairs() if is_exact else task.sample_pairs(_MIN_WHITENING_SAMPLES + 10 * self.size, generator)
        features = task.compute_features(*pairs)
        self._mean = features.mean(0)
        # Standardize first, so that the eigenvalue cutoff does not discard a feature just for its small scale.
        # The infinities give constant features and null directions a weight of 0.
        std = np.where(np.ptp(features, axis=0) > 0, features.std(0), np.inf)
        standardized = (features - self._mean) / std
        eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(features))
        inverse_roots = np.where(eigenvalues > 1e-10, eigenvalues, np.inf) ** -0.5
        # The symmetric (ZCA) root is unique, unlike the eigenvectors, so all machines get the same coordinates.
        self._whitening_matrix = (eigenvectors * inverse_roots) @ eigenvectors.T / std[:, None]

    def encode(self, states: Ints, actions: Ints) -> Array:
        return (self._task.compute_features(states, actions) - self._mean) @ self._whitening_matrix

    def export_weights(self, critic: Floats) -> Floats:
        return self._whitening_matrix @ critic


class IndicatorFeatures(Features):
    """Binary features. An encoded pair holds the indices of its active features. Rare features take larger steps."""

    def __init__(self, task: FiniteTask, step_fractions: Floats) -> None:
        """`step_fractions` [K] divides a step among the active features of a pair, over which it sums to 1."""
        super().__init__(task)
        self.size, self._step_fractions = len(step_fractions), step_fractions
        self.frequency = np.zeros(self.size)
        self._uncounted_pairs: list[Array] = []
        self._uncounted_batch_count = 0.0
        self._step_sizes: Floats | None = None

    def compute_step_sizes(
        self, encoded_pairs: Array, learning_rate: float, batch_count: float, batch_size: int
    ) -> Floats | float:
        """Return 1 / (frequency / (learning_rate step_fractions) + 1 / _MAX_STEP_SIZE), refreshed every few batches."""
        self._uncounted_pairs.append(encoded_pairs)
        self._uncounted_batch_count += batch_count
        if self._step_sizes is None or self._uncounted_batch_count >= _FREQUENCY_UPDATE_BATCHES:
            # Use the frequencies from before these pairs. Otherwise a slow agent's large batch would shrink its step.
            self._step_sizes = 1 / (self.frequency / (learning_rate * self._step_fractions) + 1 / _MAX_STEP_SIZE)
            averaging_rate = min(1.0, self._uncounted_batch_count / _FREQUENCY_WINDOW_BATCHES)
            counts = np.bincount(np.concatenate(self._uncounted_pairs).ravel(), minlength=self.size)
            self.frequency += averaging_rate * (counts / self._uncounted_batch_count - self.frequency)
            self._uncounted_pairs, self._uncounted_batch_count = [], 0.0
        return self._step_sizes


class JointFeatures(IndicatorFeatures):
    """The full Q table: one weight per state and joint action, in the order of `FiniteTask.list_pairs`."""

    def __init__(self, task: FiniteTask) -> None:
        super().__init__(task, np.ones(task.pair_count))

    def encode(self, states: Ints, actions: Ints) -> Array:
        return self._task.compute_pair_indices(states, actions)

    def compute_q_values(self, critic: Floats, encoded_pairs: Array) -> Floats:
        return critic[encoded_pairs]

    def compute_gradient(self, encoded_pairs: Array, td_errors: Floats) -> Array:
        return np.bincount(encoded_pairs, td_errors, self.size)


class AdditiveFeatures(IndicatorFeatures):
    """Q(s, a) = v(s) + sum_j u_j(s, a_j), with S (1 + sum_j A_j) weights: linear in N instead of exponential.

    Agents act independently given the state, so at the fixed point u_j is agent j's true advantage, up to a
    constant per state. The policy gradient is then exact, as with the full Q table.
    """

    def __init__(self, task: FiniteTask) -> None:
        # The weights are a table with one row per state: v, then u_0, u_1 and so on, starting at these columns.
        self._column_offsets = np.cumsum((0, 1, *task.action_counts))
        column_count = self._column_offsets[-1]
        step_fractions = np.full((task.state_count, column_count), 0.5 / task.agents)
        step_fractions[:, 0] = 0.5
        super().__init__(task, step_fractions.ravel())
        self._ones = np.ones(task.agents + 1)
        # [S, 1 + N]: the active indices if every agent takes action 0.
        self._base_indices = np.arange(task.state_count)[:, None] * column_count + self._column_offsets[:-1]

    def encode(self, states: Ints, actions: Ints) -> Array:
        indices = self._base_indices.take(states, axis=0)
        indices[:, 1:] += actions
        return indices

    def compute_q_values(self, critic: Floats, encoded_pairs: Array) -> Floats:
        return critic[encoded_pairs].dot(self._ones)

    def compute_gradient(self, encoded_pairs: Array, td_errors: Floats) -> Array:
        return np.bincount(encoded_pairs.ravel(), td_errors.repeat(len(self._ones)), self.size)

    def compute_action_values(self, critic: Floats, states: Ints, actions: Ints, agent: int) -> Floats:
        """Return u_agent. The other terms of Q do not depend on this agent's action."""
        table = critic.reshape(self._task.state_count, -1)
        return table[:, self._column_offsets[agent + 1] : self._column_offsets[agent + 2]]
