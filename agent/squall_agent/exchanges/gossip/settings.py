"""The settings of `exchange: push-sum`."""

from typing import Literal

from squall_agent.exchanges.gossip.base import GossipSettings
from squall_agent.exchanges.gossip.baselines import ReferencePushSum, SynchronousConsensus
from squall_agent.exchanges.gossip.push_sum import FaultTolerantPushSum
from squall_core.interfaces.exchange import Exchange, Seat

_EXCHANGE_CLASSES = {
    "loss-proof": FaultTolerantPushSum,
    "printed": ReferencePushSum,
    "synchronous": SynchronousConsensus,
}


class PushSumSettings(GossipSettings):
    """Decentralized averaging by push-sum gossip on a directed graph, without a server."""

    form: Literal["loss-proof", "printed", "synchronous"] = "loss-proof"
    """`loss-proof` sends running sums, and tolerates message loss and crashes. `printed` is push-sum as published by
    Lin et al. (2019), which diverges under loss. `synchronous` is their baseline: consensus in lockstep rounds.
    """

    @property
    def is_undirected(self) -> bool:
        return self.form == "synchronous"

    def build(self, seat: Seat) -> Exchange:
        return _EXCHANGE_CLASSES[self.form](seat, self)

    def compute_update_rates(self, speeds: list[float]) -> list[float]:
        return [min(speeds)] * len(speeds) if self.form == "synchronous" else speeds
