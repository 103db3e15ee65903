"""Convergence of `a3c` on four Pong variants with state observations."""

import pytest

from simulation import simulate
from squall_server.global_model import GlobalModel

STATE_PONG_EXPERIMENT = {"task": {"kind": "pong", "observation": "state"}, "stop": {"steps": 500_000}}


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param(["exchange=rounds", "stop.steps=800000"], marks=pytest.mark.slow),
        pytest.param(["exchange=push-sum", "network.loss=20%", "stop.steps=1000000"], marks=pytest.mark.slow),
    ],
)
def test_one_network_learns_four_tasks_from_state_vectors(overrides):
    scores = simulate(STATE_PONG_EXPERIMENT, *overrides).summary["scores"]
    print(scores)
    assert len(scores) == 4
    assert min(scores.values()) > -8


def test_score_does_not_improve_if_the_server_discards_gradients(monkeypatch):
    monkeypatch.setattr(GlobalModel, "step", lambda *_: False)
    assert max(simulate(STATE_PONG_EXPERIMENT, "stop.steps=150000").summary["scores"].values()) < -16
