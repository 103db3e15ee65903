"""Transfers the user's files and pip requirements to Ray workers, which need no shared file system."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RuntimeEnvSetupError

from squall.planning.plan import Plan

FileBundle = dict[str, list[Any]]
"""The ObjectRefs of each file's chunks, by relative path. A machine fetches only the bundles that it unpacks."""

_CHUNK_BYTES = 16 << 20
# Ray stops a worker and its children with SIGKILL, so a grandchild deletes the directory once its stdin closes.
_CLEANUP_SCRIPT = "import os, shutil, sys\nif not os.fork(): sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"


class FileUploader:
    """Puts files in Ray's object store, once each however many bundles contain them."""

    def __init__(self) -> None:
        self._chunk_refs: dict[Path | bytes, list[Any]] = {}

    def upload(self, files: Mapping[str, Path | bytes]) -> FileBundle:
        """Upload `files`, which maps each relative path to a source path or to the content."""
        for source in files.values():
            if source not in self._chunk_refs:
                self._chunk_refs[source] = list(map(ray.put, _iterate_chunks(source)))
        return {name: self._chunk_refs[source] for name, source in files.items()}


@contextmanager
def unpack_bundle(bundle: FileBundle) -> Iterator[Path]:
    """Yield a private temporary directory with the files of `bundle`. It is deleted even if the process is killed."""
    root = Path(tempfile.mkdtemp(prefix="squall-"))
    cleanup_command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, str(root)]
    with subprocess.Popen(cleanup_command, stdin=subprocess.PIPE, start_new_session=True):
        for name, chunk_refs in bundle.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            with (root / name).open("wb") as file:
                file.writelines(map(ray.get, chunk_refs))
        yield root


def list_files(root: Path, *subdirectories: str) -> dict[str, Path]:
    """Return the files below `subdirectories` of `root`, by their path relative to `root`."""
    paths = (path for name in subdirectories for path in (root / name).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path for path in paths}


def build_runtime_env(plan: Plan) -> dict[str, Any]:
    """Return the `runtime_env` with which Ray installs `requirements`, once per machine, in a cloned virtualenv."""
    return {"pip": list(plan.experiment.requirements)} if plan.experiment.requirements else {}


def describe_ray_error(error: Exception) -> str:
    """Extract the cause of a failed task or actor from Ray's nested tracebacks."""
    if isinstance(error, RuntimeEnvSetupError) and (pip_errors := re.findall("ERROR: (.*)", str(error))):
        return f"requirements: pip failed on a Ray worker: {pip_errors[-1].rstrip('.')}. Check that they install there."
    if import_errors := re.findall("ModuleNotFoundError: (.*)", str(error)):
        return f"a Ray worker cannot import squall: {import_errors[-1]}. Install 'squall[ray]' on every machine."
    return f"Ray reported an error: {error}"


def _iterate_chunks(source: Path | bytes) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source
        return
    with source.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
