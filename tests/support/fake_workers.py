"""Drive a parameter server with scripted worker updates."""

import json

import numpy as np

from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_core.node.base import Message
from squall_protos.wire_pb2 import ClientUpdate, ReliablePacket, StatusReport


class FakeWorkers:
    """Starts the server of `experiment` and acts as all its workers. The clock stays at 0, and no timer fires."""

    def __init__(self, experiment, *overrides):
        self.server = build_node(load_plan(experiment, overrides), "server")
        self.request_by_agent = {}
        """By agent index: the server's latest packet with a TrainRequest."""
        self._sequence, self._reported_lines = 0, []
        self._record_effects(self.server.on_start(0.0))

    def build_message(self, agent, delta, weight=1.0):
        """Return the response of `agent` to its latest TrainRequest, with the parameter `delta`."""
        self._sequence += 1
        request_packet = self.request_by_agent[agent]
        packet = ReliablePacket(
            sequence=self._sequence,
            ack_sequence=request_packet.sequence,
            client_update=ClientUpdate(request_id=request_packet.train_request.request_id, sample_weight=weight),
        )
        return Message(f"agent-{agent}", "server", packet, np.float32(delta).tobytes())

    def deliver(self, message):
        self._record_effects(self.server.on_message(0.0, message))

    def upload(self, agent, delta, weight=1.0):
        self.deliver(self.build_message(agent, delta, weight))

    def get_parameters(self):
        """Return a copy of the server's shared vector."""
        return self.server.state()["shared"].copy()

    def get_metrics(self):
        """Return the server's metrics."""
        return self.server.build_report(is_final=False).metrics

    def get_log_lines(self):
        return self._reported_lines + self.server.log

    def _record_effects(self, effects):
        for message in (effect for effect in effects if isinstance(effect, Message)):
            if isinstance(message.body, ReliablePacket) and message.body.HasField("train_request"):
                self.request_by_agent[int(message.receiver.removeprefix("agent-"))] = message.body
            elif isinstance(message.body, StatusReport):
                self._reported_lines += map(json.loads, message.body.log_lines)
