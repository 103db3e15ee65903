"""Manually started nodes of an experiment with `hosts`, as loopback processes with separate working directories."""

import contextlib
import datetime
import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import squall
from commands import SQUALL_COMMAND, has_started, invoke_cli, run_command, wait_until
from rover_example import ROVER_DIRECTORY
from run_outputs import compute_averaging_error, read_events
from squall.run_directory.jsonl import read_lines
from squall_core.node.names import SERVICES
from squall_runtime.launchers.local_processes import allocate_addresses
from squall_runtime.rpc import certificates

AGENTS = ["agent-0", "agent-1", "agent-2"]
RUN_DIRECTORY = Path("laptop/run")


class Fleet:
    """A laptop and one device per agent. A machine is a working directory, whose file `log` has its output."""

    def __init__(self):
        self.processes = []

    def configure(self, **settings):
        """Write the experiment with `settings` on the laptop, and move each agent's bundle to its device."""
        hosts = {name: {"listen": address} for name, address in allocate_addresses(SERVICES).items()}
        experiment = {"agents": len(AGENTS), "task": {"kind": "average", "size": 8}, "hosts": hosts}
        Path("laptop").mkdir()
        Path("laptop/fleet.yaml").write_text(json.dumps(experiment | settings))
        with contextlib.chdir("laptop"):
            assert invoke_cli("certs", "fleet.yaml").returncode == 0
        for agent in AGENTS:
            shutil.move(f"laptop/certs/{agent}", Path(agent, "bundle"))

    def start_command(self, machine, *arguments):
        with Path(machine, "log").open("a") as log:
            self.processes.append(subprocess.Popen([*SQUALL_COMMAND, *arguments], cwd=machine, stdout=log, stderr=log))
        return self.processes[-1]

    def start_on_laptop(self, role, *arguments):
        return self.start_command("laptop", role, "fleet.yaml", *arguments)

    def start_device(self, agent, *arguments, listen_address=None):
        """Run `squall join` for `agent`. By default it listens on a new address that is in no configuration."""
        listen_address = listen_address or allocate_addresses([agent])[agent]
        return self.start_command(agent, "join", "bundle", f"--listen={listen_address}", *arguments)

    def start_devices(self, *arguments):
        return [self.start_device(agent, *arguments) for agent in AGENTS]


@pytest.fixture
def fleet():
    fleet = Fleet()
    yield fleet
    kill_and_wait(*fleet.processes)
    print(*(f"{path}:\n{path.read_text()}" for path in Path().glob("*/log")))


def kill_and_wait(*processes):
    for process in processes:
        process.kill()
        process.wait()


def wait_for_log(machine, text):
    wait_until(lambda: text in Path(machine, "log").read_text(), timeout_seconds=90)


def read_metrics():
    return read_lines(RUN_DIRECTORY / "metrics.jsonl")


def test_devices_fetch_the_settings_and_reconnect_to_a_peer_that_restarts_at_a_new_address(fleet):
    fleet.configure(exchange={"graph": "ring", "period": "30ms"}, stop={"time": "5min", "score": 0})
    monitor, devices = fleet.start_on_laptop("monitor", "--out=run"), fleet.start_devices()
    wait_until(lambda: has_started(RUN_DIRECTORY) and list(Path("agent-1/state").rglob("*.safetensors")))
    kill_and_wait(devices[1])
    wait_until(lambda: ("agent-1", "lost") in read_events(RUN_DIRECTORY))
    fleet.start_device("agent-1")
    wait_for_log("agent-1", "rejoined the run")
    wait_for_log("agent-0", "agent-1 reconnected")
    row_count = len(read_metrics())

    def has_reconverged():
        new_rows = read_metrics()[row_count + 1 :]
        return new_rows and new_rows[-1]["agents"]["reachable"] == [3] * 3 and new_rows[-1]["score"] < 1e-6

    wait_until(has_reconverged)
    monitor.terminate()
    assert monitor.wait(30) == 130
    assert compute_averaging_error(RUN_DIRECTORY) < 1e-5
    assert not list(Path().glob("agent-*/*.yaml"))


@pytest.mark.slow
def test_device_resumes_while_the_monitor_is_down_and_the_restarted_monitor_collects_the_model(fleet):
    fleet.configure(exchange={"period": "30ms"}, stop={"time": "25s"})
    fixed_addresses = allocate_addresses(["agent-1"])
    monitor = fleet.start_on_laptop("monitor")
    devices = [fleet.start_device(agent, listen_address=fixed_addresses.get(agent)) for agent in AGENTS]
    wait_until(lambda: any(map(has_started, Path("laptop").glob("runs/*"))))
    kill_and_wait(monitor, devices[1])
    devices[1] = fleet.start_device("agent-1", listen_address=fixed_addresses["agent-1"])
    wait_for_log("agent-1", "resuming from the local checkpoint")
    for agent in AGENTS:
        wait_for_log(agent, "waiting for the monitor, to send it the final model")
    assert [node.wait(60) for node in (fleet.start_on_laptop("monitor"), *devices)] == [0] * 4
    (run_directory,) = Path("laptop/runs").iterdir()
    assert squall.Result.open(run_directory).summary["lost"] == []
    assert compute_averaging_error(run_directory) < 1e-5


@pytest.mark.slow
def test_bundles_are_reused_for_an_interrupted_run_its_resumption_and_a_new_run(fleet):
    fleet.configure(exchange={"period": "30ms"}, stop={"time": "10min"})
    monitor, devices = fleet.start_on_laptop("monitor", "--out=run"), fleet.start_devices()
    wait_until(lambda: has_started(RUN_DIRECTORY))
    monitor.send_signal(signal.SIGINT)
    assert monitor.wait(30) == 130
    step_count = squall.Result.open(RUN_DIRECTORY).steps
    monitor = fleet.start_on_laptop("monitor", "--out=run")
    wait_until(
        lambda: ("monitor", "resumed") in read_events(RUN_DIRECTORY) and read_metrics()[-1]["steps"] > step_count
    )
    wait_for_log("agent-2", "rejoined the run")
    kill_and_wait(monitor)
    overrides = ["exchange=rounds", "stop={rounds: 20}", "seed=5"]
    services = fleet.start_on_laptop("monitor", *overrides, "--out=new"), fleet.start_on_laptop("server", *overrides)
    assert [node.wait(90) for node in (*services, *devices)] == [0] * 5
    assert [row["updates"] for row in squall.Result.open("laptop/new").rounds()] == [3] * 20
    assert compute_averaging_error("laptop/new") < 1e-5


@pytest.mark.slow
def test_rounds_survive_a_laptop_reboot_with_agents_started_from_the_experiment_file(fleet):
    fleet.configure(exchange={"kind": "rounds", "period": "50ms"}, stop={"rounds": 200})
    devices = []
    for index, agent in enumerate(AGENTS):
        shutil.copy("laptop/fleet.yaml", agent)
        shutil.copytree(f"{agent}/bundle", f"{agent}/certs/{agent}")
        devices.append(fleet.start_command(agent, "agent", "fleet.yaml", f"--id={index}"))
    services = fleet.start_on_laptop("monitor", "--out=run"), fleet.start_on_laptop("server")
    wait_until(lambda: len(read_lines(RUN_DIRECTORY / "rounds.jsonl")) > 30)
    kill_and_wait(*services)
    services = fleet.start_on_laptop("server"), fleet.start_on_laptop("monitor", "--out=run")
    assert [node.wait(120) for node in (*services, *devices)] == [0] * 5
    round_numbers = [row["round"] for row in squall.Result.open(RUN_DIRECTORY).rounds()]
    assert round_numbers == sorted(set(round_numbers))
    assert round_numbers[-1] == 200
    assert compute_averaging_error(RUN_DIRECTORY) < 1e-5


@pytest.mark.slow
def test_world_and_proxy_can_be_started_with_join(fleet):
    fleet.configure(task={"kind": "microgrid"}, network={"loss": "10%"}, stop={"steps": 96_000})
    services = [fleet.start_command("laptop", "join", f"certs/{name}") for name in ("world", "proxy")]
    nodes = [*services, fleet.start_on_laptop("monitor", "--out=run"), *fleet.start_devices()]
    assert [node.wait(200) for node in nodes] == [0] * 6
    assert squall.Result.open(RUN_DIRECTORY).summary["gap_closed"] > 0.9


@pytest.mark.slow
def test_devices_learn_from_local_files_only_if_allowlisted(fleet):
    fleet.configure(task={"kind": "dataset", "file": ["samples.npz"] * 3, "label": "y"}, stop={"rounds": 40})
    rng = np.random.default_rng(0)
    for label, agent in enumerate(AGENTS):
        np.savez(f"{agent}/samples", x=rng.normal(8 * np.eye(3)[label], 1, (50, 3)), y=np.full(50, label))
    services = fleet.start_on_laptop("monitor", "--out=run"), fleet.start_on_laptop("server")
    assert fleet.start_device("agent-0").wait(60) == 2
    devices = fleet.start_devices("--allow=samples.npz")
    assert [node.wait(120) for node in (*services, *devices)] == [0] * 5
    assert squall.load(RUN_DIRECTORY).predict(8 * np.eye(3)).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_device_imports_a_module_only_if_allowlisted(fleet):
    Path("agent-0").mkdir()
    Path("agent-0/rover.py").write_text("open('imported', 'w')")
    fleet.configure()
    shutil.copytree(ROVER_DIRECTORY, "laptop", dirs_exist_ok=True)
    fleet.start_on_laptop("monitor", "task={kind: gymnasium, env: 'rover:Rover-v0'}")
    assert fleet.start_device("agent-0").wait(60) == 2
    wait_for_log("agent-0", "task.env imports rover. That is not in this device's allowlist")
    assert not Path("agent-0/imported").exists()
    fleet.start_device("agent-0", "--allow=rover").wait(60)
    assert Path("agent-0/imported").exists()


@pytest.mark.parametrize(
    ("days_until_valid", "arguments"),
    [(-400, ["agent", "average", "--id=0"]), (2, ["join", "certs/agent-0"])],
    ids=["expired", "not-yet-valid"],
)
def test_certificate_outside_its_validity_period_is_reported_with_the_clock(days_until_valid, arguments, monkeypatch):
    monkeypatch.setattr(certificates, "_CLOCK_SKEW", datetime.timedelta(days=-days_until_valid))
    monkeypatch.setattr(certificates, "_VALIDITY_PERIOD", datetime.timedelta(days=days_until_valid + 365))
    certificates.write_certificates(["agent-0"], Path("certs"))
    process = run_command(*arguments)  # A node command can end in os._exit, so it must not run in this process.
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2
    assert "this machine's clock reads" in line
    assert "Set the clock" in line
