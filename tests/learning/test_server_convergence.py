"""Convergence of the reinforcement learners through a parameter server."""

import pytest

from simulation import simulate


@pytest.mark.parametrize(
    "overrides",
    [[], ["network.loss=30%"], ["exchange.uplink=over-the-air", "network.radio.power=1W"]],
    ids=["default", "lossy", "over-the-air"],
)
def test_networked_actor_critic_converges_with_a_synchronous_server(overrides):
    assert simulate("microgrid", "exchange.kind=rounds", *overrides).summary["gap_closed"] > 0.9


def test_networked_actor_critic_converges_with_an_asynchronous_server():
    assert simulate("microgrid", "exchange.kind=asynchronous").summary["gap_closed"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["a3c", "ppo"])
def test_cartpole_is_solved_with_an_asynchronous_server_at_20_percent_loss(learner):
    run = simulate("cartpole", "exchange=asynchronous", f"learner={learner}", "network.loss=20%")
    print(run.summary["steps"])
    assert run.summary["score"] >= 475
