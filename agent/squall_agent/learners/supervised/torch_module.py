"""Builds and validates the `torch` learner's module and loss, and converts between its tensors and NumPy arrays."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from squall_agent.networks import weight_loading
from squall_agent.networks.custom_module import seed_torch
from squall_agent.networks.flat_parameters import build_hidden_layers
from squall_core.arrays import Array, Floats, NamedArrays, select_prefix
from squall_core.config.plugins import import_attribute, wrap_user_errors
from squall_core.errors import BadSetting
from squall_core.randomness import stream
from squall_envs.dataset.interface import DatasetTask
from squall_envs.dataset.schema import Schema

if TYPE_CHECKING:
    from squall_agent.learners.supervised.settings import TorchSettings

MAX_PARAMETERS = 150_000_000


class FunctionModule(nn.Module):
    """Wraps a plain function, so that it can be a layer of an nn.Sequential."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)


def build_module(settings: "TorchSettings", task: DatasetTask, seed: int) -> nn.Module:
    """Return the module with its initial weights, which `seed` makes equal on all nodes. May raise BadSetting."""
    with seed_torch(stream(seed, "network")):
        module = _create_module(settings, task.schema)
    if settings.init is not None:
        with weight_loading.open_weights(settings.init_path, 0) as (arrays, is_from_run):
            weight_loading.load_weights(module, select_prefix("module", arrays) if is_from_run else arrays, strict=True)
    return module


def _create_module(settings: "TorchSettings", schema: Schema) -> nn.Module:
    """Return the default MLP, a copy of the module that `settings.model` names, or the result of that factory."""
    if settings.model is None:
        sizes = [schema.size, *settings.hidden]
        return nn.Sequential(
            nn.Flatten(), *build_hidden_layers(sizes, nn.ReLU), nn.Linear(sizes[-1], schema.output_count)
        )
    factory: Any = import_attribute(settings.model, "model")
    with wrap_user_errors(
        "model",
        f"cannot build '{settings.model}'",
        "The factory must take no arguments or (inputs, outputs), and return a module or a list of blocks.",
    ):
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        # The factory's required parameters that `kwargs` does not supply receive the input size and the output count.
        required_count = sum(
            parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            and parameter.default is parameter.empty
            and parameter.name not in settings.kwargs
            for parameter in inspect.signature(factory).parameters.values()
        )
        result = factory(*(schema.size, schema.output_count)[:required_count], **settings.kwargs)
        if isinstance(result, nn.Module):
            return result
        return nn.Sequential(*(block if isinstance(block, nn.Module) else FunctionModule(block) for block in result))


def build_loss(settings: "TorchSettings", schema: Schema) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the loss of outputs [n, k] and targets, which are class indices [n] or standardized numbers [n, 1]."""
    if settings.loss is None:
        return nn.functional.cross_entropy if schema.classes else _compute_mse_loss
    loss = import_attribute(settings.loss, "loss")
    return loss() if isinstance(loss, type) else loss


def _compute_mse_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    # Without the reshape, outputs [n] would broadcast against targets [n, 1].
    return nn.functional.mse_loss(outputs.reshape(targets.shape), targets)


def to_target_tensor(targets: Array) -> Tensor:
    """Convert `targets` [n] to int64 class indices [n], or to regression targets [n, 1]."""
    return torch.tensor(targets, dtype=torch.long) if targets.dtype.kind == "i" else torch.tensor(targets)[:, None]


def decode_outputs(outputs: Array, schema: Schema) -> Array:
    """Return class indices or standardized numbers, [n]. A classifier's single output is the logit of class 1."""
    outputs = outputs.reshape(len(outputs), math.prod(outputs.shape[1:]))
    if not schema.classes:
        return outputs[:, 0]
    return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).astype(int)


def validate_module(settings: "TorchSettings", task: DatasetTask, seed: int) -> None:
    """Raise BadSetting unless the module has a valid size, and it and the loss accept a dummy batch of two samples."""
    schema = task.schema
    module, loss = build_module(settings, task, seed).eval(), build_loss(settings, schema)
    if not 0 < (parameter_count := sum(parameter.numel() for parameter in module.parameters())) <= MAX_PARAMETERS:
        raise BadSetting("model", f"the module has {parameter_count:,} parameters; expected 1 to {MAX_PARAMETERS:,}.")
    if task.is_training and not get_trainable_tensors(module).size:
        raise BadSetting("model", "all of the module's parameters are frozen. Set requires_grad=True on at least one.")
    targets = np.array([0, schema.output_count - 1]) if schema.classes else np.zeros(2, np.float32)
    with (
        wrap_user_errors(
            "model",
            f"the module or its loss fails on samples of shape {schema.shape} with {schema.output_count} outputs",
            "Match its input and output sizes to the data.",
        ),
        torch.no_grad(),
    ):
        outputs = module(torch.zeros(2, *schema.shape))
        if task.is_training:
            float(loss(outputs, to_target_tensor(targets)))  # The loss must be a scalar.


class FlatTensors:
    """Reads and writes a list of tensors as one flat NumPy vector of length `size`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self._sizes = tensors, [tensor.numel() for tensor in tensors]
        self.size = sum(self._sizes)

    def read(self) -> Floats:
        return flatten_tensors(self.tensors)

    def write(self, vector: Floats) -> None:
        """Copy `vector` into the tensors, rounding for integer tensors such as a batch norm's counter.

        Writing to `data` bypasses autograd's version check, so a split model's pending batches can still run backward.
        """
        for tensor, values in zip(self.tensors, torch.tensor(vector).split(self._sizes), strict=True):
            tensor.data.copy_((values if tensor.is_floating_point() else values.round()).view_as(tensor))

    def compute_gradient(self, loss: Tensor) -> Floats:
        """Return the flat gradient of `loss`, with zeros for the tensors that it does not depend on."""
        return flatten_tensors(torch.autograd.grad(loss, self.tensors, allow_unused=True, materialize_grads=True))


def flatten_tensors(tensors: Iterable[Tensor]) -> Floats:
    """Concatenate `tensors`, of which there may be none, into one vector."""
    return np.concatenate([np.zeros(0, np.float32), *(tensor.numpy(force=True).ravel() for tensor in tensors)])


def get_trainable_tensors(module: nn.Module) -> FlatTensors:
    return FlatTensors([parameter for parameter in module.parameters() if parameter.requires_grad])


def to_module_arrays(state_dict: Mapping[str, Tensor]) -> NamedArrays:
    """Return copies of the tensors in `state_dict`, under their names in model.safetensors."""
    return {f"module.{name}": tensor.numpy(force=True).copy() for name, tensor in state_dict.items()}


def load_module_arrays(module: nn.Module, arrays: NamedArrays) -> None:
    """Load `arrays`, named as by `to_module_arrays`, into `module`."""
    module.load_state_dict({name: torch.tensor(arrays[f"module.{name}"]) for name in module.state_dict()})
