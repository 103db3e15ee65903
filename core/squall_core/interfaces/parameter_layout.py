"""The layout of the shared vector: the flat array that holds all learner state that the agents synchronize."""

import math
from typing import NamedTuple

import numpy as np

from squall_core.arrays import Floats, NamedArrays


class Segment(NamedTuple):
    """One array in the shared vector."""

    shape: tuple[int, ...]
    is_buffer: bool = False
    """True for counters and normalization statistics, like PyTorch's buffers. They are sent in float64, and bypass
    the server's optimizer and the analog uplink."""


class LayerSlice(NamedTuple):
    """The position of one layer's weight matrix in the shared vector."""

    span: slice
    row_count: int
    """The number of output units or filters."""

    def get_matrix(self, vector: Floats) -> Floats:
        """Return this layer's part of `vector` as a view [row_count, inputs]."""
        return vector[self.span].reshape(self.row_count, -1)


class Layout:
    """Maps segment names to slices of the shared vector [size].

    The vector holds `parameter_count` parameters followed by `buffer_size` buffer entries. Within each part, the
    segments keep the order of `segments`.
    """

    def __init__(self, segments: dict[str, Segment], layers: dict[str, LayerSlice] | None = None) -> None:
        """`layers` locates the weight matrices for per-layer gradient analysis."""
        self.layers = layers or {}
        self.segments = dict(sorted(segments.items(), key=lambda item: item[1].is_buffer))
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, segment in self.segments.items():
            start, self.size = self.size, self.size + math.prod(segment.shape)
            self.slices[name] = slice(start, self.size)
        self.parameter_segment_sizes = [
            math.prod(segment.shape) for segment in self.segments.values() if not segment.is_buffer
        ]
        self.parameter_count = sum(self.parameter_segment_sizes)
        self.buffer_size = self.size - self.parameter_count

    def split(self, vector: Floats) -> tuple[Floats, Floats]:
        """Return the parameters of `vector` as float32, and its buffers as float64."""
        parameters, buffers = vector[: self.parameter_count], vector[self.parameter_count :]
        return parameters.astype(np.float32, copy=False), buffers.astype(np.float64, copy=False)

    def join(self, parameters: Floats, buffers: Floats) -> Floats:
        """Return the shared vector with these parts. Without buffers it is `parameters` itself, not a copy."""
        return np.concatenate((parameters, buffers)) if self.buffer_size else parameters

    def get_views(self, vector: Floats) -> NamedArrays:
        """Return a view of `vector` for each segment, in that segment's shape."""
        return {name: vector[span].reshape(self.segments[name].shape) for name, span in self.slices.items()}
