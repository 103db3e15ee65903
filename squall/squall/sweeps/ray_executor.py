"""Execution of a sweep's jobs as Ray tasks. Ray schedules them, and retries a task whose machine is lost."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, closing
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from squall.cpu_count import count_usable_cores
from squall.deployment import staging
from squall.deployment.ray import file_transfer
from squall.package_names import SQUALL_PACKAGES
from squall.planning.loader import load_plan
from squall.run_directory import EXPERIMENT_FILE, SUMMARY_FILE
from squall.run_directory.atomic_io import write_atomically
from squall.sweeps.jobs import SweepJob, record_failure, run_job
from squall.sweeps.process_pool import map_in_processes
from squall_core.errors import BadInput


class _JobInputs(NamedTuple):
    files: dict[str, Path | bytes]
    """The source path or the content of each file, by its relative path on the Ray worker."""
    runtime_env: dict[str, Any]


def run_as_ray_tasks(jobs: Sequence[SweepJob], max_concurrency: int | None) -> Iterator[SweepJob]:
    """Yield each job when its files have been downloaded. Closing the generator cancels the pending tasks."""
    uploader, pending_jobs = file_transfer.FileUploader(), {}
    # A job with user code gets a new worker process, because another job may have different modules of the same names.
    pooled_task, isolated_task = ray.remote(_run_remote_job), ray.remote(max_calls=1)(_run_remote_job)
    squall_modules = [name for name in sys.modules if name.partition(".")[0] in SQUALL_PACKAGES]
    try:
        with closing(map_in_processes(_collect_inputs, jobs, count_usable_cores(), squall_modules)) as results:
            for job, inputs in results:
                if not isinstance(inputs, _JobInputs):
                    record_failure(job, str(inputs))
                    yield job
                    continue
                task: Any = isolated_task if any(name.endswith(".py") for name in inputs.files) else pooled_task
                task = task.options(name=job.output_directory.name, runtime_env=inputs.runtime_env)
                pending_jobs[task.remote(uploader.upload(inputs.files), job.output_directory.name)] = job
                if len(pending_jobs) == max_concurrency:
                    yield _collect_result(pending_jobs)
        while pending_jobs:
            yield _collect_result(pending_jobs)
    finally:
        for reference in pending_jobs:
            ray.cancel(reference)


def _collect_inputs(job: SweepJob) -> _JobInputs | BadInput:
    """List what `job` needs on a Ray worker. This runs in a child process, so a BadInput is returned, not raised."""
    try:
        plan = load_plan(job.source, check_data=False)
        return _JobInputs(staging.collect_portable_files(plan), file_transfer.build_runtime_env(plan))
    except BadInput as error:
        return error


def _run_remote_job(bundle: file_transfer.FileBundle, run_name: str) -> dict[str, bytes]:
    """Run the experiment in `bundle` on a Ray worker, and return the run directory's files by relative path."""
    with file_transfer.unpack_bundle(bundle) as root:
        input_directory, output_directory = root / staging.INPUTS, root / "runs" / run_name
        with chdir(input_directory):
            run_job(SweepJob(input_directory / EXPERIMENT_FILE, output_directory))
        files = {name: path.read_bytes() for name, path in file_transfer.list_files(output_directory, ".").items()}
        # The staged experiment file has paths that are valid only on this worker.
        return files | {EXPERIMENT_FILE: (input_directory / staging.ORIGINAL_FILE).read_bytes()}


def _collect_result(pending_jobs: dict[Any, SweepJob]) -> SweepJob:
    """Wait for any task, write its files or its failure, and remove and return its job."""
    (reference,), _ = ray.wait(list(pending_jobs))
    job = pending_jobs.pop(reference)
    try:
        files = ray.get(reference)
    except RayError as error:
        record_failure(job, file_transfer.describe_ray_error(error))
        return job
    # Write the summary last, because it marks the directory as complete.
    for name in sorted(files, key=lambda name: name == SUMMARY_FILE):
        (job.output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(job.output_directory / name, files[name])
    return job
