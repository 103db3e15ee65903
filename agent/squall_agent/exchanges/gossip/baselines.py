"""Two baselines: push-sum as published by Lin et al. (2019), and the synchronous consensus that they compare with.

Neither recovers from a crash. The notation is that of push_sum.py: the mass is (x, y), and the estimate is z = x / y.
"""

from typing import Any

import numpy as np

from squall_agent.exchanges.gossip.base import GossipSettings
from squall_agent.exchanges.gossip.push_sum import RunningSumPushSum
from squall_core.arrays import Floats
from squall_core.interfaces.exchange import Seat
from squall_core.node.base import Effect, Finish, SetTimer
from squall_core.node.names import format_agent_name
from squall_protos.wire_pb2 import FAILED, Share

_ROUND_TIMEOUT_SECONDS = 300.0


class ReferencePushSum(RunningSumPushSum):
    """Equations 6 to 8 of Lin et al.: with out-degree d, keep mass / (d + 1) and send the same to each out-neighbor.

    A message carries a single push instead of a running sum, so a lost message loses its mass permanently.
    """

    def values(self) -> Floats:
        with np.errstate(all="ignore"):  # Under message loss, y underflows to 0.
            return super().values()

    def share(self) -> Floats:
        self.mass *= self._mixing_weight
        return self.mass

    def _deliver(self, sender: int, sequence: int, numbers: Floats) -> bool:
        self.mass += numbers
        return True


class SynchronousConsensus(RunningSumPushSum):
    """The consensus step of Zhang et al. (2018): z <- W z in lockstep rounds on an undirected graph.

    Every edge has the weight 1 / (maximum degree + 1), so W is doubly stochastic and y is 1 in every round. The
    sequence number is the round. An agent waits for all its neighbors' messages of a round, and retransmits meanwhile.
    """

    def __init__(self, seat: Seat, settings: GossipSettings) -> None:
        super().__init__(seat, settings)
        self._mixing_weight = 1 / (max(map(len, seat.graph.out_neighbours)) + 1)
        self._buffered_shares: dict[tuple[int, int], Floats] = {}
        """By (sender, sequence): received running sums, which are absorbed once this agent has sent that round."""
        self._wait_started_at: float | None = None
        self._recent_rounds: list[list[Effect]] = []
        """The messages sent in the last two rounds. A neighbor is at most one round behind, so it needs no others."""

    def on_timer(self, now: float, token: Any) -> list[Effect]:
        for sender in self.absorbed:
            if (running_sum := self._buffered_shares.pop((sender, self._sequence), None)) is not None:
                super()._deliver(sender, self._sequence, running_sum)
        if all(sequence == self._sequence for sequence in self._last_sequences.values()):
            self._wait_started_at = None
            return super().on_timer(now, token)
        self._wait_started_at = now if self._wait_started_at is None else self._wait_started_at
        if (wait_seconds := now - self._wait_started_at) > _ROUND_TIMEOUT_SECONDS:
            straggler = format_agent_name(min(self._last_sequences, key=self._last_sequences.__getitem__))
            self.pending_finish = Finish(
                FAILED, f"timed out after {_ROUND_TIMEOUT_SECONDS:g} s waiting for a gossip message from {straggler}"
            )
        retransmissions = [message for messages in self._recent_rounds for message in messages]
        return [*retransmissions, SetTimer(now + max(self.seat.next_gap(), wait_seconds / 20))]

    def share(self) -> Floats:
        self.pushed += self._mixing_weight * self.mass
        self.mass *= 1 - self._mixing_weight * len(self.receivers)
        return self.pushed

    def _deliver(self, sender: int, sequence: int, numbers: Floats) -> bool:
        if self._last_sequences[sender] < sequence <= self._sequence + 1:
            self._buffered_shares[sender, sequence] = numbers
        return True

    def _send_share(self, header: Share, share: Any) -> list[Effect]:
        self._recent_rounds = [*self._recent_rounds[-1:], super()._send_share(header, share)]
        return self._recent_rounds[-1]
