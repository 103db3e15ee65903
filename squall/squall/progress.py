"""Progress display on stderr: a progress bar on a terminal, and occasional text lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

RowCallback = Callable[[dict[str, Any]], None]
"""Takes one row of metrics.jsonl."""
ProgressCallback = Callable[[float, str], None]
"""Takes the completed fraction in [0, 1] and a short description."""
_MIN_LINE_INTERVAL_SECONDS, _MAX_LINE_INTERVAL_SECONDS = 2.0, 60.0


@contextmanager
def report_run_progress(enabled: bool) -> Iterator[RowCallback]:
    """Yield a callback that displays a run's progress from each row of its metrics."""
    with report_progress(enabled) as update:
        yield lambda row: update(row["done"], _describe_row(row))


@contextmanager
def report_progress(enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that updates the display. It does nothing unless `enabled`."""
    if not enabled:
        yield lambda fraction, description: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

        columns = BarColumn(), TaskProgressColumn(), "{task.description}", TimeRemainingColumn(), "left"
        with Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=3600) as bar:
            task = bar.add_task("starting", total=1)
            yield lambda fraction, description: bar.update(task, completed=fraction, description=description)
    else:
        yield _LineProgressPrinter()


class _LineProgressPrinter:
    """Prints progress as lines for a log. The interval between lines is a tenth of the elapsed time, within bounds."""

    def __init__(self) -> None:
        self._started_at: float | None = None
        self._next_line_at = 0.0

    def __call__(self, fraction: float, description: str) -> None:
        now = time.monotonic()
        if self._started_at is None:
            self._started_at, self._next_line_at = now, now + _MIN_LINE_INTERVAL_SECONDS / 2
        if now >= self._next_line_at:
            elapsed = now - self._started_at
            self._next_line_at = now + max(_MIN_LINE_INTERVAL_SECONDS, min(elapsed / 10, _MAX_LINE_INTERVAL_SECONDS))
            eta = f", {timedelta(seconds=round(elapsed * (1 - fraction) / fraction))} left" if fraction else ""
            print(f"{fraction:4.0%} {description}{eta}", file=sys.stderr, flush=True)


def _describe_row(row: dict[str, Any]) -> str:
    score = "" if row["score"] is None else f", score {row['score']:.4g}"
    return f"{row['steps']:,} steps{score}"
