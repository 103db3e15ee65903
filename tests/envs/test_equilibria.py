"""The equilibrium solvers, and the built-in games against their known equilibria and values."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.optimize import linprog

from squall_envs.games import equilibria
from squall_envs.games.equilibria import solve_maximin, solve_nash
from squall_envs.games.grid_games import GRID_GAMES, Soccer
from squall_envs.games.matrix import MATRIX_GAME_PRESETS, MatrixGame

# Few distinct payoffs make a game degenerate, and nearly equal payoffs make it nearly degenerate.
PAYOFF_ENTRIES = st.sampled_from(
    [
        st.sampled_from([0.0, 1.0]),
        st.sampled_from([-1.0, 0.0, 1.0]),
        st.sampled_from([0.0, 1e-13, 1e-10, 1e-7, 1 - 1e-11, 1.0]),
        st.floats(-1e100, 1e100),
        st.floats(-1, 1),
    ]
)
SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=7)
GAMES = st.tuples(SHAPES, PAYOFF_ENTRIES).flatmap(
    lambda pair: arrays(float, (2, *pair[0]), elements=pair[1], fill=st.nothing())
)


def assert_equilibrium(a, b, x, y):
    """Assert that the mixed strategies `x` and `y` are a Nash equilibrium of the payoff matrices `a` and `b`."""
    for strategy, payoffs, opponent_strategy in ((x, a, y), (y, b.T, x)):
        assert strategy.min() >= 0
        assert strategy.sum() == pytest.approx(1, abs=1e-12)
        q = (payoffs - payoffs.min()) @ opponent_strategy / (np.ptp(payoffs) or 1)
        assert q.max() - strategy @ q <= 1e-9


@given(GAMES)
@settings(max_examples=200)
def test_solvers_return_an_equilibrium_of_any_game(game):
    a, b = game
    assert_equilibrium(a, b, *solve_nash(a, b))
    assert_equilibrium(a, -a, *solve_nash(a, -a))
    for payoffs, x, y in zip(game, *solve_maximin(game), strict=True):
        assert_equilibrium(payoffs, -payoffs, x, y)


@pytest.mark.parametrize("game_count", [300, pytest.param(20_000, marks=pytest.mark.slow)])
def test_lemke_howson_finds_an_equilibrium_of_degenerate_games(game_count):
    """Call the pivoting directly: most of these games have a pure equilibrium, for which `solve_nash` skips it."""
    generator = np.random.default_rng(0)
    for _ in range(game_count):
        a, b = generator.integers(3, size=(2, *generator.integers(1, 8, 2))) / 2
        assert_equilibrium(a, b, *equilibria._run_lemke_howson(a, b))


def test_maximin_recovers_from_an_invalid_simplex_solution(monkeypatch):
    monkeypatch.setattr(equilibria, "_run_simplex", lambda games: (np.full((1, 2), 0.5), np.full((1, 2), np.nan)))
    np.testing.assert_allclose(solve_maximin(np.array([[[3.0, -1], [-2, 1]]]))[0], [[3 / 7, 4 / 7]])


def test_zero_sum_values_match_scipy():
    games = np.random.default_rng(0).normal(-3, 1, (20, 4, 6))
    for game, x in zip(games, solve_maximin(games)[0], strict=True):
        constraints = np.column_stack((-game.T, np.ones(6)))
        bounds = [(0, 1)] * 4 + [(None, None)]
        solution = linprog([0] * 4 + [-1], constraints, np.zeros(6), [[1] * 4 + [0]], [1], bounds)
        assert (x @ game).min() == pytest.approx(-solution.fun)


@pytest.mark.parametrize(
    ("name", "x", "y", "value"),
    [
        ("matching-pennies", [1 / 2] * 2, [1 / 2] * 2, 0),
        ("tricky", [1 / 2] * 2, [1 / 2] * 2, 1.5),
        ("biased", [1 / 4, 3 / 4], [3 / 4, 1 / 4], 1.1875),
        ("rock-paper-scissors", [1 / 3] * 3, [1 / 3] * 3, 0),
        ("shapley", [1 / 3] * 3, [1 / 3] * 3, 1 / 3),
        ("prisoners-dilemma", [0, 1], [0, 1], 1),
        ("stag-hunt", [1, 0], [1, 0], 4),
    ],
)
def test_classic_game_has_its_known_equilibrium(name, x, y, value):
    game = MATRIX_GAME_PRESETS[name].build_game()
    np.testing.assert_allclose(solve_nash(*game.payoffs), [x, y], atol=1e-9)
    np.testing.assert_allclose(
        game.compute_exploitability([np.array([x]), np.array([y])]), [[value] * 2, [0, 0]], atol=1e-9
    )


def test_exploitability_is_best_response_value_minus_current_value():
    payoffs = np.random.default_rng(0).normal(size=(3, 2, 3, 4))
    x, y, z = policies = [np.random.default_rng(count).dirichlet(np.ones(count)) for count in (2, 3, 4)]
    q = [
        np.einsum("abc,b,c->a", payoffs[0], y, z),
        np.einsum("abc,a,c->b", payoffs[1], x, z),
        np.einsum("abc,a,b->c", payoffs[2], x, y),
    ]
    values = [policy @ action_values for policy, action_values in zip(policies, q, strict=True)]
    exploitability = MatrixGame(payoffs).compute_exploitability([policy[None] for policy in policies])
    np.testing.assert_allclose(exploitability, [values, np.subtract(list(map(max, q)), values)])


def test_soccer_has_760_states_and_an_initial_value_of_0_2185():
    game = Soccer()
    (successors, rewards), values = game.dynamics, np.zeros(761)
    for _ in range(100):
        q = (rewards[0] + 0.9 * values[successors]).mean(2).reshape(760, 5, 5)
        x, y = solve_maximin(q)
        values[:760] = np.einsum("sa,sab,sb->s", x, q, y)
    state_without_ball = game.positions.index(((3, 2), (1, 1), 1))
    np.testing.assert_allclose(values[[0, state_without_ball]], [0.2185, -0.2185], atol=1e-4)
    np.testing.assert_allclose(game.compute_exploitability([x, y]), [[0.2185, -0.2185], [0, 0]], atol=1e-4)
    assert game.compute_exploitability([x, np.full((760, 5), 0.2)]).gains[1] > 0.1


@pytest.mark.parametrize(
    ("name", "routes", "values"),
    [
        ("grid-game-1", [{(0, 0): 0, (0, 1): 0, (0, 2): 3, (1, 2): 3}, {(2, 0): 2, (1, 0): 0, (1, 1): 2}], [97.03] * 2),
        ("grid-game-2", [{(0, 0): 3}, {(2, 2): 2}], [98.01, 49.005]),
    ],
)
def test_grid_game_routes_are_equilibria_with_the_published_values(name, routes, values):
    """A route maps cells to actions. In all other cells the player takes action 0 (up)."""
    game = GRID_GAMES[name]()
    actions = [[route.get(cells[player], 0) for cells in game.positions] for player, route in enumerate(routes)]
    exploitability = game.compute_exploitability(list(np.eye(4)[actions]))
    np.testing.assert_allclose(exploitability, [values, [0, 0]], atol=1e-3)
