"""The statistics that an agent reports about its training data, from which the shared Schema is inferred."""

import math
from typing import Any

import numpy as np

from squall_core.errors import BadSetting
from squall_envs.dataset import second_moments
from squall_envs.dataset.raw_table import MAX_CATEGORIES, CategoricalColumn, RawTable, normalize_column_name

_MAX_UNCHECKED_CATEGORIES, _MAX_SAMPLED_IMAGES = 20, 256
DatasetStatistics = dict[str, Any]
"""A JSON object, whose keys are part of the wire format.

Always: "source", "rows" (the row count), "columns", and "shape" (of an image, or None for tabular data).
With labels: "classes" (their names), or "target" (the mean and variance of a regression target).
For images: "bytes" (whether they are uint8), and "square_length" (their mean squared L2 norm).
For tabular data: "numbers" (each numeric column's count, mean and sum of squared deviations), "words" (each categorical
column's categories), "empty_cells" (the number of missing values), and optionally "products" (the second moments).
"""


def require_usable_columns(table: RawTable) -> None:
    """Raise BadSetting if `table` has an identifier-like text column, or two columns with the same normalized name.

    An identifier is useless as a feature, and reporting its categories would disclose the whole column.
    """
    for name, column in table.categorical.items():
        if len(column.categories) > max(_MAX_UNCHECKED_CATEGORIES, len(table) / 2):
            raise BadSetting(
                "file",
                f"{table.source}: column '{name}' has {len(column.categories):,} distinct text values in "
                f"{len(table):,} rows, like an identifier or a date. Add `ignore: [{name}]`.",
            )
    name_by_key: dict[str, str] = {}
    for name in table.columns:
        if (earlier_name := name_by_key.setdefault(normalize_column_name(name), name)) != name:
            raise BadSetting(
                "file",
                f"{table.source}: the columns '{earlier_name}' and '{name}' differ only in letter case or spacing. "
                "Rename one, or list it under `ignore`.",
            )


def compute_statistics(table: RawTable, is_classification: bool) -> DatasetStatistics:
    """Summarize `table`. If `is_classification`, numeric labels are classes too. May raise BadSetting."""
    features = _summarize_images(table) if table.numbers.ndim > 2 else _summarize_columns(table)
    labels = _summarize_labels(table, is_classification)
    return {"source": table.source, "rows": len(table), "columns": table.columns, **labels, **features}


def _summarize_labels(table: RawTable, is_classification: bool) -> DatasetStatistics:
    if (labels := table.labels) is None:
        return {}
    if not isinstance(labels, CategoricalColumn):
        if not is_classification:
            return {"target": [float(labels.mean()), float(labels.var())]}
        labels = CategoricalColumn.from_values(labels)
    if len(labels.categories) > MAX_CATEGORIES:
        raise BadSetting(
            "label",
            f"{table.source} has {len(labels.categories):,} distinct labels; the limit is {MAX_CATEGORIES:,} classes. "
            "For regression, use the learner 'least-squares'.",
        )
    return {"classes": labels.categories}


def _summarize_images(table: RawTable) -> DatasetStatistics:
    images = table.numbers[:: math.ceil(len(table) / _MAX_SAMPLED_IMAGES)]
    return {
        "shape": images.shape[1:],
        "bytes": bool(images.dtype == np.uint8),
        "square_length": float(np.square(images, dtype=float).sum() / len(images)),
    }


def _summarize_columns(table: RawTable) -> DatasetStatistics:
    blocks = [table.numbers[block] for block in table.list_blocks()]
    counts = np.sum([np.isfinite(block).sum(0) for block in blocks], 0)
    means = sum(np.nansum(block, 0, np.float64) for block in blocks) / np.maximum(counts, 1)
    squared_deviations = sum(np.nansum((block - means) ** 2, 0) for block in blocks)
    moments = np.transpose([counts, means, squared_deviations]).tolist()
    missing_category_count = sum((column.codes < 0).sum() for column in table.categorical.values())
    statistics: DatasetStatistics = {
        "shape": None,
        "numbers": dict(zip(table.numeric_columns, moments, strict=True)),
        "words": {name: column.categories for name, column in table.categorical.items()},
        "empty_cells": int((len(table) - counts).sum() + missing_category_count),
    }
    if len(means) + sum(map(len, statistics["words"].values())) <= second_moments.MAX_CORRELATED_FEATURES:
        statistics["products"] = second_moments.encode_matrix(second_moments.compute_local_moments(table, means))
    return statistics
