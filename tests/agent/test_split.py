"""The `split` exchange: training and inference of a model that is partitioned across nodes."""

import json

import numpy as np
import pytest
import torch

from commands import invoke_cli
from learner_experiments import limit_torch_threads
from simulation import simulate
from squall_agent.learners.supervised import torch_module

SPLIT_EXPERIMENT = {
    "task": {"kind": "dataset", "source": "supervised_models:StripesDataset", "test": 0},
    "learner": {"kind": "torch", "model": "supervised_models:ResidualModel"},
    "exchange": {"kind": "split"},
    "stop": {"rounds": 60},
}
INFERENCE_OVERRIDES = "learner.model=supervised_models:build_block_list", "exchange.mode=score"


@pytest.fixture(autouse=True)
def _single_torch_thread():
    with limit_torch_threads():
        yield


def build_unsplit_model(run):
    """Return the unsplit module of `run` with its initial weights, and agent 0's features and targets."""
    plan = run.plan
    features, targets = plan.task.shard(0)[:2]
    module = torch_module.build_module(plan.experiment.learner, plan.task, 0)
    return module, torch.tensor(features), torch.tensor(targets)


def parse_split_plan(run):
    """Return the cuts and the predicted costs that the planner chose for `run`."""
    return json.loads(run.plan.shared_metadata)["exchange"]


def get_latency(run):
    return run.summary["agents"]["latency"][0]


@pytest.mark.parametrize(
    ("model", "cuts"),
    [
        ("ResidualModel", [1]),
        ("ResidualModel", ["first", 3, 4]),
        ("build_block_list", [1]),
        ("build_block_list", [2, 7]),
    ],
)
def test_split_training_matches_unsplit_sgd_over_a_lossy_link(model, cuts):
    run = simulate(
        SPLIT_EXPERIMENT,
        f"learner={{kind: torch, model: 'supervised_models:{model}', learning_rate: 0.1, batch: full}}",
        f"exchange.cuts={cuts}",
        "stop.rounds=3",
        "network={loss: 30%, duplicate: 30%, delay: 0ms..9ms}",
    )
    module, features, targets = build_unsplit_model(run)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(features), targets).backward()
        optimizer.step()
    for name, expected in module.state_dict().items():
        np.testing.assert_allclose(run.model[f"module.{name}"][0], expected, atol=2e-6)


def test_split_inference_matches_unsplit_outputs_and_pipelines_batches():
    overrides = *INFERENCE_OVERRIDES, "agents=3", "learner.batch=10", "network.delay=50ms"
    runs = [simulate(SPLIT_EXPERIMENT, *overrides, f"exchange.window={window}") for window in (1, 8)]
    module, features, _ = build_unsplit_model(runs[0])
    for run in runs:
        np.testing.assert_allclose(run.model["outputs.0"][0], module(features).detach(), atol=1e-6)
    assert [run.summary["clock_seconds"] for run in runs] == pytest.approx([40 * 0.2, 5 * 0.2], rel=0.05)


@pytest.mark.parametrize(("speed", "rate"), [(0.02, "1Gbit/s"), (0.02, "100kbit/s"), (0.002, "2Mbit/s")])
def test_planned_cut_minimizes_latency_and_matches_the_prediction(speed, rate):
    overrides = (
        *INFERENCE_OVERRIDES,
        f"speeds=[{speed}, 1]",
        f"network={{rate: {rate}, delay: 2ms, queue: 9MB}}",
        "exchange.window=1",
    )
    planned_run = simulate(SPLIT_EXPERIMENT, *overrides)
    min_latency = min(
        get_latency(simulate(SPLIT_EXPERIMENT, *overrides, f"exchange.cuts={cut}")) for cut in range(1, 10)
    )
    assert get_latency(planned_run) == pytest.approx(min_latency, rel=0.01)
    assert parse_split_plan(planned_run)["predicted"]["latency"] == pytest.approx(min_latency, rel=0.15)


def test_traced_model_runs_inference_on_unlabeled_samples_without_dropout():
    np.savez("samples", x=np.random.default_rng(0).normal(size=(9, 3)))
    run = simulate(
        SPLIT_EXPERIMENT,
        "task={kind: dataset, file: samples.npz, test: 0}",
        "learner.model=supervised_models:DropoutModel",
        "exchange.mode=score",
    )
    module, features, _ = build_unsplit_model(run)
    np.testing.assert_allclose(run.model["outputs.0"][0], module.eval()(features).detach(), atol=1e-6)


def test_inference_stage_checkpoints_one_copy_of_its_weights_and_recovers_from_a_crash():
    overrides = "exchange.cuts=1", "learner.batch=20", "network.delay=50ms", "faults=[{at: 0.25s, for: 0.1s, crash: 1}]"
    run = simulate(SPLIT_EXPERIMENT, *INFERENCE_OVERRIDES, *overrides)
    module, features, _ = build_unsplit_model(run)
    np.testing.assert_allclose(run.model["outputs.0"][0], module(features).detach(), atol=1e-6)
    checkpoint_bytes = sum(array.nbytes for array in run.checkpoints["agent-1"].values())
    assert checkpoint_bytes < 1.1 * sum(parameter.nbytes for parameter in module.parameters())


def test_planned_cut_depends_on_the_objective_and_the_memory_limit():
    def plan_cut(*overrides):
        run = simulate(SPLIT_EXPERIMENT, *INFERENCE_OVERRIDES, "network.rate=10Mbit/s", *overrides)
        return parse_split_plan(run)["cuts"][0]

    # The activations are smallest after block 6, and block 4 has 4 MB of weights.
    assert plan_cut() in (6, 7)
    assert plan_cut("exchange.memory=[2MB, 1GB]") == 1
    assert plan_cut("exchange.objective=energy") == 1
    assert plan_cut("exchange.objective=energy", "exchange.radio_power=1000W") in (6, 7)


def test_averaging_keeps_the_first_stages_of_several_sources_close():
    def compute_disagreement(run):
        first, second = (run.checkpoints[f"agent-{source}"]["part.values"] for source in (0, 1))
        return np.abs(first - second).max()

    overrides = "exchange.sources=2", "exchange.cuts=[3]", "task.partition=by-label"
    averaged_run = simulate(SPLIT_EXPERIMENT, *overrides, "stop.rounds=150")
    unaveraged_run = simulate(SPLIT_EXPERIMENT, *overrides, "exchange.average_every=1000")
    assert compute_disagreement(averaged_run) < 0.2 * compute_disagreement(unaveraged_run)
    module, features, targets = build_unsplit_model(averaged_run)
    torch_module.load_module_arrays(module, {name: array[0] for name, array in averaged_run.model.items()})
    assert (module(features).argmax(1) == targets).float().mean() > 0.95


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_training_recovers_from_a_crash_of_any_stage(stage):
    faults = f"faults=[{{at: 0.25s, for: 0.1s, crash: {stage}}}]"
    summary = simulate(SPLIT_EXPERIMENT, "agents=3", "network.delay=2ms", faults, "stop.rounds=100").summary
    assert (summary["status"], summary["steps"]) == ("finished", 100)
    assert summary["score"] > 0.95


def test_unknown_cut_exits_with_code_2_and_lists_the_valid_cuts():
    process = invoke_cli("run", "cameras", "exchange.cuts=[40]")
    assert process.returncode == 2
    assert "exchange.cuts: the model has no cut 40. Choose from: 1 (after 0)" in process.stderr
