"""The startup time of `--on docker` when the image is already built and the user's code has changed."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from measure import SQUALL_COMMAND, TEST_SUPPORT_DIRECTORY, Row, format_median

MAX_STARTUP_SECONDS = 15


def time_docker_startup(attempt: int) -> float:
    """Modify the project in ./rover, run it, and return the seconds until the run logs its first event."""
    with Path("rover/rover.py").open("a") as source_file:
        source_file.write(f"ATTEMPT = {attempt}\n")
    run_directory, started_at = Path(f"rover-{attempt}"), time.perf_counter()
    command = [*SQUALL_COMMAND, "run", "rover/rover.yaml", "stop={rounds: 2}", "--on=docker", f"--out={run_directory}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while not (run_directory / "events.jsonl").exists() and launcher.poll() is None:
            time.sleep(0.05)
        startup_seconds = time.perf_counter() - started_at
    if launcher.returncode:
        raise subprocess.CalledProcessError(launcher.returncode, command)
    return startup_seconds


def benchmark_docker_startup() -> Iterator[Row]:
    shutil.copytree(TEST_SUPPORT_DIRECTORY / "rover", "rover")
    durations = [time_docker_startup(attempt) for attempt in range(4)][1:]  # The first run may build the image.
    yield Row(
        "Startup of `--on docker` after a code change, five `ppo` agents",
        format_median(durations, "s"),
        "",
        f"target {MAX_STARTUP_SECONDS} s",
        max(durations) < MAX_STARTUP_SECONDS,
    )
