"""Nodes as separate processes that communicate over gRPC on loopback."""

import signal
import socket
from pathlib import Path

import psutil
import pytest

import squall
from commands import has_started, invoke_cli, wait_until
from process_trees import is_alive
from run_outputs import compute_averaging_error
from squall_runtime.launchers.local_processes import allocate_addresses

TWO_AGENT_EXPERIMENT = ["average", "agents=2", "stop.rounds=100"]


def test_microgrid_converges_as_processes():
    result = squall.run("microgrid", on="local", overrides=["agents=3", "task.tick=3ms", "stop.steps=96000"])
    assert result.summary["gap_closed"] > 0.9
    assert result.summary["world"]["repeated_actions"] == 0


def test_large_gossip_messages_arrive_intact_over_direct_connections():
    experiment = {"agents": 3, "task": {"kind": "average", "size": 600_000}, "stop": {"rounds": 30}}
    result = squall.run(experiment | {"exchange": {"period": "100ms"}}, on="local")
    assert result.summary["messages"]["bytes"] > 4_800_000 * result.summary["messages"]["sent"] > 0
    assert compute_averaging_error(result.folder) < 1e-3


@pytest.mark.parametrize(
    "overrides",
    [
        ["network={}", "task.size=1200000"],
        ["network.loss=30%"],
        ["exchange.uplink=over-the-air", "exchange.air.threshold=0", "network.radio.power=1e6W"],
    ],
    ids=["large-model", "packet-loss", "over-the-air"],
)
def test_rounds_aggregate_every_update_as_processes(overrides):
    result = squall.run("average", on="local", overrides=["agents=3", "exchange=rounds", "stop.rounds=10", *overrides])
    assert [row["updates"] for row in result.rounds()] == [3] * 10
    assert compute_averaging_error(result.folder) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["rounds", "push-sum"])
def test_cartpole_is_solved_as_processes(exchange):
    assert squall.run("cartpole", on="local", overrides=[f"exchange={exchange}"]).score >= 475


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("runtime", ["sim", "local"])
def test_signal_leaves_a_checkpoint_a_report_and_no_child_process(start_command, runtime, signal_number):
    launcher = start_command("run", "microgrid", "agents=2", "stop.steps=1e9", "--on", runtime, "--out", "run")
    wait_until(lambda: has_started(Path("run")))
    children = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(signal_number)
    assert launcher.wait(10) == 130
    assert not any(child.is_running() for child in children)
    result = squall.Result.open("run")
    assert result.status == "interrupted"
    assert result.report.exists()
    assert list(Path("run/checkpoints").glob("agent-1.*"))


def test_killed_launcher_leaves_no_orphaned_process(start_command):
    launcher = start_command("run", "microgrid", "agents=2", "stop={time: 100s}", "--on", "local", "--out", "run")
    wait_until(lambda: has_started(Path("run")))
    children = psutil.Process(launcher.pid).children()
    assert len(children) == 5
    launcher.kill()
    wait_until(lambda: not any(map(is_alive, children)), timeout_seconds=10)


@pytest.fixture
def addresses():
    return allocate_addresses(["monitor", "proxy"])


@pytest.fixture
def start_node(start_command, addresses):
    """A function that starts one node of TWO_AGENT_EXPERIMENT, with the services at `addresses`."""
    assert invoke_cli("certs", *TWO_AGENT_EXPERIMENT).returncode == 0

    def start_role(role, *arguments):
        listen_options = [f"--listen={addresses[role]}"] if role in addresses else []
        peer_options = [f"--peer={name}={address}" for name, address in addresses.items() if role != "monitor"]
        return start_command(role, *TWO_AGENT_EXPERIMENT, *listen_options, *peer_options, *arguments)

    return start_role


def test_nodes_start_in_any_order_log_missing_peers_and_reject_invalid_ones(start_node, addresses):
    agent_0 = start_node("agent", "--id=0")
    assert f"proxy at {addresses['proxy']}" in agent_0.stderr.readline()
    monitor, proxy = start_node("monitor", "--out=run"), start_node("proxy")
    assert "waiting for agent-1" in monitor.stderr.readline()

    duplicate, misconfigured = start_node("agent", "--id=0"), start_node("agent", "--id=1", "network.loss=5%")
    assert (duplicate.wait(30), misconfigured.wait(30)) == (2, 2)
    assert "already joined as agent-0" in duplicate.stderr.read()
    assert 'network.loss is "5%" for agent-1 but "30%"' in misconfigured.stderr.read()

    assert invoke_cli("certs", *TWO_AGENT_EXPERIMENT, "--out=untrusted").returncode == 0
    untrusted = start_node("agent", "--id=1", "--certs=untrusted", "--wait=2s")
    assert untrusted.wait(30) == 1
    assert "TLS handshake failed" in untrusted.stderr.read()

    agent_1 = start_node("agent", "--id=1")
    assert [node.wait(30) for node in (agent_0, agent_1, proxy, monitor)] == [0] * 4
    assert compute_averaging_error("run") < 1e-4


def test_node_times_out_if_the_proxy_never_starts(start_node, addresses):
    agent = start_node("agent", "--id=0", "--wait=1s")
    assert agent.wait(30) == 1
    (line,) = agent.stderr.readlines()
    assert f"proxy at {addresses['proxy']} (connection refused)" in line


def test_port_in_use_is_reported_with_its_address(start_node, addresses):
    first_proxy = start_node("proxy")
    host, port = addresses["proxy"].split(":")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    wait_until(is_listening)
    second_proxy = start_node("proxy")
    assert second_proxy.wait(30) == 2
    assert f"cannot listen on {host}:{port}" in second_proxy.stderr.read()
    assert first_proxy.poll() is None
