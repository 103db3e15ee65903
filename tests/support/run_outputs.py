"""Read the checkpoints, events and model in a run directory."""

from pathlib import Path

import numpy as np

import squall
from squall.planning.loader import load_plan
from squall.run_directory.checkpoint_store import CheckpointStore, parse_optional_checkpoint
from squall.run_directory.jsonl import read_lines


def load_checkpoint_arrays(run_directory, node):
    """Return the arrays of the latest valid checkpoint of `node`."""
    return parse_optional_checkpoint(CheckpointStore(Path(run_directory, "checkpoints")).load_latest(node)).arrays


def read_events(run_directory):
    """Return the (node, event) pairs that the run has logged so far."""
    return [(row["node"], row["event"]) for row in read_lines(Path(run_directory, "events.jsonl"))]


def compute_averaging_error(run_directory):
    """Return the maximum absolute difference between the model of an `average` run and the exact mean."""
    task = load_plan(Path(run_directory, "experiment.yaml")).task
    mean = np.mean([task.vector(agent) for agent in range(task.agents)], 0, float)
    return np.abs(squall.load(run_directory).arrays["values"] - mean).max()
