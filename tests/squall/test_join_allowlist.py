"""The allowlist that `squall join` applies to settings received from the monitor."""

from pathlib import Path

import pytest

from squall.deployment.node_process.allowlist import require_allowed
from squall.planning.loader import load_plan
from squall.planning.stored_settings import dump_settings
from squall_core.errors import BadInput

LABEL = "the experiment"


@pytest.mark.parametrize(
    ("settings", "missing_entry"),
    [
        ({"task": {"kind": "gymnasium", "env": ["CartPole-v1", "json:Example-v0"]}}, "json"),
        ({"task": {"kind": "pettingzoo", "ENV": "json.tool"}}, "json.tool"),
        ({"learner": {"kind": "torch", "model": " os:getcwd"}}, "os"),
        ({"exchange": "json:dumps"}, "json"),
        ({"learner": {"model": "os.path:os.getcwd"}}, "os.path:os.getcwd"),
        ({"network": {"links": [{"trace": "secret.csv"}]}}, "secret.csv"),
        ({"requirements": "../outside.txt"}, "../outside.txt"),
        ({"task": {"kind": "dataset", "file": ["secret.csv", "/other-agent.csv"]}}, "secret.csv"),
        ({"task": {"file": "public/link.csv"}}, "public/link.csv"),
        ({"task": {"label": "private"}, "learner": {"init": "private/"}}, "private/"),
        ({"task_per_agent": {"agent-0": {"kwargs": {"log": "~/new"}}, "agent-1": {"env": "os:X"}}}, "~/new"),
    ],
)
def test_error_suggests_exactly_the_missing_allowlist_entry(settings, missing_entry):
    Path("secret.csv").touch()
    Path("private").mkdir()
    Path("public").mkdir()
    Path("public/link.csv").symlink_to("../secret.csv")
    with pytest.raises(BadInput) as error_info:
        require_allowed(settings, "agent-0", ["public", "js", "os.path"], LABEL)
    assert str(error_info.value).partition("add: ")[2].strip("'") == f"--allow={missing_entry}"
    require_allowed(settings, "agent-0", [missing_entry], LABEL)


@pytest.mark.parametrize("example", ["average", "microgrid", "cartpole", "ota"])
def test_built_in_kinds_need_no_allowlist_entry(example):
    settings = dump_settings(load_plan(example)) | {"hosts": {"monitor": {"address": "os:7400"}}}
    require_allowed(settings, "agent-0", [], LABEL)


def test_attribute_entry_does_not_allow_the_rest_of_its_module():
    require_allowed({"task": "json:dumps"}, "agent-0", ["json:dumps"], LABEL)
    with pytest.raises(BadInput):
        require_allowed({"task": "json:loads"}, "agent-0", ["json:dumps"], LABEL)
