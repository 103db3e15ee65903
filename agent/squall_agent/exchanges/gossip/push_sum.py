"""Push-sum: distributed averaging on any strongly connected directed graph, without acknowledgments.

An agent holds a mass (x, y), with numerator x [D] and scalar weight y, and estimates the average as z = x / y. After
a local update, which adds its change to x, it keeps one part of the mass and pushes an equal part to each
out-neighbor. Pushing conserves the total mass, so all estimates converge to sum(x) / sum(y).
"""

from dataclasses import replace
from typing import Any

import numpy as np

from squall_agent.exchanges.gossip.base import Gossip, GossipSettings
from squall_agent.exchanges.gossip.failure_detector import FailureDetector
from squall_agent.exchanges.gossip.membership import Membership
from squall_core.arrays import Floats
from squall_core.interfaces.capabilities import HasConstantInput
from squall_core.interfaces.exchange import Seat
from squall_core.interfaces.learner import Shared, Update
from squall_core.node.base import Effect, Message
from squall_core.node.reporting import REACHABLE_METRIC
from squall_protos.wire_pb2 import Share

# After this fraction of the run, a sum that restarts from the inputs might not converge in time.
_MAX_RESTART_PROGRESS = 0.75
# A local change moves z by change / y. Without a floor, y would decay to 0 at an agent that receives nothing.
WEIGHT_FLOOR = 0.1
_ISOLATION_WEIGHT = 1.25 * WEIGHT_FLOOR


class RunningSumPushSum(Gossip):
    """Push-sum that tolerates loss: a message holds the sum of all pushes so far, so it also delivers any lost ones.

    With out-degree d, and all vectors [D + 1] with y last:

        send:           mass <- mass / (d + 1);  pushed <- pushed + mass;  send pushed
        receive S of j: mass <- mass + S - absorbed[j];  absorbed[j] <- S
    """

    def __init__(self, seat: Seat, settings: GossipSettings) -> None:
        super().__init__(seat, settings)
        self._reset_mass(seat.initial, self.receivers)

    def share(self) -> Floats:
        """Split the mass and return the running sum. Push less if y would fall below WEIGHT_FLOOR."""
        min_kept_fraction = WEIGHT_FLOOR / self.mass[-1]
        if min_kept_fraction <= self._mixing_weight:
            self.mass *= self._mixing_weight
            self.pushed += self.mass
        elif min_kept_fraction < 1 and self.receivers:
            self.pushed += (1 - min_kept_fraction) / len(self.receivers) * self.mass
            self.mass *= min_kept_fraction
        return self.pushed

    def absorb(self, sender: int, numbers: Floats) -> bool:
        if numbers[-1] < self.absorbed[sender][-1]:  # A valid running sum of weights never decreases.
            return False
        self.mass += numbers - self.absorbed[sender]
        self.absorbed[sender] = numbers
        return True

    def add(self, change: Floats) -> None:
        self.mass[:-1] += change

    def on_update(self, now: float, update: Update) -> list[Effect]:
        # Weight accumulates at a slow agent, where dividing by y would shrink its changes. The compensation uses the
        # current y, because in real time most of the weight arrives while the local update runs.
        if update.preserve_magnitude and update.change is not None and self.mass[-1] > 2:
            update = replace(update, change=(self.mass[-1] - 1) * update.change)
        return super().on_update(now, update)

    def values(self) -> Floats:
        return self.mass[:-1] / self.mass[-1]

    def build_training_input(self, now: float) -> Shared:
        weight = float(self.mass[-1])
        return Shared(
            self.values(), now, weight, is_isolated=weight < _ISOLATION_WEIGHT, relative_rate=self._relative_rate
        )

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"weight": float(self.mass[-1])}

    def _reset_mass(self, values: Floats, receivers: list[int]) -> None:
        """Start from x = `values` and y = 1, with all running sums at 0, and push only to `receivers`."""
        self.receivers = receivers
        self._mixing_weight = 1 / (len(receivers) + 1)
        self.mass = np.concatenate((values, [1.0]))
        self.pushed = np.zeros_like(self.mass)
        self.absorbed: dict[int, Floats] = dict.fromkeys(self._last_sequences, self.pushed.copy())
        self._last_sequences = dict.fromkeys(self._last_sequences, 0)

    def _get_initial_sequence(self, now: float) -> int:
        """Return 0 also after a restart, because the running sums restart too."""
        return 0

    def _receive_share(self, now: float, message: Message) -> bool:
        return len(message.payload) == self.mass.nbytes and Gossip._receive_share(self, now, message)


class FaultTolerantPushSum(RunningSumPushSum):
    """`form: loss-proof`: running-sum push-sum that also recovers from dead links and restarts.

    Mass that is pushed along a dead edge is lost. So each change of the membership view (see membership.py) starts
    an epoch, in which the agents reset their mass and use only working edges. Mass from other epochs is ignored.
    """

    def __init__(self, seat: Seat, settings: GossipSettings) -> None:
        super().__init__(seat, settings)
        self._membership = Membership(seat.agent, seat.graph, seat.graph.agents - len(seat.group))
        self._excluded_receivers: list[str] = []
        """The out-neighbors that get no mass in this epoch. They get heartbeats, so a repaired link is detected."""
        self._reachable_count, self._epoch_count, self.epoch = seat.graph.agents, 0, b""

    def on_start(self, now: float) -> list[Effect]:
        periods = {agent: self.settings.local_steps * self.seat.mean_intervals[agent] for agent in self._last_sequences}
        self._detector, self._update_started_at = FailureDetector(periods, now), now
        if self.seat.is_restarted:
            self._membership.restart(now)
            self._enter_epoch()
        return super().on_start(now)

    def on_timer(self, now: float, token: Any) -> list[Effect]:
        if now >= self._detector.next_check_at and (
            timed_out := self._detector.find_timed_out(now) - self._membership.suspected
        ):
            self._membership.set_suspected(now, self._membership.suspected | timed_out)
            self._enter_epoch()
        self._update_started_at = now
        return super().on_timer(now, token)

    def on_update(self, now: float, update: Update) -> list[Effect]:
        # In real time, an update can take far longer than the configured period. The duration of this agent's first
        # update is then the best estimate for its neighbors'.
        if not self._update_count:
            self._detector.raise_mean_interval(self.settings.local_steps * (now - self._update_started_at))
        return super().on_update(now, update)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {REACHABLE_METRIC: self._reachable_count, "epochs": self._epoch_count}

    def _receive_share(self, now: float, message: Message) -> bool:
        sender, sender_epoch, membership = self._sender_indices[message.sender], message.body.epoch, self._membership
        if sender_epoch != self.epoch and not membership.merge(sender_epoch):
            return False
        if sender in membership.suspected:
            self._detector.record_recovery(now, sender)
            membership.set_suspected(now, membership.suspected - {sender})
        self._detector.record_message(now, sender)
        if membership.serialized_view != self.epoch:
            self._enter_epoch()
        # Messages from another epoch and empty heartbeats are valid, but add no mass.
        return sender_epoch != self.epoch or not message.payload or super()._receive_share(now, message)

    def _enter_epoch(self) -> None:
        self._reachable_count, receivers = self._membership.compute_reachability()
        self._excluded_receivers = [name for agent, name in self._receiver_names.items() if agent not in receivers]
        self._reset_mass(self._select_restart_values(), receivers)
        self.epoch, self._epoch_count = self._membership.serialized_view, self._epoch_count + 1

    def _select_restart_values(self) -> Floats:
        """Return x for a new epoch: the current estimate, or a constant input, which recovers the exact average."""
        learner, deadline = self.seat.learner, _MAX_RESTART_PROGRESS * self.seat.expected_seconds
        if self._membership.epoch_started_at < deadline and isinstance(learner, HasConstantInput):
            return learner.constant_input
        return self.values()

    def _build_header(self) -> Share:
        return Share(sequence=self._sequence, epoch=self.epoch)

    def _send_share(self, header: Share, share: Any) -> list[Effect]:
        messages = super()._send_share(header, share)
        if self._excluded_receivers:
            messages += [Message(self._name, name, Share(epoch=self.epoch)) for name in self._excluded_receivers]
        return messages
