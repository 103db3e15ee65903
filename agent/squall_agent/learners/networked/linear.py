"""The networked actor-critic for finite MDPs: an average-reward linear TD critic, and a Boltzmann actor.

This is `form: scale-free`, whose step sizes need no tuning to the task's size or reward scale. Transitions come from
the world, the node that steps B copies of the MDP for all agents. Schedules are measured in batches of
max(B, _MIN_BATCH_SIZE) transitions, so batch counts can be fractional.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from squall_agent.learners.networked import update_rules
from squall_agent.learners.networked.actor import BoltzmannActor
from squall_agent.learners.networked.features import AdditiveFeatures, Features, JointFeatures, WhitenedFeatures
from squall_core.arrays import ACTION_DTYPE, Array, Floats, Ints, NamedArrays
from squall_core.interfaces.learner import Learner, Policy, Shared, Snapshot, Update
from squall_core.interfaces.parameter_layout import Layout, Segment
from squall_core.randomness import stream
from squall_envs.mdp.base import FiniteTask
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.networked.settings import NetworkedSettings

# Keeps a small B from making the steps noisy.
_MIN_BATCH_SIZE = 64
_ACTOR_WARM_UP_BATCHES = 50
_BATCHES_PER_ACTOR_STEP = 8
_MAX_VISITS_PER_ACTOR_STEP = 32
_ADVANTAGE_SCALE_DECAY = 0.99
_PROBE_PAIR_COUNT = 64


class Transitions(NamedTuple):
    """n transitions from consecutive ticks of B = `env_count` environments. Row k + B is the successor of row k."""

    states: Ints
    actions: Ints
    """The joint actions, [n, agents]."""
    rewards: Floats
    encoded_pairs: Array
    """[n + B, ...], from `Features.encode`. The last B rows only serve as successors (s', a')."""
    env_count: int
    last_tick: int

    @property
    def elapsed_batch_count(self) -> float:
        """The time for the schedules. It follows the world's tick, so fast agents' rewards get no extra weight."""
        return self.last_tick * min(1.0, self.env_count / _MIN_BATCH_SIZE)


class LinearActorCritic(Learner):
    """The shared vector, which agents average with each other, holds the critic weights z and a running average of z.

    Between messages, each agent's z is biased toward its local reward. These biases cancel across agents, so the
    running average, which is shared too, is free of them. It is the critic that is saved.
    """

    runs_inline = True

    def __init__(self, settings: "NetworkedSettings", task: FiniteTask, agent: int, seed: int) -> None:
        self._settings, self._task, self._agent = settings, task, agent
        self._features = self._build_features(seed)
        self._actor = BoltzmannActor(task, agent)
        self.layout = Layout({"critic": Segment((self._features.size,)), "average": Segment((self._features.size,))})
        # All agents report Q at the same pairs, from which their disagreement is measured.
        self._probe_pairs = self._features.encode(*task.sample_pairs(_PROBE_PAIR_COUNT, stream(seed, "probe")))
        # The latest tick's number, and its state, actions and reward as lists of at most one element.
        self._pending_tick: tuple[int, list[bytes], list[bytes], list[bytes]] = 0, [], [], []
        self._actor_backlog: list[Transitions] = []
        self._backlog_batch_count = self._total_batch_count = 0.0
        self._mean_reward = self._averaged_mean_reward = self._advantage_mean_square = 0.0

    def initial(self) -> Floats:
        return np.zeros(self.layout.size)

    def policy(self) -> Policy:
        return self._actor.build_policy()

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        if (transitions := self._decode_transitions(steps)) is None:
            return Update()
        critic, average = shared.values[: self._features.size], shared.values[self._features.size :]
        batch_count = len(transitions.rewards) / max(transitions.env_count, _MIN_BATCH_SIZE)
        self._total_batch_count += batch_count
        critic_delta = self._compute_critic_delta(critic, transitions, batch_count, shared.weight)
        # A rate of 2 / t weights the iterates in proportion to t, so early ones hardly count.
        averaging_rate = min(1.0, 2 * batch_count / self._total_batch_count)
        self._averaged_mean_reward += averaging_rate * (self._mean_reward - self._averaged_mean_reward)
        has_new_policy = self._settings.actor_learning_rate and self._update_actor(
            critic, transitions, batch_count, shared.is_isolated
        )
        average_delta = min(averaging_rate, shared.weight) * (critic - average)
        # The delta already grows with the number of transitions, so every update has weight 1.
        return Update(np.concatenate((critic_delta, average_delta)), 1.0, self.policy() if has_new_policy else None)

    def snapshot(self, values: Floats) -> Snapshot:
        q_values = self._features.compute_q_values(self.layout.get_views(values)["critic"], self._probe_pairs)
        metrics = {"q": float(q_values[0]), "mean_reward": self._averaged_mean_reward}
        return Snapshot(metrics, {"estimates": q_values, "policy": self._actor.probabilities})

    def model(self, values: Floats) -> NamedArrays:
        critic = self._features.export_weights(self.layout.get_views(values)["average"])
        return {"policy": self._actor.probabilities, "critic": critic}

    def state(self) -> NamedArrays:
        scalars = [self._mean_reward, self._averaged_mean_reward, self._advantage_mean_square, self._total_batch_count]
        return {"theta": self._actor.theta, "frequency": self._features.frequency, "scalars": np.array(scalars)}

    def restore(self, state: NamedArrays) -> None:
        self._actor.set_parameters(state["theta"])
        self._features.frequency = state["frequency"].copy()
        scalars = state["scalars"].tolist()
        self._mean_reward, self._averaged_mean_reward, self._advantage_mean_square, self._total_batch_count = scalars

    def _build_features(self, seed: int) -> Features:
        if self._task.feature_count is not None:
            return WhitenedFeatures(self._task, stream(seed, "whitening"))
        return JointFeatures(self._task) if self._settings.features == "joint" else AdditiveFeatures(self._task)

    def _decode_transitions(self, steps: Sequence[Step]) -> Transitions | None:
        """Return the transitions in the last run of consecutive ticks, or None if it has fewer than two ticks.

        A transition needs the next joint action, so the latest tick stays pending until the next call.
        """
        last_tick, state_bytes, action_bytes, reward_bytes = self._pending_tick
        for step in steps:
            if (tick := step.tick) != last_tick + 1:
                state_bytes, action_bytes, reward_bytes = [], [], []
            if last_tick := tick:  # Tick 0 has only the initial observation.
                state_bytes.append(step.state)
                action_bytes.append(step.actions)
                reward_bytes.append(step.reward)
        self._pending_tick = last_tick, state_bytes[-1:], action_bytes[-1:], reward_bytes[-1:]
        if len(state_bytes) < 2:
            return None
        states = np.frombuffer(b"".join(state_bytes), np.int64)
        actions = np.frombuffer(b"".join(action_bytes), ACTION_DTYPE).reshape(len(states), -1)
        rewards = np.frombuffer(b"".join(reward_bytes[:-1]))
        count, encoded_pairs = len(rewards), self._features.encode(states, actions)
        return Transitions(states[:count], actions[:count], rewards, encoded_pairs, len(states) - count, last_tick)

    def _compute_td_errors(self, critic: Floats, transitions: Transitions) -> Floats:
        q_values, env_count = self._features.compute_q_values(critic, transitions.encoded_pairs), transitions.env_count
        return update_rules.compute_td_errors(
            transitions.rewards, self._mean_reward, q_values[:-env_count], q_values[env_count:]
        )

    def _compute_critic_delta(
        self, critic: Floats, transitions: Transitions, batch_count: float, push_sum_weight: float
    ) -> Floats:
        """Update the mean reward, and return the TD step for z [K], capped so that Q does not overshoot its targets."""
        features, rewards, env_count = self._features, transitions.rewards, transitions.env_count
        learning_rate = self._settings.critic_learning_rate * update_rules.compute_critic_rate(
            transitions.elapsed_batch_count
        )
        reward_rate = min(1.0, batch_count * max(learning_rate, 1 / self._total_batch_count))
        self._mean_reward += reward_rate * (float(np.add.reduce(rewards)) / len(rewards) - self._mean_reward)
        pairs, td_errors = transitions.encoded_pairs[:-env_count], self._compute_td_errors(critic, transitions)
        delta = features.compute_gradient(pairs, td_errors)
        delta *= features.compute_step_sizes(pairs, learning_rate, batch_count, max(env_count, _MIN_BATCH_SIZE))
        fraction = update_rules.compute_safe_step_fraction(
            td_errors, features.compute_q_values(delta, pairs), push_sum_weight
        )
        return delta if fraction == 1 else fraction * delta

    def _update_actor(self, critic: Floats, transitions: Transitions, batch_count: float, is_isolated: bool) -> bool:
        """Take a natural gradient step once in several batches, and return whether the policy changed.

        The actor is the slow timescale. It pauses while the agent `is_isolated`, since the critic then reflects only
        the local reward.
        """
        elapsed_batch_count = transitions.elapsed_batch_count
        if is_isolated or elapsed_batch_count < _ACTOR_WARM_UP_BATCHES:
            return False
        self._actor_backlog.append(transitions)
        self._backlog_batch_count += batch_count
        if self._backlog_batch_count < _BATCHES_PER_ACTOR_STEP:
            return False
        states = np.concatenate([entry.states for entry in self._actor_backlog])
        actions = np.concatenate([entry.actions for entry in self._actor_backlog])
        batch_count, self._actor_backlog, self._backlog_batch_count = self._backlog_batch_count, [], 0.0
        action_values = self._features.compute_action_values(critic, states, actions, self._agent)
        advantages = update_rules.compute_local_advantages(action_values, self._actor.probabilities)
        # The step is divided by a decaying maximum of the advantages' RMS, so the reward scale does not matter.
        self._advantage_mean_square = max(
            float(np.vdot(advantages, advantages)) / advantages.size,
            self._advantage_mean_square * _ADVANTAGE_SCALE_DECAY**batch_count,
        )
        if not 0 < self._advantage_mean_square < math.inf:
            return False
        # A state takes one step per visit, up to one per batch, so rarely visited states change slowly.
        visit_counts = np.minimum(
            np.bincount(states, minlength=len(advantages)), min(batch_count, _MAX_VISITS_PER_ACTOR_STEP)
        )
        step_size = (
            self._settings.actor_learning_rate
            * update_rules.compute_actor_rate(elapsed_batch_count)
            / math.sqrt(self._advantage_mean_square)
        )
        bound = min(self._settings.bound, update_rules.compute_logit_bound(elapsed_batch_count))
        self._actor.apply_natural_gradient(advantages * (step_size * visit_counts)[:, None], bound)
        return True
