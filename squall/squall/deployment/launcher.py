"""The interface and the node arguments that the local, Docker and Ray launchers share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from squall.planning.plan import Plan
from squall_core.errors import BadInput
from squall_runtime.launchers.supervisor import StartNode

Launcher = Callable[[Path], AbstractContextManager[StartNode]]
"""Takes the run directory. Its context manager yields a function that starts a node by name, and cleans up on exit."""
_MAX_LAUNCHED_AGENTS = 250


def build_wait_arguments(plan: Plan) -> list[str]:
    """Return the flags that set a launched node's lifetime and timeout. Raise BadInput for too many agents."""
    if plan.task.agents > _MAX_LAUNCHED_AGENTS:
        raise BadInput(
            f"{plan.experiment.name}: agents: {plan.task.agents} exceeds the limit of {_MAX_LAUNCHED_AGENTS} "
            "for --on local, docker and ray. Use --on sim."
        )
    # The supervisor detects a dead node, so the timeout can be long enough for a slow startup of many nodes.
    return ["--exit-on-stdin-close", f"--wait={900 + plan.max_fault_seconds}s"]
