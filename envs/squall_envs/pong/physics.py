"""The dynamics of Pong, vectorized over B games with up to K balls each.

A position is that of an object's center, in pixels from the center of the field, with y pointing down. Speeds are
signed, in pixels per frame. The agent controls the left paddle (index 0), and a scripted opponent the right (index 1).
"""

from collections.abc import Sequence

import numpy as np

from squall_core.arrays import Bools, Floats, Ints
from squall_envs.pong.variants import Obstacle, Variant

HALF_FIELD, PADDLE_WIDTH, PADDLE_X = 80.0, 5.0, 61.5
SPEED = 4.0
"""The speed of a paddle, and the horizontal speed of a ball."""
SPIN = 0.7
"""The fraction of a paddle's speed that a hit adds to the vertical speed of the ball."""
MAX_SPEED = 3 * SPEED
"""The limit on a ball's vertical speed. A faster ball could tunnel through an obstacle."""
FRAMES_PER_STEP, MAX_RALLY_FRAMES = 4, 1000
_PADDLE_SPEED_BY_ACTION = np.array([0, -SPEED, SPEED])
_NO_OBSTACLE = Obstacle(0, 4 * HALF_FIELD, 0, 0)  # Empty, and outside the field.


class PongPhysics:
    """The state of B games. Each samples one of `variants` on reset. The actions are stay (0), up (1) and down (2)."""

    def __init__(self, variants: Sequence[Variant], game_count: int, generator: np.random.Generator) -> None:
        self._variants, self.generator = variants, generator
        self._has_obstacles = any(variant.obstacle for variant in variants)
        ball_count = max(variant.ball_count for variant in variants)
        self.x, self.y, self.x_speed, self.y_speed = np.zeros((4, game_count, ball_count))
        self.paddles: Floats = np.zeros((game_count, 2))
        """The y position of each paddle."""
        self.points = np.zeros((game_count, 2), int)
        self.rally_frames, self.variant_indices, self.winning_points = np.zeros((3, game_count), int)
        self.is_in_play = np.zeros((game_count, ball_count), bool)
        """False for the balls that a game's variant does not have."""
        self.half_ball, self.half_paddle = np.zeros((2, game_count, 1))
        """Half the side of a ball, and half the length of a paddle."""
        self.obstacle = np.zeros((game_count, 4))
        """The fields of each game's Obstacle."""
        self.reset(np.arange(game_count))

    def reset(self, game_indices: Ints) -> None:
        self.variant_indices[game_indices] = self.generator.integers(len(self._variants), size=len(game_indices))
        for game in game_indices.tolist():
            variant = self._variants[self.variant_indices[game]]
            self.half_ball[game], self.half_paddle[game] = variant.ball_size / 2, variant.paddle_length / 2
            self.is_in_play[game] = np.arange(self.is_in_play.shape[1]) < variant.ball_count
            self.obstacle[game], self.winning_points[game] = variant.obstacle or _NO_OBSTACLE, variant.winning_points
            self.points[game] = 0
            self._start_rally(game)

    def step(self, actions: Ints) -> tuple[Floats, Bools]:
        """Advance by FRAMES_PER_STEP frames. Return the rewards [B], points won minus lost, and `terminated` [B]."""
        previous_lead = self.points[:, 0] - self.points[:, 1]
        paddle_speeds = np.empty_like(self.paddles)
        paddle_speeds[:, 0] = _PADDLE_SPEED_BY_ACTION[actions]
        max_paddle_y, max_ball_y = HALF_FIELD - self.half_paddle, HALF_FIELD - self.half_ball
        contact_x, goal_x = PADDLE_X - PADDLE_WIDTH / 2 - self.half_ball, HALF_FIELD + self.half_ball
        for _ in range(FRAMES_PER_STEP):
            paddle_speeds[:, 1] = SPEED * np.sign(self._compute_opponent_target() - self.paddles[:, 1])
            previous_paddles, self.paddles = self.paddles, _clip_symmetric(self.paddles + paddle_speeds, max_paddle_y)
            self.x += self.x_speed
            self.y += self.y_speed
            self._bounce_off_walls(max_ball_y)
            if self._has_obstacles:
                self._bounce_off_obstacles()
            forward_x = self.x * self.x_speed / SPEED  # x along the ball's direction of travel.
            self._bounce_off_paddles(forward_x - contact_x, previous_paddles)
            self._score_points(forward_x > goal_x)
        self.rally_frames += FRAMES_PER_STEP
        for game in (self.rally_frames >= MAX_RALLY_FRAMES).nonzero()[0].tolist():
            self._start_rally(game)  # The rally is a draw.
        rewards = self.points[:, 0] - self.points[:, 1] - previous_lead
        return rewards.astype(float), self.points.max(1) >= self.winning_points

    def _compute_opponent_target(self) -> Floats:
        """Return the y [B] that the opponent moves toward: that of the nearest approaching ball, or else 0."""
        is_approaching = self.x_speed > 0
        targets = self.y * is_approaching
        if targets.shape[1] == 1:
            return targets[:, 0]
        return targets[np.arange(len(targets)), np.where(is_approaching, self.x, -np.inf).argmax(1)]

    def _bounce_off_walls(self, max_y: Floats) -> None:
        clipped_y = _clip_symmetric(self.y, max_y)
        np.negative(self.y_speed, out=self.y_speed, where=clipped_y != self.y)
        self.y = 2 * clipped_y - self.y

    def _bounce_off_obstacles(self) -> None:
        """Reflect each ball that overlaps its game's obstacle, along the axis on which it entered."""
        contact_distance = self.obstacle[:, 2:] / 2 + self.half_ball
        overlap_x = contact_distance[:, :1] - np.abs(self.x - self.obstacle[:, :1])
        overlap_y = contact_distance[:, 1:] - np.abs(self.y - self.obstacle[:, 1:2])
        for game, ball in zip(*(np.minimum(overlap_x, overlap_y) > 0).nonzero(), strict=True):
            previous_x = self.x[game, ball] - self.x_speed[game, ball]
            is_side_hit = abs(previous_x - self.obstacle[game, 0]) >= contact_distance[game, 0]
            position, speed, overlap = (
                (self.x, self.x_speed, overlap_x) if is_side_hit else (self.y, self.y_speed, overlap_y)
            )
            speed[game, ball] = -speed[game, ball]
            position[game, ball] += 2 * overlap[game, ball] * np.sign(speed[game, ball])

    def _bounce_off_paddles(self, overshoot: Floats, previous_paddles: Floats) -> None:
        """Reflect the balls that hit a paddle in this frame. `overshoot` [B, K] is the distance past its face."""
        for game, ball in zip(*((overshoot >= 0) & (overshoot < SPEED)).nonzero(), strict=True):
            index, paddle_index = (game, ball), (game, int(self.x_speed[game, ball] > 0))
            if abs(self.y[index] - self.paddles[paddle_index]) <= self.half_paddle[game, 0] + self.half_ball[game, 0]:
                self.x_speed[index] = -self.x_speed[index]
                self.x[index] += 2 * overshoot[index] * self.x_speed[index] / SPEED
                y_speed = self.y_speed[index] + SPIN * (self.paddles[paddle_index] - previous_paddles[paddle_index])
                self.y_speed[index] = min(max(y_speed, -MAX_SPEED), MAX_SPEED)

    def _score_points(self, is_out: Bools) -> None:
        """Score a point for each ball in `is_out` [B, K]. Ball 0 starts a new rally; ball 1 is only served again."""
        for game, ball in reversed(list(zip(*is_out.nonzero(), strict=True))):
            if max(self.points[game].tolist()) < self.winning_points[game]:
                self.points[game, int(self.x[game, ball] < 0)] += 1
            if ball:
                self._serve_ball(game, ball, self._sample_sign())
            else:
                self._start_rally(game)

    def _start_rally(self, game: int) -> None:
        """Center the paddles and serve all balls, in alternating directions."""
        self.paddles[game] = self.rally_frames[game] = 0
        direction = self._sample_sign()
        for ball, is_in_play in enumerate(self.is_in_play[game].tolist()):
            self._serve_ball(game, ball, is_in_play * direction * (-1) ** ball)

    def _serve_ball(self, game: int, ball: int, direction: int) -> None:
        """Serve from the center, to the left (-1) or right (1). With `direction` 0 the ball rests and hits nothing."""
        self.x[game, ball] = self.y[game, ball] = 0
        self.x_speed[game, ball] = SPEED * direction
        self.y_speed[game, ball] = SPEED * direction * self._sample_sign() * self.generator.uniform(0.3, 1)

    def _sample_sign(self) -> int:
        return 1 if self.generator.random() < 0.5 else -1


def _clip_symmetric(values: Floats, limit: Floats) -> Floats:
    return np.minimum(np.maximum(values, -limit), limit)
