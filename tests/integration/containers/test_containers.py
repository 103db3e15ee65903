"""Runs with one container per node. The first test that needs an image builds it."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import reference_mdps
import resnet
import squall
import table_files
from commands import has_started, run_command, wait_until
from project_paths import ROOT
from simulation import simulate
from squall.planning.loader import load_plan
from squall.run_directory.jsonl import read_lines
from squall_core.wireless.fading import compute_outage_threshold, sample_distance

pytestmark = pytest.mark.docker

NON_ROOT_UID = 4321


@pytest.fixture
def checkout(tmp_path):
    """A copy of the repository files that Compose reads, in a directory that root does not own."""
    for name in ["pyproject.toml", "Dockerfile", ".dockerignore", "docker-compose.yml", ".env"]:
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, name)
    for init_path in ROOT.glob("*/squall*/__init__.py"):
        shutil.copytree(init_path.parent.parent, init_path.parent.parent.name, symlinks=True)
    if os.getuid() == 0:
        os.chown(tmp_path, NON_ROOT_UID, NON_ROOT_UID)
    return tmp_path


def compute_outage_probability(plan, link):
    """Return the closed-form loss rate of `link` under Rayleigh fading, from its distance and mean message size."""
    radio = plan.experiment.network.radio
    distance = sample_distance(radio, (link["from"], link["to"]), plan.experiment.seed)
    return 1 - np.exp(-compute_outage_threshold(radio, distance, link["bytes"] / link["sent"]))


def test_compose_trains_the_microgrid_through_the_proxy(checkout, compose):
    output = compose("up", "--build")
    (run_directory,) = Path("runs").iterdir()
    summary, plan = squall.Result.open(run_directory).summary, load_plan("microgrid")
    assert f"Report: {run_directory}/report.html" in output
    assert summary["gap_closed"] >= 0.9
    assert run_directory.stat().st_uid == Path("runs").stat().st_uid == checkout.stat().st_uid
    assert all(path.stat().st_mode & 0o004 for path in run_directory.rglob("*"))
    assert len(summary["links"]) == 18
    for link in summary["links"]:
        assert link["dropped"] / link["sent"] == pytest.approx(compute_outage_probability(plan, link), abs=0.04)
        # CPU contention among nine containers adds delay. The test of a generated Compose file has the tight bound.
        assert 0.0095 < link["mean_delay_seconds"] < 0.02
    containers = compose.inspect_containers()
    assert set(containers) == {"setup", "server", *plan.topology.nodes}
    for name, container in containers.items():
        assert container["State"]["ExitCode"] == 0
        assert not container["HostConfig"]["PortBindings"]
        if name not in ("setup", "server"):
            assert container["Config"]["User"].split(":")[0] not in ("", "0", "root")
            assert container["State"]["Health"]["Log"][0]["ExitCode"] == 0


def test_compose_runs_the_over_the_air_example(checkout, compose):
    compose("up", "--build", EXPERIMENT="ota")
    (run_directory,) = Path("runs").iterdir()
    result = squall.Result.open(run_directory)
    assert result.status == "finished"
    assert result.score >= 475
    assert result.summary["air"]["silenced"] == pytest.approx(0.01, abs=0.001)
    assert all(max(slot["agents"]["power"]) <= 1e-3 for slot in result.air())
    assert all(link["bytes"] < 500 * link["sent"] for link in result.summary["links"] if link["to"] == "server")
    assert {container["State"]["ExitCode"] for container in compose.inspect_containers().values()} == {0}
    assert squall.evaluate(run_directory, episodes=10).score > 400


@pytest.mark.slow
@pytest.mark.parametrize("compose_index", [0, -1])
def test_generated_compose_file_creates_a_run_directory_on_every_up(compose, compose_index):
    Path("my $table").mkdir()
    mdp = reference_mdps.build_commons_mdp(np.random.default_rng(0), 3, (2, 2))
    reference_mdps.save_mdp(Path("my $table/mdp.npz"), *mdp)
    task = {"kind": "table", "file": "mdp.npz"}
    experiment = {"task": task, "network": {"loss": "25%", "delay": "40ms"}, "stop": {"time": "8s"}}
    Path("my $table/custom.yaml").write_text(json.dumps(experiment))
    Path("docker-compose.yml").write_text(run_command("compose", "my $table/custom.yaml").stdout)
    compose("up", "--build", command_index=compose_index)
    compose("up", command_index=compose_index)
    first_directory, second_directory = sorted(Path("runs").iterdir())
    for run_directory in (first_directory, second_directory):
        summary = squall.Result.open(run_directory).summary
        assert summary["gap_closed"] > 0.8
        assert summary["messages"]["dropped"] / summary["messages"]["sent"] == pytest.approx(0.25, abs=0.04)
        assert all(0.04 <= link["mean_delay_seconds"] < 0.045 for link in summary["links"])
    assert load_plan(second_directory / "experiment.yaml").task.agents == 2


@pytest.mark.slow
def test_docker_launcher_runs_without_torch_and_cleans_up(docker_client):
    initial_networks = {network.name for network in docker_client.networks.list()}
    result = squall.run("average", on="docker", overrides=["agents=3"])
    assert result.score < 1e-6
    assert {path.stat().st_uid for path in result.folder.rglob("*")} == {os.getuid()}
    assert {network.name for network in docker_client.networks.list()} <= initial_networks


@pytest.mark.slow
def test_containers_exit_when_their_launcher_is_killed(docker_client, start_command):
    def get_running_containers():
        containers = docker_client.containers.list(filters={"label": "org.squall.run"}, ignore_removed=True)
        return {container.id: container for container in containers}

    initial_ids = set(get_running_containers())
    launcher = start_command("run", "average", "agents=2", "stop={time: 100s}", "--on=docker", "--out=run")
    wait_until(lambda: has_started(Path("run")), timeout_seconds=400)
    containers = [container for container in get_running_containers().values() if container.id not in initial_ids]
    assert len(containers) == 4
    find_torch = "import importlib.util; print(importlib.util.find_spec('torch'))"
    assert containers[0].exec_run(["python", "-c", find_torch]).output.strip() == b"None"
    launcher.kill()
    wait_until(lambda: get_running_containers().keys() <= initial_ids, timeout_seconds=10)
    docker_client.networks.get(containers[0].labels["org.squall.run"]).remove()


@pytest.mark.slow
def test_compose_a3c_example_continues_after_a_worker_and_the_practice_agent_are_killed(
    checkout, compose, docker_client
):
    compose("up", "--build", "--detach", EXPERIMENT="a3c")
    (run_directory,) = Path("runs").iterdir()

    def count_updates():
        return len(read_lines(run_directory / "rounds.jsonl"))

    wait_until(lambda: count_updates() >= 10, timeout_seconds=400)
    for name in ("agent-1", "agent-4"):
        docker_client.containers.get(compose.inspect_containers()[name]["Id"]).kill()
    target_count = count_updates() + 20
    wait_until(lambda: count_updates() >= target_count, timeout_seconds=400)
    compose("stop", EXPERIMENT="a3c")
    result = squall.Result.open(run_directory)
    assert result.status == "interrupted"
    assert {"agent-1", "agent-4"} <= set(result.summary["lost"])
    assert result.summary["server"]["practice_transfers"] == 1
    assert {agent for row in result.rounds()[:10] for agent in row["agents"]} == {0, 1, 2, 3}
    assert {agent for row in result.rounds()[-10:] for agent in row["agents"]} == {0, 2, 3}
    assert squall.load(run_directory).predict(np.zeros((2, 4, 84, 84), np.uint8)).shape == (2,)


@pytest.mark.slow
def test_four_tasks_are_learned_across_containers():
    result = squall.run("pong-states", on="docker", overrides=["stop={steps: 500000}", "exchange.period=1ms"])
    assert min(result.summary["scores"].values()) > -8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exchange", "crashed_nodes"),
    [("push-sum", [1, "proxy"]), ("rounds", ["server", "monitor"])],
    ids=["push-sum", "rounds"],
)
def test_crash_faults_kill_containers_and_the_run_still_converges(docker_client, exchange, crashed_nodes):
    faults = [{"at": f"{4 + 8 * index}s", "for": "1s", "crash": node} for index, node in enumerate(crashed_nodes)]
    overrides = ["agents=3", f"exchange.kind={exchange}", "stop={time: 35s}", f"faults={faults}"]
    started_at = time.time()
    result = squall.run("microgrid", on="docker", overrides=overrides)
    events = docker_client.events(since=int(started_at), until=int(time.time()), filters={"event": "die"}, decode=True)
    killed_nodes = [
        attributes["org.squall.node"].removeprefix("agent-")
        for event in events
        if (attributes := event["Actor"]["Attributes"])["exitCode"] == "137"
    ]
    assert killed_nodes == list(map(str, crashed_nodes))
    assert result.summary["gap_closed"] > 0.9
    assert result.summary["lost"] == []
    assert squall.resume(result.folder, on="docker", overrides=["stop={time: 38s}"]).steps > result.steps


@pytest.mark.slow
def test_simulated_and_container_runs_agree_within_the_range_across_seeds():
    def extract_metrics(result):
        messages = result.summary["messages"]
        return result.summary["gap_closed"], messages["dropped"] / messages["sent"]

    overrides = ["agents=3", "stop.steps=48000"]
    simulated = np.array([extract_metrics(simulate("microgrid", *overrides, f"seed={seed}")) for seed in range(10)])
    containerized = extract_metrics(squall.run("microgrid", on="docker", overrides=[*overrides, "seed=0"]))
    print(containerized, simulated[0], simulated.std(0, ddof=1))
    assert (np.abs(containerized - simulated[0]) < np.ptp(simulated, axis=0)).all()


@pytest.mark.slow
def test_pretrained_resnet_is_evaluated_across_containers():
    experiment, expected_outputs = resnet.write_resnet_inputs()
    result = squall.run(experiment, on="docker")
    np.testing.assert_allclose(squall.load(result.folder).arrays["outputs.0"][0], expected_outputs, atol=1e-3)
    assert result.score == 1
    palace_class, daisy_class = 698, 985  # The second image shows a dahlia, for which ImageNet has no class.
    assert expected_outputs[0].argmax() == palace_class
    assert daisy_class in np.argsort(-expected_outputs[1])[:5]


@pytest.mark.slow
def test_agents_learn_from_per_agent_files_across_containers():
    features, labels = table_files.split_dataset("breast_cancer")[:2]
    for label in set(labels):
        np.savez(label, x=features[labels == label], y=labels[labels == label])
    task = {"kind": "dataset", "file": ["benign.npz", "malignant.npz"], "label": "y"}
    assert squall.run({"task": task, "stop": {"rounds": 60}}, on="docker").score > 0.93
