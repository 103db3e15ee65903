"""Runs whose links are divided between two proxy processes or containers."""

import pytest

import squall


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["local", pytest.param("docker", marks=pytest.mark.docker)])
@pytest.mark.parametrize("exchange", ["{kind: push-sum}", "{kind: rounds}"])
def test_real_nodes_converge_through_two_proxies(runtime, exchange):
    overrides = ["agents=3", f"exchange={exchange}", "network.proxies=2", "stop={time: 4s}"]
    result = squall.run("average", runtime, overrides=overrides)
    assert result.score < 1e-5
    assert all(link["delivered"] for link in result.summary["links"])
    assert list(result.folder.glob("checkpoints/proxy-1.*"))
