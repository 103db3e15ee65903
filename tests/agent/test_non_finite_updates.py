"""The agent's validation of its learner's updates."""

import itertools

import numpy as np
import pytest

from simulation import simulate
from squall_agent.learners.constant import ConstantLearner
from squall_core.interfaces.learner import Update

AVERAGE = {"agents": 3, "task": {"kind": "average", "size": 4}, "exchange": {"kind": "rounds"}}


@pytest.mark.parametrize("exchange", ["rounds", "push-sum", "{kind: rounds, uplink: over-the-air}"])
def test_nan_update_from_a_learner_never_reaches_the_shared_vector(exchange, monkeypatch):
    call_indices, improve = itertools.count(), ConstantLearner.improve

    def return_nan_once(*arguments):
        return Update(np.full(4, np.nan), 1.0) if next(call_indices) == 4 else improve(*arguments)

    monkeypatch.setattr(ConstantLearner, "improve", return_nan_once)
    summary = simulate(AVERAGE, f"exchange={exchange}").summary
    assert sum(summary["agents"]["rejected_updates"]) == 1
    assert summary["score"] < 1
