"""On-disk storage of node checkpoints, with fallback to the previous checkpoint if the latest is corrupt."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from squall.run_directory.atomic_io import write_atomically
from squall_core.arrays import NamedArrays
from squall_core.errors import BadInput
from squall_core.node.checkpoints import Checkpoint, CorruptCheckpointError, UnsupportedFormatError, parse_checkpoint
from squall_core.node.names import MONITOR

logger = logging.getLogger("squall")

_MAX_CHECKPOINTS_PER_NODE = 2


class CheckpointStore:
    """A directory with each node's last two checkpoints, named NODE.SEQUENCE_NUMBER.safetensors."""

    def __init__(self, directory: Path, quarantine_corrupt: bool = True) -> None:
        """With `quarantine_corrupt`, a corrupt checkpoint is reported and renamed. Otherwise it is only skipped."""
        self._directory, self._should_quarantine = directory, quarantine_corrupt
        self._sequence_numbers: defaultdict[str, list[int]] = defaultdict(list)
        self.corruption_notices: list[tuple[str, str]] = []
        """(node, message) for each quarantined checkpoint."""
        for path in directory.glob("*.*.safetensors"):
            node, _, number = path.stem.rpartition(".")
            with suppress(ValueError):
                self._sequence_numbers[node] = sorted([*self._sequence_numbers[node], int(number)])

    def __bool__(self) -> bool:
        """Return whether any node has a checkpoint."""
        return any(self._sequence_numbers.values())

    def save(self, node: str, data: bytes | memoryview) -> None:
        numbers = self._sequence_numbers[node]
        write_atomically(self._get_path(node, number := max(numbers, default=0) + 1), data)
        numbers.append(number)
        while len(numbers) > _MAX_CHECKPOINTS_PER_NODE:
            self._get_path(node, numbers.pop(0)).unlink(missing_ok=True)

    def load_latest(self, node: str) -> bytes:
        """Return the latest valid checkpoint of `node`, or b"" if it has none.

        Corrupt files stop counting toward the retention limit, so that `save` cannot evict a valid one in their favor.
        """
        numbers = self._sequence_numbers[node]
        while numbers:
            path = self._get_path(node, numbers[-1])
            try:
                parse_checkpoint(data := path.read_bytes())
                return data
            except (UnsupportedFormatError, OSError) as error:
                reason = getattr(error, "strerror", None) or error
                raise BadInput(f"{path}: cannot read this checkpoint: {reason}.") from None
            except CorruptCheckpointError as error:
                numbers.pop()
                if self._should_quarantine:
                    fallback = self._get_path(node, numbers[-1]).name if numbers else "the start"
                    logger.warning("%s", message := f"{path.name} is corrupt ({error}). Resuming from {fallback}.")
                    self.corruption_notices.append((node, message))
                    with suppress(OSError):
                        path.replace(path.with_suffix(".damaged"))
        return b""

    def _get_path(self, node: str, sequence_number: int) -> Path:
        return self._directory / f"{node}.{sequence_number:06}.safetensors"


def parse_optional_checkpoint(data: bytes | memoryview) -> Checkpoint:
    """Parse `data`. If it is empty, return a checkpoint with no arrays at time 0."""
    return parse_checkpoint(data) if len(data) else Checkpoint(0.0, {})


def build_monitor_checkpoint(nodes: Sequence[str], load_latest: Callable[[str], bytes | memoryview]) -> Checkpoint:
    """Return the state from which the monitor, the node that collects metrics and checkpoints, resumes.

    It has the monitor's arrays, the status report in each other node's checkpoint, and the latest of all their clocks.
    """
    clock_seconds, arrays = 0.0, NamedArrays()
    for node in nodes:
        checkpoint = parse_optional_checkpoint(load_latest(node))
        clock_seconds = max(clock_seconds, checkpoint.clock_seconds)
        if checkpoint.arrays:
            arrays |= checkpoint.arrays if node == MONITOR else {f"report.{node}": checkpoint.arrays["report"]}
    return Checkpoint(clock_seconds, arrays)
