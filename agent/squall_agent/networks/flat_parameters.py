"""MLP layers, and a wrapper that stores a torch module's parameters in one flat vector and trains them with Adam."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import nn

from squall_core.algorithms.optimizers import Adam, clip_norm
from squall_core.arrays import Floats, NamedArrays, add_prefix, is_finite, select_prefix

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class OutputLayer(nn.Linear):
    """A final layer. FlatParameters initializes it near 0, so policies start near uniform and critics near 0."""


def build_hidden_layers(sizes: Sequence[int], activation: Callable[[], nn.Module]) -> list[nn.Module]:
    """Return a Linear layer and an `activation` for each consecutive pair of `sizes`."""
    return [layer for shape in pairwise(sizes) for layer in (nn.Linear(*shape), activation())]


def build_mlp(sizes: Sequence[int]) -> nn.Sequential:
    """Return a ReLU network from `sizes[0]` inputs to `sizes[-1]` linear outputs."""
    return nn.Sequential(*build_hidden_layers(sizes[:-1], nn.ReLU), OutputLayer(sizes[-2], sizes[-1]))


class FlatParameters(Generic[ModuleT]):
    """Makes the trainable parameters of `module` views of one vector, so that one copy reads or writes them all."""

    def __init__(
        self, module: ModuleT, generator: np.random.Generator, max_gradient_norm: float = 10.0, gain: float | None = 1.0
    ) -> None:
        """Initialize the linear and convolutional layers from `generator`, unless `gain` is None.

        Weights are normal with std = gain / sqrt(fan_in), with a gain of 0.01 for an OutputLayer. Biases are 0.
        """
        self.module, self._max_gradient_norm = module, max_gradient_norm
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        for layer in module.modules():
            if gain and isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                std = (0.01 if isinstance(layer, OutputLayer) else gain) / math.sqrt(layer.weight[0].numel())
                layer.weight.data = torch.tensor(generator.normal(0, std, layer.weight.shape)).float()
                layer.bias.data.zero_()
        self._vector = torch.cat([parameter.detach().reshape(-1) for parameter in self._parameters])
        self.move_to("cpu")
        self.optimizer = Adam(len(self._vector))

    @property
    def weights(self) -> Floats:
        """The parameter vector. On the CPU it is a view: do not modify it, and copy it to keep it across updates."""
        return self._vector.numpy(force=True)

    def load(self, weights: Floats) -> None:
        if self._vector.is_cpu:
            # `weights` may view a message's read-only bytes, for which torch.from_numpy emits a warning.
            self._vector.numpy()[:] = weights
        else:
            self._vector.copy_(torch.tensor(weights))

    def move_to(self, device: str) -> None:
        """Move the vector to `device`, and make the parameters views of it. The module's buffers do not move."""
        self._vector = self._vector.to(device)
        nn.utils.vector_to_parameters(self._vector, self._parameters)

    def find_slice(self, first_parameter: torch.Tensor, last_parameter: torch.Tensor) -> slice:
        """Return the slice of the vector from `first_parameter` to `last_parameter`, both included."""
        return slice(
            int(first_parameter.storage_offset()), int(last_parameter.storage_offset()) + last_parameter.numel()
        )

    def compute_negative_gradient(self, loss: torch.Tensor) -> Floats:
        gradients = torch.autograd.grad(-loss, self._parameters, materialize_grads=True)
        return np.concatenate([gradient.numpy(force=True).ravel() for gradient in gradients])

    def apply_negative_gradient(self, negative_gradient: Floats, learning_rate: float) -> None:
        """Clip `negative_gradient` to `max_gradient_norm` and take an Adam step. Skip it if it is not finite."""
        if is_finite(negative_gradient):
            clipped = clip_norm(negative_gradient, self._max_gradient_norm)
            self.load(self.optimizer.apply_update(self.weights, clipped, learning_rate))

    def step_on_loss(self, loss: torch.Tensor, learning_rate: float) -> None:
        self.apply_negative_gradient(self.compute_negative_gradient(loss), learning_rate)

    def to_arrays(self) -> NamedArrays:
        """Return a copy of the module's state dict."""
        return {name: tensor.numpy(force=True).copy() for name, tensor in self.module.state_dict().items()}

    def state(self) -> NamedArrays:
        return {"weights": self.weights, **add_prefix("adam", self.optimizer.state())}

    def restore(self, state: NamedArrays) -> None:
        self.load(state["weights"])
        self.optimizer.restore(select_prefix("adam", state))
