"""A failure detector with an adaptive timeout for each in-neighbor. Every gossip message counts as a heartbeat."""

from dataclasses import dataclass

_MIN_TIMEOUT_SECONDS = 2.0
# The timeout in mean inter-arrival times. At 70% loss, a gap that long occurs by chance about once in 10^8 messages.
_TIMEOUT_INTERVALS = 15
# The mean inter-arrival time is an exponential moving average, which starts at a multiple of the sender's period.
_INITIAL_INTERVAL_FACTOR, _SMOOTHING_FACTOR = 3.0, 0.05
_TIMEOUT_BACKOFF = 1.25


@dataclass(slots=True)
class _PeerLiveness:
    last_received_at: float
    mean_interval_seconds: float
    min_timeout_seconds: float = _MIN_TIMEOUT_SECONDS

    @property
    def timeout_seconds(self) -> float:
        return max(self.min_timeout_seconds, _TIMEOUT_INTERVALS * self.mean_interval_seconds)


class FailureDetector:
    """Tracks each sender's mean inter-arrival time, and reports the senders whose next message is overdue."""

    def __init__(self, periods: dict[int, float], now: float) -> None:
        """`periods` maps each sender to its configured time between messages, in seconds."""
        self._peers = {
            sender: _PeerLiveness(now, _INITIAL_INTERVAL_FACTOR * period) for sender, period in periods.items()
        }
        self.next_check_at = now
        """The time from which `find_timed_out` should be called again."""

    def record_message(self, now: float, sender: int) -> None:
        peer = self._peers[sender]
        peer.mean_interval_seconds += _SMOOTHING_FACTOR * (now - peer.last_received_at - peer.mean_interval_seconds)
        peer.last_received_at = now

    def raise_mean_interval(self, seconds: float) -> None:
        """Raise every sender's mean inter-arrival time to at least `seconds`."""
        for peer in self._peers.values():
            peer.mean_interval_seconds = max(peer.mean_interval_seconds, seconds)

    def record_recovery(self, now: float, sender: int) -> None:
        """Lengthen the timeout of a suspected `sender` that is alive, since the suspicion may have been false."""
        peer = self._peers[sender]
        peer.min_timeout_seconds, peer.last_received_at = _TIMEOUT_BACKOFF * peer.timeout_seconds, now

    def find_timed_out(self, now: float) -> set[int]:
        """Return the senders that had timed out at `next_check_at`, and schedule the next check.

        Comparing with `now` would cause false suspicions after this agent was paused with messages still queued.
        """
        due_at, self.next_check_at = self.next_check_at, now + _MIN_TIMEOUT_SECONDS / 8
        return {sender for sender, peer in self._peers.items() if due_at - peer.last_received_at > peer.timeout_seconds}
