"""The worker for `local_steps: adaptive` (Wang, Tuor et al., 2019).

In each round it evaluates its loss and gradient at the global model w, and at its local model w_i from the end of the
previous round. The server chooses the next number of local steps from the resulting smoothness estimates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from squall_agent.exchanges.parameter_server.worker import Worker
from squall_core.algorithms.adaptive_local_steps import MAX_LOCAL_STEPS, estimate_smoothness
from squall_core.arrays import Floats
from squall_core.interfaces.capabilities import LossEvaluation, SupportsLossEvaluation
from squall_core.interfaces.learner import Shared, Update
from squall_core.node.base import Effect, RunJob
from squall_protos.wire_pb2 import ClientUpdate, SmoothnessEstimates, Step, TrainRequest


@dataclass(slots=True, kw_only=True)
class _EvaluatedUpdate(Update):
    evaluation: LossEvaluation


def _train_and_evaluate(points: list[Floats], learner: Any, shared: Shared, steps: Sequence[Step]) -> Update:
    """Run a local update, and then evaluate the loss at `points`."""
    update = learner.improve(shared, steps)
    evaluation = cast(SupportsLossEvaluation, learner).evaluate_loss(points)
    return _EvaluatedUpdate(update.change, update.weight, steps=update.steps, evaluation=evaluation)


class AdaptiveWorker(Worker):
    """Takes the number of local steps from each request, and uploads its estimates and its gradient at w as well."""

    _round_started_at: float
    _evaluation_points: list[Floats]
    """[w] in the first round, and [w, w_i] afterward."""
    _last_local_values: Floats | None = None
    _evaluation: LossEvaluation | None = None

    def on_update(self, now: float, update: Update) -> list[Effect]:
        if isinstance(update, _EvaluatedUpdate):
            self._evaluation = update.evaluation
        return super().on_update(now, update)

    def _on_train_request(self, now: float, request: TrainRequest, values: Floats) -> list[Effect]:
        self._requested_local_steps = min(max(request.local_steps, 1), MAX_LOCAL_STEPS)
        return super()._on_train_request(now, request, values)

    def _build_job(self, values: Floats, now: float) -> RunJob:
        """Add the loss evaluation to the round's first local step."""
        if self._local_step_count:
            return super()._build_job(values, now)
        self._round_started_at = now
        self._evaluation_points = [values] if self._last_local_values is None else [values, self._last_local_values]
        shared = Shared(values, now, is_from_server=True, is_synchronous=self._requested_local_steps == 1)
        return self._seat.learn(shared, partial(_train_and_evaluate, self._evaluation_points))

    def _send_update(self, now: float, header: ClientUpdate, change: Floats) -> list[Effect]:
        assert self._change is not None
        if (evaluation := self._evaluation) is None:  # The first step was rejected, so the update is sent empty.
            return self._channel.send(
                now, client_update=ClientUpdate(request_id=header.request_id, total_step_count=header.total_step_count)
            )
        parameters = [self._seat.layout.split(point)[0] for point in self._evaluation_points]
        lipschitz, smoothness = estimate_smoothness(parameters, evaluation.losses, evaluation.gradients)
        header.estimates.CopyFrom(
            SmoothnessEstimates(
                loss=evaluation.losses[0],
                lipschitz=lipschitz,
                smoothness=smoothness,
                learning_rate=evaluation.learning_rate,
                single_step_learning_rate=evaluation.single_step_learning_rate,
                seconds_per_step=(now - self._round_started_at) / self._local_step_count,
            )
        )
        self._last_local_values, self._evaluation = self._global_values + self._change, None
        return super()._send_update(now, header, np.concatenate((change, evaluation.gradients[0])))
