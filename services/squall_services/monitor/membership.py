"""The monitor's view of cluster membership: which nodes are running or lost, and whether the run can continue."""

import math
from collections.abc import Collection, Sequence

from squall_core.faults import NodeDowntime
from squall_core.node.names import PROXIES, SERVICES, WORLD

# How long a lost node is awaited, from the end of its scheduled downtime if it has one.
_RECONNECT_TIMEOUT_SECONDS = 120.0
# After a node reconnects, the others undercount the reachable agents until the membership change has propagated.
_PARTITION_DEBOUNCE_SECONDS = 3.0


class NodeMembership:
    def __init__(
        self,
        nodes: Sequence[str],
        agents: Collection[str],
        required_nodes: Collection[str],
        downtimes: Sequence[NodeDowntime],
    ) -> None:
        self.running = set(nodes)
        """The nodes that have not sent a final report."""
        self.lost: dict[str, float] = {}
        """The running nodes that are disconnected from the monitor, each with its deadline for reconnecting."""
        self.is_partitioned = False
        """True while some node cannot reach all connected agents."""
        self._agents, self._downtimes = set(agents), downtimes
        # Required nodes are reached through the proxies, which are then required too.
        self._required_nodes = self.running & {WORLD, *required_nodes, *(PROXIES if required_nodes else ())}
        self._partition_suspected_at = math.inf

    @property
    def connected_nodes(self) -> set[str]:
        return self.running - self.lost.keys()

    def mark_lost(self, now: float, node: str) -> float:
        """Mark `node` as lost, and return its deadline for reconnecting: `now` if its downtime is permanent."""
        # The launcher injects faults by its own clock, so allow for 1 s of skew.
        end_times = [
            downtime.end
            for downtime in self._downtimes
            if downtime.node == node and downtime.start - 1 <= now < downtime.end
        ]
        expected_at = max(end_times, default=now)
        self.lost[node] = now if expected_at == math.inf else expected_at + _RECONNECT_TIMEOUT_SECONDS
        return self.lost[node]

    def find_fatal_loss(self, now: float) -> str:
        """Return a failure reason if a required node or every agent is past its deadline, or else an empty string."""
        expired = {node for node, deadline in self.lost.items() if deadline <= now}
        if node := min(expired & self._required_nodes, default=""):
            return f"{'the ' if node in SERVICES else ''}{node} was lost and did not reconnect"
        return "every agent was lost and none reconnected" if self._agents <= expired else ""

    def update_connectivity(self, now: float, reachable_counts: Collection[float]) -> bool:
        """Update `is_partitioned` from the number of agents that each node can reach. Return whether it changed."""
        is_suspected = min(reachable_counts, default=math.inf) < len(self._agents & self.connected_nodes)
        self._partition_suspected_at = min(self._partition_suspected_at, now) if is_suspected else math.inf
        was_partitioned = self.is_partitioned
        self.is_partitioned = now - self._partition_suspected_at >= _PARTITION_DEBOUNCE_SECONDS
        return self.is_partitioned != was_partitioned
