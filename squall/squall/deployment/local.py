"""The launcher for `--on local`, which runs each node as a process on 127.0.0.1."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from squall.deployment import staging
from squall.deployment.launcher import Launcher, build_wait_arguments
from squall.planning.plan import Plan
from squall_core.node.names import MONITOR
from squall_runtime.launchers.local_processes import allocate_addresses, launch_processes
from squall_runtime.launchers.supervisor import StartNode


def create_local_launcher(plan: Plan) -> Launcher:
    wait_arguments = build_wait_arguments(plan)

    @contextmanager
    def launch(run_directory: Path) -> Iterator[StartNode]:
        with tempfile.TemporaryDirectory(prefix="squall-") as root:
            staging.stage_inputs(plan, Path(root), portable=False)
            addresses, commands = allocate_addresses(plan.topology.nodes), {}
            for node in plan.topology.nodes:
                arguments = staging.build_node_arguments(plan, node, Path(root), addresses, addresses[node])
                commands[node] = ["-m", "squall", *arguments, *wait_arguments]
            commands[MONITOR].append(f"--out={run_directory}")
            with launch_processes(commands) as start_node:
                yield start_node

    return launch
