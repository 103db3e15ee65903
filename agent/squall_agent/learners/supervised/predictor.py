"""Inference with a saved model of the `dataset` task, including the preprocessing that was used in training."""

import json
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from squall_agent.learners.supervised.base import SupervisedLearner
from squall_core.arrays import Array, Floats
from squall_core.errors import BadInput
from squall_core.interfaces.predictor import Predictor, SavedModel
from squall_envs.dataset.raw_table import CategoricalColumn, RawTable, normalize_column_name, to_category
from squall_envs.dataset.schema import Schema

if TYPE_CHECKING:
    from squall_agent.learners.supervised.settings import SupervisedSettings


class SupervisedPredictor(Predictor):
    def __init__(self, settings: "SupervisedSettings", model: SavedModel) -> None:
        model.require_trained()
        self._arrays = model.arrays
        task = model.open_task().with_schema(json.loads(model.arrays["schema"].tobytes()))
        self._schema: Schema = task.schema
        # Building reads no samples. The saved weights replace those of `init`.
        learner = settings.model_copy(update={"init": None}).build(task, 0, model.read_seed())
        self._learner = cast(SupervisedLearner, learner)

    def predict(self, batch: Any, action_mask: Any) -> Array:
        return self._learner.predict(self._arrays, self.encode_features(batch))

    def export_module(self, head: str) -> Any:
        return self._learner.export_module(self._arrays)

    def encode_inputs(self, batch: Any) -> Any:
        import torch

        return torch.from_numpy(self.encode_features(batch))

    def encode_features(self, batch: Any) -> Floats:
        """Convert `batch` to float32 features [n, *schema.shape]. Raise BadInput if it does not match the schema.

        `batch` is a stack of images, rows in the training file's column order, or a data frame or dict of columns.
        """
        schema = self._schema
        try:
            if len(schema.shape) == 1:
                return schema.encode_features(self._build_table(batch))
            if (images := np.asarray(batch)).shape[1:] != tuple(schema.shape):
                raise ValueError(f"got shape {images.shape}")
            return schema.encode_features(RawTable("batch", schema.columns, images))
        except (ValueError, TypeError, KeyError) as error:
            expected = f"shape {schema.shape}" if len(schema.shape) > 1 else ", ".join(schema.columns[:50])
            raise BadInput(f"batch: expected rows of {expected}: {error}") from None

    def _build_table(self, batch: Any) -> RawTable:
        schema = self._schema
        if hasattr(batch, "keys") and all(isinstance(name, str) for name in batch):
            columns = {normalize_column_name(str(name)): batch[name] for name in batch}
            table = np.array([np.asarray(columns[normalize_column_name(name)], object) for name in schema.columns]).T
        else:
            table = np.asarray(batch, object if schema.categories else float)
        if table.ndim != 2 or table.shape[1] != len(schema.columns):
            raise ValueError(f"got shape {table.shape}")
        is_categorical = np.isin(schema.columns, list(schema.categories))
        numeric = (np.where(table == "", np.nan, table) if table.dtype == object else table)[:, ~is_categorical]
        text_columns = zip(np.array(schema.columns)[is_categorical].tolist(), table[:, is_categorical].T, strict=True)
        categorical = {
            name: CategoricalColumn.from_values(np.array(list(map(to_category, column)), str))
            for name, column in text_columns
        }
        return RawTable("batch", schema.columns, numeric.astype(float), categorical)
