"""The A3C worker in a run with Practice, the auxiliary node that also trains the first two convolutions."""

from typing import TYPE_CHECKING

import numpy as np

from squall_agent.learners.on_policy.a3c import A3c
from squall_agent.networks.factory import find_encoder_slice
from squall_agent.practice.experience import build_transition_records
from squall_agent.rl.rollout import Rollout
from squall_core.arrays import Floats
from squall_core.config.practice import get_practice_node_name
from squall_core.interfaces.learner import Snapshot
from squall_core.interfaces.task_protocols import EnvTask
from squall_core.node.base import Message
from squall_core.node.names import format_agent_name
from squall_protos import wire_pb2 as wire

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import A3cSettings


class PracticeA3c(A3c):
    """Implements HasEncoder. Under shared sampling it sends the Practice node a sample of each rollout."""

    def __init__(self, settings: "A3cSettings", task: EnvTask, agent: int, seed: int) -> None:
        super().__init__(settings, task, agent, seed)
        assert settings.practice is not None
        self._practice_settings = settings.practice
        self._sender, self._receiver = format_agent_name(agent), get_practice_node_name(task.agents)
        self._experience_bytes = 0

    @property
    def encoder_slice(self) -> slice:
        """The slice of the shared vector that Practice trains."""
        return find_encoder_slice(self._flat_parameters, self._network.trunk)

    def snapshot(self, values: Floats) -> Snapshot:
        snapshot = super().snapshot(values)
        snapshot.metrics["experience_bytes"] = self._experience_bytes
        return snapshot

    def _build_messages(self, rollout: Rollout) -> list[Message]:
        if self._practice_settings.sampling != "shared":
            return []
        indices = self._generator.permutation(np.flatnonzero(rollout.valid))[: self._practice_settings.batch]
        payload = build_transition_records(self._network, rollout, indices).tobytes()
        self._experience_bytes += len(payload)
        return [Message(self._sender, self._receiver, wire.TransitionBatch(), payload)]
