"""Convergence of the rover example, in which `task_per_agent` assigns every agent a different terrain."""

from dataclasses import replace

import numpy as np
import pytest

import squall
from rover_example import OPTIMAL_GEARS, ROVER_DIRECTORY
from simulation import simulate
from squall_agent.node import Agent

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("exchange", "is_optimal"), [("push-sum", True), ("rounds", True), ("none", False)])
def test_model_is_optimal_on_all_terrains_only_with_an_exchange(exchange, is_optimal):
    model = squall.load(squall.run(ROVER_DIRECTORY / "rover.yaml", overrides=[f"exchange={exchange}"]).folder)
    assert (model.predict(np.eye(5, dtype=np.float32)).tolist() == OPTIMAL_GEARS) == is_optimal


def test_gossip_learns_the_task_of_an_agent_that_is_10_times_slower(monkeypatch):
    create_job = Agent._create_job

    def create_job_with_duration(agent, shared):
        """Give the job the duration that it has on a device that steps its environment in real time."""
        return replace(create_job(agent, shared), virtual_seconds=13 if agent.name == "agent-4" else 1.3)

    monkeypatch.setattr(Agent, "_create_job", create_job_with_duration)
    overrides = ["speeds=[1,1,1,1,0.1]", "exchange={kind: push-sum, period: 1.3s}", "stop={time: 240s}"]
    assert min(simulate(ROVER_DIRECTORY / "rover.yaml", *overrides).summary["agents"]["return"]) > 8
