"""The settings of the learners for the `dataset` task."""

import math
import reprlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainSerializer, PlainValidator

from squall_agent.networks.settings import NeuralSettings
from squall_core.config.units import Count
from squall_core.errors import BadSetting
from squall_core.interfaces.learner import Learner, LearnerSettings, LearnerTraits, TaskRequirement
from squall_core.interfaces.predictor import Predictor, SavedModel
from squall_core.interfaces.task import Task
from squall_envs.dataset.interface import DatasetTask, TargetType

MAX_MODEL_SIZE = 150_000_000
"""The maximum number of parameters of a model."""
_MAX_PAIRWISE_CLASSES, _FULL_BATCH = 12, "full"


def _parse_batch_size(raw_value: Any) -> int | str:
    if str(raw_value).strip().lower() == _FULL_BATCH:
        return _FULL_BATCH
    if not isinstance(raw_value, int) or isinstance(raw_value, bool) or raw_value <= 0:
        raise ValueError(f"got {reprlib.repr(raw_value)}; expected a positive number of samples, or '{_FULL_BATCH}'.")
    return raw_value


BatchSize = Annotated[
    int | str,
    PlainValidator(_parse_batch_size, json_schema_input_type=int | Literal["full"]),
    PlainSerializer(lambda batch: batch),
]


class SupervisedSettings(LearnerSettings):
    required_task = TaskRequirement((DatasetTask,), "the task 'dataset'")

    batch: BatchSize = 4096
    """The batch size in samples of an agent with the mean amount of data, or `full`. Every agent samples the same
    fraction of its data.
    """

    @property
    def target_type(self) -> TargetType:
        return "classes"

    def compute_batch_fraction(self, sample_counts: Sequence[int]) -> float:
        """Return the fraction of its samples that each agent puts in a batch, given all agents' `sample_counts`."""
        return 1.0 if isinstance(self.batch, str) else min(1.0, self.batch * len(sample_counts) / sum(sample_counts))

    def adapt_task(self, task: DatasetTask) -> Task:
        return task.copy_with(target_type=self.target_type)

    def get_traits(self, task: DatasetTask) -> LearnerTraits:
        return LearnerTraits(model_is_shared=True)

    def load_predictor(self, model: SavedModel) -> Predictor:
        from squall_agent.learners.supervised.predictor import SupervisedPredictor

        return SupervisedPredictor(self, model)

    def _validate_model_size(self, size: int, key: str) -> None:
        if size > MAX_MODEL_SIZE:
            raise BadSetting(
                key, f"the model would have {size:,} values; the limit is {MAX_MODEL_SIZE:,}. Use a smaller model."
            )


class LinearSettings(SupervisedSettings):
    loss: ClassVar[str]
    """The name of the loss function in linear.py."""

    learning_rate: float | None = Field(None, gt=0)
    """A constant learning rate for plain SGD. By default, the features are whitened and the rate is derived from the
    data.
    """
    penalty: float | None = Field(None, ge=0)
    """The L2 coefficient: the loss adds `penalty` times the squared norm of the weights, without the biases. By
    default, 1 / (2 n) for n training samples, which equals scikit-learn's C = 1.
    """

    def get_traits(self, task: DatasetTask) -> LearnerTraits:
        return LearnerTraits(model_is_shared=True, evaluates_loss=True)

    def is_pairwise(self, class_count: int) -> bool:
        """Return whether to train one-versus-one classifiers instead of one-versus-all."""
        return False

    def resolve_penalty(self, sample_count: int) -> float:
        return 1 / (2 * sample_count) if self.penalty is None else self.penalty

    def check_build(self, task: DatasetTask, seed: int) -> None:
        class_count = task.schema.output_count
        output_count = class_count * (class_count // 2 if self.is_pairwise(class_count) else 1)
        # Each output has a weight per feature, and a target per class.
        self._validate_model_size(
            (task.schema.size + class_count) * output_count, "multiclass" if self.is_pairwise(class_count) else "kind"
        )

    def build(self, task: DatasetTask, agent: int, seed: int) -> Learner:
        from squall_agent.learners.supervised.linear import LinearLearner

        return LinearLearner(self, task, agent, seed)


class LogisticSettings(LinearSettings):
    """Logistic regression, trained by gradient descent."""

    loss = "logistic"

    multiclass: Literal["one-versus-all", "one-versus-one"] | None = None
    """The reduction to binary classifiers. By default, the more accurate `one-versus-one` for up to 12 classes."""

    def is_pairwise(self, class_count: int) -> bool:
        return self.multiclass == "one-versus-one" if self.multiclass else class_count <= _MAX_PAIRWISE_CLASSES


class SvmSettings(LogisticSettings):
    """A linear support vector machine, trained by gradient descent on the hinge loss."""

    loss = "hinge"


class LeastSquaresSettings(LinearSettings):
    """Linear least-squares regression or classification, trained by gradient descent."""

    loss = "squares"

    penalty: float | None = Field(0.0, ge=0)
    """The L2 coefficient: the loss adds `penalty` times the squared norm of the weights, without the biases."""
    predicts: Literal["numbers", "classes"] = "numbers"
    """`numbers` for regression, or `classes` for classification. Text labels are always classes."""

    @property
    def target_type(self) -> TargetType:
        return self.predicts


class LocalRegressionSettings(SupervisedSettings):
    """Each agent fits a quadratic regression to its local data, and receives the fits of all other agents."""

    target_type: ClassVar[TargetType] = "numbers"

    def check_build(self, task: DatasetTask, seed: int) -> None:
        if task.schema.classes or len(task.schema.shape) > 1 or task.schema.size > 100:
            raise BadSetting(
                "kind",
                f"'{self.kind}' needs numeric labels and a table of at most 100 features; got "
                f"{'class' if task.schema.classes else 'numeric'} labels and features of shape {task.schema.shape}. "
                "Use another learner.",
            )

    def build(self, task: DatasetTask, agent: int, seed: int) -> Learner:
        from squall_agent.learners.supervised.local_regression import LocalRegressionLearner

        return LocalRegressionLearner(self, task, agent, seed)


class KMeansSettings(SupervisedSettings):
    """Federated k-means clustering."""

    target_type: ClassVar[TargetType] = "clusters"

    clusters: Count = Field(8, le=1000)
    """The number of clusters."""
    tries: Count = Field(6, le=100)
    """The number of initializations that run in parallel. The one with the lowest inertia is kept."""

    def check_build(self, task: DatasetTask, seed: int) -> None:
        self._validate_model_size(task.schema.size * self.clusters * self.tries, "clusters")

    def build(self, task: DatasetTask, agent: int, seed: int) -> Learner:
        from squall_agent.learners.supervised.k_means import KMeans

        return KMeans(self, task, agent, seed)


class TorchSettings(SupervisedSettings, NeuralSettings):
    """Minibatch training of a torch module: an MLP, or a custom model."""

    extras = ("torch",)

    model: str | None = None
    """A torch module or its factory, as `module:attribute`. By default, an MLP with the `hidden` layers."""
    hidden: list[Count] = Field([128], max_length=32)
    """The width of each hidden layer of the default MLP."""
    loss: str | None = None
    """A custom loss of (outputs, targets), as `module:attribute`. By default, cross-entropy for classes and the mean
    squared error for numbers.
    """
    predicts: Literal["classes", "numbers"] = "classes"
    """`classes` for classification, or `numbers` for regression. Text labels are always classes."""
    batch: BatchSize = 64
    learning_rate: float | None = Field(None, gt=0)
    """A constant learning rate for plain SGD. By default, Adam is used in a split model and on a server that receives
    gradients, and otherwise SGD with gradient clipping and a decaying rate.
    """

    @property
    def target_type(self) -> TargetType:
        return self.predicts

    def get_traits(self, task: DatasetTask) -> LearnerTraits:
        return LearnerTraits(
            model_is_shared=True, evaluates_loss=True, gradient_learning_rate=None if self.learning_rate else 0.005
        )

    def list_modules(self) -> list[str]:
        return [reference.partition(":")[0] for reference in (self.model, self.loss) if reference]

    def check_build(self, task: DatasetTask, seed: int) -> None:
        from squall_agent.learners.supervised.torch_module import validate_module

        if not self.model:
            self._validate_model_size(sum(map(math.prod, pairwise([task.schema.size, *self.hidden]))), "hidden")
        validate_module(self, task, seed)

    def build(self, task: DatasetTask, agent: int, seed: int) -> Learner:
        from squall_agent.learners.supervised.neural import TorchLearner

        return TorchLearner(self, task, agent, seed)
