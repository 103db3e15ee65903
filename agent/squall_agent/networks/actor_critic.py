"""The actor-critic network of the on-policy learners.

It holds its observation normalization and its Gymnasium spaces, so a saved model can act without the environment.
Observations are flat, [n, observation size]. Policy outputs are logits for discrete actions, and the means of a
diagonal Gaussian for continuous ones.
"""

import copy
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from squall_agent.networks import weight_loading
from squall_agent.networks.cnn_encoder import CnnEncoder
from squall_agent.networks.custom_module import CustomModuleAdapter
from squall_agent.networks.flat_parameters import OutputLayer, build_hidden_layers
from squall_agent.networks.numpy_mlp import MAX_NORMALIZED_INPUT
from squall_agent.networks.settings import NeuralSettings
from squall_core.arrays import Array, NamedArrays
from squall_envs.spaces import ActionDecoder, ObservationEncoder, deserialize_space, serialize_space

_INITIAL_LOG_STD = -0.5
_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class ActorCriticNetwork(nn.Module):
    """A policy head and a value head on a common trunk, which starts with a CNN if observations are images."""

    # `mean`, `scale`, `log_deviation`, `trunk`, `policy` and `value` are array names in saved models and
    # checkpoints, so renaming one breaks stored runs. `scale` is 1 / std, and `log_deviation` the Gaussian's log std.
    mean: Tensor
    scale: Tensor

    def __init__(self, encoder: ObservationEncoder, decoder: ActionDecoder, architecture: dict[str, Any]) -> None:
        """`architecture` holds the learner settings `filters`, `hidden`, `activation` and `networks`."""
        super().__init__()
        self.encoder, self.decoder, self._architecture = encoder, decoder, architecture
        self.register_buffer("mean", torch.zeros(1 if encoder.is_image else encoder.size))
        self.register_buffer("scale", torch.full_like(self.mean, encoder.initial_scale))
        self.log_deviation = None if decoder.counts else nn.Parameter(torch.full([decoder.size], _INITIAL_LOG_STD))
        self._add_layers()

    def _add_layers(self) -> None:
        encoder, architecture = self.encoder, self._architecture
        cnn = CnnEncoder(encoder.space.shape or (), architecture["filters"]) if encoder.is_image else None
        sizes = [cnn.output_size if cnn else encoder.size, *architecture["hidden"]]
        activation = _ACTIVATIONS[architecture["activation"]]
        trunk_sizes, head_sizes = (sizes, []) if architecture["networks"] == "merged" else ([], sizes)
        self.trunk = (cnn or nn.Sequential()).extend(build_hidden_layers(trunk_sizes, activation))
        self.policy, self.value = (
            nn.Sequential(*build_hidden_layers(head_sizes, activation), OutputLayer(sizes[-1], output_size))
            for output_size in (self.decoder.size, 1)
        )

    def normalize(self, observations: Tensor) -> Tensor:
        """Return the standardized and clipped `observations`. Images stay uint8: CnnEncoder divides them by 255."""
        if self.encoder.is_image:
            return observations
        return ((observations - self.mean) * self.scale).clamp(-MAX_NORMALIZED_INPUT, MAX_NORMALIZED_INPUT)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the policy outputs [n, decoder.size] and values [n] on the CPU. `inputs` come from `normalize`."""
        features = self.trunk(inputs)
        return self.policy(features).cpu(), self.value(features).squeeze(1).cpu()

    def compute_policy_outputs(self, inputs: Tensor) -> Tensor:
        """Return the first result of `forward`, without evaluating the value head."""
        return self.policy(self.trunk(inputs))

    def select_actions(self, observations: Array, noise: Array | float = 0.0) -> Array:
        """Return actions [n, decoder.width]: greedy ones by default, or samples if `noise` is from `sample_noise`."""
        with torch.inference_mode():
            inputs = self.normalize(torch.from_numpy(observations))
            return self.select_from_outputs(self.compute_policy_outputs(inputs), noise)

    def select_from_outputs(self, policy_outputs: Tensor, noise: Array | float) -> Array:
        """Return the actions of `select_actions` from precomputed `policy_outputs`."""
        outputs = policy_outputs.numpy(force=True) + noise
        if len(counts := self.decoder.counts) < 2:
            return outputs.argmax(1, keepdims=True) if counts else outputs
        return np.stack([logits.argmax(1) for logits in np.split(outputs, np.cumsum(counts[:-1]), 1)], 1)

    def sample_noise(self, batch_shape: tuple[int, ...], generator: np.random.Generator) -> Array:
        """Return exploration noise [*batch_shape, decoder.size] to add to the policy outputs.

        It is Gaussian for continuous actions. For discrete ones it is Gumbel, since argmax(logits + Gumbel noise)
        is a sample of softmax(logits).
        """
        shape = (*batch_shape, self.decoder.size)
        if self.log_deviation is None:
            return generator.gumbel(size=shape)
        return generator.standard_normal(shape, np.float32) * self.log_deviation.exp().numpy(force=True)

    def evaluate_actions(
        self, policy_outputs: Tensor, actions: Tensor, logit_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities [n] of `actions`, and the mean entropy. `logit_mask` is added to the logits."""
        outputs = policy_outputs if logit_mask is None else policy_outputs + logit_mask
        if self.log_deviation is not None:
            log_std = self.log_deviation.cpu()
            squared_distances = ((actions - outputs) * (-log_std).exp()).square().sum(1)
            log_normalizer = log_std.sum() + self.decoder.size * math.log(2 * math.pi) / 2
            return -squared_distances / 2 - log_normalizer, log_normalizer + self.decoder.size / 2
        counts = self.decoder.counts
        if len(counts) == 1:
            log_policy = outputs.log_softmax(1)
        else:  # One categorical distribution per action component, concatenated.
            log_policy = torch.cat([logits.log_softmax(1) for logits in outputs.split(counts, 1)], 1)
            actions = actions + torch.tensor([0, *counts[:-1]]).cumsum(0)
        return log_policy.gather(1, actions).sum(1), (log_policy.exp() * log_policy).sum() / -len(log_policy)

    def export_module(self, head: str) -> nn.Module:
        """Return a copy of the normalization, the trunk and `head` ("policy" or "value") in standard torch layers.

        Its input is the result of `to_module_input`.
        """
        layers: list[Any] = copy.deepcopy([*self.trunk, *getattr(self, head)])
        output_layer = layers.pop()
        linear = nn.Linear(output_layer.in_features, output_layer.out_features)
        linear.load_state_dict(output_layer.state_dict())
        if self.encoder.is_image:  # Drop ToChannelsFirst, and fold the factor 1 / 255 into the first convolution.
            layers[1].weight.data *= self.scale
            return nn.Sequential(*layers[1:], linear).eval()
        return nn.Sequential(*self._export_normalization(), *layers, linear).eval()

    def _export_normalization(self) -> list[nn.Module]:
        """Return standard torch layers that compute `normalize` in evaluation mode."""
        batch_norm = nn.BatchNorm1d(self.encoder.size, eps=1e-12)
        batch_norm.running_mean, batch_norm.weight.data = self.mean.clone(), self.scale.clone()
        return [nn.Flatten(), batch_norm, nn.Hardtanh(-MAX_NORMALIZED_INPUT, MAX_NORMALIZED_INPUT)]

    def to_module_input(self, observations: Array) -> Tensor:
        """Return flat `observations` as the float32 tensor that the result of `export_module` takes."""
        inputs = torch.tensor(observations, dtype=torch.float32)
        return self.trunk[0](inputs) if self.encoder.is_image else inputs

    def has_same_architecture(self, arrays: NamedArrays) -> bool:
        """Return whether `arrays` were saved by a network with this architecture. The spaces are not compared."""
        return "blueprint" in arrays and self._architecture.items() <= _parse_architecture(arrays).items()

    def to_arrays(self) -> NamedArrays:
        """Return the input of `load_network`: the state dict, and "blueprint", the architecture and spaces as JSON."""
        spaces = {"observations": serialize_space(self.encoder.space), "actions": serialize_space(self.decoder.space)}
        encoded_architecture = np.frombuffer(json.dumps(self._architecture | spaces).encode(), np.uint8)
        return {"blueprint": encoded_architecture} | {
            name: tensor.numpy(force=True).copy() for name, tensor in self.state_dict().items()
        }


class CustomActorCriticNetwork(ActorCriticNetwork):
    """Wraps the user's module (`learner.model`). Its `architecture` holds only `scale_observations`.

    Images reach the module in [0, 1]. Other observations are standardized only if `scale_observations` is true.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        decoder: ActionDecoder,
        architecture: dict[str, Any],
        adapter: CustomModuleAdapter,
    ) -> None:
        super().__init__(encoder, decoder, architecture)
        self.own = adapter  # `own` is a prefix of array names in saved models and checkpoints.
        self._standardizes_observations = architecture["scale_observations"] and not encoder.is_image

    def _add_layers(self) -> None:
        """Add no layers, and undo the initial scaling of one-hot observations, which only the built-in layers use."""
        if not self.encoder.is_image:
            self.scale.fill_(1)

    def normalize(self, observations: Tensor) -> Tensor:
        return super().normalize(observations) if self._standardizes_observations else observations * self.scale

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.own(inputs)

    def compute_policy_outputs(self, inputs: Tensor) -> Tensor:
        return self.own(inputs)[0]

    def export_module(self, head: str) -> nn.Module:
        """Return a copy of the user's module, preceded by the standardization if there is one. `head` is ignored."""
        module = copy.deepcopy(self.own.module)
        if not self._standardizes_observations:
            return module
        return nn.Sequential(*self._export_normalization(), nn.Unflatten(1, self.encoder.shape), module).eval()

    def to_module_input(self, observations: Array) -> Tensor:
        return self.own.reshape_inputs(torch.tensor(observations) * (self.scale if self.encoder.is_image else 1))


def load_network(arrays: NamedArrays, settings: NeuralSettings) -> ActorCriticNetwork:
    """Rebuild a network from its `to_arrays`. Only a custom one uses `settings`. May raise BadSetting or ValueError."""
    architecture = _parse_architecture(arrays)
    encoder = ObservationEncoder(deserialize_space(architecture.pop("observations")))
    decoder = ActionDecoder(deserialize_space(architecture.pop("actions")))
    if "hidden" in architecture:
        network = ActorCriticNetwork(encoder, decoder, architecture)
    else:
        adapter = CustomModuleAdapter(settings, encoder, decoder, np.random.default_rng(0))
        network = CustomActorCriticNetwork(encoder, decoder, architecture, adapter)
    weight_loading.load_weights(network, arrays)
    return network


def _parse_architecture(arrays: NamedArrays) -> dict[str, Any]:
    """Parse the JSON in the array "blueprint", which a run's model file zero-pads to the longest of all agents'."""
    return json.loads(arrays["blueprint"].tobytes().rstrip(b"\0"))
