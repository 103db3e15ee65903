"""Early detection of a mistyped `--metric`.

The recorded metrics are known only after a run, and differ by condition (an experiment at one grid point).
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from squall.config.dotted_keys import flatten_mapping
from squall.run_directory.metrics import extract_scalars, require_recorded
from squall.run_directory.results import Result
from squall.sweeps.jobs import JobExecutor, SweepJob
from squall_core.errors import BadInput

logger = logging.getLogger("squall")


def run_with_metric_validation(
    execute_jobs: JobExecutor, jobs: list[SweepJob], metrics: Sequence[str], sample_directories: list[Path]
) -> Iterator[SweepJob]:
    """Run the jobs in `sample_directories` (one for each condition), validate `metrics`, then run the other jobs.

    No job is in progress during the validation, so its BadInput does not interrupt a run.
    """
    samples = set(sample_directories)
    for index, job in enumerate(execute_jobs([job for job in jobs if job.output_directory in samples])):
        if index == 0 and len(sample_directories) > 1:
            try:
                _validate_metrics(metrics, [job.output_directory])
            except BadInput as error:  # Another condition may still record the metric.
                logger.warning("Warning, after the first run: %s", error)
        yield job
    _validate_metrics(metrics, sample_directories)
    yield from execute_jobs([job for job in jobs if job.output_directory not in samples])


def _validate_metrics(metrics: Sequence[str], run_directories: list[Path]) -> None:
    """Raise BadInput if all runs finished and one of `metrics` is in none of their summaries."""
    summaries = [Result.open(directory).summary for directory in run_directories]
    # A metric that is missing after a failure, or null after an overflow, may have a value with another seed.
    if all(summary["status"] == "finished" for summary in summaries):
        null_names = {name for summary in summaries for name, value in flatten_mapping(summary) if value is None}
        require_recorded(metrics, null_names.union(*map(extract_scalars, summaries)))
