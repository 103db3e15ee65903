"""Atomic file writes, and the error message for a failed write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from squall_core.errors import RunError

WRITE_ERROR_TEXT = "write failed"
"""Identifies a failure reason from `convert_write_errors`, including one that another process reported."""


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk, to a RunError that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{path}: {WRITE_ERROR_TEXT}: {error.strerror}. "
            "The last checkpoint is intact. Free disk space and continue with `squall resume`."
        ) from None


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Replace `path` so that it has either its old content or all of `content`, even if the process is killed."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with convert_write_errors(path):
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
