"""The settings of `exchange: asynchronous`: buffered asynchronous aggregation on a parameter server, as in FedBuff."""

import math
from typing import Self

from pydantic import Field

from squall_core.config.units import Count
from squall_core.interfaces.node_spec import PlanningContext
from squall_core.parameter_server.settings import ParameterServerSettings

# The default `max_staleness`, as a multiple of the expected staleness when all agents are equally fast.
_MAX_STALENESS_FACTOR = 8


class BaseAsynchronousSettings(ParameterServerSettings):
    """The keys and their defaults. `squall.Asynchronous` adds the methods that build the nodes."""

    local_steps: Count = 1
    batch: Count = 2
    """The number of agent updates that the server buffers and aggregates into one server update."""
    max_staleness: int | None = Field(None, ge=0)
    """An agent's update is dropped if it was computed on a model that is more than this many server updates old. By
    default, 8 * ceil(`agents` / `batch`)."""

    def resolve_defaults(self, context: PlanningContext) -> Self:
        max_staleness = _MAX_STALENESS_FACTOR * math.ceil(context.task.agents / self.batch)
        return super().resolve_defaults(context).fill_defaults(max_staleness=max_staleness)

    def compute_update_fraction(self, agent_count: int) -> float:
        return min(1.0, self.batch / agent_count)
