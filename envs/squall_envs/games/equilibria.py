"""Nash equilibria of two-player matrix games, by the Lemke-Howson algorithm or, for zero-sum games, the simplex method.

Both players' payoff matrices have shape [m, n]. The row player's mixed strategy is x [m], and the column player's is
y [n].
"""

import numpy as np

from squall_core.arrays import Array, Floats, Ints

MAX_SOLVABLE_ACTIONS = 32
"""With more actions per player, the exact arithmetic of `solve_nash` takes seconds."""
_TOLERANCE = 1e-10
_FIXED_POINT_SCALE = 2.0**40
# Pure equilibria whose normalized payoff sums differ by at most this are tied. A learner's payoff estimates are noisy,
# and the selected equilibrium must not change with that noise.
_WELFARE_TOLERANCE = 0.1


def solve_nash(row_payoffs: Floats, column_payoffs: Floats) -> tuple[Floats, Floats]:
    """Return one Nash equilibrium (x, y) of a general-sum game, accurate to 1e-9 of each player's payoff range.

    It is the first pure equilibrium whose welfare, the sum of the normalized payoffs, is within _WELFARE_TOLERANCE of
    the best pure one. It is mixed only if no pure equilibrium exists.
    """
    a, b = _normalize_payoffs(row_payoffs), _normalize_payoffs(column_payoffs)
    is_equilibrium = (a >= a.max(0) - _TOLERANCE) & (b >= b.max(1, keepdims=True) - _TOLERANCE)
    if not is_equilibrium.any():
        return _run_lemke_howson(a, b)
    welfare = np.where(is_equilibrium, a + b, -np.inf)
    row, column = np.argwhere(welfare >= welfare.max() - _WELFARE_TOLERANCE)[0]
    return np.eye(a.shape[0])[row], np.eye(a.shape[1])[column]


def solve_maximin(payoffs: Floats) -> tuple[Floats, Floats]:
    """Return the equilibria (x [k, m], y [k, n]) of k zero-sum games, from the row player's `payoffs` [k, m, n].

    The accuracy is that of `solve_nash`.
    """
    games = _normalize_payoffs(payoffs)
    with np.errstate(all="ignore"):
        x, y = _run_simplex(games + 1)
        duality_gaps = np.einsum("kmn,kn->km", games, y).max(1) - np.einsum("kmn,km->kn", games, x).min(1)
    # Rounding can select a wrong pivot when entries are almost tied. The negated test also catches NaN.
    for index in np.flatnonzero(~(duality_gaps <= _TOLERANCE)):
        x[index], y[index] = _run_lemke_howson(games[index], 1 - games[index])
    return x, y


def _normalize_payoffs(payoffs: Floats) -> Floats:
    """Shift and scale each matrix to the range [0, 1], which preserves its equilibria."""
    shifted = payoffs - payoffs.min((-2, -1), keepdims=True)
    span = shifted.max((-2, -1), keepdims=True)
    return shifted / np.where(span > 0, span, 1)


def _run_simplex(games: Floats) -> tuple[Floats, Floats]:
    """Maximize sum(y) subject to G y <= 1 and y >= 0, for all positive matrices G in `games` [k, m, n] at once.

    Return the dual solutions x [k, m] and the primal solutions y [k, n], each normalized to sum to 1.
    """
    game_count, row_count, column_count = games.shape
    # A condensed tableau has the right-hand side in its last column, and the objective in its last row.
    tableaux = np.zeros((game_count, row_count + 1, column_count + 1))
    tableaux[:, :-1, :-1], tableaux[:, :-1, -1], tableaux[:, -1, :-1] = games, 1, -1
    # The variable of each column (nonbasic), then of each row (basic). Variables 0 to n - 1 are y; the rest are slacks.
    variables = np.tile(np.arange(column_count + row_count), (game_count, 1))
    for _ in range(20 * (row_count + column_count)):
        reduced_costs = tableaux[:, -1, :-1]
        unsolved = np.flatnonzero(reduced_costs.min(1) < -1e-12)
        if not len(unsolved):
            break
        batch, tableau, column = np.arange(len(unsolved)), tableaux[unsolved], reduced_costs[unsolved].argmin(1)
        pivot_column = tableau[batch, :, column]
        row = np.where(pivot_column[:, :-1] > 1e-11, tableau[:, :-1, -1] / pivot_column[:, :-1], np.inf).argmin(1)
        tableau[batch, :, column] = 0
        tableau[batch, row, column] = 1
        pivot_row = tableau[batch, row] / pivot_column[batch, row, None]
        tableau -= pivot_column[:, :, None] * pivot_row[:, None, :]
        tableau[batch, row] = pivot_row
        tableaux[unsolved] = tableau
        swap_indices = np.stack((column, column_count + row))
        variables[unsolved, swap_indices] = variables[unsolved, swap_indices[::-1]]
    variable_positions = variables.argsort(1)
    dual = np.pad(tableaux[:, -1, :-1], ((0, 0), (0, row_count)))
    primal = np.pad(tableaux[:, :-1, -1], ((0, 0), (column_count, 0)))
    x = np.take_along_axis(dual, variable_positions[:, column_count:], 1).clip(0)
    y = np.take_along_axis(primal, variable_positions[:, :column_count], 1).clip(0)
    return x / x.sum(1, keepdims=True), y / y.sum(1, keepdims=True)


def _run_lemke_howson(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """Return an equilibrium (x, y) for the row player's payoffs `a` and the column player's `b`, both in [0, 1].

    Labels 0 to m - 1 are the rows, and the next n are the columns. Exact integer arithmetic and lexicographic pivoting
    guarantee termination, also for degenerate games.
    """
    row_count, column_count = a.shape
    integer_a, integer_b = (np.rint((1 + payoffs) * _FIXED_POINT_SCALE).astype(np.int64) for payoffs in (a, b))
    polytopes = _Polytope(integer_b.T, first_slack_label=row_count), _Polytope(integer_a, first_slack_label=0)
    player, label = 0, polytopes[0].pivot(0)
    while label != 0:
        player = 1 - player
        label = polytopes[player].pivot(label)
    return (
        polytopes[0].compute_strategy(range(row_count)),
        polytopes[1].compute_strategy(range(row_count, row_count + column_count)),
    )


class _Polytope:
    """A player's best-response polytope {z >= 0: matrix z <= 1}.

    Its tableau holds arbitrary-precision integers, with one column per label and then the right-hand side.
    """

    def __init__(self, matrix: Ints, first_slack_label: int) -> None:
        slacks = np.eye(row_count := len(matrix), dtype=np.int64)
        blocks = (matrix, slacks) if first_slack_label else (slacks, matrix)
        self._tableau: Array = np.column_stack((*blocks, np.ones(row_count, np.int64))).astype(object)
        self._basis = list(range(first_slack_label, first_slack_label + row_count))
        self._ratio_test_columns = [-1, *self._basis]
        self._determinant = 1

    def pivot(self, entering_label: int) -> int:
        """Bring `entering_label` into the basis, and return the label that leaves it."""
        tableau, column = self._tableau, self._tableau[:, entering_label]
        # The lexicographic minimum-ratio test, cross-multiplied to avoid division.
        row, *other_rows = np.flatnonzero(column > 0)
        for other_row in other_rows:
            differences = (
                tableau[other_row, index] * column[row] - tableau[row, index] * column[other_row]
                for index in self._ratio_test_columns
            )
            row = other_row if next(filter(None, differences)) < 0 else row
        # In integer pivoting, the division by the previous pivot element is exact.
        self._tableau = (tableau * column[row] - np.outer(column, tableau[row])) // self._determinant
        self._tableau[row], self._determinant = tableau[row], column[row]
        leaving_label, self._basis[row] = self._basis[row], entering_label
        return leaving_label

    def compute_strategy(self, labels: range) -> Floats:
        """Return the values of the variables `labels` at the current vertex, normalized to sum to 1."""
        basic_values = dict(zip(self._basis, self._tableau[:, -1], strict=True))
        weights = [basic_values.get(label, 0) for label in labels]
        total = sum(weights)
        return np.array([weight / total for weight in weights])
