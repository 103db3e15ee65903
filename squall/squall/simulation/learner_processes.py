"""Runs the agents' learners in forked processes, so that the simulator can use several CPU cores."""

import itertools
import multiprocessing
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from squall.planning.inputs import require_importable
from squall.planning.plan import Plan
from squall_agent.node import Agent
from squall_core.errors import BadInput, RunError, format_error
from squall_core.interfaces.learner import Learner
from squall_core.node.base import Node

_CONNECTION_ERRORS = EOFError, OSError, pickle.UnpicklingError


class _PickleSocket:
    """Sends pickled objects over one end of a socket pair.

    Arrays travel as out-of-band buffers (pickle protocol 5). multiprocessing.Pipe would copy them several times.
    """

    def __init__(self, endpoint: socket.socket) -> None:
        with endpoint:  # The file object keeps the descriptor open.
            endpoint.setblocking(True)  # A user's library may have called socket.setdefaulttimeout.
            self._file = endpoint.makefile("rwb")

    def send(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        pickle.dump((pickled, buffers), self._file, protocol=5)
        self._file.flush()

    def receive(self) -> Any:
        pickled, buffers = pickle.load(self._file)
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class _LearnerProcess:
    """A forked process that executes the method calls of its learners, one at a time."""

    def __init__(self) -> None:
        self._learners: list[Learner] = []
        self._call_lock = threading.Lock()
        self.executor = ThreadPoolExecutor(1)
        """Its thread blocks on calls to the process, so that the simulator does not."""

    def add_learner(self, learner: Learner) -> Learner:
        """Register `learner` and return a proxy for it. Must be called before `start`."""
        self._learners.append(learner)
        return cast(Learner, _LearnerProxy(learner, partial(self._call_method, len(self._learners) - 1)))

    def start(self) -> None:
        self._socket, child_socket = map(_PickleSocket, socket.socketpair())
        self._process = multiprocessing.get_context("fork").Process(target=self._serve_calls, args=(child_socket,))
        self._process.start()
        child_socket.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.executor.shutdown(cancel_futures=True)
        self._socket.close()

    def _call_method(self, learner_index: int, method_name: str, *arguments: Any) -> Any:
        try:
            with self._call_lock:
                self._socket.send((learner_index, method_name, arguments))
                response = self._socket.receive()
        except _CONNECTION_ERRORS:
            raise RunError("the learner process exited unexpectedly") from None
        if isinstance(response, RunError):
            raise response
        return response

    def _serve_calls(self, child_socket: _PickleSocket) -> None:
        self._socket.close()
        # Reseed the global generators, or a library that uses them would draw the same numbers in every process.
        np.random.seed()  # noqa: NPY002
        torch.seed()
        # After an interrupt, the parent still needs the learners for the final checkpoints.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)
        with suppress(*_CONNECTION_ERRORS):
            while True:
                learner_index, method_name, arguments = child_socket.receive()
                try:
                    child_socket.send(getattr(self._learners[learner_index], method_name)(*arguments))
                except Exception as error:
                    child_socket.send(RunError(format_error(error)))


class _LearnerProxy:
    """Forwards every method call, including those of optional capabilities, to the learner's process."""

    def __init__(self, learner: Learner, call_method: Callable[..., Any]) -> None:
        self.layout, self.initial, self.runs_inline = learner.layout, learner.initial, False
        self._call_method = call_method

    def __getattr__(self, method_name: str) -> Callable[..., Any]:
        return partial(self._call_method, method_name)


def can_fork(plan: Plan) -> bool:
    """Return whether the learners can run in forked processes.

    A child cannot use CUDA once its parent has initialized it, nor the system libraries of macOS. Its changes to
    objects of the user's script or notebook would not reach the parent.
    """
    try:
        require_importable(plan, "a forked process")
    except BadInput:
        return False
    return sys.platform == "linux" and not torch.cuda.is_available()


@contextmanager
def fork_learners(agents: Sequence[Agent], process_count: int) -> Iterator[dict[Node, Executor]]:
    """Assign the learners of `agents` round-robin to forked processes, and yield each agent's executor."""
    processes = [_LearnerProcess() for _ in range(process_count)]
    for agent, process in zip(agents, itertools.cycle(processes)):
        agent.replace_learner(process.add_learner)
    with ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.stop)
        yield {agent: process.executor for agent, process in zip(agents, itertools.cycle(processes))}
