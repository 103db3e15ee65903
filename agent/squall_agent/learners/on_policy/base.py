"""The base class of the on-policy learners: the network, observation and reward normalization, and the update cycle.

The shared vector, which the agents combine through a server or by gossip, holds the network's weights and then the
moments (count, sums, sums of squares) of the observations and discounted returns. All agents therefore normalize
alike. An update loads that vector, collects a rollout of T ticks in B environments, and returns a delta to add to it.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from squall_agent.networks import weight_loading
from squall_agent.networks.actor_critic import ActorCriticNetwork
from squall_agent.networks.factory import build_network, select_device
from squall_agent.networks.flat_parameters import OutputLayer
from squall_agent.rl.advantages import compute_gae
from squall_agent.rl.env_runner import EnvRunner
from squall_agent.rl.losses import compute_value_loss
from squall_agent.rl.normalization import compute_mean_and_scale, compute_moments
from squall_agent.rl.rollout import EpisodeStatistics, Rollout
from squall_core.arrays import Array, Floats, NamedArrays, add_prefix, select_prefix
from squall_core.interfaces.learner import Learner, Shared, Snapshot, Update
from squall_core.interfaces.parameter_layout import LayerSlice, Layout, Segment
from squall_core.interfaces.task_protocols import EnvTask, MultiAgentTask
from squall_core.node.base import Message
from squall_core.randomness import restore_generator, serialize_generator, stream
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import OnPolicySettings

_MAX_SCALED_REWARD = 10.0
_INFERENCE_BATCH_SIZE = 4096
_RETURN_WINDOW_EPISODES = 25

PolicyLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps log(pi / pi_old) [n] and the advantages [n] to a scalar loss."""


def evaluate_rollout(network: ActorCriticNetwork, rollout: Rollout) -> tuple[Floats, Floats]:
    """Return the policy outputs [T + 1, B, outputs] and values [T + 1, B] for the observations of `rollout`."""
    with torch.no_grad():
        batch_results = [
            network(network.normalize(observations))
            for observations in torch.from_numpy(rollout.observations).flatten(0, 1).split(_INFERENCE_BATCH_SIZE)
        ]
    policy_outputs, values = (
        torch.cat(batches).unflatten(0, rollout.observations.shape[:2]).numpy()
        for batches in zip(*batch_results, strict=True)
    )
    return policy_outputs, values


class OnPolicyLearner(Learner):
    """Subclasses implement `_collect_rollout` and `_train_on_rollout`. Adam's state is private to each agent."""

    _episode_statistics: EpisodeStatistics
    _behavior_network: ActorCriticNetwork
    """The network that selected the rollout's actions. It is `_network`, except in MultiAgentPpo."""

    def __init__(self, settings: "OnPolicySettings", task: EnvTask | MultiAgentTask, agent: int, seed: int) -> None:
        self._settings = settings
        self._flat_parameters = build_network(settings, task, seed, agent)
        self._network = self._behavior_network = self._flat_parameters.module
        self._generator = stream(seed, "play", agent)
        if isinstance(task, EnvTask):
            self._episode_statistics = self._env_runner = EnvRunner(
                task, agent, task.copies, settings.discount, self._generator
            )
        # The entries of an observation that are standardized.
        self._scaled_indices = np.flatnonzero(self._network.encoder.get_scaling_mask() & settings.scale_observations)
        self._reward_scale = 1.0
        self.layout = self._build_layout()
        moments: Floats = np.zeros(self.layout.buffer_size)
        if settings.init:
            with weight_loading.open_weights(settings.init_path, agent) as (arrays, is_from_run):
                if is_from_run:
                    moments = self._load_run_model(arrays)[: len(moments)]
                else:
                    module = self._network.get_submodule("own.module" if settings.model else "")
                    weight_loading.load_weights(module, arrays, strict=True)
        self._initial_vector = self.layout.join(self._flat_parameters.weights.copy(), moments)

    def initial(self) -> Floats:
        return self._initial_vector

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        return self._run_update(shared, self._compute_weight_delta)

    def _run_update(self, shared: Shared, compute_delta: Callable[[Rollout, Shared, Floats], Floats]) -> Update:
        """Collect a rollout, and return `compute_delta(rollout, shared, weights)` with the rollout's moments."""
        previous_step_count = self._episode_statistics.step_count
        if not previous_step_count and self._behavior_network is self._network:
            self._flat_parameters.move_to(select_device(self._settings, self._network))
        weights, moments = self._load_shared_vector(shared.values)
        rollout = self._collect_rollout(shared.now)
        step_count, valid = self._episode_statistics.step_count - previous_step_count, rollout.valid
        if not valid.any():
            return Update(steps=step_count)
        # While the moments exist but have a count of 0, a rollout only initializes the normalization.
        weight_delta = compute_delta(rollout, shared, weights) if moments[:1].all() else np.zeros_like(weights)
        if len(moments):
            samples = np.column_stack(
                (rollout.observations[:-1, :, self._scaled_indices][valid], rollout.discounted_returns[valid])
            )
            # Push-sum divides a delta by the agent's weight y. Without this factor, samples would count 1 / y times.
            moments = min(1.0, shared.weight) * compute_moments(samples)
        return Update(
            change=self.layout.join(weight_delta, moments),
            weight=int(valid.sum()),
            steps=step_count,
            messages=self._build_messages(rollout),
            preserve_magnitude=True,
        )

    def snapshot(self, values: Floats) -> Snapshot:
        """Return the recent episodes, and as "estimates" up to 256 weights for measuring the agents' disagreement."""
        episodes = self._episode_statistics.get_episode_table()
        metrics: dict[str, float] = {"episodes": self._episode_statistics.episode_count}
        metrics |= {"return": episodes[-_RETURN_WINDOW_EPISODES:, 1].mean()} if len(episodes) else {}
        sampled_weights = values[: self.layout.parameter_count : math.ceil(self.layout.parameter_count / 256)]
        return Snapshot(metrics, {"episodes": episodes, "estimates": sampled_weights})

    def model(self, values: Floats) -> NamedArrays:
        self._load_shared_vector(values)
        return self._network.to_arrays() | {"reward_scale": np.array(self._reward_scale)}

    def close(self) -> None:
        self._episode_statistics.close()

    def state(self) -> NamedArrays:
        return {
            "generator": serialize_generator(self._generator),
            "episodes": self._episode_statistics.get_episode_table(),
            "episode_count": np.array(self._episode_statistics.episode_count),
            **add_prefix("adam", self._flat_parameters.optimizer.state()),
        }

    def restore(self, state: NamedArrays) -> None:
        restore_generator(self._generator, state["generator"])
        self._episode_statistics.episodes.extend(map(tuple, state["episodes"].tolist()))
        self._episode_statistics.episode_count = int(state["episode_count"])
        self._flat_parameters.optimizer.restore(select_prefix("adam", state))

    @abstractmethod
    def _collect_rollout(self, now: float) -> Rollout:
        """Return a rollout whose `valid` transitions are the ones to train on."""

    @abstractmethod
    def _train_on_rollout(self, rollout: Rollout) -> None:
        """Update the weights of `_network` in place."""

    def _compute_weight_delta(self, rollout: Rollout, shared: Shared, old_weights: Floats) -> Floats:
        self._train_on_rollout(rollout)
        return shared.trust * (self._flat_parameters.weights - old_weights)

    def _build_messages(self, rollout: Rollout) -> list[Message]:
        """Return the messages to send to other nodes along with the update."""
        return []

    def _get_logit_masks(self, rollout: Rollout) -> list[Tensor]:
        """Return a list with the logit mask [n, logits] of the valid transitions, or [] if no action was masked."""
        return []

    def _build_layout(self) -> Layout:
        parameter_count = len(self._flat_parameters.weights)
        if self._settings.model:
            segments = {"network": Segment((parameter_count,))}
        else:  # The value head's parameters come last. The segment "policy" includes the trunk.
            value_size = sum(parameter.numel() for parameter in self._network.value.parameters())
            segments = {"policy": Segment((parameter_count - value_size,)), "value": Segment((value_size,))}
        if len(self._scaled_indices) or self._settings.rewards == "scaled":
            # A count, and then the sums and sums of squares of the scaled observation entries and the return.
            segments["moments"] = Segment((1 + 2 * (len(self._scaled_indices) + 1),), is_buffer=True)
        return Layout(segments, self._find_hidden_layers())

    def _find_hidden_layers(self) -> dict[str, LayerSlice]:
        """Return the slices of the trainable weight matrices, by names such as "convolution 1" and "policy 2"."""
        layer_slices, counts = {}, Counter[str]()
        for name, layer in self._network.named_modules():
            if (
                isinstance(layer, nn.Conv2d | nn.Linear)
                and not isinstance(layer, OutputLayer)
                and layer.weight.requires_grad
            ):
                linear_label = "layer" if self._settings.model else name.partition(".")[0]
                counts[label := "convolution" if isinstance(layer, nn.Conv2d) else linear_label] += 1
                layer_slices[f"{label} {counts[label]}"] = LayerSlice(
                    self._flat_parameters.find_slice(layer.weight, layer.weight), len(layer.weight)
                )
        return layer_slices

    def _load_run_model(self, arrays: NamedArrays) -> Floats:
        """Load the weights of an earlier run, and return moments that reproduce its normalization."""
        network = self._network
        if not network.has_same_architecture(arrays):
            raise ValueError("the saved network has a different architecture")
        weight_loading.load_weights(network, arrays)
        mean = np.append(network.mean.numpy()[self._scaled_indices], 0.0)
        scale = np.append(network.scale.numpy()[self._scaled_indices], float(arrays["reward_scale"]))
        return weight_loading.SAVED_NORMALIZER_SAMPLE_COUNT * np.concatenate(([1], mean, mean**2 + scale**-2))

    def _load_shared_vector(self, shared_vector: Floats) -> tuple[Floats, Floats]:
        """Set the network's weights and the normalization from `shared_vector`. Return its weights and moments."""
        weights, moments = self.layout.split(shared_vector)
        self._flat_parameters.load(weights)
        if len(moments):
            mean, scale = compute_mean_and_scale(moments)  # The last entry is the discounted return's.
            self._network.mean.numpy()[self._scaled_indices] = mean[:-1]
            self._network.scale.numpy()[self._scaled_indices] = scale[:-1]
            if self._settings.rewards == "scaled":
                # 1 / std is unbounded for nearly constant returns, so the scaled mean return is capped at 10.
                self._reward_scale = float(min(scale[-1], 10 / abs(mean[-1]) if mean[-1] else math.inf))
        return weights, moments

    def _evaluate_rollout(self, rollout: Rollout) -> tuple[Floats, Floats]:
        """Return the behavior policy's outputs [T + 1, B, outputs] and the current values [T + 1, B]."""
        return evaluate_rollout(self._network, rollout)

    def _compute_advantages(self, rollout: Rollout, values: Floats, gae_lambda: float) -> Floats:
        """Return the GAE advantages [T, B] for `values` [T + 1, B], after scaling and clipping the rewards."""
        max_reward = _MAX_SCALED_REWARD if self._settings.rewards == "scaled" else 1
        rewards = np.clip(rollout.rewards * self._reward_scale, -max_reward, max_reward)
        return compute_gae(rewards, values, rollout.terminated, rollout.done, self._settings.discount, gae_lambda)

    def _fit_minibatches(
        self,
        rollout: Rollout,
        behavior_outputs: Floats,
        advantages: Floats,
        targets: Floats,
        policy_loss: PolicyLoss,
        epoch_count: int,
        minibatch_size: int | None,
    ) -> None:
        """Minimize policy_loss + mean((targets - V)^2) / 2 - entropy H(pi) with Adam, on shuffled minibatches.

        `behavior_outputs` [T + 1, B, outputs] define pi_old. `advantages` and `targets` are [n], one entry per valid
        transition. A `minibatch_size` of None puts all n in one minibatch.
        """
        valid = rollout.valid
        actions, masks = torch.from_numpy(rollout.actions[valid]), self._get_logit_masks(rollout)
        with torch.no_grad():
            inputs = self._network.normalize(torch.from_numpy(rollout.observations[:-1][valid]))
            old_log_probabilities, _ = self._behavior_network.evaluate_actions(
                torch.from_numpy(behavior_outputs[:-1][valid]), actions, *masks
            )
        dataset = inputs, actions, old_log_probabilities, to_float_tensor(advantages), to_float_tensor(targets), *masks
        minibatch_count = max(1, round(len(inputs) / (minibatch_size or len(inputs))))
        for _ in range(epoch_count):
            permutation = torch.from_numpy(self._generator.permutation(len(inputs)))
            for minibatch in zip(
                *(tensor[permutation].tensor_split(minibatch_count) for tensor in dataset), strict=True
            ):
                self._flat_parameters.step_on_loss(
                    self._compute_minibatch_loss(policy_loss, *minibatch), self._settings.learning_rate
                )

    def _compute_minibatch_loss(
        self,
        policy_loss: PolicyLoss,
        inputs: Tensor,
        actions: Tensor,
        old_log_probabilities: Tensor,
        advantages: Tensor,
        targets: Tensor,
        logit_mask: Tensor | None = None,
    ) -> Tensor:
        policy_outputs, values = self._network(inputs)
        log_probabilities, entropy = self._network.evaluate_actions(policy_outputs, actions, logit_mask)
        return (
            policy_loss(log_probabilities - old_log_probabilities, advantages)
            + compute_value_loss(values, targets)
            - self._settings.entropy * entropy
        )


def to_float_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))
