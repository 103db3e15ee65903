"""The significance filter's threshold, its sparse encoding, and its residuals."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from simulation import simulate
from squall_core.algorithms.significance_filter import SignificanceFilterSettings, pack_sparse, unpack_sparse


@pytest.mark.parametrize(("decay", "expected_steps"), [("none", [3, 6]), ("root", [2, 4, 6])])
def test_residual_is_sent_when_it_exceeds_the_threshold(decay, expected_steps):
    settings = SignificanceFilterSettings(threshold="1%", decay=decay)
    parameters, residual, sent_steps = np.ones(1), np.zeros(1), []
    for step in range(1, 7):
        parameters, residual = parameters + 0.004, residual + 0.004
        if settings.select_significant(residual, parameters, step)[0]:
            sent_steps.append(step)
            residual = np.zeros(1)
    assert sent_steps == expected_steps


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.sampled_from([0, 700]), st.binary(max_size=30))
def test_sparse_encoding_round_trips_compactly_and_never_decodes_invalid_indices(mask_prefix, padding, random_bytes):
    mask = np.array(mask_prefix + [False] * padding)
    vector = np.arange(len(mask), dtype=np.float32)
    payload = pack_sparse(vector, mask)
    indices, values = unpack_sparse(payload, len(mask))
    assert indices.tolist() == values.tolist() == np.flatnonzero(mask).tolist()
    assert len(payload) <= 2 + 4 * len(indices) + min(4 * len(indices), len(mask) / 8)
    if (decoded := unpack_sparse(random_bytes, len(mask))) is not None:
        indices, values = decoded
        vector[indices] = values  # Raises if an index is out of range or the lengths differ.


@pytest.mark.parametrize("network", ["{}", "{loss: 40%, delay: 0ms..50ms, duplicate: 20%}"], ids=["ideal", "lossy"])
def test_every_delta_is_applied_once_or_kept_as_residual_despite_lost_and_stale_updates(network):
    exchange = {"kind": "asynchronous", "batch": 1, "server_learning_rate": 1, "max_staleness": 2, "significance": "5%"}
    experiment = {
        "task": "average",
        "agents": 3,
        "learner": "fake_learners:CountingLearnerSettings",
        "exchange": exchange,
    }
    run = simulate(experiment, f"network={network}", "stop.rounds=300")
    residual = sum(run.checkpoints[name]["exchange.unsent"][0] for name in run.plan.topology.agents)
    assert run.summary["server"]["stale_updates"] > 20
    assert residual > 0
    in_flight = sum(run.summary["agents"]["rounds"]) - run.checkpoints["server"]["shared"][0] - residual
    assert 0 <= in_flight <= 2
