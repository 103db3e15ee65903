"""Selection of the output directory for a new run, so that no other run's files are overwritten."""

import itertools
import os
import re
import time
from pathlib import Path

from squall.run_directory import RUN_FILES
from squall_core.errors import BadInput


def reserve_directory(output_directory: Path | None, name: str, parent: Path = Path("runs")) -> Path:
    """Create and return `output_directory`, or if it is None, a new directory `parent`/`name`-TIMESTAMP.

    Raises:
        BadInput: if the directory is not writable or already contains a run.
    """
    try:
        if output_directory is None:
            return _create_timestamped_directory(parent, name)
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"{error.filename}: cannot create this directory: {error.strerror}. Specify a different --out."
        ) from None
    for file_name in RUN_FILES:
        if os.path.lexists(path := output_directory / file_name) and (not path.is_dir() or any(path.iterdir())):
            raise create_occupied_error(output_directory, file_name)
    if not os.access(output_directory, os.W_OK):
        raise BadInput(f"{output_directory}: this directory is not writable. Specify a different --out.")
    return output_directory


def to_slug(name: str) -> str:
    """Reduce `name` to at most 60 characters that are safe in a file name."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:60] or "run"


def create_occupied_error(directory: Path, file_name: str) -> BadInput:
    return BadInput(
        f"{directory}: this directory already contains a run ({file_name}). Specify a different --out, or omit it."
    )


def _create_timestamped_directory(parent: Path, name: str) -> Path:
    """Add a numeric suffix if the name exists. `mkdir` is atomic, so concurrent runs get distinct directories."""
    stem = f"{to_slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        try:
            (directory := parent / (stem if attempt == 1 else f"{stem}-{attempt}")).mkdir()
            break
        except FileExistsError:
            continue
    return directory
