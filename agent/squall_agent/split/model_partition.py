"""One stage of a split model: a contiguous range of its blocks, with their optimizer."""

import numpy as np
import torch
from torch import Tensor, nn

from squall_agent.learners.supervised import torch_module
from squall_agent.networks.custom_module import seed_torch
from squall_agent.split.tracing import split_into_blocks
from squall_core.algorithms.optimizers import Adam, Sgd
from squall_core.arrays import Array, Floats, NamedArrays, add_prefix, is_finite, select_prefix
from squall_core.randomness import restore_generator, serialize_generator

_ADAM_LEARNING_RATE = 0.002


class ModelPartition:
    def __init__(
        self, model: nn.Module, span: slice, learning_rate: float | None, generator: np.random.Generator
    ) -> None:
        """Keep the blocks `span` of `model`. The optimizer is SGD if `learning_rate` is set, and otherwise Adam."""
        # A torch.fx trace fixes the value of `module.training`, so each mode has a trace. They share their tensors.
        self._modules_by_mode = {
            is_training: nn.Sequential(*list(split_into_blocks(model.train(is_training)).values())[span])
            for is_training in (False, True)
        }
        self._generator, module = generator, self._modules_by_mode[True]
        tensor_ids = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self._state_dict = {
            name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in tensor_ids
        }
        """This stage's tensors, under their names in the full model."""
        self._parameters = torch_module.get_trainable_tensors(module)
        self.all_tensors = torch_module.FlatTensors(list(self._state_dict.values()))
        self._learning_rate = learning_rate or _ADAM_LEARNING_RATE
        self._optimizer = Sgd(self._parameters.size, 0) if learning_rate else Adam(self._parameters.size)

    def forward(self, inputs: Array, is_training: bool) -> tuple[Tensor, Tensor]:
        """Return the input tensor and the outputs, which are the first two arguments of `backward`."""
        # Batch norm rejects a single sample in training mode.
        module = self._modules_by_mode[is_training].train(is_training and len(inputs) > 1)
        leaf = torch.tensor(inputs)
        leaf.requires_grad_(is_training and leaf.is_floating_point())
        with torch.set_grad_enabled(is_training), seed_torch(self._generator):
            # The first block may work in place, which autograd forbids on a leaf.
            return leaf, module(leaf.clone() if leaf.requires_grad else leaf)

    def backward(self, inputs: Tensor, outputs: Tensor, output_gradient: Array | None) -> tuple[Array, Floats]:
        """Return the input gradient and the flat parameter gradient. `output_gradient` is None for a scalar loss."""
        if not outputs.requires_grad:
            return np.zeros(inputs.shape, np.float32), np.zeros(self._parameters.size, np.float32)
        gradients = torch.autograd.grad(
            outputs,
            [inputs, *self._parameters.tensors] if inputs.requires_grad else self._parameters.tensors,
            None if output_gradient is None else torch.tensor(output_gradient),
            allow_unused=True,
            materialize_grads=True,
        )
        if inputs.requires_grad:
            return gradients[0].numpy(), torch_module.flatten_tensors(gradients[1:])
        return np.zeros(inputs.shape, np.float32), torch_module.flatten_tensors(gradients)

    def apply_gradient(self, gradient: Floats) -> bool:
        """Take an optimizer step if `gradient` is finite, and return whether it is."""
        if is_valid := is_finite(gradient):
            self._parameters.write(
                self._optimizer.apply_update(self._parameters.read(), -gradient, self._learning_rate)
            )
        return is_valid

    def to_arrays(self) -> NamedArrays:
        """Return this stage's arrays of model.safetensors."""
        return torch_module.to_module_arrays(self._state_dict)

    def state(self) -> NamedArrays:
        return {
            "values": self.all_tensors.read(),
            "generator": serialize_generator(self._generator),
            **add_prefix("optimiser", self._optimizer.state()),
        }

    def restore(self, state: NamedArrays) -> None:
        self.all_tensors.write(state["values"])
        restore_generator(self._generator, state["generator"])
        self._optimizer.restore(select_prefix("optimiser", state))
