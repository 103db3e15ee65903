"""The interface that game learners require of a matrix game."""

from typing import Protocol, runtime_checkable

from squall_core.arrays import Floats


@runtime_checkable
class HasPayoffs(Protocol):
    payoffs: Floats
    """The reward of each of N players for each joint action, shape [N, A_1, ..., A_N]."""
