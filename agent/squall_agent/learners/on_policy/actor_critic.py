"""The learner of Xing et al.: REINFORCE on complete episodes, with a learned value function as the baseline.

With G the discounted return to the end of the episode, the policy's advantage is G - V(s), and V is regressed on G.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from squall_agent.learners.on_policy.base import OnPolicyLearner
from squall_agent.rl.advantages import compute_gae
from squall_agent.rl.losses import compute_policy_gradient_loss
from squall_agent.rl.normalization import standardize
from squall_agent.rl.rollout import Rollout
from squall_core.arrays import Floats

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import ActorCriticSettings

_CHUNK_TICKS = 16
# A longer episode is trained on in parts, as if a time limit had truncated it.
_MAX_EPISODE_TICKS = 2048


class ActorCritic(OnPolicyLearner):
    _settings: "ActorCriticSettings"
    _unfinished_rollout: Rollout | None = None
    """Its valid transitions belong to episodes that were still running at the last update."""

    def _collect_rollout(self, now: float) -> Rollout:
        """Step the B environments until B episodes have ended. Defer the transitions of unfinished episodes."""
        chunks: list[Rollout] = []
        for tick in range(0, _MAX_EPISODE_TICKS, _CHUNK_TICKS):
            # The time offset continues that of EpisodeStatistics, which sorts episodes by tick.
            chunks.append(self._env_runner.collect_rollout(self._network, _CHUNK_TICKS, now + 1e-9 * tick))
            if sum(chunk.done.sum() for chunk in chunks) >= chunks[0].done.shape[1]:
                break
        rollout = Rollout.concatenate([self._unfinished_rollout, *chunks] if self._unfinished_rollout else chunks)
        # The valid transitions after each environment's last `done`, [T, B].
        is_deferred = rollout.valid & ~np.logical_or.accumulate(rollout.done[::-1])[::-1]
        is_deferred &= is_deferred.sum(0) < _MAX_EPISODE_TICKS
        first_deferred_tick = len(is_deferred) - int(is_deferred.sum(0).max())
        self._unfinished_rollout = replace(rollout, valid=is_deferred).trim_before(first_deferred_tick)
        return replace(rollout, valid=rollout.valid & ~is_deferred)

    def _train_on_rollout(self, rollout: Rollout) -> None:
        (policy_outputs, values), valid, done = self._evaluate_rollout(rollout), rollout.valid, rollout.done
        targets: Floats
        if self._settings.standardize == "advantages":
            advantages = self._compute_advantages(rollout, values, gae_lambda=1.0)[valid]
            advantages, targets = standardize(advantages), advantages + values[:-1][valid]
        else:
            # V predicts standardized returns, not rewards, so it cannot bootstrap. With V = 0, GAE gives the returns.
            returns = compute_gae(rollout.rewards, 0 * values, done, done, self._settings.discount, gae_lambda=1.0)
            episode_ids = (done.cumsum(0) - done) * valid.shape[1] + np.arange(valid.shape[1])
            targets = standardize(returns[valid], episode_ids[valid])
            advantages = targets - values[:-1][valid]
        self._fit_minibatches(
            rollout, policy_outputs, advantages, targets, compute_policy_gradient_loss, 1, self._settings.minibatch
        )
