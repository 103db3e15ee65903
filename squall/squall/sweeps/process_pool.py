"""A parallel map that runs each call in a new process.

A fork server imports the modules that all calls need, then forks once for each call. A call therefore starts without
import time, sees no module state from other calls, and can crash without affecting them. The "spawn" and "forkserver"
methods of multiprocessing would re-import the user's script, which would then need a `__main__` guard.
"""

import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from squall.cpu_count import SINGLE_THREAD_ENVIRONMENT

Input = TypeVar("Input")
Output = TypeVar("Output")


@dataclass(frozen=True)
class WorkerCrash:
    """Replaces the output of a call whose process exited without returning one."""

    exit_code: int | None

    def __str__(self) -> str:
        return f"the worker process terminated with exit code {self.exit_code}"


def map_in_processes(
    function: Callable[[Input], Output], items: Sequence[Input], worker_count: int, preload_modules: Iterable[str] = ()
) -> Generator[tuple[Input, Output | WorkerCrash], None, None]:
    """Yield (item, function(item)) in completion order, with at most `worker_count` calls at a time.

    If the generator is closed or this process dies, the calls in progress receive SIGTERM.
    """
    connection, server_end = multiprocessing.Pipe()
    script = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve_forks({server_end.fileno()})"
    with (
        subprocess.Popen(
            [sys.executable, "-c", script, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            pass_fds=[server_end.fileno()],
            env=SINGLE_THREAD_ENVIRONMENT | dict(os.environ),
            start_new_session=True,
        ) as fork_server,
        connection,
    ):
        server_end.close()
        try:
            connection.send((function, items, worker_count, list(preload_modules)))
            for _ in items:
                index, output = connection.recv()
                yield items[index], output
        finally:
            connection.close()
            fork_server.wait()


def _serve_forks(file_descriptor: int) -> None:
    """Run the fork server: receive one request on `file_descriptor`, and reply with (index, output) for each item."""
    client, context = Connection(file_descriptor), multiprocessing.get_context("fork")
    workers: dict[Any, tuple[int, Any]] = {}  # (item index, process) by the pipe on which the output arrives.
    with suppress(EOFError, ConnectionError):
        function, items, worker_count, preload_modules = client.recv()
        for module in preload_modules:
            importlib.import_module(module)
        gc.freeze()  # Otherwise each child's garbage collector touches the imported objects, which copies their pages.
        queue = deque(enumerate(items))
        while queue or workers:
            while queue and len(workers) < worker_count:
                (index, item), (reader, writer) = queue.popleft(), context.Pipe(duplex=False)
                process = context.Process(target=_run_worker, args=(function, item, writer, client))
                process.start()
                writer.close()
                workers[reader] = index, process
            if client in (ready_pipes := wait([client, *workers])):  # The client sends nothing more, so this is EOF.
                break
            for pipe in ready_pipes:
                index, process = workers.pop(pipe)
                client.send((index, _receive_output(pipe, process)))
    for _, process in workers.values():
        process.terminate()


def _run_worker(function: Callable[[Any], Any], item: Any, writer: Connection, client: Connection) -> None:
    client.close()  # This inherited copy would keep the client from seeing EOF if the fork server died.
    output = function(item)
    with suppress(BrokenPipeError):
        writer.send(output)


def _receive_output(reader: Any, process: Any) -> Any:
    with reader, suppress(EOFError):
        return reader.recv()
    process.join()
    return WorkerCrash(process.exitcode)
