"""The server of `exchange: asynchronous`: buffered asynchronous aggregation, as in FedBuff."""

from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect
from squall_core.node.names import parse_agent_index
from squall_core.parameter_server.asynchronous import BaseAsynchronousSettings
from squall_protos import wire_pb2 as wire
from squall_server.agent_group import AgentGroup
from squall_server.parameter_server import ParameterServer


class AsynchronousServer(ParameterServer):
    """Responds to each update with the current model, and takes a step after every `batch` accepted updates.

    The model's version is the number of server steps so far, and is sent as `request_id`. An update's staleness is
    the current version minus the one that it was computed from. An update above `max_staleness` is dropped.
    """

    def __init__(self, context: BuildContext, group: AgentGroup, settings: BaseAsynchronousSettings) -> None:
        super().__init__(context, group, settings)
        self._settings = settings
        self._counters |= {"calls": 0, "updates": 0, "stale_updates": 0, "total_staleness": 0}
        self._batch: list[tuple[int, int]] = []
        """The agent index and staleness of each update that was accepted since the last step."""
        self._stale_agents: set[int] = set()

    def _start_training(self, now: float) -> list[Effect]:
        return self._send_requests(now, self._workers)

    def _send_requests(self, now: float, workers: list[str]) -> list[Effect]:
        self._counters["calls"] += 1
        return self._send_model(
            now, workers, wire.TrainRequest(round=self._counters["calls"], request_id=self._counters["rounds"])
        )

    def _on_client_update(
        self, now: float, sender: str, update: wire.ClientUpdate, payload: bytes | memoryview
    ) -> list[Effect]:
        staleness, effects = self._counters["rounds"] - update.request_id, []
        if not 0 <= staleness <= (self._settings.max_staleness or 0):
            self._counters["stale_updates"] += 1
            self._stale_agents.add(parse_agent_index(sender))
        elif self._validate_and_add(sender, update, payload):
            self._counters["updates"] += 1
            self._counters["total_staleness"] += staleness
            self._batch.append((parse_agent_index(sender), staleness))
        if len(self._batch) == self._settings.batch:
            effects = self._step_model(
                now,
                self._aggregator.take(),
                updates=len(self._batch),
                agents=[agent for agent, _ in self._batch],
                staleness=[update_staleness for _, update_staleness in self._batch],
                too_stale=sorted(self._stale_agents),
            )
            self._batch, self._stale_agents = [], set()
        return effects + (
            self._start_shutdown(now) if self._has_reached_limit() else self._send_requests(now, [sender])
        )
