"""`--on ray`, on a Ray cluster of two machines."""

import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

import squall
from commands import has_started, wait_until
from ray_cluster import CLIENT_ADDRESS, HEAD, LAPTOP, WORKER, RayCluster
from run_outputs import read_events
from simulation import simulate

pytestmark = pytest.mark.slow

PLUGIN_SOURCE = """
from pathlib import Path

from squall_agent.learners.supervised.settings import LogisticSettings

import only_from_pip

assert Path("notes.txt").read_text() == only_from_pip.EXPECTED_TEXT


class CustomSettings(LogisticSettings):
    pass
"""
PLUGIN_EXPERIMENT = """
task: {kind: dataset, file: [north.csv, south.csv], label: y}
learner: {kind: "custom_learner:CustomSettings"}
exchange: {kind: rounds, period: 50ms}
data: notes.txt
requirements: only-from-pip==1.0
stop: {rounds: 60}
"""
CRASHING_PLUGIN_SOURCE = """
import os

from squall_agent.learners.constant import ConstantLearnerSettings


class CrashingSettings(ConstantLearnerSettings):
    def build(self, task, agent, seed):
        return os._exit(9) if seed == 1 else super().build(task, agent, seed)
"""


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with RayCluster(tmp_path_factory.mktemp("ray")) as cluster:
        cluster.start_head()
        yield cluster


@pytest.fixture
def cluster(shared_cluster, tmp_path, monkeypatch):
    """The cluster with both machines running. The test's working directory is hidden from Ray on both."""
    if not shared_cluster.has_worker():
        shared_cluster.start_worker()
    (working_directory := shared_cluster.home / tmp_path.name).mkdir()
    monkeypatch.chdir(working_directory)
    yield shared_cluster
    shared_cluster.kill_commands()


@pytest.fixture
def plugin_variables(cluster):
    """Write custom.yaml with its plugin, data and requirement, and return the environment variables to run it with.

    Each agent's file has samples of one class, so a high score requires the exchange.
    """
    rng = np.random.default_rng(0)
    for name, label in (("north", 0), ("south", 1)):
        rows = np.c_[rng.normal(4 * label, 1, (200, 2)), np.full(200, label)]
        np.savetxt(f"{name}.csv", rows, fmt="%g", delimiter=",", header="a,b,y", comments="")
    Path("custom_learner.py").write_text(PLUGIN_SOURCE)
    Path("custom.yaml").write_text(PLUGIN_EXPERIMENT)
    Path("notes.txt").write_text("gale")
    for machine in (HEAD, WORKER):
        (stale_directory := cluster.resolve_ray_path(machine, Path.cwd())).mkdir()
        (stale_directory / "custom_learner.py").write_text("raise RuntimeError('imported a stale copy')")
    wheel_path = cluster.wheel_directory / "only_from_pip-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w") as archive:
        archive.writestr("only_from_pip.py", "EXPECTED_TEXT = 'gale'\n")
        dist_info = "only_from_pip-1.0.dist-info"
        archive.writestr(f"{dist_info}/METADATA", "Metadata-Version: 2.1\nName: only-from-pip\nVersion: 1.0\n")
        archive.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{dist_info}/RECORD", "")
    return {"PYTHONPATH": os.pathsep.join([str(wheel_path), *filter(None, [os.environ.get("PYTHONPATH")])])}


def wait_for_exit(process, expected_code=0):
    """Assert that `process` exits with `expected_code`, and return its stderr."""
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == expected_code, stderr
    return stderr


def wait_while_running(process, condition):
    """Wait until `condition()` is true. Fail if `process` exits first."""
    wait_until(lambda: condition() or process.poll() is not None, timeout_seconds=500)
    assert process.poll() is None, process.communicate()[1]


def assert_cluster_is_clean(cluster):
    """Wait until no node process and no unpacked bundle remains."""
    wait_until(lambda: not (any(map(cluster.list_node_processes, (HEAD, WORKER))) or cluster.list_bundle_directories()))


def test_run_spans_both_machines_with_user_code_and_isolates_per_agent_files(cluster, plugin_variables):
    launcher = cluster.start_command("run", "custom.yaml", "--on", "ray", "--out", "run", **plugin_variables)
    wait_while_running(launcher, lambda: has_started(Path("run")))
    assert 0 < len(cluster.list_node_processes(WORKER)) < 3
    data_files_by_certificates = {
        tuple(path.name for path in bundle.glob("certs/*")): [path.name for path in bundle.rglob("*.csv")]
        for bundle in cluster.list_bundle_directories()
    }
    assert data_files_by_certificates == {("server",): [], ("agent-0",): ["north.csv"], ("agent-1",): ["south.csv"]}
    stderr = wait_for_exit(launcher)
    assert "Traceback" not in stderr
    assert "RAY_" not in stderr
    result = squall.Result.open("run")
    assert result.score > 0.95
    assert [row["updates"] for row in result.rounds()] == [2] * 60
    assert f"folder: {Path.cwd()}" in Path("run/experiment.yaml").read_text().replace("\n  ", "")
    assert_cluster_is_clean(cluster)


def test_run_recovers_from_injected_faults_and_resumes_after_sigint(cluster):
    faults = "faults=[{at: 1s, for: 1s, crash: 1}, {at: 1s, for: 1s, pause: 2}]"
    launcher = cluster.start_command("run", "microgrid", "agents=3", faults, "stop={time: 1h}", "--on=ray", "--out=run")
    wait_while_running(launcher, lambda: ("agent-1", "back") in read_events("run"))
    cluster.send_signal(launcher, signal.SIGINT)
    wait_for_exit(launcher, 130)
    assert_cluster_is_clean(cluster)
    interrupted = squall.Result.open("run")
    wait_for_exit(cluster.start_command("resume", "run", f"stop={{steps: {interrupted.steps + 64_000}}}", "--on=ray"))
    resumed = squall.Result.open("run")
    assert "resumed" in [row["event"] for row in resumed.events()]
    assert resumed.steps >= interrupted.steps + 64_000
    assert resumed.summary["gap_closed"] > 0.9


def test_killed_launcher_leaves_no_processes_or_files_on_the_cluster(cluster):
    launcher = cluster.start_command("run", "average", "agents=2", "stop={time: 1h}", "--on=ray", "--out=run")
    wait_while_running(launcher, lambda: has_started(Path("run")))
    assert len(cluster.list_bundle_directories()) == 3
    cluster.send_signal(launcher, signal.SIGKILL)
    assert_cluster_is_clean(cluster)


def test_error_of_remote_node_is_forwarded_to_stderr(cluster, plugin_variables):
    Path("south.csv").write_text("a,b,z\n1,2,3\n")
    stderr = wait_for_exit(cluster.start_command("run", "custom.yaml", "--on=ray", "--out=run", **plugin_variables), 2)
    assert "south.csv" in stderr
    assert "agent-1 failed to start" in stderr


def test_uninstallable_requirement_is_reported_before_the_run_directory_is_created(cluster):
    launcher = cluster.start_command("run", "average", "agents=2", "requirements=absent==1", "--on=ray", "--out=run")
    last_line = wait_for_exit(launcher, 2).splitlines()[-1]
    assert "requirements" in last_line
    assert "absent==1" in last_line
    assert not Path("run").exists()


def test_missing_dependency_on_a_worker_is_reported_with_an_install_hint(cluster):
    shadowing_module = next(cluster.root.glob("venv/lib/*/site-packages")) / "safetensors.py"
    shadowing_module.write_text("import safetensors_is_not_installed")
    try:
        stderr = wait_for_exit(cluster.start_command("run", "average", "agents=2", "--on=ray", "--out=run"), 2)
    finally:
        shadowing_module.unlink()
    assert "safetensors_is_not_installed'. Install 'squall[ray]' on every machine." in stderr.splitlines()[-1]


def test_sweep_uploads_user_code_and_reruns_only_after_it_changes(cluster, plugin_variables):
    def run_sweep():
        arguments = ["sweep", "custom.yaml", "network.loss=0%,20%", "--on=ray", "--out=sweep"]
        return wait_for_exit(cluster.start_command(*arguments, **plugin_variables))

    assert "of which 2 are pending" in run_sweep()
    results = [squall.Result.open(path.parent) for path in Path("sweep").glob("*/summary.json")]
    assert [result.status for result in results] == ["finished"] * 2
    assert min(result.score for result in results) > 0.95
    assert "of which 0 are pending" in run_sweep()
    Path("custom_learner.py").write_text(PLUGIN_SOURCE + "\n# Changed.\n")
    assert "of which 2 are pending" in run_sweep()
    assert_cluster_is_clean(cluster)


def test_worker_crash_fails_only_one_run_of_a_sweep(cluster):
    Path("crashing.py").write_text(CRASHING_PLUGIN_SOURCE)
    Path("crashing.yaml").write_text("{task: average, learner: 'crashing:CrashingSettings'}")
    cluster.start_command("sweep", "crashing.yaml", "--seeds=3", "--on=ray", "--out=sweep").communicate(timeout=300)
    results = [squall.Result.open(path.parent) for path in sorted(Path("sweep").glob("*/summary.json"))]
    assert [result.status for result in results] == ["finished", "failed", "finished"]


def test_interrupted_sweep_stops_its_runs(cluster):
    sweep = cluster.start_command("sweep", "microgrid", "stop.steps=1e9", "--seeds=4", "--on=ray", "--out=sweep")
    wait_while_running(sweep, lambda: len(cluster.list_bundle_directories()) == 2)
    cluster.send_signal(sweep, signal.SIGINT)
    assert "Traceback" not in wait_for_exit(sweep, 130)
    assert_cluster_is_clean(cluster)


def test_run_and_sweep_work_through_ray_client(cluster):
    arguments = ["average", "agents=2", "--on=ray"]
    wait_for_exit(cluster.start_command("run", *arguments, "--out=run", RAY_ADDRESS=CLIENT_ADDRESS))
    arguments += ["--seeds=2", "--workers=1", "--out=sweep"]
    wait_for_exit(cluster.start_command("sweep", *arguments, machine=LAPTOP, RAY_ADDRESS=CLIENT_ADDRESS))
    results = [squall.Result.open(path.parent) for path in Path().rglob("summary.json")]
    assert [result.score < 1e-3 for result in results] == [True] * 3


@pytest.mark.parametrize(
    ("address", "message"),
    [(CLIENT_ADDRESS, "cannot connect to this machine"), (f"{HEAD}:6379", "ray://HEAD:10001 elsewhere")],
    ids=["client-address", "gcs-address"],
)
def test_run_from_outside_the_cluster_network_fails_with_a_one_line_error(cluster, address, message):
    arguments = ["run", "average", "agents=2", "--on=ray", "--out=run"]
    (line,) = wait_for_exit(cluster.start_command(*arguments, machine=LAPTOP, RAY_ADDRESS=address), 2).splitlines()
    assert message in line
    assert not Path("run").exists()


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize(
    "address", [f"{HEAD}:1", f"ray://{HEAD}:1", "10.77.0.9:6379", f"{HEAD}:10001", f"http://{HEAD}:8265", HEAD]
)
def test_unreachable_address_fails_with_a_one_line_error(cluster, command, address):
    started_at = time.monotonic()
    process = cluster.start_command(command, "average", "--on=ray", "--out=run", RAY_ADDRESS=address)
    (line,) = wait_for_exit(process, 2).splitlines()
    assert f"cannot connect to a Ray cluster at {address} (" in line
    assert time.monotonic() - started_at < 120, "the address reached Ray's retry loop"
    assert not Path("run").exists()


def test_sweep_survives_machine_failure_and_matches_a_local_sweep(cluster):
    def list_unfinished_worker_runs():
        directories = cluster.get_temporary_directory(WORKER).glob("squall-*/runs/*")
        return [path for path in directories if has_started(path) and not (path / "summary.json").exists()]

    grid = ["microgrid", "network.loss=0%,30%", "--seeds=3"]
    sweep = cluster.start_command("sweep", *grid, "--on=ray", "--out=sweep")
    wait_while_running(
        sweep, lambda: len(list(Path("sweep").glob("*/summary.json"))) >= 2 and list_unfinished_worker_runs()
    )
    cluster.kill_worker()
    (killed_run,) = list_unfinished_worker_runs()
    wait_for_exit(sweep)
    assert squall.Result.open(Path("sweep", killed_run.name)).status == "finished"

    wait_for_exit(cluster.start_command("sweep", *grid, "--out=local"))
    model_paths = list(Path("local").glob("*/model.safetensors"))
    assert len(model_paths) == 6
    for path in model_paths:
        local_model, ray_model = squall.load(path.parent), squall.load(Path("sweep", path.parent.name))
        np.testing.assert_array_equal(local_model.arrays["policy"], ray_model.arrays["policy"])


@pytest.mark.parametrize("network", ["{}", "{loss: 10%}"], ids=["direct", "proxy"])
def test_run_survives_machine_failure(cluster, network):
    experiment = ["microgrid", "agents=3", f"network={network}", "stop={time: 1h}"]
    launcher = cluster.start_command("run", *experiment, "--on=ray", "--out=run")
    wait_while_running(launcher, lambda: has_started(Path("run")))
    head_node_count, worker_node_count = (len(cluster.list_node_processes(machine)) for machine in (HEAD, WORKER))
    assert worker_node_count
    cluster.kill_worker()

    def are_all_nodes_recovered():
        last_events = dict(read_events("run")).values()
        return (
            "back" in last_events
            and "lost" not in last_events
            and len(cluster.list_node_processes(HEAD)) == head_node_count + worker_node_count
        )

    wait_while_running(launcher, are_all_nodes_recovered)
    # As in the simulator, agents that were partitioned for a minute need several minutes to converge again.
    reference = simulate("microgrid", "agents=3", "stop.steps=64").summary
    target_score = reference["uniform_score"] + 0.91 * (reference["optimal_score"] - reference["uniform_score"])
    result = squall.Result(Path("run"), {})
    min_row_count = len(result.metrics()) + 5
    wait_while_running(
        launcher, lambda: len(rows := result.metrics()) > min_row_count and rows[-1]["score"] > target_score
    )
    cluster.send_signal(launcher, signal.SIGINT)
    assert wait_for_exit(launcher, 130).count(f"Ray has restarted it on {HEAD}") == worker_node_count
    summary = squall.Result.open("run").summary
    assert (summary["lost"], summary["connected"]) == ([], True)
    assert summary["gap_closed"] > 0.9


def test_local_cluster_is_started_without_ray_address(tmp_path):
    script = 'ip link set lo up; mount -t tmpfs none /run; exec "$@"'
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", script, "-"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/run", "HOME": str(tmp_path)}
    command = [*unshare, sys.executable, "-m", "squall", "run", "average", "agents=2", "--on=ray", "--out=run"]
    stderr = wait_for_exit(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment))
    assert "Ray starts one on this machine" in stderr
    assert squall.Result.open("run").score < 1e-3
