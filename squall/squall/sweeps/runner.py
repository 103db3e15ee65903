"""`squall.sweep`: runs experiments over a grid and over seeds, and skips the runs that have already finished."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from squall.cpu_count import count_usable_cores
from squall.planning.loader import ExperimentSource
from squall.progress import report_progress
from squall.run_directory import COMPARISON_FILES, EXPERIMENT_FILE, LOCK_FILE, SWEEP_FILE
from squall.run_directory.allocation import to_slug
from squall.run_directory.results import Result, write_document
from squall.runner import parse_runtime
from squall.sweeps.grid import Grid, Point
from squall.sweeps.jobs import JobExecutor, SweepJob, has_same_code, record_failure, run_job
from squall.sweeps.metric_validation import run_with_metric_validation
from squall.sweeps.planning import PlannedRun, plan_sweep
from squall.sweeps.process_pool import WorkerCrash, map_in_processes
from squall_core.config.settings import normalize_key
from squall_core.errors import BadInput

if TYPE_CHECKING:
    import pandas as pd

_ARCHIVE_DIRECTORY = "earlier"
"""The subdirectory of a sweep to which failed and outdated runs are moved."""


def sweep(
    experiments: ExperimentSource | Sequence[ExperimentSource],
    grid: Grid | None = None,
    *,
    seeds: int | None = None,
    on: str = "sim",
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> "pd.DataFrame":
    """Run every experiment at every point of `grid`, write the report, and return a row for each run.

    Args:
        experiments: One or more paths, names of bundled examples, or dicts.
        grid: The values of each key, such as {"network.loss": ["0%", "30%"]}.
        seeds: The number of consecutive seeds, starting at each experiment's `seed`.
        on: The runtime, as for `run`. With "ray", each run is a simulation in one Ray task.
        out: The output directory. Finished runs in it are not repeated. By default, ./runs/sweep-NAME.
        workers: The maximum number of concurrent runs. By default, one per core for "sim", 1 for "local" and
            "docker", and no limit for "ray".
        progress: Whether to show progress on standard error.

    Raises:
        BadInput: before the first run starts. A failed run does not raise; its row has the `status`.
    """
    from squall.report.compare import compare

    sources = [experiments] if isinstance(experiments, str | PathLike | Mapping) else experiments
    return compare(run_sweep(sources, grid or {}, seeds, on, None if out is None else Path(out), workers, progress))


def run_sweep(
    sources: Sequence[ExperimentSource],
    grid: Grid,
    seed_count: int | None,
    runtime: str,
    output_directory: Path | None,
    worker_count: int | None,
    progress: bool,
    metrics: Sequence[str] = (),
) -> Path:
    """Like `sweep`, but return the sweep's directory and write no report.

    If no run of the first seed records one of `metrics`, raise BadInput before the other seeds start.
    """
    for option, count in (("--seeds", seed_count), ("--workers", worker_count)):
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise BadInput(f"{option}: expected an integer of at least 1; got {count!r}.")
    job_runtime = "sim" if (runtime := parse_runtime(runtime)) == "ray" else runtime
    runs, preload_modules = plan_sweep(sources, grid, seed_count, job_runtime, worker_count or count_usable_cores())
    execute_jobs = _create_executor(runtime, worker_count, sorted(preload_modules))
    sweep_name = to_slug("-".join(dict.fromkeys(run.experiment_name for run in runs)))
    directory = output_directory or Path("runs", f"sweep-{sweep_name}")
    with _lock_directory(directory):
        # Grid points that resolve to the same settings have the same directory, and run once.
        jobs = [
            SweepJob(run.settings, directory / name, job_runtime)
            for name, run in {run.directory_name: run for run in runs}.items()
            if _prepare_run_directory(directory / name, Path(run.settings["folder"]), can_resume=runtime != "ray")
        ]
        _write_manifest(directory / SWEEP_FILE, runs)
        if progress:
            print(f"{len(runs):,} runs in {directory}, of which {len(jobs):,} are pending.", file=sys.stderr)
        samples = [directory / run.directory_name for run in _select_first_seed_runs(runs)]
        completed_jobs = (
            run_with_metric_validation(execute_jobs, jobs, metrics, samples) if metrics else execute_jobs(jobs)
        )
        _wait_for_jobs(completed_jobs, len(jobs), progress)
    return directory


def _select_first_seed_runs(runs: list[PlannedRun]) -> Iterable[PlannedRun]:
    """Return the first run of each experiment at each grid point."""
    return {repr((run.experiment_name, _drop_seed(run.point))): run for run in reversed(runs)}.values()


def _drop_seed(point: Point) -> Point:
    return {key: value for key, value in point.items() if normalize_key(key) != "seed"}


def _write_manifest(path: Path, runs: list[PlannedRun]) -> None:
    """Write sweep.json, which lists each run with its values of the keys that vary."""
    varied_keys = [key for key in _drop_seed(runs[0].point) if len({run.point[key] for run in runs}) > 1]
    entries = [
        {
            "folder": run.directory_name,
            "experiment": run.experiment_name,
            "point": {key: run.point[key] for key in varied_keys},
            "seed": run.settings["seed"],
        }
        for run in runs
    ]
    write_document(path, {"runs": entries})


def _create_executor(runtime: str, worker_count: int | None, preload_modules: list[str]) -> JobExecutor:
    def execute_locally(jobs: Sequence[SweepJob]) -> Iterator[SweepJob]:
        # Concurrent real-time runs would slow each other down, which changes their results.
        process_count = worker_count or (count_usable_cores() if runtime == "sim" else 1)
        with closing(map_in_processes(run_job, jobs, process_count, preload_modules)) as results:
            for job, result in results:
                if isinstance(result, WorkerCrash):
                    record_failure(job, str(result))
                yield job

    execute_jobs = _create_ray_executor(worker_count) if runtime == "ray" else execute_locally
    return lambda jobs: execute_jobs(jobs) if jobs else iter(())  # Without jobs, start no fork server.


def _create_ray_executor(max_concurrency: int | None) -> JobExecutor:
    from squall.deployment.ray.connection import connect_ray

    connect_ray()
    from squall.sweeps.ray_executor import run_as_ray_tasks

    return partial(run_as_ray_tasks, max_concurrency=max_concurrency)


def _lock_directory(directory: Path) -> AbstractContextManager[object]:
    """Create and lock the sweep's directory. Raise BadInput if it is locked, or has files that are not a sweep's."""
    existing_files = [name for name in (EXPERIMENT_FILE, *COMPARISON_FILES) if (directory / name).exists()]
    if existing_files and not (directory / SWEEP_FILE).exists():
        raise BadInput(
            f"{directory}: this directory contains {existing_files[0]} but no {SWEEP_FILE}. Specify a different --out."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return FileLock(directory / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise BadInput(
            f"{directory}: another sweep is still in progress here. Stop it, or specify a different --out."
        ) from None
    except OSError as error:
        raise BadInput(
            f"{directory}: cannot write to this directory: {error.strerror}. Specify a different --out."
        ) from None


def _prepare_run_directory(run_directory: Path, base_directory: Path, can_resume: bool) -> bool:
    """Return whether the run needs a job, and archive its directory if it must restart from the beginning.

    A run restarts if the user's code has changed, if it was interrupted and cannot resume, or if it failed. A resumed
    run draws different random numbers, so resuming failed runs would make the sweep underestimate the failure rate.
    """
    if not run_directory.exists():
        return True
    status = "interrupted"  # A killed run has no summary.
    with suppress(BadInput):
        status = Result.open(run_directory).status
    is_reusable = status == "finished" or (status == "interrupted" and can_resume)
    if has_same_code(run_directory, base_directory) and is_reusable:
        return status != "finished"
    (archive := run_directory.with_name(_ARCHIVE_DIRECTORY)).mkdir(exist_ok=True)
    candidates = (archive / f"{run_directory.name}-{number}" for number in itertools.count(1))
    run_directory.rename(next(path for path in candidates if not path.exists()))
    return True


def _wait_for_jobs(completed_jobs: Iterator[SweepJob], job_count: int, shows_progress: bool) -> None:
    failed_count = 0
    with report_progress(shows_progress) as update_progress:
        update_progress(0, "starting")
        for completed_count, job in enumerate(completed_jobs, 1):
            failed_count += Result.open(job.output_directory).status == "failed"
            failures = f", {failed_count:,} failed" if failed_count else ""
            update_progress(completed_count / job_count, f"{completed_count:,} of {job_count:,} runs{failures}")
