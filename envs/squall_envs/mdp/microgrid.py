"""The `microgrid` task: an isolated power grid with one generator per agent, a shared battery, and a daily load cycle.

Each agent pays for its own fuel, and all pay for unserved demand. Running a generator costs its owner more than the
outage penalty that it saves the owner, so a selfish agent stays off. The optimal team policy runs the cheap generators,
adds the expensive ones only when needed, and charges the battery before the evening peak, which exceeds the total
generating capacity.
"""

from pathlib import Path

import numpy as np
from pydantic import Field

from squall_core.arrays import Floats, Ints
from squall_core.interfaces.task import SharedTaskSettings
from squall_envs.mdp.base import FiniteTask

# The unit of energy is the output of all generators in one step, so that demand scales with the number of agents.
DEMAND_BY_PERIOD = np.array([0.25, 0.7, 0.45, 1.15])  # night, morning, midday (net of solar), evening
SAME_PERIOD_PROBABILITY = 0.3
BATTERY_LEVEL_COUNT = 3
ENERGY_PER_LEVEL = 0.2
CHARGING_EFFICIENCY = 0.9
# The generator types are assigned to the agents round-robin: biogas, gas engine, diesel.
GENERATOR_SIZES = np.array([1.2, 1.0, 0.8])
FUEL_PRICES = np.array([0.6, 1.0, 1.4])


class Microgrid(FiniteTask):
    """The state is period * BATTERY_LEVEL_COUNT + battery level. The actions are off (0) and on (1)."""

    state_count = len(DEMAND_BY_PERIOD) * BATTERY_LEVEL_COUNT

    def __init__(self, agent_count: int, outage_price: float) -> None:
        self.agents, self.action_counts, self._outage_price = agent_count, (2,) * agent_count, outage_price
        sizes = np.resize(GENERATOR_SIZES, agent_count)
        self._capacities = sizes / sizes.sum()
        self._fuel_costs = np.resize(FUEL_PRICES, agent_count) * sizes

    def compute_mean_rewards(self, states: Ints, actions: Ints) -> Floats:
        unserved_demand = np.maximum(-self._compute_energy_balance(states, actions), 0)
        return -(actions * self._fuel_costs).T - self._outage_price * unserved_demand

    def compute_transitions(self, states: Ints, actions: Ints) -> Floats:
        period, level = np.divmod(states, BATTERY_LEVEL_COUNT)
        level_delta = self._compute_energy_balance(states, actions) / ENERGY_PER_LEVEL - level
        # The efficiency applies to charging only.
        charge = np.clip(level + np.minimum(level_delta, CHARGING_EFFICIENCY * level_delta), 0, BATTERY_LEVEL_COUNT - 1)
        # The charge is rounded stochastically to an adjacent level, which conserves energy in expectation.
        level_probabilities = np.maximum(1 - np.abs(np.arange(BATTERY_LEVEL_COUNT) - charge[:, None]), 0)
        identity = np.eye(len(DEMAND_BY_PERIOD))
        period_chain = SAME_PERIOD_PROBABILITY * identity + (1 - SAME_PERIOD_PROBABILITY) * np.roll(identity, 1, axis=1)
        return (period_chain[period][:, :, None] * level_probabilities[:, None, :]).reshape(len(states), -1)

    def _compute_energy_balance(self, states: Ints, actions: Ints) -> Floats:
        """Return generation + stored energy - demand, shape [n]."""
        period, level = np.divmod(states, BATTERY_LEVEL_COUNT)
        return actions @ self._capacities + level * ENERGY_PER_LEVEL - DEMAND_BY_PERIOD[period]


class MicrogridSettings(SharedTaskSettings):
    """Each agent switches one generator of an isolated power grid that has a shared battery."""

    outage_price: float = Field(3.5, ge=0)
    """The penalty that every agent pays per unit of unserved demand."""

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> Microgrid:
        return Microgrid(agent_count or 6, self.outage_price)
