"""Acknowledgments and retransmission to one peer, over a link that loses, duplicates and reorders messages.

A channel does no I/O. Its methods take the current time in seconds, and return the messages to send and the timers
to set. The owner passes the peer's packets to `receive`, and expired ChannelTimer tokens to `on_timer`.
"""

import math
from dataclasses import dataclass
from typing import Any

from squall_core.node.base import Effect, Message, SetTimer
from squall_protos.wire_pb2 import ReliablePacket

PING_AFTER_SECONDS = 3.0
# An acknowledgment is delayed for this long, so that it can be piggybacked on a data packet.
_ACK_DELAY_SECONDS = 0.02
_INITIAL_RTT_SECONDS = 0.08
_MIN_TIMEOUT_MARGIN_SECONDS, _MAX_RTT_JUMP_SECONDS = 0.03, 1.0
# Retransmitting a large payload is expensive, so the timeout allows for its transfer at this rate or less.
_MAX_ASSUMED_BYTES_PER_SECOND = 5e6
# Loss on a wireless link does not indicate congestion, so exponential backoff starts only after several attempts.
_ATTEMPTS_BEFORE_BACKOFF = 8
_BACKOFF_BASE, _MAX_BACKOFF_FACTOR = 1.5, 20
_DEAD_TIMEOUT_SECONDS, _MIN_LIVE_BYTES_PER_SECOND = 10.0, 1e5


@dataclass(slots=True)
class ChannelTimer:
    """The token of a timer that `channel` set for the time `at`."""

    channel: "ReliableChannel"
    at: float


class ReliableChannel:
    """Retransmits the latest packet until the peer acknowledges it.

    A new packet replaces an unacknowledged one, so memory is bounded. The peer accepts each packet at most once, and
    never after a newer one. A restarted peer sends `resend_request` to receive the latest packet again.
    """

    def __init__(self, name: str, peer: str, stream_id: int = 0, bytes_per_second: float = math.inf) -> None:
        """`stream_id` distinguishes channels between the same two nodes. `bytes_per_second` is the link's rate."""
        self._name, self._peer, self._stream_id = name, peer, stream_id
        self._bytes_per_second = min(bytes_per_second, _MAX_ASSUMED_BYTES_PER_SECOND)
        self._sent_sequence = self._received_sequence = self._acked_sequence = 0
        self._attempt_count = self.retry_count = 0
        self._latest_packet: tuple[dict[str, Any], bytes | memoryview] | None = None
        """The ReliablePacket fields and the payload to retransmit."""
        self._last_received_at = 0.0
        # Each is infinite while nothing is pending.
        self._unacked_since = self._resend_at = self._ack_at = self._timer_at = math.inf
        self._peer_clock_offset: float | None = None
        self._smoothed_rtt: float | None = None
        self._rtt_variation = _INITIAL_RTT_SECONDS / 2

    @property
    def is_idle(self) -> bool:
        """True if no packet awaits an acknowledgment."""
        return self._resend_at == math.inf

    def is_dead(self, now: float) -> bool:
        """Return whether packets or pings have gone unacknowledged for a timeout that grows with the payload size."""
        payload_bytes = len(self._latest_packet[1]) if self._latest_packet else 0
        return now - self._unacked_since > _DEAD_TIMEOUT_SECONDS + payload_bytes / _MIN_LIVE_BYTES_PER_SECOND

    def is_response(self, packet: ReliablePacket) -> bool:
        """Return whether the peer had received this channel's latest packet when it sent `packet`."""
        return packet.ack_sequence == self._sent_sequence

    def cancel_pending(self) -> None:
        """Discard the latest packet, and stop retransmitting it."""
        self._latest_packet, self._resend_at = None, math.inf

    def send(self, now: float, payload: bytes | memoryview = b"", **content: Any) -> list[Effect]:
        """Send a packet that replaces the previous one. `content` sets one field of `ReliablePacket.content`."""
        # Sequence numbers start at the time in microseconds, so that they keep increasing across a restart.
        self._sent_sequence = (self._sent_sequence or int(1e6 * now)) + 1
        self._latest_packet, self._attempt_count = ({"sequence": self._sent_sequence, **content}, payload), 0
        return self._transmit(now)

    def receive(self, now: float, packet: ReliablePacket) -> tuple[bool, list[Effect]]:
        """Process the peer's `packet`. Return whether it has new content for the caller to handle, and the effects."""
        self._last_received_at, self._peer_clock_offset = now, packet.sent_at - now
        # A valid round-trip time lies in [0, now], up to rounding.
        if packet.HasField("echo_timestamp") and 0 <= now - packet.echo_timestamp + 1e-9 <= now + 1e-6:
            self._update_rtt(now - packet.echo_timestamp)
        if packet.ack_sequence > self._acked_sequence:
            self._acked_sequence, self._unacked_since = packet.ack_sequence, math.inf
        if self.is_response(packet):
            self._resend_at = self._unacked_since = math.inf
        if packet.sequence or packet.ping:
            self._ack_at = min(self._ack_at, now + _ACK_DELAY_SECONDS)
        is_new = packet.sequence > self._received_sequence
        self._received_sequence = max(packet.sequence, self._received_sequence)
        if is_new and packet.resend_request and self._latest_packet and not self.is_response(packet):
            self._attempt_count = 0
            return False, self._transmit(now)
        return is_new and not packet.resend_request, self._schedule_timer()

    def ping(self, now: float) -> list[Effect]:
        """Ping the peer if the channel is idle and has received nothing for PING_AFTER_SECONDS.

        The acknowledgment distinguishes a peer that is busy with a long job from a dead link.
        """
        if not self.is_idle or now - self._last_received_at < PING_AFTER_SECONDS:
            return []
        self._unacked_since = min(self._unacked_since, now)
        return [self._build_message(now, {"ping": True}, b"")]

    def acknowledge(self, now: float) -> Message:
        """Return a message that acknowledges the received packets immediately."""
        return self._build_message(now, {}, b"")

    def on_timer(self, now: float, timer: ChannelTimer) -> list[Effect]:
        """Send the retransmission or acknowledgment that is due, unless `timer` is stale."""
        if timer.at != self._timer_at:
            return []
        self._timer_at, fired_at = math.inf, max(now, timer.at)
        if self._resend_at <= fired_at:
            self.retry_count += 1
            return self._transmit(now)
        return [self.acknowledge(now), *self._schedule_timer()] if self._ack_at <= fired_at else self._schedule_timer()

    def _transmit(self, now: float) -> list[Effect]:
        """Send the latest packet, and schedule its retransmission."""
        assert self._latest_packet is not None
        (fields, payload), self._unacked_since = self._latest_packet, min(self._unacked_since, now)
        rtt = _INITIAL_RTT_SECONDS if self._smoothed_rtt is None else self._smoothed_rtt
        margin = max(4 * self._rtt_variation, _MIN_TIMEOUT_MARGIN_SECONDS)
        timeout = rtt + margin + _ACK_DELAY_SECONDS + len(payload) / self._bytes_per_second
        self._attempt_count = min(self._attempt_count + 1, 100)  # The cap keeps the power below from overflowing.
        backoff_factor = _BACKOFF_BASE ** max(0, self._attempt_count - _ATTEMPTS_BEFORE_BACKOFF)
        self._resend_at = now + timeout * min(backoff_factor, _MAX_BACKOFF_FACTOR)
        return [self._build_message(now, fields, payload), *self._schedule_timer()]

    def _build_message(self, now: float, fields: dict[str, Any], payload: bytes | memoryview) -> Message:
        """Return a message with `fields`. It carries an acknowledgment, so the delayed one is canceled."""
        self._ack_at = math.inf
        echo = None if self._peer_clock_offset is None else now + self._peer_clock_offset
        packet = ReliablePacket(
            ack_sequence=self._received_sequence, sent_at=now, echo_timestamp=echo, stream_id=self._stream_id, **fields
        )
        return Message(self._name, self._peer, packet, payload)

    def _update_rtt(self, sample_seconds: float) -> None:
        """Update the smoothed round-trip time and its variation, as TCP does (RFC 6298)."""
        if self._smoothed_rtt is None:
            self._smoothed_rtt, self._rtt_variation = sample_seconds, sample_seconds / 2
        else:
            # Clip outliers, such as the one late response of a machine that was suspended.
            sample_seconds = min(sample_seconds, _MAX_RTT_JUMP_SECONDS + 4 * self._smoothed_rtt)
            self._rtt_variation += (abs(sample_seconds - self._smoothed_rtt) - self._rtt_variation) / 4
            self._smoothed_rtt += (sample_seconds - self._smoothed_rtt) / 8

    def _schedule_timer(self) -> list[Effect]:
        """Set a timer for the next retransmission or acknowledgment, unless the current timer fires by then."""
        due_at = min(self._resend_at, self._ack_at)
        if due_at >= self._timer_at:
            return []
        self._timer_at = due_at
        return [SetTimer(due_at, ChannelTimer(self, due_at))]
