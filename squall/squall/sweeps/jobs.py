"""Execution of one run of a sweep, and code.json, which has the digests of the user's modules that the run imported."""

import json
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from squall.package_names import SQUALL_PACKAGES
from squall.planning.inputs import hash_file
from squall.planning.loader import ExperimentSource, load_plan
from squall.planning.plan import Plan
from squall.plugins.data_files import list_user_files
from squall.run_directory import CODE_FILE, EXPERIMENT_FILE, SUMMARY_FILE
from squall.run_directory.results import EMPTY_SUMMARY, write_document
from squall.runner import RunOptions, execute_plan, resume_run
from squall_core.errors import BadInput, format_error

_JOB_OPTIONS = RunOptions(cores=1, report=False)
"""A sweep runs its jobs in parallel, and writes one report for all of them."""


@dataclass(frozen=True)
class SweepJob:
    source: ExperimentSource
    output_directory: Path
    runtime: str = "sim"


JobExecutor = Callable[[Sequence[SweepJob]], Iterator[SweepJob]]
"""Runs the jobs, and yields each one when its output directory is complete on this machine, even if it failed."""


def run_job(job: SweepJob) -> None:
    """Run `job`, or resume it if its output directory has a partial run. Errors are recorded in summary.json."""
    started_at = time.time()
    try:
        plan = load_plan(job.source, check_data=False)
        _write_code_digests(job, plan, started_at)  # A killed run is resumed only if it has a code.json.
        if (job.output_directory / EXPERIMENT_FILE).exists():
            resume_run(job.output_directory, job.runtime, [], _JOB_OPTIONS)
        else:
            execute_plan(plan, job.runtime, job.output_directory, _JOB_OPTIONS)
        _write_code_digests(job, plan, started_at)  # The run may have imported more modules.
    except Exception as error:
        record_failure(job, str(error) if isinstance(error, BadInput) else format_error(error))


def record_failure(job: SweepJob, reason: str) -> None:
    """Write a summary with status "failed", unless the run wrote a summary itself."""
    if not (path := job.output_directory / SUMMARY_FILE).exists():
        write_document(path, {"name": job.output_directory.name, **EMPTY_SUMMARY, "status": "failed", "reason": reason})


def has_same_code(run_directory: Path, base_directory: Path) -> bool:
    """Return whether every file in the run's code.json is unchanged. Relative paths start at `base_directory`."""
    try:
        digests = json.loads((run_directory / CODE_FILE).read_bytes())["files"]
        return all(hash_file(base_directory / name) == digest for name, digest in digests.items())
    except (OSError, ValueError, KeyError):
        return False


def _write_code_digests(job: SweepJob, plan: Plan, started_at: float) -> None:
    """Write code.json, with relative paths for files inside the plan's base directory.

    A file that was modified after the Unix time `started_at` gets an empty digest, which never matches.
    """
    # The imports of node processes are not visible here, so every module that is sent to them counts.
    roots = plan.user_modules if job.runtime == "sim" else list_user_files(plan)
    paths = _find_imported_user_files() | {
        path for root in roots for path in (root, *root.rglob("*.py")) if path.suffix == ".py"
    }
    digests = {
        str(path.relative_to(plan.base_directory) if path.is_relative_to(plan.base_directory) else path): (
            "" if started_at <= path.stat().st_mtime <= time.time() else hash_file(path)
        )
        for path in sorted(paths)
        if path.is_absolute() and path.is_file()
    }
    write_document(job.output_directory / CODE_FILE, {"files": digests})


def _find_imported_user_files() -> set[Path]:
    """Return the files of the imported modules outside squall, the standard library and installed packages."""
    library_directories = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return {
        Path(file_name)
        for module_name, module in list(sys.modules.items())
        if isinstance(file_name := getattr(module, "__dict__", {}).get("__file__"), str)
        and module_name.partition(".")[0] not in {"__main__", *SQUALL_PACKAGES}
        and not file_name.startswith(library_directories)
        and "site-packages" not in file_name
    }
