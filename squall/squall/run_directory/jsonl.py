"""Reading and repair of JSON Lines logs, whose last lines a crash may leave incomplete or corrupt."""

import json
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""One parsed line."""
_MAX_CORRUPT_LINES = 100


def read_lines(path: Path) -> list[Row]:
    """Parse all newline-terminated lines of `path`. A missing file has none."""
    return JsonlTailReader(path, 0).read_new_lines()


def truncate_corrupt_tail(path: Path) -> Row:
    """Truncate `path` after its last valid line, and return that line, or {} if there is none."""
    end_offset, last_row = _find_last_valid_line(path)
    with suppress(FileNotFoundError), path.open("r+b") as file:
        file.truncate(end_offset)
    return last_row


class JsonlTailReader:
    """Follows a log that another process appends to, like `tail -f`."""

    def __init__(self, path: Path, offset: int | None = None) -> None:
        """Start at byte `offset`. By default, start where the writer will append after `truncate_corrupt_tail`."""
        self._path, self._offset = path, _find_last_valid_line(path)[0] if offset is None else offset

    def read_new_lines(self) -> list[Row]:
        """Parse the lines that were completed since the previous call."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            # Use one read: if the writer completed a line between two reads, its remainder would look like a line.
            lines = [line for line in file.read().splitlines(keepends=True) if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return list(map(json.loads, lines))


def _find_last_valid_line(path: Path) -> tuple[int, Row]:
    """Return the byte offset at which the last valid line ends, and its parsed content."""
    if not path.exists():
        return 0, {}
    with path.open("rb") as file:
        last_lines, end_offset = deque(file, maxlen=_MAX_CORRUPT_LINES), file.tell()
    for line in reversed(last_lines):
        with suppress(ValueError):
            if line.endswith(b"\n"):
                return end_offset, json.loads(line)
        end_offset -= len(line)
    return end_offset, {}
