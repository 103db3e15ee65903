"""Merging of the agents' local dataset statistics into the Schema that all agents use.

`statistics.py` documents the keys of an agent's statistics.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from squall_core.errors import BadSetting
from squall_envs.dataset import second_moments
from squall_envs.dataset.raw_table import normalize_column_name
from squall_envs.dataset.schema import Schema
from squall_envs.dataset.statistics import DatasetStatistics

MAX_FEATURES = 100_000
_MAX_MOMENT_ENTRIES = 50_000_000  # In the second-moment matrices of all agents together.


def infer_schema(agent_statistics: Sequence[DatasetStatistics], should_scale: bool, is_training: bool) -> Schema:
    """Merge the statistics of each agent. Raise BadSetting if the agents' datasets are incompatible."""
    first = agent_statistics[0]
    for other in agent_statistics[1:]:
        _require_compatible(first, other, should_scale)
    classes = _sort_categories({name for statistics in agent_statistics for name in statistics.get("classes", ())})
    if is_training and len(classes) == 1:
        raise BadSetting(
            "label", f"{first['source']}: every training row has the label '{classes[0]}'; expected at least 2 classes."
        )
    target_moments = [
        (statistics["rows"], statistics["target"][0], statistics["rows"] * statistics["target"][1])
        for statistics in agent_statistics
        if "target" in first
    ]
    return Schema(
        sample_counts=[statistics["rows"] for statistics in agent_statistics],
        columns=first["columns"],
        classes=classes or None,
        target_statistics=list(_merge_moments(target_moments)) if target_moments else None,
        is_centered=should_scale,
        **(
            _infer_image_fields(first, should_scale)
            if first["shape"]
            else _infer_table_fields(agent_statistics, should_scale)
        ),
    )


def _infer_image_fields(statistics: DatasetStatistics, should_scale: bool) -> dict[str, Any]:
    """Return the Schema fields that describe the features of images, from one agent's `statistics`."""
    pixel_scale = 1 / 255 if statistics["bytes"] and should_scale else 1.0
    return {
        "means": {},
        "stds": {},
        "categories": {},
        "shape": list(statistics["shape"]),
        "pixel_scale": pixel_scale,
        "missing_value_count": 0,
        "second_moments": None,
        "mean_squared_norm": 1 + statistics["square_length"] * pixel_scale**2,
        "heterogeneity": 1,
    }


def _infer_table_fields(agent_statistics: Sequence[DatasetStatistics], should_scale: bool) -> dict[str, Any]:
    """Return the Schema fields that describe the features of tabular data."""
    moments, categories = _merge_columns(agent_statistics)
    feature_count = len(moments) + sum(map(len, categories.values()))
    if not 0 < feature_count <= MAX_FEATURES:
        raise BadSetting(
            "file",
            f"{agent_statistics[0]['source']}: the data has {feature_count:,} features after one-hot encoding; "
            f"expected 1 to {MAX_FEATURES:,}.",
        )
    scaling = moments if should_scale else dict.fromkeys(moments, (0.0, 1.0))
    mean_squares = [
        (std**2 + (mean - center) ** 2) / divisor**2
        for (mean, std), (center, divisor) in zip(moments.values(), scaling.values(), strict=True)
    ]
    # Without the matrices, assume the worst case for equal shards: a single agent has all the variance of a direction.
    encoded_matrix, heterogeneity = None, float(len(agent_statistics))
    if (
        feature_count <= second_moments.MAX_CORRELATED_FEATURES
        and feature_count**2 * len(agent_statistics) <= _MAX_MOMENT_ENTRIES
        and all("products" in statistics for statistics in agent_statistics)
    ):
        agent_matrices = np.array(
            [
                second_moments.convert_to_shared_features(statistics, scaling, categories)
                for statistics in agent_statistics
            ]
        )
        pooled_matrix = np.average(agent_matrices, 0, [statistics["rows"] for statistics in agent_statistics])
        variance_floor = second_moments.get_variance_floor("classes" in agent_statistics[0])
        encoded_matrix = second_moments.encode_matrix(pooled_matrix)
        heterogeneity = second_moments.compute_heterogeneity(agent_matrices, pooled_matrix, variance_floor)
    return {
        "means": {name: mean for name, (mean, _) in moments.items()},
        "stds": {name: divisor for name, (_, divisor) in scaling.items()},
        "categories": categories,
        "shape": [feature_count],
        "pixel_scale": 1.0,
        "missing_value_count": sum(statistics["empty_cells"] for statistics in agent_statistics),
        "second_moments": encoded_matrix,
        "mean_squared_norm": 1 + len(categories) + sum(mean_squares),
        "heterogeneity": heterogeneity,
    }


def _merge_columns(
    agent_statistics: Sequence[DatasetStatistics],
) -> tuple[dict[str, tuple[float, float]], dict[str, list[str]]]:
    """Return the (mean, std) of each numeric column and the categories of each text column, by agent 0's names."""
    moments_by_agent, categories_by_agent = (
        [
            {normalize_column_name(name): value for name, value in statistics[section].items()}
            for statistics in agent_statistics
        ]
        for section in ("numbers", "words")
    )
    moments, categories = {}, {}
    for name in agent_statistics[0]["columns"]:
        key = normalize_column_name(name)
        if any(key in local for local in categories_by_agent):
            categories[name] = _sort_categories(
                {value for local in categories_by_agent for value in local.get(key, ())}
            )
        else:
            moments[name] = _merge_moments([local[key] for local in moments_by_agent])
    return moments, categories


def _require_compatible(first: DatasetStatistics, second: DatasetStatistics, should_scale: bool) -> None:
    """Raise BadSetting unless two agents' data has the same columns, column types, sample shape and label type."""
    for statistics, other in ((first, second), (second, first)):
        other_keys = set(map(normalize_column_name, other["columns"]))
        if missing := [name for name in statistics["columns"] if normalize_column_name(name) not in other_keys]:
            raise BadSetting(
                "file",
                f"{statistics['source']} has the column '{missing[0]}', and {other['source']} does not. "
                "Give all files the same columns, or list it under `ignore`.",
            )
        # A column with only missing values is reported as numeric, and is compatible with either type.
        numeric_keys = {normalize_column_name(name) for name, (count, *_) in other.get("numbers", {}).items() if count}
        if conflicts := [name for name in statistics.get("words", ()) if normalize_column_name(name) in numeric_keys]:
            raise BadSetting(
                "file",
                f"column '{conflicts[0]}' is text in {statistics['source']}, but numeric in {other['source']}. "
                f"Correct the values, or add `text: [{conflicts[0]}]`.",
            )
    if first["shape"] != second["shape"] or ("classes" in first) != ("classes" in second):
        raise BadSetting(
            "file",
            f"{_describe_samples(first)}, but {_describe_samples(second)}. "
            "Give all files the same sample shape and label type.",
        )
    if should_scale and first["shape"] and first["bytes"] != second["bytes"]:
        raise BadSetting(
            "file",
            f"only one of {first['source']} and {second['source']} has uint8 images, which are divided by 255. "
            "Save both with the same dtype.",
        )


def _describe_samples(statistics: DatasetStatistics) -> str:
    samples = f"samples of shape {list(statistics['shape'])}" if statistics["shape"] else "tabular samples"
    return f"{statistics['source']} has {samples} {'with' if 'classes' in statistics else 'without'} class labels"


def _sort_categories(names: set[str]) -> list[str]:
    """Sort `names` with integers first and in numeric order, so that "2" precedes "10"."""
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else math.inf, name))


def _merge_moments(local_moments: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the pooled (mean, std) from each agent's (count, mean, sum of squared deviations).

    For constant values the std is 1, so that it is safe to divide by.
    """
    counts, means, squared_deviations = np.transpose(local_moments)
    total_count = max(counts.sum(), 1)
    mean = counts @ means / total_count
    std = math.sqrt((squared_deviations.sum() + counts @ (means - mean) ** 2) / total_count)
    return float(mean), std if std > 1e-12 * abs(mean) else 1.0
