"""The preprocessing that all agents share, which encodes raw rows as features and targets."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from squall_core.arrays import Array, Floats, Ints
from squall_envs.dataset.raw_table import CategoricalColumn, RawTable, normalize_column_name

# The JSON key of each field, in agreed.json and in a saved model's `schema`. The keys are part of the stored format.
_JSON_KEYS = {
    "sample_counts": "rows",
    "columns": "columns",
    "means": "means",
    "stds": "deviations",
    "categories": "words",
    "shape": "shape",
    "is_centered": "is_centred",
    "pixel_scale": "pixel_scale",
    "classes": "classes",
    "target_statistics": "target",
    "missing_value_count": "empty_cells",
    "second_moments": "products",
    "mean_squared_norm": "square_length",
    "heterogeneity": "unevenness",
}


@dataclass(frozen=True)
class Schema:
    """Statistics of all agents' training data.

    A row's features are its standardized numeric columns, followed by its one-hot encoded categorical columns. Images
    keep their shape, and are multiplied by `pixel_scale`.
    """

    sample_counts: list[int]
    """The number of training samples of each agent."""
    columns: list[str]
    means: dict[str, float]
    """The mean of each numeric column, in feature order."""
    stds: dict[str, float]
    """The divisor of each numeric column: its standard deviation, or 1 if it is constant or not scaled."""
    categories: dict[str, list[str]]
    """The categories of each categorical column, in feature order."""
    shape: list[int]
    """The shape of one sample's features."""
    is_centered: bool
    """Whether `means` are subtracted from the numeric columns."""
    pixel_scale: float
    classes: list[str] | None
    """The class names, by class index, or None unless the labels are classes."""
    target_statistics: list[float] | None
    """The mean and standard deviation of a regression target."""
    missing_value_count: int
    second_moments: str | None
    """The encoded mean of x x^T, where x is the features with 1 appended. None for images or too many features."""
    mean_squared_norm: float
    """The mean of x^T x, which is the trace of the second-moment matrix."""
    heterogeneity: float
    """The largest ratio of one agent's second moment to the pooled one, in any direction. It is at least 1."""

    @property
    def size(self) -> int:
        """The number of features."""
        return math.prod(self.shape)

    @property
    def output_count(self) -> int:
        return len(self.classes) if self.classes else 1

    @cached_property
    def class_values(self) -> Array:
        """The label of each class: integers if the class names are distinct integers, and strings otherwise."""
        try:
            numbers = np.array(self.classes, float)
        except ValueError:
            return np.array(self.classes)
        are_distinct_integers = (numbers % 1 == 0).all() and len(set(numbers)) == len(numbers)
        return numbers.astype(int) if are_distinct_integers else np.array(self.classes)

    def encode_features(self, table: RawTable) -> Floats:
        """Return the features of `table`, float32 [n, *shape].

        A missing number becomes its column's mean. A missing or unknown category becomes all zeros.
        """
        if len(self.shape) > 1:
            return np.multiply(table.numbers, self.pixel_scale, dtype=np.float32)
        index_by_name = {normalize_column_name(name): index for index, name in enumerate(table.numeric_columns)}
        column_order = [index_by_name[normalize_column_name(name)] for name in self.means]
        features = np.zeros((len(table), self.size), np.float32)
        means, stds = np.array([list(self.means.values()), list(self.stds.values())])
        for block in table.list_blocks():
            standardized = (table.numbers[block][:, column_order] - means) / stds
            features[block, : len(means)] = np.nan_to_num(standardized, copy=False)
        if not self.is_centered:
            features[:, : len(means)] += means
        column_by_name = {normalize_column_name(name): column for name, column in table.categorical.items()}
        offset = len(means)
        for name, categories in self.categories.items():
            if (column := column_by_name.get(normalize_column_name(name))) is not None:
                one_hot = column.recode(categories)[:, None] == np.arange(len(categories))
                features[:, offset : offset + len(categories)] = one_hot
            offset += len(categories)
        return features

    def encode_targets(self, table: RawTable) -> Ints | Floats:
        """Return the targets [n]: class indices, standardized regression targets, or zeros if `table` has no labels.

        A class that is absent from the training data has the index -1.
        """
        if (labels := table.labels) is None:
            return np.zeros(len(table), np.float32)
        if self.classes:
            column = labels if isinstance(labels, CategoricalColumn) else CategoricalColumn.from_values(labels)
            return column.recode(self.classes)
        assert self.target_statistics is not None
        assert isinstance(labels, np.ndarray)
        return ((labels - self.target_statistics[0]) / self.target_statistics[1]).astype(np.float32)

    def compute_losses(self, predictions: Array, targets: Array) -> Array:
        """Return each sample's loss for the score: the 0-1 loss for classes, and otherwise the squared error."""
        return predictions != targets if self.classes else np.square(predictions - targets)

    def decode_predictions(self, predictions: Array) -> Array:
        """Invert `encode_targets`: map class indices to labels, and standardized values to the label's units."""
        if self.classes:
            return self.class_values[predictions]
        if self.target_statistics:
            return predictions * self.target_statistics[1] + self.target_statistics[0]
        return predictions

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, field) for field, key in _JSON_KEYS.items()}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(**{field: document[key] for field, key in _JSON_KEYS.items()})

    def to_array(self) -> Array:
        """Return the JSON as uint8, for a saved model. It omits `second_moments`, which only training needs."""
        return np.frombuffer(json.dumps(self.to_json() | {_JSON_KEYS["second_moments"]: None}).encode(), np.uint8)
