"""Runs, sweeps and device state written in format 1 (see write_stored_runs.py) open in this release."""

import json
import socket
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import squall
from commands import invoke_cli
from run_without_report import run_without_report
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall.planning.schema_negotiation import apply_shared_metadata
from squall_core.node.checkpoints import parse_checkpoint

ARCHIVE_DIRECTORY = Path(__file__).with_name("format_1")


def list_archives(prefix):
    return sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVE_DIRECTORY.glob(f"{prefix}-*"))


def extract_archive(name):
    with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")
    for path in Path().rglob("*"):
        if path.suffix in (".yaml", ".json", ".csv"):
            path.write_bytes(path.read_bytes().replace(b"/PROJECT_ROOT", bytes(Path.cwd())))


def assert_predictions_match(model, expected):
    predictions = model.predict(expected["batch"], agent=0)
    if predictions.dtype.kind == "f":
        np.testing.assert_allclose(predictions, expected["predictions"], rtol=1e-4, atol=1e-5)
    else:
        assert predictions.tolist() == expected["predictions"]


@pytest.mark.parametrize("name", list_archives("finished"))
def test_finished_run_reproduces_its_stored_predictions_and_evaluation(name):
    extract_archive(name)
    expected, model = json.loads(Path("expected.json").read_text()), squall.load("run")
    if expected["batch"] is None:
        assert model.arrays["values"].shape == (3, 10)
    else:
        assert_predictions_match(model, expected)
    if "evaluation" in expected:
        score = squall.evaluate("run", episodes=2, seed=5).score
        assert score == pytest.approx(expected["evaluation"], rel=1e-3)
    else:
        with pytest.raises(squall.BadInput, match="policy"):
            squall.evaluate("run")


@pytest.mark.parametrize("name", ["finished-ppo", "finished-tabular-policy"])
def test_model_predicts_without_its_experiment_file(name):
    extract_archive(name)
    Path("run/experiment.yaml").unlink()
    assert_predictions_match(squall.load("run"), json.loads(Path("expected.json").read_text()))


@pytest.mark.parametrize("name", ["finished-ppo", "finished-networked-mlp", "finished-torch"])
def test_stored_model_initializes_a_new_run(name):
    extract_archive(name)
    result = run_without_report("input.yaml", "learner.init=run", "seed=9", "stop={time: 1ms}", out="new")
    stored, initialized = squall.load("run").arrays, squall.load(result.folder).arrays
    weight_names = [key for key in stored if key.endswith(".weight")]
    assert weight_names
    for key in weight_names:
        np.testing.assert_allclose(initialized[key], stored[key], atol=1e-6)


@pytest.mark.parametrize("name", list_archives("interrupted"))
def test_every_checkpointed_array_is_restored(name):
    extract_archive(name)
    plan = load_plan("run/experiment.yaml")
    if Path("run/agreed.json").exists():
        plan = apply_shared_metadata(plan, Path("run/agreed.json").read_bytes())
    for node_name in plan.topology.nodes:
        stored = parse_checkpoint(max(Path("run/checkpoints").glob(f"{node_name}.*")).read_bytes()).arrays
        stored.pop("report", None)
        restored = build_node(plan, node_name).restore_after_restart(stored).state()
        assert restored.keys() == stored.keys()
        for key, array in stored.items():
            np.testing.assert_array_equal(restored[key], array, err_msg=f"{node_name}: {key}")


@pytest.mark.parametrize("name", list_archives("interrupted"))
def test_interrupted_run_resumes_from_its_checkpoints(name):
    extract_archive(name)
    stored = squall.Result.open("run")
    stored_rows, clock_seconds = stored.metrics(), stored.summary["clock_seconds"]
    extra_seconds = 0.02 if name == "interrupted-split" else 0.3
    result = squall.resume("run", overrides=[f"stop.time={clock_seconds + extra_seconds}s"], cores=1)
    assert (stored.status, result.status) == ("interrupted", "finished")
    assert result.steps > stored.steps > 0
    assert result.metrics()[: len(stored_rows)] == stored_rows
    (resumed,) = [event for event in result.events() if event["event"] == "resumed"]
    assert resumed["clock_seconds"] == pytest.approx(clock_seconds, abs=0.2)
    assert all(np.isfinite(array).all() for array in safetensors.numpy.load_file("run/model.safetensors").values())
    assert result.report.stat().st_size > 10_000


@pytest.mark.parametrize("name", ["finished-ppo", "finished-custom-learner", "finished-matrix-game"])
def test_stored_and_new_runs_compare_as_one_condition(name):
    extract_archive(name)
    run_without_report("input.yaml", "seed=1", out="new")
    runs = squall.compare(["run", "new"], out="comparison")
    assert runs["steps"][0] == squall.Result.open("run").steps
    assert len(Path("comparison/conditions.csv").read_text().splitlines()) == 1 + 1


def test_stored_sweep_is_reported_and_only_its_new_seeds_are_run():
    extract_archive("sweep")
    stored = squall.compare("run")
    assert list(stored["status"]) == ["finished"] * 8
    summaries = {path: path.read_bytes() for path in Path("run").glob("*/summary.json")}

    grid = {"learner.critic_step": [0.5, 1], "exchange.kind": ["push-sum", "rounds"]}
    extended = squall.sweep("input.yaml", grid, seeds=3, out="run")

    assert list(extended["run"][:8]) == list(stored["run"])
    assert {path: path.read_bytes() for path in summaries} == summaries
    assert len(list(Path("run").rglob("summary.json"))) == 12
    assert len(Path("run/conditions.csv").read_text().splitlines()) == 1 + 4


def test_killed_devices_resume_from_their_state_directories(start_command):
    extract_archive("devices")
    stored_rows = Path("run/metrics.jsonl").read_text().splitlines()
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        monitor_port, server_port = first.getsockname()[1], second.getsockname()[1]
    hosts = [f"hosts.monitor.listen=127.0.0.1:{monitor_port}", f"hosts.server.listen=127.0.0.1:{server_port}"]
    assert invoke_cli("certs", "input.yaml", *hosts).returncode == 0

    monitor = start_command("monitor", "input.yaml", *hosts)
    roles = [["server"], ["agent", "--id", 0], ["agent", "--id", 1]]
    nodes = [start_command(*role, "input.yaml", *hosts) for role in roles]

    assert monitor.wait(120) == 0
    assert all("rejoined" in node.communicate(timeout=60)[1] for node in nodes)
    result = squall.Result.open("run")
    assert (result.status, Path("runs").exists()) == ("finished", False)
    assert Path("run/metrics.jsonl").read_text().splitlines()[: len(stored_rows)] == stored_rows
    assert result.score > 0.9
