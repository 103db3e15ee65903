"""Proximal policy optimization (PPO; Schulman et al., 2017) with the clipped loss and standardized GAE advantages."""

from functools import partial
from typing import TYPE_CHECKING

from squall_agent.learners.on_policy.base import OnPolicyLearner
from squall_agent.rl.losses import compute_clipped_loss
from squall_agent.rl.normalization import standardize
from squall_agent.rl.rollout import Rollout

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import PpoSettings


class Ppo(OnPolicyLearner):
    _settings: "PpoSettings"

    def _collect_rollout(self, now: float) -> Rollout:
        return self._env_runner.collect_rollout(self._network, self._settings.horizon, now)

    def _train_on_rollout(self, rollout: Rollout) -> None:
        (policy_outputs, values), settings = self._evaluate_rollout(rollout), self._settings
        advantages = self._compute_advantages(rollout, values, settings.gae_lambda)[rollout.valid]
        targets = advantages + values[:-1][rollout.valid]
        policy_loss = partial(compute_clipped_loss, clip=settings.clip)
        self._fit_minibatches(
            rollout, policy_outputs, standardize(advantages), targets, policy_loss, settings.epochs, settings.minibatch
        )
