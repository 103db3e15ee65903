"""Rate limiting for the status lines that a node logs while it waits for its peers."""

import time

_MIN_INTERVAL_SECONDS, _INTERVAL_FRACTION = 5.0, 1 / 24


class LogThrottle:
    """The interval between lines is a fraction of the total wait, so that a wait of days logs few lines."""

    def __init__(self) -> None:
        self._started_at = self._last_logged_at = time.monotonic()

    def should_log(self) -> bool:
        """Return whether a line is due, and if so start the next interval."""
        now = time.monotonic()
        if now - self._last_logged_at < max(_MIN_INTERVAL_SECONDS, _INTERVAL_FRACTION * (now - self._started_at)):
            return False
        self._last_logged_at = now
        return True
