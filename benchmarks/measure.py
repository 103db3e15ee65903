"""Shared by all benchmarks: result rows, and the measurement of a command's time and peak memory."""

import os
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import squall

ROOT = Path(__file__).resolve().parent.parent
TEST_SUPPORT_DIRECTORY = ROOT / "tests/support"
PEERS_DIRECTORY = ROOT / "benchmarks/peers"
PEER_PYTHON = os.environ.get("PEER_PYTHON", str(PEERS_DIRECTORY / ".venv/bin/python"))
SQUALL_COMMAND = [sys.executable, "-m", "squall"]
# Stops glibc from returning large blocks to the kernel. This speeds up some peers, so both sides use it.
TUNED_MALLOC_ENV = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
RAY_OFFLINE_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Runs a command in a network namespace with only loopback, which blocks telemetry. Containers cannot be launched there.
ISOLATION_PREFIX = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass(frozen=True)
class Row:
    """One row of a table in docs/performance.md."""

    label: str
    squall_result: str
    baseline_result: str
    comparison: str
    """The ratio of the two results, if any, and the target."""
    meets_target: bool
    bound: str = ""
    """The time or rate of the same work's computation and transport, with no framework."""

    def to_cells(self) -> list[str]:
        comparison = self.comparison if self.meets_target else f"{self.comparison}, missed"
        return [self.label, self.squall_result, self.baseline_result, self.bound, comparison]


def format_median(values: Sequence[float], unit: str) -> str:
    """Format the median and the range of `values`."""
    return f"{statistics.median(values):.3g} {unit} ({min(values):.3g} to {max(values):.3g})"


def format_median_rate(rates: Sequence[float]) -> str:
    """Format the median and the range of `rates`, which are per second."""
    return f"{statistics.median(rates):,.0f}/s ({min(rates):,.0f} to {max(rates):,.0f})"


def compare_costs(
    label: str,
    unit: str,
    squall_costs: Sequence[float],
    baseline_name: str,
    baseline_costs: Sequence[float],
    target_ratio: float,
) -> Row:
    """Return a row for a time or a memory size. The baseline's median must be at least `target_ratio` x squall's."""
    ratio = statistics.median(baseline_costs) / statistics.median(squall_costs)
    return Row(
        label,
        format_median(squall_costs, unit),
        f"{baseline_name}: {format_median(baseline_costs, unit)}",
        f"{ratio:.2f}x, target {target_ratio:g}x",
        ratio >= target_ratio,
    )


def compare_rates(
    label: str,
    squall_rates: Sequence[float],
    baseline_name: str,
    baseline_rates: Sequence[float],
    target_ratio: float | None,
) -> Row:
    """Return a row for a throughput. squall's median must be at least `target_ratio` x the baseline's, unless None."""
    ratio = statistics.median(squall_rates) / statistics.median(baseline_rates)
    return Row(
        label,
        format_median_rate(squall_rates),
        f"{baseline_name}: {format_median_rate(baseline_rates)}",
        f"{ratio:.2f}x" + (f", target {target_ratio:g}x" if target_ratio else ""),
        ratio >= (target_ratio or 0),
    )


def run_command(command: Sequence[str], **env: str) -> bytes:
    """Run `command` with the additional environment variables `env`, and return its stdout."""
    process = subprocess.run(command, capture_output=True, env=os.environ | env)
    if process.returncode:
        output = (process.stdout + process.stderr).decode()
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{output}")
    return process.stdout


def run_for_number(command: Sequence[str], **env: str) -> float:
    """Run `command`, and parse the last token of its stdout as a number."""
    return float(run_command(command, **env).split()[-1])


def run_on_local_processes(*arguments: str, **env: str) -> squall.Result:
    """Run `squall run ARGUMENTS --on=local` in a new run directory."""
    run_directory = uuid.uuid4().hex
    run_command([*SQUALL_COMMAND, "run", *arguments, "--on=local", f"--out={run_directory}"], **env)
    return squall.Result.open(run_directory)


def measure_delivery_rate(*overrides: str) -> tuple[float, squall.Result]:
    """Run the `average` example on local processes for 6 s. Return the messages delivered per second and the result."""
    result = run_on_local_processes("average", *overrides, "stop={time: 6s}")
    rows = [row for row in result.metrics() if 1 < row["clock_seconds"] < 5.5]
    times, counts = [row["clock_seconds"] for row in rows], [row["messages"]["delivered"] for row in rows]
    return statistics.linear_regression(times, counts).slope, result


def time_call(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds that `function()` takes."""
    started_at = time.perf_counter()
    function()
    return time.perf_counter() - started_at


def time_command(command: Sequence[str], **env: str) -> float:
    """Return the wall-clock seconds that `command` takes."""
    return time_call(lambda: run_command(command, **env))


def measure_peak_megabytes(command: Sequence[str], role: str) -> float:
    """Run `command`, and return the largest peak RSS among its child processes that have the argument `role`."""
    peak_megabytes = 0.0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for child in launcher.children():
                    if role in child.cmdline():
                        status = Path(f"/proc/{child.pid}/status").read_text()
                        peak_megabytes = max(peak_megabytes, int(status.split("VmHWM:")[1].split()[0]) / 1024)
            time.sleep(0.25)
    if launcher.returncode:
        raise subprocess.CalledProcessError(launcher.returncode, command)
    return peak_megabytes
