"""The distributions of link jitter and update intervals, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from link_models import SCIPY_DISTRIBUTIONS
from simulation import simulate
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_core.distributions import UNIT_MEAN_DISTRIBUTIONS


@pytest.mark.parametrize("name", SCIPY_DISTRIBUTIONS)
def test_distribution_matches_scipy_rescaled_to_unit_mean(name):
    rng, distribution, reference = np.random.default_rng(0), UNIT_MEAN_DISTRIBUTIONS[name], SCIPY_DISTRIBUTIONS[name]
    samples = np.array([distribution.sample(rng) for _ in range(20_000)])
    rescaled = (samples - 1) / distribution.std * reference.std() + reference.mean()
    assert stats.kstest(rescaled, reference.cdf).pvalue > 0.001


def test_pareto_update_intervals_match_scipy_and_gossip_converges_with_them():
    agent = build_node(load_plan("average", ["exchange.gaps=pareto"]), "agent-0")
    intervals = [agent._sample_interval() for _ in range(20_000)]
    assert stats.kstest(intervals, stats.pareto(2.5, scale=0.006).cdf).pvalue > 0.001
    assert simulate("average", "exchange.gaps=pareto").summary["score"] < 1e-6
