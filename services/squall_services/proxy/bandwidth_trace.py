"""Mahimahi bandwidth traces. Each line is a delivery opportunity: a millisecond at which 1,500 bytes can be sent."""

import bisect
import math
from array import array
from collections.abc import Sequence
from pathlib import Path

from squall_core.config.text_files import read_text
from squall_core.errors import BadSetting

PACKET_BYTES = 1500
_MAX_FILE_BYTES, _MAX_TIMESTAMP_DIGITS = 128 << 20, 15


def read_trace(path: Path) -> Sequence[int]:
    """Return the timestamps in milliseconds. Raise BadSetting if the file is not a valid trace."""
    timestamps, previous = array("q"), 0
    for line_number, line in enumerate(read_text(path, _MAX_FILE_BYTES).splitlines(), 1):
        if not (text := line.strip()):
            continue
        if not (text.isascii() and text.isdecimal() and len(text) <= _MAX_TIMESTAMP_DIGITS):
            raise BadSetting(
                "",
                f"{path}: line {line_number}: cannot parse {text[:40]!r}; expected one non-negative integer "
                f"(milliseconds) of at most {_MAX_TIMESTAMP_DIGITS} digits.",
            )
        if (timestamp := int(text)) < previous:
            raise BadSetting("", f"{path}: line {line_number}: {timestamp} comes after {previous}. Sort the lines.")
        timestamps.append(previous := timestamp)
    if not previous:
        raise BadSetting("", f"{path}: no timestamp is greater than 0. Add one: the last is the trace's period.")
    return timestamps


class TraceRateLimiter:
    """Replays a trace, with its last timestamp as the period. Capacity that no queued message uses is lost."""

    def __init__(self, timestamps: Sequence[int]) -> None:
        self._timestamps, self._consumed_bytes = timestamps, 0

    def __call__(self, now: float, free_at: float, size: int) -> float:
        """Return the departure time in seconds of a message of `size` bytes that is queued at `now`.

        `free_at` is not needed, because `_consumed_bytes` accounts for the messages ahead in the queue.
        """
        timestamps, period = self._timestamps, self._timestamps[-1]
        cycle, offset = divmod(math.floor(1000 * now + 1e-6), period)
        first_opportunity = cycle * len(timestamps) + bisect.bisect_right(timestamps, offset)
        self._consumed_bytes = max(self._consumed_bytes, first_opportunity * PACKET_BYTES) + max(size, 1)
        cycle, index = divmod((self._consumed_bytes - 1) // PACKET_BYTES, len(timestamps))
        return (cycle * period + timestamps[index]) / 1000
