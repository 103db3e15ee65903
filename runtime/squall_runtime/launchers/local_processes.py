"""The `local` launcher: one process for each node, on this machine."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from squall_runtime.launchers.supervisor import ProcessHandle, StartNode


def allocate_addresses(nodes: Iterable[str]) -> dict[str, str]:
    """Return a distinct loopback HOST:PORT for each node. The ports are free now, but are not reserved."""
    with ExitStack() as stack:
        listeners = {node: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for node in nodes}
        return {node: f"127.0.0.1:{listener.getsockname()[1]}" for node, listener in listeners.items()}


class _Process(subprocess.Popen[bytes]):
    def pause(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def unpause(self) -> None:
        self.send_signal(signal.SIGCONT)


@contextmanager
def launch_processes(
    commands: Mapping[str, Sequence[str]], output: int | None = None, working_directory: Path | None = None
) -> Iterator[StartNode]:
    """Yield a function that starts Python with the arguments `commands[node]`. Wait for the processes on exit.

    `output` receives their stdout and stderr, which are inherited if it is None. Their stdin closes if this process
    dies.
    """
    # The children get this process's import path, and -P keeps the working directory from shadowing it.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with ExitStack() as stack:

        def start_node(node: str) -> ProcessHandle:
            process = stack.enter_context(
                _Process(
                    [sys.executable, "-P", *commands[node]],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=None if output is None else subprocess.STDOUT,
                    cwd=working_directory,
                    env=environment,
                    # A separate group does not receive Ctrl-C, and gets SIGHUP if it is orphaned while paused.
                    process_group=0,
                )
            )
            stack.callback(process.unpause)
            return process

        yield start_node
