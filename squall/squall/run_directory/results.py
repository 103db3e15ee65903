"""`squall.Result`: read access to the summary and logs of a run that has ended."""

import json
import shlex
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from squall.run_directory import LOG_FILES, METRICS_FILE, REPORT_FILE, SUMMARY_FILE
from squall.run_directory.atomic_io import write_atomically
from squall.run_directory.jsonl import read_lines
from squall.run_directory.summary_text import format_summary_lines
from squall_core.errors import BadInput
from squall_core.node.checkpoints import FORMAT_VERSION

EMPTY_SUMMARY = {
    "steps": 0,
    "clock_seconds": 0.0,
    "wall_seconds": 0.0,
    "score": None,
    "score_name": "score",
    "messages": dict.fromkeys(("sent", "delivered", "dropped", "bytes"), 0),
}
"""The summary's values for a run that ended before it recorded any metrics."""


def read_document(path: Path) -> dict[str, Any]:
    """Read a JSON file that has a `format` version. Raise BadInput if it is unreadable or from a newer release."""
    try:
        document = json.loads(path.read_bytes())
        version = int(document["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"{path}: cannot read this file ({error}). Specify the directory of a run that has ended."
        ) from None
    if version > FORMAT_VERSION:
        raise BadInput(f"{path}: format {version} is newer than the supported format {FORMAT_VERSION}. Upgrade squall.")
    return document


def write_document(path: Path, document: dict[str, Any]) -> None:
    """Atomically write `document` as JSON with a `format` version, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps({"format": FORMAT_VERSION, **document}, indent=1).encode())


@dataclass(frozen=True)
class Result:
    """The outcome of a run. The methods that return logs read them from disk on each call."""

    folder: Path
    """The run directory."""
    summary: dict[str, Any] = field(repr=False)
    """The content of summary.json."""

    @classmethod
    def open(cls, run_directory: str | PathLike[str]) -> "Result":
        """Read the result in `run_directory`. Raise BadInput if it has no valid summary.json."""
        return cls(Path(run_directory), read_document(Path(run_directory) / SUMMARY_FILE))

    @property
    def status(self) -> str:
        """`finished`, `interrupted` or `failed`."""
        return self.summary["status"]

    @property
    def score(self) -> float | None:
        """The final score in the task's units, or None if there is no finite score."""
        return self.summary["score"]

    @property
    def steps(self) -> int:
        return self.summary["steps"]

    @property
    def report(self) -> Path:
        """The path of report.html. The runs of a sweep do not write this file."""
        return self.folder / REPORT_FILE

    def metrics(self) -> list[dict[str, Any]]:
        """Return the rows of metrics.jsonl: steps, score, message counts and each node's metrics over time."""
        return read_lines(self.folder / METRICS_FILE)

    def rounds(self) -> list[dict[str, Any]]:
        """Return one row for each aggregation round of the parameter server."""
        return read_lines(self.folder / LOG_FILES["rounds"])

    def air(self) -> list[dict[str, Any]]:
        """Return one row for each transmission slot of an over-the-air (analog) uplink."""
        return read_lines(self.folder / LOG_FILES["air"])

    def similarity(self) -> list[dict[str, Any]]:
        """Return one row for each time that the server measured the similarity of the agents' gradients."""
        return read_lines(self.folder / LOG_FILES["similarity"])

    def events(self) -> list[dict[str, Any]]:
        """Return one row for each start, lost or recovered node, network partition and corrupt checkpoint."""
        return read_lines(self.folder / LOG_FILES["events"])

    def __str__(self) -> str:
        lines = format_summary_lines(self.summary)
        if self.status != "finished":
            lines.append(f"Continue with: squall resume {shlex.quote(str(self.folder))}")
        if self.report.exists():
            lines.append(f"Report: {self.report}")
        return "\n".join(lines)


def is_finished_run(run_directory: Path) -> bool:
    return (run_directory / SUMMARY_FILE).exists() and Result.open(run_directory).status == "finished"


class RunFailed(Exception):
    """The run failed after it had started. `result` has what it recorded until then."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.summary["reason"])
        self.result = result
