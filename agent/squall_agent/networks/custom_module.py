"""Builds and validates the user's actor-critic module (`learner.model`), and adapts it to flat observations."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from squall_agent.networks.settings import MAX_PARAMETER_COUNT, NeuralSettings
from squall_core.config.plugins import import_attribute, wrap_user_errors
from squall_core.errors import BadSetting

if TYPE_CHECKING:
    from squall_envs.spaces import ActionDecoder, ObservationEncoder

_VALIDATION_BATCH_SIZES = 1, 3


@contextmanager
def seed_torch(generator: np.random.Generator) -> Iterator[None]:
    """Seed torch's global CPU generator, which the user's layers use, from `generator`. Restore its state on exit."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(generator.integers(2**63)))
        yield


class CustomModuleAdapter(nn.Module):
    """Maps float observations [n, encoder.size] to policy outputs [n, decoder.size] and values [n].

    The user's module stays in evaluation mode: dropout or batch statistics would make the policy that is trained
    differ from the one that acted.
    """

    def __init__(
        self,
        settings: NeuralSettings,
        encoder: "ObservationEncoder",
        decoder: "ActionDecoder",
        generator: np.random.Generator,
    ) -> None:
        """Raise BadSetting if `settings.model` cannot be built, or does not fit the spaces."""
        super().__init__()
        self._observation_shape, self._model_name = encoder.shape, settings.model
        with seed_torch(generator):
            # `module` is a prefix of array names in saved models and checkpoints.
            self.module = self._build_module(settings, encoder.space, decoder.space).eval()
            for batch_size in _VALIDATION_BATCH_SIZES:
                self._validate_outputs(batch_size, decoder)
        parameter_count = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        if not 0 < parameter_count <= MAX_PARAMETER_COUNT:
            raise BadSetting(
                "model",
                f"'{self._model_name}' has {parameter_count:,} trainable parameters; "
                f"expected 1 to {MAX_PARAMETER_COUNT:,}.",
            )

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        policy_outputs, values = self.module(self.reshape_inputs(observations))
        return policy_outputs, values.reshape(len(observations))

    def reshape_inputs(self, observations: Tensor) -> Tensor:
        """Return flat `observations` in the shape that the user's module takes, [n, *encoder.shape]."""
        return observations.reshape(len(observations), *self._observation_shape)

    def _build_module(self, settings: NeuralSettings, *spaces: Any) -> nn.Module:
        """Call the factory that `settings.model` names, or copy it if it is already a module."""
        factory = import_attribute(settings.model or "", "model")
        hint = "It must take (observation_space, action_space) and `kwargs`, and return a torch.nn.Module."
        with wrap_user_errors("model", f"cannot build '{self._model_name}'", hint):
            module = copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory(*spaces, **settings.kwargs)
        if not isinstance(module, nn.Module):
            raise BadSetting("model", f"'{self._model_name}' returned a {type(module).__name__}. {hint}")
        return module

    def _validate_outputs(self, batch_size: int, decoder: "ActionDecoder") -> None:
        """Run the module on zeros, and raise BadSetting unless its outputs have the right shapes and a gradient."""
        inputs = torch.zeros(batch_size, *self._observation_shape)
        with wrap_user_errors(
            "model",
            f"'{self._model_name}' fails on float32 observations of shape {list(inputs.shape)}",
            "Match its input layer to the observation space.",
        ):
            result = self.module(inputs)
        outputs = result if isinstance(result, tuple | list) else [result]
        shapes = [list(output.shape) if isinstance(output, Tensor) else type(output).__name__ for output in outputs]
        if shapes not in ([[batch_size, decoder.size], [batch_size]], [[batch_size, decoder.size], [batch_size, 1]]):
            raise BadSetting(
                "model",
                f"'{self._model_name}' returned {' and '.join(map(str, shapes))} for a batch of n = {batch_size}. "
                f"For {decoder.space}, return a pair: "
                f"{'logits' if decoder.counts else 'mean actions'} [n, {decoder.size}] and values [n].",
            )
        if not any(output.requires_grad for output in outputs) and torch.is_grad_enabled():
            raise BadSetting(
                "model",
                f"no output of '{self._model_name}' requires a gradient. "
                "Unfreeze some parameters, and do not detach the outputs.",
            )
