"""Two-player gridworld games: soccer (Littman 1994), and the two grid games of Hu and Wellman (2003).

A cell is (column, row), with (0, 0) at the bottom left. A player that moves into a wall stays in its cell.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import permutations, product
from typing import Any

import numpy as np

from squall_envs.games.stochastic_game import TabularGame, TransitionModel

Cell = tuple[int, int]
Position = tuple[Any, ...]
"""The cells of both players. In soccer, a third entry is the index of the player that has the ball."""
Transition = tuple[Position | None, tuple[float, float]]
"""The next position, or None if the episode ends, and the rewards of both players."""
MOVES = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0), "stand": (0, 0)}


class GridGame(TabularGame):
    """Builds the tables of a game by enumerating the transitions of all positions and moves."""

    agents = 2
    column_count: int
    row_count: int

    def __init__(self, initial_position: Position, positions: Iterable[Position], moves: list[str]) -> None:
        self.positions = [initial_position, *(position for position in positions if position != initial_position)]
        """The position of each state, by state index."""
        self.state_count = len(self.positions)
        self.action_names, self.action_counts = [moves] * 2, (len(moves),) * 2

    @abstractmethod
    def list_transitions(self, position: Position, moves: tuple[str, ...]) -> list[Transition]:
        """Return the equally likely results of the players' `moves`. Every call must return the same number."""

    @cached_property
    def dynamics(self) -> TransitionModel:
        state_by_position = {position: state for state, position in enumerate([*self.positions, None])}
        transitions = [
            transition
            for position, moves in product(self.positions, product(*self.action_names))
            for transition in self.list_transitions(position, moves)
        ]
        successors = np.array([state_by_position[position] for position, _ in transitions])
        rewards = np.array([rewards for _, rewards in transitions], float).T
        shape = self.state_count, self.action_counts[0] ** 2, -1
        return TransitionModel(successors.reshape(shape), rewards.reshape(2, *shape))

    def _iterate_cell_pairs(self) -> Iterable[tuple[Cell, Cell]]:
        """Iterate over all ordered pairs of distinct cells."""
        return permutations(product(range(self.column_count), range(self.row_count)), 2)

    def _apply_move(self, cell: Cell, move: str) -> Cell:
        column, row = cell[0] + MOVES[move][0], cell[1] + MOVES[move][1]
        return (column, row) if 0 <= column < self.column_count and 0 <= row < self.row_count else cell


class Soccer(GridGame):
    """A zero-sum game in which player 0 starts with the ball and attacks the left goal.

    The two moves are applied in random order. A move into the opponent's cell fails and gives the opponent the ball.
    """

    column_count, row_count, discount = 5, 4, 0.9

    def __init__(self) -> None:
        positions = ((*cells, ball_holder) for cells in self._iterate_cell_pairs() for ball_holder in (0, 1))
        super().__init__(((3, 2), (1, 1), 0), positions, list(MOVES))

    def list_transitions(self, position: Position, moves: tuple[str, ...]) -> list[Transition]:
        return [self._apply_moves_in_order(position, moves, order) for order in ((0, 1), (1, 0))]

    def _apply_moves_in_order(self, position: Position, moves: tuple[str, ...], order: tuple[int, int]) -> Transition:
        *cells, ball_holder = position
        for player in order:
            (column, row), move = cells[player], moves[player]
            if player == ball_holder and row in (1, 2) and (column, move) in ((0, "left"), (4, "right")):
                return None, (1, -1) if move == "left" else (-1, 1)
            if (target := self._apply_move(cells[player], move)) == cells[1 - player]:
                ball_holder = 1 - player
            else:
                cells[player] = target
        return (*cells, ball_holder), (0, 0)


class HuWellmanGridGame(GridGame):
    """A general-sum game that ends when a player reaches its cell in `goals`, for a reward of 100.

    Players that move into the same cell, other than a goal, keep their cells and get -1. If `has_barriers`, a move up
    from a bottom corner fails with probability 0.5.
    """

    column_count, row_count, discount = 3, 3, 0.99
    _BOTTOM_CORNERS = (0, 0), (2, 0)

    def __init__(self, goals: tuple[Cell, Cell], has_barriers: bool) -> None:
        self._goals, self._has_barriers = goals, has_barriers
        positions = (cells for cells in self._iterate_cell_pairs() if cells[0] != goals[0] and cells[1] != goals[1])
        super().__init__(self._BOTTOM_CORNERS, positions, list(MOVES)[:4])

    def list_transitions(self, position: Position, moves: tuple[str, ...]) -> list[Transition]:
        targets = []
        for cell, move in zip(position, moves, strict=True):
            can_fail = self._has_barriers and move == "up" and cell in self._BOTTOM_CORNERS
            targets.append((self._apply_move(cell, move), cell if can_fail else self._apply_move(cell, move)))
        return [self._resolve_targets(position, cells) for cells in product(*targets)]

    def _resolve_targets(self, position: Position, targets: tuple[Cell, ...]) -> Transition:
        """Return the transition in which the players try to move from `position` to the cells `targets`."""
        is_at_goal = targets[0] == self._goals[0], targets[1] == self._goals[1]
        if any(is_at_goal):
            return None, (100 * is_at_goal[0], 100 * is_at_goal[1])
        return (position, (-1, -1)) if targets[0] == targets[1] else (targets, (0, 0))


GRID_GAMES: dict[str, Callable[[], GridGame]] = {
    "soccer": Soccer,
    "grid-game-1": lambda: HuWellmanGridGame(goals=((2, 2), (0, 2)), has_barriers=False),
    "grid-game-2": lambda: HuWellmanGridGame(goals=((1, 2), (1, 2)), has_barriers=True),
}
