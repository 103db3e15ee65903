"""The networked actor-critic exactly as Lin et al. (2019) print it: `form: printed`.

It can diverge if messages are lost or the agents' speeds differ. Equation numbers are the paper's.
"""

from collections.abc import Sequence

import numpy as np

from squall_agent.learners.networked import update_rules
from squall_agent.learners.networked.features import Features, TaskFeatures
from squall_agent.learners.networked.linear import LinearActorCritic, Transitions
from squall_core.arrays import Floats, NamedArrays
from squall_core.interfaces.learner import Shared, Snapshot, Update
from squall_protos.wire_pb2 import Step


class ReferenceActorCritic(LinearActorCritic):
    """An agent's k-th update averages over its new transitions, with steps of k^-0.65 (critic) and k^-0.85 (actor)."""

    _update_count = 0

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        with np.errstate(all="ignore"):  # Overflow is expected in this form. The agent reports it as divergence.
            return super().improve(shared, steps)

    def snapshot(self, values: Floats) -> Snapshot:
        with np.errstate(all="ignore"):
            return super().snapshot(values)

    def state(self) -> NamedArrays:
        return super().state() | {"updates": np.array(self._update_count)}

    def restore(self, state: NamedArrays) -> None:
        super().restore(state)
        self._update_count = int(state["updates"])

    def _build_features(self, seed: int) -> Features:
        return super()._build_features(seed) if self._task.feature_count is None else TaskFeatures(self._task)

    def _compute_critic_delta(
        self, critic: Floats, transitions: Transitions, batch_count: float, push_sum_weight: float
    ) -> Floats:
        """Equations 4 and 5: set mu <- mu + step_size (mean(r) - mu), and return step_size mean(delta phi), [K]."""
        self._update_count += 1
        step_size = self._settings.critic_learning_rate * self._update_count**-0.65
        pairs, td_errors = (
            transitions.encoded_pairs[: -transitions.env_count],
            self._compute_td_errors(critic, transitions),
        )
        self._mean_reward += step_size * (float(transitions.rewards.mean()) - self._mean_reward)
        return step_size * self._features.compute_gradient(pairs, td_errors) / len(td_errors)

    def _update_actor(self, critic: Floats, transitions: Transitions, batch_count: float, is_isolated: bool) -> bool:
        """Equations 10 to 12: take a projected step along mean(A grad log pi), unless that is not finite."""
        policy, states, actions = self._actor.probabilities, transitions.states, transitions.actions
        action_values = self._features.compute_counterfactual_values(critic, states, actions, self._agent)
        advantages = update_rules.compute_local_advantages(action_values, policy[states])
        gradient = update_rules.compute_sampled_gradient(advantages, policy, states, actions[:, self._agent])
        if not np.isfinite(gradient).all():
            return False
        self._actor.apply_gradient(
            self._settings.actor_learning_rate * self._update_count**-0.85 * gradient, self._settings.bound
        )
        return True
