"""How long synchronous rounds without a configured deadline wait for a slow or crashed agent."""

import numpy as np

from simulation import simulate

ONE_STRAGGLER = ["speeds=[1,1,1,1,0.1]", "stop.rounds=8"]


def simulate_rounds(*overrides):
    exchange = "exchange={kind: rounds, period: 3s, jitter: 10%}"
    return simulate("average", "agents=5", "network={}", exchange, *overrides).rounds


def test_round_waits_for_an_agent_that_is_10_times_slower_but_not_for_a_crashed_one():
    assert {row["updates"] for row in simulate_rounds(*ONE_STRAGGLER)} == {5}
    rounds = simulate_rounds(*ONE_STRAGGLER, "faults=[{at: 1s, crash: 4}]")
    assert {row["updates"] for row in rounds} == {4}
    assert rounds[0]["clock_seconds"] < 20


def test_rounds_still_wait_for_a_straggler_after_the_server_was_paused():
    rounds = simulate_rounds(*ONE_STRAGGLER, "faults=[{at: 10s, for: 200s, pause: server}]")
    assert {row["updates"] for row in rounds[1:]} == {5}


def test_stalled_agent_delays_only_the_first_round():
    end_times = [row["clock_seconds"] for row in simulate_rounds("speeds=[1,1,1,1,0.0001]", "stop.rounds=30")]
    first_duration, *later_durations = np.diff([0, *end_times])
    assert first_duration > 60
    assert max(later_durations) < 14
