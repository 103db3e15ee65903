"""The fault fuzzer on fixed seeds, and on injected bugs that it must detect."""

import re

import pytest

import fault_fuzzer
from squall_agent.exchanges.gossip.failure_detector import FailureDetector
from squall_agent.exchanges.gossip.membership import Membership
from squall_agent.exchanges.gossip.push_sum import RunningSumPushSum
from squall_core.node.reliable_channel import ReliableChannel

SEEDS = range(30)


@pytest.mark.parametrize("seed", SEEDS)
def test_invariants_hold_and_the_run_converges(seed):
    fault_fuzzer.run_seed(seed)


def absorb_twice_after_loss(self, sender, sequence, running_sum):
    if sequence > self._last_sequences[sender]:
        follows_loss = sequence > self._last_sequences[sender] + 1
        self.mass += (running_sum - self.absorbed[sender]) * (1 + follows_loss)
        self.absorbed[sender], self._last_sequences[sender] = running_sum, sequence
    return True


def accept_duplicate_updates(self, now, packet, receive=ReliableChannel.receive):
    is_new, effects = receive(self, now, packet)
    return is_new or packet.HasField("client_update"), effects


@pytest.mark.parametrize(
    ("patches", "expected_failure"),
    [
        ([(RunningSumPushSum, "_deliver", absorb_twice_after_loss)], "mass is not conserved"),
        ([(Membership, "restart", lambda *_: None)], "mass is not conserved"),
        ([(FailureDetector, "find_timed_out", lambda *_: set())], "from the mean of the inputs"),
        (
            [(ReliableChannel, "is_response", lambda *_: True), (ReliableChannel, "receive", accept_duplicate_updates)],
            "was added twice|matches no request",
        ),
    ],
    ids=["double-absorption", "restart-without-epoch", "no-failure-detection", "duplicate-updates"],
)
def test_injected_bug_is_detected(patches, expected_failure, monkeypatch):
    for patch in patches:
        monkeypatch.setattr(*patch)

    def run_until_expected_failure():
        for seed in SEEDS:
            try:
                fault_fuzzer.run_seed(seed)
            except AssertionError as error:
                if re.search(expected_failure, str(error)):
                    raise

    with pytest.raises(AssertionError, match=r"Replay it with: python tests/support/fault_fuzzer\.py \d+"):
        run_until_expected_failure()
