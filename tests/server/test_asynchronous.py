"""The server of `exchange: asynchronous`."""

import numpy as np
import pytest
import torch

from fake_workers import FakeWorkers
from simulation import simulate

AVERAGE = {"agents": 4, "task": {"kind": "average", "size": 4}, "exchange": {"kind": "asynchronous"}}
DELTAS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def test_batches_of_two_with_clipping_and_adam_match_torch():
    exchange = "exchange={kind: asynchronous, server_optimizer: adam, server_learning_rate: 0.1, clip: 0.9}"
    workers = FakeWorkers(AVERAGE, exchange)
    expected = torch.tensor(workers.get_parameters())
    adam = torch.optim.Adam([expected], 0.1, eps=1e-6)
    for agent, delta in zip([0, 1, 3, 3, 2, 0], DELTAS, strict=True):
        workers.upload(agent, delta)
    for batch in DELTAS.reshape(3, 2, 4):
        expected.grad = torch.tensor(-batch.mean(0))
        torch.nn.utils.clip_grad_norm_([expected], 0.9)
        adam.step()
    np.testing.assert_allclose(workers.get_parameters(), expected, atol=1e-5)
    assert [line["staleness"] for line in workers.get_log_lines()] == [[0, 0], [1, 0], [2, 2]]


def test_stale_and_non_finite_updates_are_dropped_and_counted_and_the_worker_continues():
    workers = FakeWorkers(AVERAGE, "exchange.batch=1", "exchange.max_staleness=1")
    for _ in range(2):
        workers.upload(0, DELTAS[0])
    before = workers.get_parameters()
    workers.upload(1, DELTAS[1])
    workers.upload(1, [0, np.nan, 0, 0])
    np.testing.assert_array_equal(workers.get_parameters(), before)
    assert (workers.get_metrics()["stale_updates"], workers.get_metrics()["rejected_updates"]) == (1, 1)
    workers.upload(1, DELTAS[1])
    np.testing.assert_allclose(workers.get_parameters() - before, DELTAS[1] / 4, atol=1e-6)


@pytest.mark.parametrize("loss", ["0%", "50%"])
def test_straggler_blocks_no_worker_and_its_staleness_is_logged_and_bounded(loss):
    run = simulate(AVERAGE, "speeds=[1,1,1,0.02]", "exchange.period=100ms", f"network.loss={loss}", "stop.rounds=300")
    update_counts, server = run.summary["agents"]["rounds"], run.summary["server"]
    assert min(update_counts[:3]) > 5 * update_counts[3] > 0
    assert max(staleness for line in run.rounds for staleness in line["staleness"]) <= 16
    assert 3 in {agent for line in run.rounds for agent in line["too_stale"]}
    assert 0 <= sum(update_counts) - server["updates"] - server["stale_updates"] <= 4


def test_mean_staleness_is_the_number_of_other_workers_divided_by_the_batch_size():
    server = simulate(AVERAGE, "agents=9", "stop.rounds=2000").summary["server"]
    assert server["total_staleness"] / server["updates"] == pytest.approx((9 - 1) / 2, rel=0.02)
