"""Write scikit-learn's bundled datasets as CSV files, and train on them."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.model_selection import train_test_split

from simulation import simulate
from squall_core.interfaces.predictor import SavedModel


@cache
def split_dataset(name):
    """Return the training features and labels, then the test ones. The labels of `breast_cancer` are strings."""
    data = getattr(datasets, f"load_{name}")(**{"scaled": False} if name == "diabetes" else {})
    labels = data.target_names[data.target] if name == "breast_cancer" else data.target
    train_x, test_x, train_y, test_y = train_test_split(data.data, labels, test_size=0.4, random_state=0)
    return train_x, train_y, test_x, test_y


def write_table(path, features, labels):
    with Path(path).open("w", newline="") as file:
        header = [*(f"x{index}" for index in range(len(features[0]))), "label"]
        csv.writer(file).writerows(
            [header, *([*row, label] for row, label in zip(features.tolist(), labels, strict=True))]
        )
    return str(path)


def build_task_section(name, **extra_keys):
    """Write the training split of dataset `name` to the working directory, and return its `task` section."""
    return {
        "kind": "dataset",
        "file": write_table(f"{name}.csv", *split_dataset(name)[:2]),
        "label": "label",
        "test": 0,
    } | extra_keys


def train_on_table(experiment, *overrides):
    """Return the result of `simulate`, with the `predictor` and `predict` that `squall.load` would provide."""
    run = simulate(experiment, *overrides)
    assert run.summary["status"] == "finished", run.summary["reason"]
    arrays = {name: array[0] for name, array in run.model.items()}
    model = SavedModel(Path(), 0, arrays, False, lambda: run.plan.task, lambda: run.plan.experiment.seed)
    run.predictor = run.plan.experiment.learner.load_predictor(model)
    run.predict = lambda batch: run.predictor.predict(batch, None)
    return run


def compute_inertia(features, clusters):
    """Return the sum of squared distances from `features` [n, D] to the centroids of their `clusters` [n]."""
    groups = (features[clusters == cluster] for cluster in set(clusters))
    return sum(np.square(group - group.mean(0)).sum() for group in groups)
