"""Convergence on digits with adaptive local steps, and with the significance filter."""

import numpy as np
import pytest

from table_files import build_task_section, split_dataset, train_on_table

NETWORKS = {"lan": "{preset: lan}", "lossy-lte": "{preset: lte, loss: 5%}", "satellite": "{preset: satellite}"}


def train_logistic(partition, network, local_steps):
    """Return the final loss on all training samples, computed independently of the learner, and the run."""
    run = train_on_table(
        {"task": build_task_section("digits", partition=partition), "stop": {"time": "15s"}},
        "learner={kind: logistic, multiclass: one-versus-all, batch: full, penalty: 0.001}",
        f"network={NETWORKS[network]}",
        f"exchange.local_steps={local_steps}",
        "exchange.period=25ms",
    )
    (x, y, _, _), weights = split_dataset("digits"), run.model["weights"][0]
    margins = (2 * np.eye(10)[y] - 1) * (run.predictor.encode_features(x) @ weights + run.model["biases"][0])
    return np.logaddexp(0, -margins).sum(1).mean() + 0.001 * np.square(weights).sum(), run


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("partition", ["iid", "by-label"])
def test_adaptive_steps_reach_within_5_percent_of_the_best_fixed_step_count(partition, network):
    loss_by_steps = {steps: train_logistic(partition, network, steps)[0] for steps in (1, 2, 5, 10, 20, 50, 100)}
    best_steps = min(loss_by_steps, key=loss_by_steps.get)
    loss, run = train_logistic(partition, network, "adaptive")
    print(best_steps, np.mean([line["local_steps"] for line in run.rounds]), loss / loss_by_steps[best_steps])
    assert loss < 1.05 * loss_by_steps[best_steps]


def test_adaptive_steps_are_fewer_on_non_iid_data_and_respect_the_time_budget():
    iid_loss, iid_run = train_logistic("iid", "satellite", "adaptive")
    _, non_iid_run = train_logistic("by-label", "satellite", "adaptive")
    iid_steps, non_iid_steps = ([line["local_steps"] for line in run.rounds] for run in (iid_run, non_iid_run))
    assert np.mean(iid_steps) > 1.5 * np.mean(non_iid_steps)
    assert iid_steps[:2] == non_iid_steps[:2] == [1, 1]
    assert iid_loss == pytest.approx(min(line["loss"] for line in iid_run.rounds), rel=1e-4)
    assert 13 < iid_run.rounds[-1]["clock_seconds"] <= 15


def train_mlp(*overrides):
    """Return the number of bytes sent and the test accuracy."""
    experiment = {"task": build_task_section("digits"), "learner": "torch", "exchange": {"updates": "changes"}}
    run, (_, _, x, y) = train_on_table(experiment, *overrides), split_dataset("digits")
    return run.summary["messages"]["bytes"], (run.predict(x) == y).mean()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_significance_filter_sends_a_fifth_of_the_bytes_and_loses_under_1_point_of_accuracy(seed):
    dense_bytes, dense_accuracy = train_mlp(f"seed={seed}", "exchange.significance=False")
    sparse_bytes, sparse_accuracy = train_mlp(f"seed={seed}", "exchange.significance=True")
    print(dense_bytes / sparse_bytes, dense_accuracy, sparse_accuracy)
    assert dense_bytes / sparse_bytes >= 5
    assert sparse_accuracy > dense_accuracy - 0.01


def test_significance_filter_converges_despite_packet_loss_and_restarts():
    faults = "faults=[{at: 1s, for: 0.2s, crash: 1}, {at: 3s, for: 0.2s, crash: server}]"
    _, accuracy = train_mlp("exchange.significance=true", "network.loss=20%", faults, "stop.rounds=200")
    assert accuracy > 0.95
