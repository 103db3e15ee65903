"""SGD and Adam for one flat parameter vector.

`apply_update` returns new parameters, and leaves its arguments unchanged. It moves along `direction`, written d below,
which is a negative gradient or a model delta. To update only the slice `span` of the vector, pass those entries as
`parameters` and `direction`.
"""

import math

import numpy as np

from squall_core.arrays import Floats, NamedArrays, list_cache_blocks

_FULL_SPAN = slice(None)


def clip_norm(direction: Floats, max_norm: float | None) -> Floats:
    """Return `direction`, or a copy scaled to an L2 norm of `max_norm` if it is longer. None means no limit."""
    factor = 1.0 if max_norm is None else max_norm / max(math.sqrt(np.vdot(direction, direction)), max_norm)
    return direction if factor == 1 else factor * direction


class Sgd:
    """SGD with momentum on a vector [size]: v <- momentum v + d, and parameters <- parameters + learning_rate v."""

    def __init__(self, size: int, momentum: float) -> None:
        self._momentum = momentum
        self._velocity = np.zeros(size if momentum else 0, np.float32)

    def apply_update(
        self, parameters: Floats, direction: Floats, learning_rate: float, span: slice = _FULL_SPAN
    ) -> Floats:
        if self._momentum:
            velocity = self._velocity[span]
            velocity *= self._momentum
            velocity += direction
            direction = velocity
        return np.add(
            parameters, direction if learning_rate == 1 else learning_rate * direction, dtype=parameters.dtype
        )

    def state(self) -> NamedArrays:
        return {"velocity": self._velocity}

    def restore(self, state: NamedArrays) -> None:
        self._velocity = state["velocity"].copy()


class Adam:
    """Adam (Kingma and Ba, 2015) on a vector [size]. At step t:

        m <- beta1 m + (1 - beta1) d
        v <- beta2 v + (1 - beta2) d^2
        parameters <- parameters + learning_rate (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + epsilon)

    An update of a partial `span` does not advance t.
    """

    _BETAS = 0.9, 0.999

    def __init__(self, size: int, epsilon: float = 1e-6) -> None:
        self.epsilon, self._size, self._step_count = epsilon, size, 0
        self._first_moment = self._second_moment = np.zeros(0, np.float32)

    def apply_update(
        self, parameters: Floats, direction: Floats, learning_rate: float, span: slice = _FULL_SPAN
    ) -> Floats:
        # Allocated lazily, so that workers that only send gradients do not checkpoint unused moments.
        if not len(self._first_moment):
            self._first_moment, self._second_moment = np.zeros(self._size, np.float32), np.zeros(self._size, np.float32)
        beta1, beta2 = self._BETAS
        self._step_count += span == _FULL_SPAN
        t, new_parameters = max(self._step_count, 1), np.empty_like(parameters)
        v_correction = math.sqrt(1 - beta2**t)
        for block in list_cache_blocks(len(parameters)):
            d, m, v = direction[block], self._first_moment[span][block], self._second_moment[span][block]
            m += (1 - beta1) * (d - m)
            v += (1 - beta2) * (d * d - v)
            delta = learning_rate * v_correction / (1 - beta1**t) * m / (np.sqrt(v) + v_correction * self.epsilon)
            np.add(parameters[block], delta, out=new_parameters[block])
        return new_parameters

    def state(self) -> NamedArrays:
        return {"mean": self._first_moment, "square": self._second_moment, "steps": np.array(self._step_count)}

    def restore(self, state: NamedArrays) -> None:
        self._first_moment, self._second_moment = state["mean"].copy(), state["square"].copy()
        self._step_count = int(state["steps"])
