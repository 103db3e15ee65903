"""Validation of the `faults` section."""

import pytest

import squall
from commands import invoke_cli
from squall.planning.loader import load_plan


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ("{at: 1s, crash: 8}", "faults.0.crash: this experiment has no agent-8"),
        ("{at: 1s, pause: server}", "faults.0.pause: this experiment has no server"),
        ("{at: 1s, crash: leader}", "faults.0.crash.0: unknown node 'leader'"),
        ("{at: 1, crash: 1}", "faults.0.at: 1 needs a unit"),
        ("{at: 1s}", "faults.0: needs exactly one of"),
        ("{cut: [1, 0]}", "faults.0.cut: this fault cuts no link"),
        ("{partition: [[0, 1], [1, 2]]}", "faults.0.partition: agent-1 is listed more than once"),
        ("{partition: [[0], [9]]}", "faults.0.partition: agent-9 is not in the graph"),
        ("{crash: 1}, {at: 9s, pause: 1}", "faults.1.at: agent-1 is already down at 9s"),
    ],
)
def test_invalid_fault_is_rejected_with_its_key(faults, message):
    with pytest.raises(squall.BadInput, match=message):
        load_plan("average", [f"faults=[{faults}]"])


def test_compose_command_rejects_a_crash_fault():
    process = invoke_cli("compose", "average", "faults=[{at: 1s, crash: 1}]")
    assert process.returncode == 2
    assert "--on docker" in process.stderr
