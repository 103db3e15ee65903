"""The `torch` learner: minibatch SGD on a torch module, which is the user's model or an MLP."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from squall_agent.learners.supervised import torch_module
from squall_agent.learners.supervised.base import SupervisedLearner
from squall_agent.networks.custom_module import seed_torch
from squall_core.algorithms.optimizers import clip_norm
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.capabilities import LossEvaluation
from squall_core.interfaces.learner import Shared, Update
from squall_core.interfaces.parameter_layout import Layout, Segment
from squall_envs.dataset.interface import DatasetTask
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.supervised.settings import TorchSettings

# These three apply only if `learning_rate` is not set.
_DEFAULT_LEARNING_RATE, _DECAY_UPDATES, _MAX_GRADIENT_NORM = 0.3, 400, 2.0
_INFERENCE_BATCH_SIZE = 512


class TorchLearner(SupervisedLearner):
    """The shared vector holds the module's trainable parameters, then its buffers, such as batch norm statistics."""

    _settings: "TorchSettings"

    def __init__(self, settings: "TorchSettings", task: DatasetTask, agent: int, seed: int) -> None:
        super().__init__(settings, task, agent, seed)
        self.module = torch_module.build_module(settings, task, seed)
        self._loss_function = torch_module.build_loss(settings, task.schema)
        self._learning_rate = settings.learning_rate or _DEFAULT_LEARNING_RATE
        self._parameters = torch_module.get_trainable_tensors(self.module)
        self._buffers = torch_module.FlatTensors(list(self.module.buffers()))
        self.layout = Layout(
            {"weights": Segment((self._parameters.size,)), "buffers": Segment((self._buffers.size,), is_buffer=True)}
        )
        self._initial_values = self.layout.join(self._parameters.read(), self._buffers.read().astype(float))

    def initial(self) -> Floats:
        return self._initial_values

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        gradient = self._compute_loss_and_gradient(shared.values, *self._sample_batch())[1]
        if self._settings.learning_rate is None:
            self._learning_rate = _DEFAULT_LEARNING_RATE * self._compute_decay(shared, _DECAY_UPDATES)
            gradient = clip_norm(gradient, _MAX_GRADIENT_NORM)
        return self._build_update(shared, -(self._learning_rate * self._compute_update_weight(shared)) * gradient)

    def compute_gradient_update(self, shared: Shared, steps: Sequence[Step]) -> Update:
        return self._build_update(shared, -self._compute_loss_and_gradient(shared.values, *self._sample_batch())[1])

    def evaluate_loss(self, points: Sequence[Floats]) -> LossEvaluation:
        batch = self._sample_batch()
        generator_state, results = self._generator.bit_generator.state, []
        for point in points:
            self._generator.bit_generator.state = generator_state  # Use the same dropout masks at every point.
            results.append(self._compute_loss_and_gradient(point, *batch))
        losses, gradients = map(list, zip(*results, strict=True))
        return LossEvaluation(losses, gradients, self._learning_rate, self._learning_rate)

    def export_module(self, arrays: NamedArrays) -> torch.nn.Module:
        torch_module.load_module_arrays(self.module, arrays)
        return copy.deepcopy(self.module).eval()

    def extract_model(self, values: Floats) -> NamedArrays:
        self._load_values(values)
        return torch_module.to_module_arrays(self.module.state_dict())

    def compute_predictions(self, model: NamedArrays, features: Floats) -> Array:
        return torch_module.decode_outputs(self._compute_outputs(model, features), self._schema)

    def predict(self, model: NamedArrays, features: Floats) -> Array:
        """Return labels, or raw class indices if the module has more outputs than the dataset has classes."""
        outputs, schema = self._compute_outputs(model, features), self._schema
        predictions = torch_module.decode_outputs(outputs, schema)
        has_extra_classes = schema.classes and outputs.ndim > 1 and outputs.shape[-1] > max(2, schema.output_count)
        return predictions if has_extra_classes else schema.decode_predictions(predictions)

    def _build_update(self, shared: Shared, parameter_change: Floats) -> Update:
        """Combine `parameter_change` with the change that the last forward pass made to the buffers."""
        self._update_count += 1
        # Push-sum divides the change by `shared.weight`, which must not amplify it.
        buffer_change = min(1.0, shared.weight) * (self._buffers.read() - self.layout.split(shared.values)[1])
        return Update(self.layout.join(parameter_change, buffer_change), weight=self._sample_count)

    def _compute_outputs(self, model: NamedArrays, features: Floats) -> Array:
        torch_module.load_module_arrays(self.module.eval(), model)
        with torch.no_grad():
            outputs = [self.module(batch) for batch in torch.tensor(features).split(_INFERENCE_BATCH_SIZE)]
        return torch.cat(outputs).numpy()

    def _load_values(self, values: Floats) -> None:
        parameters, buffers = self.layout.split(values)
        self._parameters.write(parameters)
        self._buffers.write(buffers)

    def _compute_loss_and_gradient(self, values: Floats, features: Floats, targets: Array) -> tuple[float, Floats]:
        self._load_values(values)
        self.module.train(len(features) > 1)  # Batch norm rejects a single sample in training mode.
        with seed_torch(self._generator):
            loss = self._loss_function(self.module(torch.tensor(features)), torch_module.to_target_tensor(targets))
        return loss.item(), self._parameters.compute_gradient(loss).astype(np.float32, copy=False)
