"""FedAvg that adapts the number of local steps per round to a time budget (Wang, Tuor et al., 2019)."""

import math
from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from squall_core.algorithms.adaptive_local_steps import (
    SmoothnessConstants,
    compute_final_local_steps,
    compute_gradient_divergence,
    select_local_steps,
)
from squall_core.arrays import Floats, NamedArrays, is_finite, unpack_vector
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect
from squall_core.parameter_server.rounds import BaseRoundsSettings
from squall_protos import wire_pb2 as wire
from squall_server.agent_group import AgentGroup
from squall_server.schedulers.synchronous import SynchronousServer

_COST_EMA_DECAY = 0.7
# The fields of wire.SmoothnessEstimates that are averaged over the workers. All but the loss are non-negative.
_get_averaged_fields = attrgetter("loss", "lipschitz", "smoothness", "learning_rate", "single_step_learning_rate")


class AdaptiveServer(SynchronousServer):
    """Chooses `local_steps` for each round, and ends the run with the global model that had the lowest loss.

    Workers estimate the loss's smoothness at the aggregated model, so the estimates arrive one round late, and the
    first two rounds have one local step.
    """

    def __init__(self, context: BuildContext, group: AgentGroup, settings: BaseRoundsSettings) -> None:
        super().__init__(context, group, settings)
        self._counters["local_steps"] = 1
        self._responses: list[tuple[float, wire.SmoothnessEstimates, Floats]] = []
        """The sample weight, estimates and gradient [D] of each accepted update in this round."""
        self._cost_seconds: Floats | None = None
        """Exponential moving averages of the durations of one local step and of one aggregation."""
        self._lowest_loss, self._best_vector = math.inf, self._model.get_vector()
        self._budget_seconds, self._remaining_rounds = self._stop_criteria.time or math.inf, math.inf

    def state(self) -> NamedArrays:
        return super().state() | {"best": self._best_vector, "lowest_loss": np.array(self._lowest_loss)}

    def restore(self, state: NamedArrays) -> None:
        super().restore(state)
        self._best_vector, self._lowest_loss = state["best"], float(state["lowest_loss"])

    def _send_model(self, now: float, peers: Iterable[str], request: wire.TrainRequest) -> list[Effect]:
        request.local_steps = self._counters["local_steps"]
        return super()._send_model(now, peers, request)

    def _add_update(self, sender: str, update: wire.ClientUpdate, payload: bytes | memoryview) -> bool:
        """`payload` holds the delta, followed by the worker's gradient at the global model, both float32 [D]."""
        gradient_offset, estimates = len(payload) // 2, update.estimates
        gradient = unpack_vector(payload[gradient_offset:], "float32", self._model.layout.parameter_count)
        scalars = np.array([*_get_averaged_fields(estimates), estimates.seconds_per_step])
        if gradient is None or not (is_finite(gradient) and is_finite(scalars)) or scalars[1:].min() < 0:
            return False
        if is_added := super()._add_update(sender, update, payload[:gradient_offset]):
            self._responses.append((update.sample_weight, estimates, gradient))
        return is_added

    def _on_all_responses(self, now: float) -> list[Effect]:
        local_steps, loss = self._counters["local_steps"], None
        self._remaining_rounds -= 1
        if self._responses:
            loss, constants = self._aggregate_estimates(now)
            if loss < self._lowest_loss:
                self._lowest_loss, self._best_vector = loss, self._model.get_vector()
            self._counters["local_steps"] = self._choose_local_steps(now, constants)
        return self._close_round(now, self._aggregator.take(), local_steps=local_steps, loss=loss)

    def _aggregate_estimates(self, now: float) -> tuple[float, SmoothnessConstants]:
        """Consume this round's estimates: update `_cost_seconds`, and return the weighted mean loss and constants."""
        weights, estimates, gradients = zip(*self._responses, strict=True)
        self._responses = []
        step_seconds = max(1e-9, *(estimate.seconds_per_step for estimate in estimates))
        aggregation_seconds = max(0, now - self._round_started_at - step_seconds * self._counters["local_steps"])
        costs, previous = np.array([step_seconds, aggregation_seconds]), self._cost_seconds
        self._cost_seconds = costs if previous is None else _COST_EMA_DECAY * previous + (1 - _COST_EMA_DECAY) * costs
        loss, lipschitz, smoothness, *learning_rates = np.average(
            list(map(_get_averaged_fields, estimates)), axis=0, weights=weights
        )
        divergence = compute_gradient_divergence(np.array(gradients), np.array(weights))
        return float(loss), SmoothnessConstants(lipschitz, smoothness, divergence, *learning_rates)

    def _choose_local_steps(self, now: float, constants: SmoothnessConstants) -> int:
        """Return the next round's local steps.

        When the budget is nearly spent, two rounds remain: a shortened one, and one that evaluates its result.
        """
        if self._remaining_rounds < math.inf:
            return 1
        assert self._cost_seconds is not None
        (step_seconds, aggregation_seconds), budget, local_steps = self._cost_seconds, self._budget_seconds, 1
        if constants.smoothness:
            local_steps = select_local_steps(
                constants, self._settings.phi, step_seconds, aggregation_seconds, budget, self._counters["local_steps"]
            )
        final_steps = compute_final_local_steps(local_steps, step_seconds, aggregation_seconds, budget - now)
        if final_steps is None:
            return local_steps
        self._remaining_rounds = 2
        return final_steps

    def _has_reached_limit(self) -> bool:
        return self._remaining_rounds <= 0 or super()._has_reached_limit()

    def _start_shutdown(self, now: float) -> list[Effect]:
        self._model.set_vector(self._best_vector)
        return super()._start_shutdown(now)
