"""Run the `squall` command, and wait for its effects."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest

from squall.cli import main

SQUALL_COMMAND = [sys.executable, "-m", "squall"]


def run_command(*arguments, timeout=300, **options):
    """Run `squall` with `arguments` in a subprocess. `options` are passed to `subprocess.run`."""
    command = [*SQUALL_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for the condition"
        time.sleep(0.05)


def has_started(run_directory):
    """Return whether the run has logged at least three rows of metrics."""
    metrics_path = run_directory / "metrics.jsonl"
    return metrics_path.exists() and len(metrics_path.read_bytes().splitlines()) >= 3


def list_compose_commands():
    """Return the command prefix of every installed version of Compose."""
    candidates = [["docker", "compose"], ["docker-compose"]]
    installed = [command for command in candidates if shutil.which(command[0])]
    return [
        command for command in installed if not subprocess.run([*command, "version"], capture_output=True).returncode
    ]


def invoke_cli(*arguments):
    """Return the same fields as `run_command`, but run `main` in this process to avoid interpreter startup."""
    stdout, stderr, argv = io.StringIO(), io.StringIO(), ["squall", *map(str, arguments)]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return subprocess.CompletedProcess(argv, exit_info.value.code or 0, stdout.getvalue(), stderr.getvalue())
