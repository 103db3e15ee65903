"""The parallel speedup of a sweep, and the build time and size of reports."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import SQUALL_COMMAND, Row, compare_costs, format_median, run_command, time_command

TRIAL_COUNT = 3
LOSS_AXIS = f"network.loss={','.join(f'{percent}%' for percent in range(0, 80, 8))}"
SWEEP_ARGUMENTS = ["sweep", "microgrid", "exchange.kind=push-sum,rounds", LOSS_AXIS]


def time_sweep(worker_count: int) -> float:
    """Return the wall-clock seconds of the README's sweep on two seeds, including its report."""
    with tempfile.TemporaryDirectory() as output_directory:
        options = ["--seeds=2", f"--workers={worker_count}", f"--out={output_directory}"]
        return time_command([*SQUALL_COMMAND, *SWEEP_ARGUMENTS, *options])


def benchmark_sweep() -> Iterator[Row]:
    durations: dict[int, list[float]] = {1: [], 2: []}
    for worker_count in (1, 2) * TRIAL_COUNT:
        durations[worker_count].append(time_sweep(worker_count))
    yield compare_costs("Sweep of 40 runs on two cores", "s", durations[2], "one core", durations[1], 1.8)


def measure_report(arguments: list[str]) -> tuple[list[float], float]:
    """Run `squall ARGUMENTS`. Return the seconds of each `squall report` on its output, and the report's megabytes."""
    with tempfile.TemporaryDirectory() as output_directory:
        run_command([*SQUALL_COMMAND, *arguments, f"--out={output_directory}"])
        durations = [time_command([*SQUALL_COMMAND, "report", output_directory]) for _ in range(TRIAL_COUNT)]
        return durations, Path(output_directory, "report.html").stat().st_size / 1e6


def benchmark_reports() -> Iterator[Row]:
    for label, arguments in (
        ("Report of 200 runs", [*SWEEP_ARGUMENTS, "stop.steps=30_000", "--seeds=10"]),
        ("Report of a run with 1,000 agents", ["run", "average", "agents=1000", "stop.rounds=100"]),
    ):
        durations, megabytes = measure_report(arguments)
        squall_result = f"{format_median(durations, 's')}, {megabytes:.1f} MB"
        yield Row(label, squall_result, "", "under 10 s and 15 MB", max(durations) < 10 and megabytes < 15)
