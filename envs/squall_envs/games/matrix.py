"""Matrix (normal-form) games: the built-in presets, and the validation of custom payoff tables."""

import math
import reprlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from squall_core.arrays import Floats
from squall_core.errors import BadSetting
from squall_envs.games.stochastic_game import TabularGame, TransitionModel

MAX_PLAYERS, MAX_ACTIONS, MAX_JOINT_ACTIONS, MAX_PAYOFF = 12, 100, 20_000, 1e100


class MatrixGame(TabularGame):
    """A stochastic game with one state, whose episodes end after one step."""

    state_count, discount = 1, 0.0

    def __init__(self, payoffs: Floats, action_names: Sequence[str] = ()) -> None:
        self.payoffs = payoffs
        """The reward of each of N players for each joint action, shape [N, A_1, ..., A_N]."""
        self.agents, self.action_counts = len(payoffs), payoffs.shape[1:]
        self.action_names = [
            action_names or [f"action {action}" for action in range(count)] for count in self.action_counts
        ]

    @cached_property
    def dynamics(self) -> TransitionModel:
        rewards = self.payoffs.reshape(self.agents, 1, -1, 1)
        return TransitionModel(np.ones(rewards.shape[1:], np.int64), rewards)


class MatrixGamePreset(NamedTuple):
    """A two-player game. In both matrices, player 0 selects the row and player 1 the column."""

    action_names: str
    """Separated by spaces. If empty, the actions are numbered."""
    row_payoffs: list[list[float]]
    column_payoffs: Literal["zero-sum", "symmetric", "identical"] | list[list[float]]
    """A matrix, or the type of game, which derives it from `row_payoffs`."""

    def build_game(self) -> MatrixGame:
        row_payoffs = np.array(self.row_payoffs, float)
        # Unlike negation, the subtraction produces no negative zeros.
        derived = {"zero-sum": 0 - row_payoffs, "symmetric": row_payoffs.T, "identical": row_payoffs}
        column_payoffs = derived[self.column_payoffs] if isinstance(self.column_payoffs, str) else self.column_payoffs
        return MatrixGame(np.array([row_payoffs, column_payoffs]), self.action_names.split())


MATRIX_GAME_PRESETS = {
    "matching-pennies": MatrixGamePreset("heads tails", [[1, -1], [-1, 1]], "zero-sum"),
    "rock-paper-scissors": MatrixGamePreset("rock paper scissors", [[0, -1, 1], [1, 0, -1], [-1, 1, 0]], "zero-sum"),
    "tricky": MatrixGamePreset("", [[0, 3], [1, 2]], [[3, 2], [0, 1]]),
    "biased": MatrixGamePreset("", [[1, 1.75], [1.25, 1]], [[1.75, 1], [1, 1.25]]),
    "shapley": MatrixGamePreset("", [[0, 1, 0], [0, 0, 1], [1, 0, 0]], "symmetric"),
    "prisoners-dilemma": MatrixGamePreset("cooperate defect", [[3, 0], [5, 1]], "symmetric"),
    "stag-hunt": MatrixGamePreset("stag hare", [[4, 0], [3, 3]], "symmetric"),
    "chicken": MatrixGamePreset("swerve straight", [[0, -1], [1, -10]], "symmetric"),
    "battle-of-the-sexes": MatrixGamePreset("", [[2, 0], [0, 1]], [[1, 0], [0, 2]]),
    "coordination": MatrixGamePreset("", [[2, 0], [0, 1]], "identical"),
    "climbing": MatrixGamePreset("", [[11, -30, 0], [-30, 7, 6], [0, 0, 5]], "identical"),
}


def validate_payoffs(tables: Sequence[Any]) -> Floats:
    """Convert `tables`, one nested list per player, to an array [N, A_1, ..., A_N]. May raise BadSetting."""
    if not 2 <= len(tables) <= MAX_PLAYERS:
        raise BadSetting(
            "payoffs",
            f"expected 2 to {MAX_PLAYERS} tables, one per player; got {len(tables)}. "
            "Write [A, B], with B = -A for a zero-sum game.",
        )
    shape, *other_shapes = (_infer_shape(table, f"payoffs.{player}") for player, table in enumerate(tables))
    for player, other_shape in enumerate(other_shapes, 1):
        if other_shape != shape:
            raise BadSetting(
                f"payoffs.{player}",
                f"this table has shape {list(other_shape)}; expected {list(shape)}, the shape of the first. "
                "In every table, the rows are player 0's actions and the columns are player 1's.",
            )
    if len(shape) != len(tables):
        raise BadSetting(
            "payoffs",
            f"the tables have shape {list(shape)}; expected {len(tables)} dimensions, one per player. "
            "For two players, write two matrices, as in [[[1, -1], [-1, 1]], [[-1, 1], [1, -1]]].",
        )
    if max(shape) > MAX_ACTIONS or math.prod(shape) > MAX_JOINT_ACTIONS:
        raise BadSetting(
            "payoffs",
            f"the tables have shape {list(shape)}; the limit is {MAX_ACTIONS} actions per player and "
            f"{MAX_JOINT_ACTIONS:,} joint actions. Use a smaller game.",
        )
    return np.array(tables, float)


def _infer_shape(table: Any, key: str) -> tuple[int, ...]:
    """Return the shape of the nested list `table`. Raise BadSetting for `key` if it is ragged or not numeric."""
    if type(table) in (int, float) and abs(table) <= MAX_PAYOFF:
        return ()
    if not (isinstance(table, list) and table):
        raise BadSetting(
            key, f"invalid payoff {reprlib.repr(table)}; expected a number from {-MAX_PAYOFF} to {MAX_PAYOFF}."
        )
    row_shape, *other_shapes = (_infer_shape(row, f"{key}.{index}") for index, row in enumerate(table))
    for index, other_shape in enumerate(other_shapes, 1):
        if other_shape != row_shape:
            raise BadSetting(
                key,
                f"the table is ragged: row {index} has shape {list(other_shape)}, but row 0 has shape "
                f"{list(row_shape)}. Give every row the same length.",
            )
    return len(table), *row_shape
