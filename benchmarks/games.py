"""Minimax-Q on soccer, compared with the textbook loop that solves a linear program at every step."""

import statistics
import time
from collections.abc import Iterator

import numpy as np
from measure import SQUALL_COMMAND, Row, format_median, time_command
from scipy.optimize import linprog

import squall
from squall_agent.learners.games.update_rules import compute_q_learning_rate
from squall_envs.games.grid_games import Soccer

EXACT_START_VALUE, TOLERANCE = 0.2185, 0.02
STEP_COUNT, BASELINE_TIMEOUT_SECONDS = 1_000_000, 90


def time_soccer_training(seed: int) -> tuple[float, float]:
    """Return the seconds of the whole command, with two learners and the report, and the start value's final error."""
    run_directory = f"soccer-{seed}"
    arguments = ["run", "soccer", f"seed={seed}", f"stop.steps={STEP_COUNT}", f"--out={run_directory}"]
    seconds = time_command([*SQUALL_COMMAND, *arguments])
    return seconds, abs(squall.load(run_directory).arrays["value"][0, 0] - EXACT_START_VALUE)


def run_textbook_minimax_q() -> tuple[float, int, float]:
    """Train one learner with squall's learning rate, random actions and random start states.

    Stop when the start value is first within TOLERANCE, or after BASELINE_TIMEOUT_SECONDS. Return the elapsed
    seconds, the step count and the start value.
    """
    game, generator = Soccer(), np.random.default_rng(0)
    successors, rewards = game.dynamics
    q, visit_counts = np.zeros((2, game.state_count, 25))
    values = np.zeros(game.state_count + 1)
    state, step_count, started_at = 0, 0, time.perf_counter()
    deadline = started_at + BASELINE_TIMEOUT_SECONDS
    while abs(values[0] - EXACT_START_VALUE) > TOLERANCE and time.perf_counter() < deadline:
        entry, move_order = (state, generator.integers(25)), generator.integers(2)
        next_state = successors[entry][move_order]
        target = rewards[0][entry][move_order] + game.discount * values[next_state]
        q[entry] += compute_q_learning_rate(visit_counts[entry], 1, forgetting=5) * (target - q[entry])
        visit_counts[entry] += 1
        values[state] = -linprog(
            c=[0] * 5 + [-1],
            A_ub=np.column_stack((-q[state].reshape(5, 5).T, np.ones(5))),
            b_ub=np.zeros(5),
            A_eq=[[1] * 5 + [0]],
            b_eq=[1],
            bounds=[(0, 1)] * 5 + [(None, None)],
        ).fun
        state = next_state if next_state < game.state_count else generator.integers(game.state_count)
        step_count += 1
    return time.perf_counter() - started_at, step_count, values[0]


def benchmark_soccer() -> Iterator[Row]:
    durations, errors = zip(*map(time_soccer_training, range(5)), strict=True)
    baseline_seconds, baseline_step_count, baseline_value = run_textbook_minimax_q()
    squall_seconds = statistics.median(durations)
    baseline_converged = abs(baseline_value - EXACT_START_VALUE) <= TOLERANCE
    yield Row(
        f"Soccer's start value within {TOLERANCE}",
        f"{format_median(durations, 's')}, maximum error {max(errors):.3f}",
        f"one SciPy linear program per step: {baseline_value:.3f} "
        f"after {baseline_seconds:.0f} s and {baseline_step_count:,} steps",
        f"{'' if baseline_converged else 'over '}{baseline_seconds / squall_seconds:.1f}x, target 2x and under 60 s",
        max(errors) <= TOLERANCE and squall_seconds < min(60, baseline_seconds / 2),
    )
