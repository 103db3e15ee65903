"""The keys `hosts`, `requirements`, `data` and `task_per_agent`, and the addresses and staged files they determine."""

import shutil
from pathlib import Path

import pytest

from rover_example import ROVER_DIRECTORY
from squall.deployment import staging
from squall.deployment.node_process.address_resolution import NodeOptions, resolve_endpoint_config
from squall.planning.loader import load_plan
from squall.planning.stored_settings import dump_settings
from squall_core.errors import BadInput


def resolve_endpoint(node, hosts, listen_option=None):
    plan = load_plan({"agents": 3, "task": "average", "exchange": {"graph": "ring"}, "hosts": hosts})
    return resolve_endpoint_config(plan, node, None, NodeOptions(listen_option, (), None, Path()))


def test_nodes_listen_only_on_loopback_unless_configured_otherwise():
    remote_monitor = {"monitor": {"address": "laptop:7400"}}
    for node in ("monitor", "agent-0"):
        with pytest.raises(BadInput, match=rf"hosts.{node}.listen: missing"):
            resolve_endpoint(node, remote_monitor)
    assert resolve_endpoint("agent-0", {"monitor": {"listen": "0.0.0.0:7400"}}).listen_address == "127.0.0.1:7410"
    assert resolve_endpoint("agent-0", remote_monitor, "10.0.0.2:1").listen_address == "10.0.0.2:1"
    hosts = remote_monitor | {"agents": {"listen": "0.0.0.0:7410"}, 1: {"address": "pi:9"}}
    assert resolve_endpoint("agent-0", hosts).server_addresses == {"monitor": "laptop:7400", "agent-1": "pi:9"}
    assert resolve_endpoint("agent-1", hosts).listen_address == "0.0.0.0:7410"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hosts": {"moniter": {}}}, "hosts.moniter: unknown node. Did you mean 'monitor'"),
        ({"hosts": {"agent-9": {}}}, "hosts.agent-9: expected an agent index from 0 to 2"),
        ({"hosts": {0: {"listen": 7410}}}, "hosts.agent-0.listen: invalid address '7410'"),
        (
            {"hosts": {"monitor": {"address": "0.0.0.0:7400"}}},
            "hosts.monitor.address: cannot connect to the wildcard address",
        ),
        ({"requirements": ["--pre"]}, "requirements.0: invalid requirement '--pre'"),
        ({"requirements": "missing.txt"}, "requirements: .*missing.txt: no such file"),
        ({"requirements": "not-installed>=1", "task": "not_installed:Task"}, "pip install 'not-installed>=1'"),
        ({"data": "missing.csv"}, "data: .*missing.csv: no such file or directory"),
        ({"task_per_agent": {7: {}}}, "task_per_agent.agent-7: expected an agent index from 0 to 2"),
        ({"task_per_agent": {0: {"kind": "pong"}}}, "task_per_agent.agent-0.kind: this key cannot be set per agent"),
        (
            {"task_per_agent": {0: {"size": 3}}},
            "task_per_agent.agent-0: these overrides change the model's parameter shapes",
        ),
        (
            {"task_per_agent": {0: {}}, "task": "microgrid"},
            "task_per_agent: not supported by task 'microgrid', which all agents share",
        ),
    ],
)
def test_invalid_deployment_setting_is_rejected_with_its_key_and_cause(settings, message):
    with pytest.raises(BadInput, match=message):
        load_plan({"agents": 3, "task": "average"} | settings)


def test_requirements_file_may_use_utf_16_crlf_and_comments():
    Path("packages.txt").write_text("# drivers\r\npyserial>=3.5  # motors\r\n\r\nsmbus2\r\n", "utf-16")
    settings = dump_settings(load_plan({"task": "average", "requirements": "packages.txt"}))
    assert settings["requirements"] == ["pyserial>=3.5", "smbus2"]


def test_code_and_data_are_staged_for_all_nodes_and_a_per_agent_file_only_for_its_agent():
    shutil.copytree(ROVER_DIRECTORY, "project")
    for name in ("parts/__init__.py", "parts/motor.py", "private.csv", "maps/all.csv", "unreferenced.txt"):
        Path("project", name).parent.mkdir(exist_ok=True)
        Path("project", name).touch()
    overrides = ["task_per_agent={1: {kwargs: {terrain: private.csv}}}", "task.kwargs.only_one=maps/all.csv"]
    files = staging.collect_portable_files(load_plan("project/rover.yaml", overrides))
    shared_names = {
        "rover.py",
        "gears.ini",
        "maps/all.csv",
        "parts/__init__.py",
        "parts/motor.py",
        "experiment.yaml",
        "original.yaml",
    }
    (per_agent_path,) = files.keys() - {f"inputs/{name}" for name in shared_names}
    assert len(files) == len(shared_names) + 1
    assert per_agent_path.startswith("certs/agent-1/")
    assert f"../{per_agent_path}".encode() in files["inputs/experiment.yaml"]
