"""Distributions with mean 1, from which link delays and the intervals between an agent's updates are sampled."""

import math
from collections.abc import Callable
from typing import NamedTuple

from numpy.random import Generator

_PARETO_SHAPE = 2.5


class UnitMeanDistribution(NamedTuple):
    """The sampler and the standard deviation of a distribution with mean 1."""

    sample: Callable[[Generator], float]
    std: float


UNIT_MEAN_DISTRIBUTIONS = {
    "normal": UnitMeanDistribution(lambda generator: generator.normal(1), 1.0),
    "uniform": UnitMeanDistribution(lambda generator: 2 * generator.random(), 3**-0.5),
    "exponential": UnitMeanDistribution(lambda generator: generator.exponential(), 1.0),
    "lognormal": UnitMeanDistribution(lambda generator: generator.lognormal(-0.5), math.sqrt(math.e - 1)),
    "pareto": UnitMeanDistribution(
        lambda generator: (1 + generator.pareto(_PARETO_SHAPE)) * (_PARETO_SHAPE - 1) / _PARETO_SHAPE,
        (_PARETO_SHAPE * (_PARETO_SHAPE - 2)) ** -0.5,
    ),
}
