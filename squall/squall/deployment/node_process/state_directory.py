"""The local state with which a node of an experiment with `hosts` resumes after a reboot."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from squall.run_directory.atomic_io import write_atomically
from squall.run_directory.checkpoint_store import CheckpointStore
from squall_core.errors import BadInput
from squall_core.node.checkpoints import FORMAT_VERSION, parse_checkpoint
from squall_runtime.rpc.handshake import RecoveredState

_METADATA_FILE, _CHECKPOINT_DIRECTORY, _LOCK_FILE = "run.json", "own-checkpoints", ".lock"
_MIN_DOWNTIME_SECONDS = 1.0
"""Added to the recovered clock, so that sequence numbers derived from it exceed those of the previous start."""


class StateDirectory:
    """The directory `parent`/NODE, with one run's metadata and the node's last two checkpoints.

    It implements NodeStateStore, and is locked for the lifetime of the process. `metadata` mirrors run.json:

        run         The run ID.
        experiment  The experiment's YAML, as fetched from the monitor.
        began       The run's clock in seconds at this node's last start.
        agreed      The shared metadata (agreed.json).
        addresses   The last known address of each peer.
        folder      On the monitor: the run directory.
        settings    On the monitor: the fingerprint of the settings.
    """

    def __init__(self, parent: Path, node: str) -> None:
        self._path, self._node = parent / node, node
        self._lock = FileLock(self._path / _LOCK_FILE)
        self.metadata: dict[str, Any] = {}
        try:
            (self._path / _CHECKPOINT_DIRECTORY).mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise BadInput(f"{self._path}: locked by a running {node} process. Stop it first.") from None
        except OSError as error:
            raise BadInput(f"{self._path}: cannot write: {error.strerror}. Pass another --state.") from None
        with suppress(FileNotFoundError, ValueError):  # Without metadata, the node uses the monitor's checkpoint.
            self.metadata = json.loads((self._path / _METADATA_FILE).read_bytes())
        self._checkpoints = CheckpointStore(self._path / _CHECKPOINT_DIRECTORY)

    def enter_run(self, run_id: str, **metadata: Any) -> None:
        """Record `run_id` and `metadata`, discarding the state of any other run."""
        if run_id != self.metadata.get("run"):
            self.clear()
        self._update_metadata(run=run_id, **metadata)

    def clear(self, **metadata: Any) -> None:
        """Delete the checkpoints, and replace all metadata with `metadata`."""
        self.metadata = {}
        self._update_metadata(**metadata)
        shutil.rmtree(self._path / _CHECKPOINT_DIRECTORY)
        (self._path / _CHECKPOINT_DIRECTORY).mkdir()
        self._checkpoints = CheckpointStore(self._path / _CHECKPOINT_DIRECTORY)

    @property
    def addresses(self) -> Mapping[str, str]:
        return self.metadata.get("addresses", {})

    @property
    def has_saved_state(self) -> bool:
        return "began" in self.metadata and bool(self._checkpoints)

    def recover_state(self) -> RecoveredState | None:
        if not (self.has_saved_state and (checkpoint := self._checkpoints.load_latest(self._node))):
            return None
        clock_seconds = max(parse_checkpoint(checkpoint).clock_seconds, self.metadata["began"]) + _MIN_DOWNTIME_SECONDS
        return RecoveredState(checkpoint, self.metadata["agreed"].encode(), clock_seconds)

    def record_start(self, clock_seconds: float, shared_metadata: bytes) -> None:
        self._update_metadata(began=clock_seconds, agreed=shared_metadata.decode())

    def record_addresses(self, addresses: Mapping[str, str]) -> None:
        if (merged := {**self.addresses, **addresses}) != self.addresses:
            self._update_metadata(addresses=merged)

    def save_checkpoint(self, checkpoint: bytes | memoryview) -> None:
        self._checkpoints.save(self._node, checkpoint)

    def _update_metadata(self, **entries: Any) -> None:
        self.metadata |= {"format": FORMAT_VERSION, **entries}
        write_atomically(self._path / _METADATA_FILE, json.dumps(self.metadata).encode())
