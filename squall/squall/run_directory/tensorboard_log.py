"""Export of a run's metrics to a TensorBoard event file."""

import time
from collections.abc import Iterable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from squall.run_directory.jsonl import Row
from squall.run_directory.metrics import extract_scalars


class TensorBoardLog:
    def __init__(self, path: Path, previous_rows: Iterable[Row], elapsed_seconds: float) -> None:
        """Rewrite the file from `previous_rows`, because TensorBoard stops at a record that a crash left incomplete.

        `elapsed_seconds` is the wall time that the run has already used.
        """
        self._path, self._started_at = path, time.time() - elapsed_seconds
        self._write_events("wb", [Event(wall_time=self._started_at, file_version="brain.Event:2")])
        self._write_events("ab", map(self._to_event, previous_rows))

    def append_row(self, row: Row) -> None:
        self._write_events("ab", [self._to_event(row)])

    def _to_event(self, row: Row) -> Event:
        values = [
            Summary.Value(tag=name.replace(".", "/", 1), simple_value=value)
            for name, value in extract_scalars(row).items()
            if name not in ("steps", "wall_seconds")
        ]
        return Event(wall_time=self._started_at + row["wall_seconds"], step=row["steps"], summary=Summary(value=values))

    def _write_events(self, mode: str, events: Iterable[Event]) -> None:
        with self._path.open(mode) as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
