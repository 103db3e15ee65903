"""The observations of B games of Pong: grayscale frames, or state vectors."""

from collections.abc import Sequence

import numpy as np

from squall_core.arrays import Array, Floats, Ints
from squall_envs.pong.physics import HALF_FIELD, MAX_SPEED, PADDLE_WIDTH, PADDLE_X, SPEED, PongPhysics
from squall_envs.pong.variants import Variant

STATE_SIZE, SIGNED_ENTRY_COUNT = 17, 6
"""The first SIGNED_ENTRY_COUNT entries of a state vector are in [-1, 1], and the others are in [0, 1]."""


class Renderer:
    """Draws white rectangles on black, antialiased: a pixel's brightness is the fraction of it that is covered."""

    def __init__(self, variants: Sequence[Variant], resolution: int) -> None:
        self._resolution, self._scale = resolution, resolution / (2 * HALF_FIELD)
        self._backgrounds = np.zeros((len(variants), resolution, resolution), np.uint8)
        for background, variant in zip(self._backgrounds, variants, strict=True):
            if variant.obstacle:
                self._draw_boxes(background[None], np.reshape(variant.obstacle, (4, 1, 1)))

    def render_frames(self, games: PongPhysics) -> Array:
        """Return one frame per game, uint8 [B, resolution, resolution]."""
        boxes = np.empty((4, len(games.paddles), 2 + games.x.shape[1]))  # The two paddles, then the balls.
        x, y, width, height = boxes
        x[:, :2], y[:, :2] = (-PADDLE_X, PADDLE_X), games.paddles
        width[:, :2], height[:, :2] = PADDLE_WIDTH, 2 * games.half_paddle
        x[:, 2:], y[:, 2:], boxes[2:, :, 2:] = games.x, games.y, 2 * games.half_ball * games.is_in_play
        return self._draw_boxes(self._backgrounds[games.variant_indices], boxes)

    def _draw_boxes(self, frames: Array, boxes: Floats) -> Array:
        """Draw n boxes on each of `frames` in place, and return them. `boxes` [4, B, n] has x, y, width and height."""
        columns, x_coverage = self._compute_coverage(boxes[0], boxes[2])
        rows, y_coverage = self._compute_coverage(boxes[1], boxes[3])
        rows += self._resolution * np.arange(len(frames))[:, None, None]
        flat_indices = (self._resolution * rows[..., None] + columns[..., None, :]).ravel()
        brightness = (255 * y_coverage[..., None] * x_coverage[..., None, :] + 0.5).astype(np.uint8).ravel()
        np.maximum.at(frames.reshape(-1), flat_indices, brightness)
        return frames

    def _compute_coverage(self, centers: Floats, sizes: Floats) -> tuple[Ints, Floats]:
        """Return, along one axis, the pixel indices around each box and their covered fractions, both [B, n, span]."""
        lengths = (sizes * self._scale)[..., None]
        starts = ((centers + HALF_FIELD) * self._scale)[..., None] - lengths / 2
        span = int(lengths.max()) + 2
        pixels = np.minimum(np.maximum(starts.astype(int), 0), self._resolution - span) + np.arange(span)
        return pixels, np.maximum(np.minimum(starts + lengths, pixels + 1) - np.maximum(starts, pixels), 0)


def build_state_vectors(games: PongPhysics) -> Floats:
    """Return the normalized state of each game, float32 [B, 17]. The entries of an absent object are 0.

    0-1: the paddles' y. 2-5: the first ball's x, y, x_speed and y_speed. 6-9: the same for the second ball.
    10: whether the second ball exists. 11-12: the ball size and the paddle length. 13-16: the obstacle.
    """
    states = np.zeros((len(games.paddles), STATE_SIZE), np.float32)
    max_offset = HALF_FIELD + games.half_ball
    balls = np.stack((games.x / max_offset, games.y / max_offset, games.x_speed / SPEED, games.y_speed / MAX_SPEED), -1)
    states[:, :2], states[:, 2:6] = games.paddles / HALF_FIELD, balls[:, 0]
    if balls.shape[1] == 2:
        states[:, 6:10], states[:, 10] = (balls[:, 1] + 1) / 2 * games.is_in_play[:, 1:], games.is_in_play[:, 1]
    states[:, 11:12], states[:, 12:13] = games.half_ball / 8, games.half_paddle / 16
    states[:, 13:] = (games.obstacle / (2 * HALF_FIELD) + (0.5, 0.5, 0, 0)) * (games.obstacle[:, 2:3] > 0)
    return states
