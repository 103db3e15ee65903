"""The server's side of Gaia's significance filter (Hsieh et al., 2017): only significant changes are sent."""

import numpy as np

from squall_core.algorithms.significance_filter import SignificanceFilterSettings, pack_sparse, unpack_sparse
from squall_core.arrays import Floats, as_payload
from squall_protos.wire_pb2 import ClientUpdate, TrainRequest


class SparseDownlink:
    """Maintains the published parameters p [D], which agents see in place of the global parameters w [D].

    For each new version of w, p[i] <- w[i] wherever |w[i] - p[i]| > threshold * |w[i]|. A request carries every entry
    of p that changed since the last request that the agent responded to, so a lost request does no harm.
    """

    def __init__(self, settings: SignificanceFilterSettings) -> None:
        self._settings, self._version = settings, 0
        self._published: Floats = np.zeros(0, np.float32)
        self._last_parameters: Floats | None = None
        self._sent_versions: dict[str, int] = {}
        self._acknowledged_versions: dict[str, int] = {}
        self._accepted_step_counts: dict[str, int] = {}

    def build_request(
        self, agent: str, template: TrainRequest, parameters: Floats
    ) -> tuple[TrainRequest, bytes | memoryview]:
        """Return a copy of `template` for `agent`, and its payload, which is dense until the agent has responded."""
        self._publish_changes(parameters)
        request = TrainRequest(
            accepted_step_count=self._accepted_step_counts.get(agent, 0), is_sparse=agent in self._acknowledged_versions
        )
        request.MergeFrom(template)
        self._sent_versions[agent] = self._version
        if not request.is_sparse:
            return request, as_payload(self._published)
        return request, pack_sparse(self._published, self._entry_versions > self._acknowledged_versions[agent])

    def on_response(self, agent: str, update: ClientUpdate) -> None:
        self._acknowledged_versions[agent] = self._sent_versions[agent]
        if update.needs_full_model:
            del self._acknowledged_versions[agent]

    def on_accepted(self, agent: str, update: ClientUpdate) -> None:
        """Record that `update` was aggregated. The agent keeps the delta of any other update, to send it again."""
        self._accepted_step_counts[agent] = update.total_step_count

    def decode_update(self, payload: bytes | memoryview) -> Floats | None:
        """Return the dense delta [D] of an agent's sparse `payload`, or None if it is malformed."""
        if (entries := unpack_sparse(payload, len(self._published))) is None:
            return None
        (indices, values), delta = entries, np.zeros_like(self._published)
        delta[indices] = values
        return delta

    def _publish_changes(self, parameters: Floats) -> None:
        """Publish the significant changes. The global model replaces its array on each step, so `is` detects one."""
        if self._last_parameters is None:
            self._published, self._entry_versions = parameters.astype(np.float32), np.zeros(len(parameters), np.uint32)
        elif parameters is not self._last_parameters:
            self._version += 1
            is_significant = self._settings.select_significant(parameters - self._published, parameters, self._version)
            self._published = np.where(is_significant, parameters, self._published).astype(np.float32, copy=False)
            self._entry_versions[is_significant] = self._version
        self._last_parameters = parameters
