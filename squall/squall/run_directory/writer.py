"""Writing of a run directory from the records of the monitor, the node that collects metrics and checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_json

from squall.config.yaml_io import to_yaml
from squall.planning.plan import Plan
from squall.planning.stored_settings import dump_settings
from squall.progress import RowCallback
from squall.run_directory import (
    CHECKPOINT_DIRECTORY,
    EXPERIMENT_FILE,
    LIVE_FILE,
    LOCK_FILE,
    LOG_FILES,
    METRICS_FILE,
    MODEL_FILE,
    REPORT_FILE,
    RUN_FILES,
    SHARED_METADATA_FILE,
    SUMMARY_FILE,
    TENSORBOARD_FILE,
)
from squall.run_directory.allocation import create_occupied_error
from squall.run_directory.atomic_io import WRITE_ERROR_TEXT, convert_write_errors, write_atomically
from squall.run_directory.checkpoint_store import CheckpointStore, build_monitor_checkpoint
from squall.run_directory.jsonl import Row, read_lines, truncate_corrupt_tail
from squall.run_directory.live_status import LiveStatusWriter
from squall.run_directory.results import EMPTY_SUMMARY, Result
from squall.run_directory.tensorboard_log import TensorBoardLog
from squall_core.errors import BadInput, RunError
from squall_core.node.checkpoints import FORMAT_VERSION, serialize_arrays
from squall_services.monitor.records import CheckpointRecord, LogLines, MetricsRecord, MonitorRecord

ReportRenderer = Callable[[Result], str]

_LOCK_TIMEOUT_SECONDS = 15
"""A monitor whose launcher was killed holds the lock for a few seconds while it shuts down."""
_to_strict_json = partial(to_json, inf_nan_mode="null")


class RunDirectoryWriter:
    """Stores the monitor's records.

    Logs are append-only. A resumed run repeats the work since its last checkpoint, and those rows are not logged again.
    """

    def __init__(self, path: Path, plan: Plan, *, is_resumed: bool = False, original_file: Path | None = None) -> None:
        """Create a writer without modifying the directory `path`.

        Args:
            is_resumed: Whether `path` may already contain this run.
            original_file: A file to store as experiment.yaml instead of the settings of `plan`. A plan that was staged
                for a container or a cluster has paths that are valid only there.
        """
        self.path, self._plan, self._is_claimed = path, plan, is_resumed
        self.experiment_text = original_file.read_text("utf-8") if original_file else to_yaml(dump_settings(plan))
        self.checkpoints = CheckpointStore(path / CHECKPOINT_DIRECTORY)
        self._live_status = LiveStatusWriter()
        self._lock = FileLock(path / LOCK_FILE, mode=0o666)
        self._started_at = time.monotonic()
        self._last_row: Row = {}
        # Rows below this step count, or up to this round of each log, were logged before the run was resumed.
        self._min_step_count, self._last_rounds = 0, dict.fromkeys(LOG_FILES, 0)

    def claim(self) -> None:
        """Create experiment.yaml exclusively, which reserves the directory and makes the run resumable."""
        if self._is_claimed and (self.path / EXPERIMENT_FILE).exists():
            return
        try:
            with (self.path / EXPERIMENT_FILE).open("x", encoding="utf-8") as file:
                file.write(self.experiment_text)
        except FileExistsError:
            raise create_occupied_error(self.path, EXPERIMENT_FILE) from None
        except OSError as error:
            (self.path / EXPERIMENT_FILE).unlink(missing_ok=True)
            raise BadInput(
                f"{self.path}: cannot write to this directory: {error.strerror}. Specify a different --out."
            ) from None
        self._is_claimed = True

    def release_if_unused(self) -> None:
        """Undo `claim` if the run never started, so that the corrected experiment can use the same directory."""
        if not (self.path / LOG_FILES["events"]).exists():
            self._remove_files(*set(RUN_FILES) - {CHECKPOINT_DIRECTORY, MODEL_FILE})

    def read_shared_metadata(self) -> bytes:
        """Return agreed.json, or b"" if it does not exist.

        It has the dataset schema that the nodes negotiated at the first start, which a resumed run must reuse.
        """
        return path.read_bytes() if (path := self.path / SHARED_METADATA_FILE).exists() else b""

    def store_shared_metadata(self, plan: Plan) -> None:
        """Write agreed.json from the negotiated `plan`, which replaces the writer's."""
        self._plan = plan
        if plan.shared_metadata:
            write_atomically(self.path / SHARED_METADATA_FILE, plan.shared_metadata)

    def read_resume_clock(self) -> float | None:
        """Return the run clock in seconds at which the monitor will resume, or None if there is no checkpoint."""
        # Corrupt files must remain, so that the monitor reports them.
        store = CheckpointStore(self.path / CHECKPOINT_DIRECTORY, quarantine_corrupt=False)
        return build_monitor_checkpoint(self._plan.topology.nodes, store.load_latest).clock_seconds if store else None

    @property
    def is_open(self) -> bool:
        return self._lock.is_locked

    def lock(self) -> None:
        """Acquire the directory's file lock. Raise BadInput if another process holds it beyond the timeout."""
        try:
            self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise BadInput(f"{self.path}: this run is still in progress in another process. Stop it first.") from None
        except OSError as error:
            raise BadInput(
                f"{self.path}: cannot write to this directory: {error.strerror}. Check its owner and permissions."
            ) from None

    def unlock(self) -> None:
        self._lock.release(force=True)

    def open(self) -> None:
        """Claim and lock the directory, remove any previous summary and report, and repair the logs for appending."""
        self.claim()
        self.lock()
        self.checkpoints = CheckpointStore(self.path / CHECKPOINT_DIRECTORY)
        with convert_write_errors(self.path):
            self._remove_files(SUMMARY_FILE, REPORT_FILE)
            (self.path / METRICS_FILE).touch()
            (self.path / CHECKPOINT_DIRECTORY).mkdir(exist_ok=True)
            self._last_rounds = {
                log: truncate_corrupt_tail(self.path / file_name).get("round", 0)
                for log, file_name in LOG_FILES.items()
            }
            self._last_row = truncate_corrupt_tail(self.path / METRICS_FILE)
        self._started_at -= self._last_row.get("wall_seconds", 0)
        self._min_step_count = self._last_row.get("steps", 0)
        with convert_write_errors(path := self.path / TENSORBOARD_FILE):
            self._tensorboard = TensorBoardLog(path, read_lines(self.path / METRICS_FILE), self._wall_seconds)

    def record(self, record: MonitorRecord, on_row: RowCallback) -> None:
        """Store one of the monitor's records, and pass a metrics row to `on_row`. Raise RunError if the write fails."""
        if isinstance(record, MetricsRecord):
            self._record_metrics(record)
            on_row(record.row)
        elif isinstance(record, LogLines):
            self._record_log_lines(record)
        elif isinstance(record, CheckpointRecord):
            self.checkpoints.save(record.node, record.data)
        else:
            if record.model:
                write_atomically(
                    self.path / MODEL_FILE, serialize_arrays(record.model, learner=self._plan.experiment.learner.kind)
                )
            self._write_summary(record.summary)

    def close(self, status: str, reason: str, render_report: ReportRenderer | None) -> Result:
        """Write the summary and the report if they are missing, release the lock, and return the result.

        `status` and `reason` are the caller's view of how the run ended. A summary that the monitor wrote takes
        precedence, except that "failed" overrides "interrupted". If a write fails, the result has status "failed".
        """
        outcome = {"status": status, "reason": reason}
        fallback_summary = EMPTY_SUMMARY | self._last_row | outcome | {"score_name": self._plan.task.score_name}
        try:
            if not (self.path / SUMMARY_FILE).exists():
                self._write_summary(fallback_summary)
            result = Result.open(self.path)
            if (result.status, status) == ("interrupted", "failed"):
                # The launcher stopped the run because a node could not start. The monitor saw only the interruption.
                self._write_summary(result.summary | outcome)
                self._remove_files(REPORT_FILE)
                result = Result.open(self.path)
            if render_report and not result.report.exists():
                write_atomically(result.report, render_report(result).encode())
            return result
        except RunError as error:
            # If a failed write also ended the run, report that first error.
            outcome = {"status": "failed", "reason": reason if WRITE_ERROR_TEXT in reason else str(error)}
            return Result(self.path, fallback_summary | outcome | {"wall_seconds": self._wall_seconds})
        finally:
            self.unlock()
            self._remove_files(LOCK_FILE, LIVE_FILE)

    def set_last_row(self, row: Row) -> None:
        """Keep a metrics row that the monitor's process wrote. `close` uses it if that process leaves no summary."""
        self._last_row = row

    def _record_metrics(self, record: MetricsRecord) -> None:
        if record.row["steps"] >= self._min_step_count:
            self._last_row, self._min_step_count = record.row, 0
            self._append_rows(METRICS_FILE, [row := {"wall_seconds": self._wall_seconds, **record.row}])
            with convert_write_errors(self.path / TENSORBOARD_FILE):
                self._tensorboard.append_row(row)
        if record.build_summary:
            with suppress(RunError):  # Only the live page needs this file.
                self._live_status.write_if_due(record.build_summary, partial(self._write_summary, file_name=LIVE_FILE))

    def _record_log_lines(self, record: LogLines) -> None:
        """Append the rows that are not logged yet. The event log also gets any pending corruption notices."""
        if rows := [row for row in record.lines if row.get("round", math.inf) > self._last_rounds[record.log]]:
            self._last_rounds[record.log] = rows[-1].get("round", 0)
        if record.log == "events":
            notices, self.checkpoints.corruption_notices = self.checkpoints.corruption_notices, []
            clock_seconds = record.lines[0]["clock_seconds"]
            rows += [{"clock_seconds": clock_seconds, "node": node, "event": message} for node, message in notices]
        self._append_rows(LOG_FILES[record.log], rows)

    def _append_rows(self, file_name: str, rows: list[Row]) -> None:
        with convert_write_errors(path := self.path / file_name), path.open("ab") as file:
            file.writelines(_to_strict_json({"format": FORMAT_VERSION, **row}) + b"\n" for row in rows)

    def _write_summary(self, summary: dict[str, Any], file_name: str = SUMMARY_FILE) -> None:
        document = {
            "format": FORMAT_VERSION,
            "name": self._plan.experiment.name,
            **summary,
            "wall_seconds": self._wall_seconds,
        }
        if document.get("reason"):  # It may contain a file name that is not valid UTF-8.
            document["reason"] = document["reason"].encode(errors="backslashreplace").decode()
        write_atomically(self.path / file_name, _to_strict_json(document, indent=1))

    def _remove_files(self, *file_names: str) -> None:
        for file_name in file_names:
            (self.path / file_name).unlink(missing_ok=True)

    @property
    def _wall_seconds(self) -> float:
        """The run's elapsed wall time, including the time before it was resumed."""
        return round(time.monotonic() - self._started_at, 3)
