"""The outputs of a run, through the command line and the Python API."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import reference_mdps
import squall
from commands import invoke_cli, run_command
from run_without_report import run_without_report
from simulation import simulate
from squall.config.example_registry import list_example_paths
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_core.arrays import decode_arrays, select_prefix

SHORT_STOP = "stop.steps=20000"
PETTINGZOO = {"task": {"kind": "pettingzoo", "env": "pettingzoo_envs:SocialDilemmaEnv"}, "stop": {"steps": 3000}}
OVER_THE_AIR = {
    "task": {"kind": "gymnasium", "env": "Pendulum-v1", "copies": 2},
    "exchange": {"uplink": "over-the-air", "server_optimizer": "adam"},
    "network": {"loss": "10%"},
    "stop": {"rounds": 3},
}


def read_deterministic_outputs(result):
    """Return the rows of metrics with `wall_seconds` zeroed, and the bytes of the model file."""
    rows = [row | {"wall_seconds": 0} for row in result.metrics()]
    return rows, (result.folder / "model.safetensors").read_bytes()


def test_run_command_prints_the_result_and_writes_the_run_directory():
    process = run_command("run", "microgrid")
    (run_directory,) = Path("runs").iterdir()
    assert process.returncode == 0
    assert f"Report: {run_directory}/report.html" in process.stdout
    assert float(re.search(r"Closed ([\d.]+)%", process.stdout)[1]) >= 95
    assert "\x1b" not in process.stderr
    summary = json.loads((run_directory / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["steps"]) == (1, "finished", 192_000)
    policy = safetensors.numpy.load_file(run_directory / "model.safetensors")["policy"]
    assert summary["score"] == pytest.approx(load_plan("microgrid").task.mdp.compute_gain(policy))
    assert {path.name.split(".")[0] for path in (run_directory / "checkpoints").iterdir()} >= {"agent-5", "world"}
    html = (run_directory / "report.html").read_text()
    assert {"Learning curve", "Every agent&#39;s Q estimate", "The network"} <= set(re.findall("<h2>(.*?)<", html))
    assert not re.search(r"<script|https?:", html)


def test_stored_experiment_reproduces_the_run_bit_for_bit_in_a_new_process():
    result = run_without_report("microgrid", SHORT_STOP)
    expected = read_deterministic_outputs(result)
    assert run_command("run", result.folder / "experiment.yaml", "--out", "rerun").returncode == 0
    assert read_deterministic_outputs(squall.Result.open("rerun")) == expected
    assert read_deterministic_outputs(run_without_report("microgrid", SHORT_STOP, "seed=2")) != expected


@pytest.mark.parametrize("experiment", [PETTINGZOO, OVER_THE_AIR], ids=["pettingzoo", "over-the-air"])
def test_neural_run_is_deterministic(experiment):
    expected = read_deterministic_outputs(squall.run(experiment))
    assert read_deterministic_outputs(run_without_report(experiment)) == expected


def test_tabular_model_pads_smaller_action_sets_and_predicts():
    transitions, rewards = reference_mdps.build_dense_mdp(np.random.default_rng(0), 3, (2, 4))
    rewards[:] = 0
    rewards[0, [0, 1, 2], :, [3, 0, 2]] = 1
    task = reference_mdps.save_mdp(Path("t.npz"), transitions, rewards)
    model = squall.load(squall.run({"task": task, "stop": {"steps": 50_000}}).folder)
    assert model.arrays["policy"].shape == (2, 3, 4)
    assert (model.arrays["policy"][0, :, 2:] == 0).all()
    assert list(model.predict([0, 1, 2], agent=1)) == [3, 0, 2]
    with pytest.raises(squall.BadInput, match="from 0 to 2"):
        model.predict([-1], agent=1)


@pytest.mark.parametrize(
    ("experiment", "overrides"),
    [("microgrid", [SHORT_STOP]), ("paper", ["stop.steps=50"]), (PETTINGZOO, []), (OVER_THE_AIR, [])],
    ids=["microgrid", "paper", "pettingzoo", "over-the-air"],
)
def test_every_node_is_restored_from_its_checkpoint(experiment, overrides):
    run = simulate(experiment, *overrides)
    assert set(run.checkpoints) == set(run.plan.topology.nodes)
    for node_name, checkpoint in run.checkpoints.items():
        checkpoint.pop("report", None)
        node = build_node(run.plan, node_name)
        node.restore(checkpoint)
        np.testing.assert_equal(node.state(), checkpoint)
        if node_name == ("server" if "server" in run.plan.topology.nodes else "agent-0"):
            restored_model = select_prefix("model", decode_arrays(node.build_report(is_final=True).arrays))
            np.testing.assert_equal(restored_model, {key: array[0] for key, array in run.model.items()})


@pytest.mark.parametrize(
    ("stop", "is_expected"),
    [
        ("{time: 2s}", lambda summary: summary["steps"] == 200 * 64),
        ("{rounds: 50}", lambda summary: max(summary["agents"]["rounds"]) == 50),
        ("{score: -0.9, steps: 500000}", lambda summary: summary["steps"] < 100_000 and summary["score"] > -0.9),
    ],
    ids=["time", "rounds", "score"],
)
def test_stop_criterion_ends_the_run(stop, is_expected):
    summary = simulate("microgrid", f"stop={stop}").summary
    assert summary["status"] == "finished"
    assert is_expected(summary), summary


def test_experiment_name_is_escaped_in_the_directory_name_and_the_report():
    result = squall.run({"name": "<img src=x onerror=alert(1)>/../$x$", "task": "average"})
    assert result.folder.parent == Path("runs")
    assert "<img src=x" not in result.report.read_text()


def test_diverged_run_fails_and_writes_a_report():
    with pytest.raises(squall.RunFailed, match="diverged") as exc_info:
        squall.run("paper", overrides=["network.loss=30%", "agents=4"])
    assert "failed" in exc_info.value.result.report.read_text()


@pytest.mark.parametrize("name", list_example_paths())
def test_example_is_listed_and_round_trips_through_the_check_command(name):
    Path("resolved.yaml").write_text(invoke_cli("check", name).stdout)
    assert load_plan("resolved.yaml").experiment == load_plan(name).experiment
    assert name in invoke_cli("examples").stdout
