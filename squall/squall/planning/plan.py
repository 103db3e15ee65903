"""The plan: an immutable, validated experiment with all defaults resolved, and the topology derived from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from squall.config.experiment import Experiment
from squall.planning.topology import Topology
from squall_core import faults
from squall_core.graphs import Edge
from squall_core.interfaces.learner import LearnerTraits
from squall_core.interfaces.task import Task
from squall_core.node.names import MONITOR, SERVICES
from squall_core.wireless.fading import RadioSettings
from squall_services.proxy.settings import LinkSettings


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    base_directory: Path
    """The directory against which the experiment's relative paths are resolved."""
    task: Task
    traits: LearnerTraits
    topology: Topology
    links: Mapping[Edge, LinkSettings]
    radios: Sequence[RadioSettings]
    """One per agent if the uplink is analog (over-the-air aggregation), and otherwise empty."""
    cut_windows: Mapping[Edge, Sequence[tuple[float, float]]]
    """The (start, end) times in seconds between which each link drops all messages."""
    downtimes: Sequence[faults.NodeDowntime]
    """The crashes and pauses to inject."""
    user_modules: list[Path]
    """The modules and packages in `base_directory` that the experiment names, or that those import."""
    shared_metadata: bytes = b""
    """The content of agreed.json once the schema is negotiated: see schema_negotiation.py."""
    waits_indefinitely: bool = False
    """True for a manually started node of an experiment with `hosts`, which has no timeout for its peers."""

    @property
    def extras(self) -> list[str]:
        """The optional dependencies that the run needs, as in `pip install squall[EXTRA]`."""
        sections = self.experiment.task, self.experiment.learner, self.experiment.exchange
        declared = (extra for section in sections for extra in section.extras)
        return sorted({*declared, *self.task.list_extras(), *self.traits.extras})

    @property
    def has_independent_torch_updates(self) -> bool:
        """True if the run trains with torch, and no message can change a local update once it is scheduled."""
        graph = self.topology.graph
        return not self.topology.has_world and (graph.has_server or not graph.edges) and "torch" in self.extras

    @property
    def max_fault_seconds(self) -> float:
        """The longest duration of a temporary fault."""
        return max((fault.duration or 0 for fault in self.experiment.faults), default=0)

    def list_remaining_downtimes(self, resumed_at: float) -> list[faults.NodeDowntime]:
        """Return the downtimes to inject into a run that resumes at `resumed_at` seconds on its clock.

        A permanent crash of a service (any node but an agent) is dropped once it has happened, since it would only
        fail the run again.
        """

        def is_over(downtime: faults.NodeDowntime) -> bool:
            if downtime.end < math.inf or downtime.node not in SERVICES:
                return downtime.end <= resumed_at
            # The monitor writes the checkpoints, so `resumed_at` never passes the time of its crash.
            return downtime.node == MONITOR or downtime.start <= resumed_at + 1

        return [downtime for downtime in self.downtimes if not is_over(downtime)]
