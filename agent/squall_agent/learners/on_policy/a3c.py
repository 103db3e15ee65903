"""The A3C worker (Mnih et al., 2016): one gradient from each short rollout of T ticks in B environments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from squall_agent.learners.on_policy.base import OnPolicyLearner, to_float_tensor
from squall_agent.rl.losses import compute_policy_gradient_loss, compute_value_loss
from squall_agent.rl.normalization import standardize
from squall_agent.rl.rollout import Rollout
from squall_core.arrays import Array
from squall_core.interfaces.learner import Shared, Update
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import A3cSettings


class A3c(OnPolicyLearner):
    """The gradient is taken at the weights that acted, so the loss reuses activations cached while acting.

    Those are the trunk's features, with their autograd graph, and the outputs of the policy head's first layer.
    """

    _settings: "A3cSettings"

    def compute_gradient_update(self, shared: Shared, steps: Sequence[Step]) -> Update:
        """Like `improve`, but return the negative gradient for a server's optimizer instead of a weight delta."""
        return self._run_update(
            shared, lambda rollout, *_: self._flat_parameters.compute_negative_gradient(self._compute_loss(rollout))
        )

    def _collect_rollout(self, now: float) -> Rollout:
        self._cached_features: list[Tensor] = []
        self._cached_first_layer: list[Tensor] = []
        return self._env_runner.collect_rollout(self._network, self._settings.horizon, now, self._select_and_cache)

    def _select_and_cache(self, observations: Array, noise: Array) -> Array:
        """Return what `ActorCriticNetwork.select_actions` would, and cache the activations."""
        self._cached_features.append(self._compute_features(observations))
        with torch.no_grad():
            self._cached_first_layer.append(self._network.policy[0](self._cached_features[-1]))
            return self._network.select_from_outputs(self._network.policy[1:](self._cached_first_layer[-1]), noise)

    def _compute_features(self, observations: Array) -> Tensor:
        return self._network.trunk(self._network.normalize(torch.from_numpy(observations)))

    def _train_on_rollout(self, rollout: Rollout) -> None:
        self._flat_parameters.step_on_loss(self._compute_loss(rollout), self._settings.learning_rate)

    def _compute_loss(self, rollout: Rollout) -> Tensor:
        """Return -mean(A log pi(a|s)) + value_weight mean((G - V)^2) - entropy H(pi) over the valid transitions.

        A is the GAE advantage, and G = A + V. The policy terms are equation 3.1 of Pattnaik (2021), with the sign
        of the entropy corrected so that it is a bonus.
        """
        network, settings, valid = self._network, self._settings, rollout.valid
        (policy_outputs, values, bootstrap_values), flat_valid = self._forward(rollout), torch.from_numpy(valid.ravel())
        all_values = torch.cat((values.detach(), bootstrap_values)).view(-1, valid.shape[1]).numpy()
        advantages = self._compute_advantages(rollout, all_values, settings.gae_lambda)[valid]
        targets = advantages + all_values[:-1][valid]
        advantages = standardize(advantages) if settings.standardize else advantages
        log_probabilities, entropy = network.evaluate_actions(
            policy_outputs.cpu()[flat_valid], torch.from_numpy(rollout.actions[valid])
        )
        return (
            compute_policy_gradient_loss(log_probabilities, to_float_tensor(advantages))
            + 2 * settings.value_weight * compute_value_loss(values[flat_valid], to_float_tensor(targets))
            - settings.entropy * entropy
        )

    def _forward(self, rollout: Rollout) -> tuple[Tensor, Tensor, Tensor]:
        """Return the policy outputs [T * B, outputs], the values [T * B], and the detached bootstrap values [B]."""
        network, features, first_layer = self._network, torch.cat(self._cached_features), self._network.policy[0]
        policy_outputs = network.policy[1:](
            _CachedLinear.apply(features, first_layer.weight, first_layer.bias, torch.cat(self._cached_first_layer))
        )
        with torch.no_grad():
            bootstrap_values = network.value(self._compute_features(rollout.observations[-1])).cpu().squeeze(1)
        self._cached_features, self._cached_first_layer = [], []
        return policy_outputs, network.value(features).cpu().squeeze(1), bootstrap_values


class CustomModelA3c(A3c):
    """A3C with the user's module. Its layers are unknown, so the loss runs a second forward pass, without a cache."""

    def _collect_rollout(self, now: float) -> Rollout:
        return self._env_runner.collect_rollout(self._network, self._settings.horizon, now)

    def _forward(self, rollout: Rollout) -> tuple[Tensor, Tensor, Tensor]:
        network, step_count = self._network, rollout.valid.size
        policy_outputs, values = network(network.normalize(torch.from_numpy(rollout.observations).flatten(0, 1)))
        return policy_outputs[:step_count], values[:step_count], values[step_count:].detach()


class _CachedLinear(torch.autograd.Function):
    """A linear layer whose forward pass returns precomputed `outputs`. Its backward pass is the standard one."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: nn.Parameter, bias: nn.Parameter, outputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        inputs, weight = ctx.saved_tensors
        return output_gradient @ weight, output_gradient.T @ inputs, output_gradient.sum(0), None
