"""The simulator compared with a plain NumPy loop, the CLI's run time, and the memory of a small agent."""

import statistics
from collections.abc import Iterator

import numpy as np
from bare_push_sum import ENV_COUNT, train_policy
from measure import SQUALL_COMMAND, Row, compare_costs, format_median, measure_peak_megabytes, time_call, time_command

from squall.planning.loader import load_plan
from squall.planning.plan import Plan
from squall.simulation.event_driven import Simulation
from squall_envs.mdp.solver import Mdp

AGENT_COUNT, STATE_COUNT, TICK_COUNT, LOSS_PROBABILITY = 6, 5, 4000, 0.1
EDGES = [[agent, (agent + 1) % AGENT_COUNT] for agent in range(AGENT_COUNT)] + [[1, 3], [3, 5], [5, 1]]


def generate_mdp() -> tuple[np.ndarray, np.ndarray]:
    """Return transitions [S, A, S] and rewards [N, S, A]. Agents pay for being active, and for any unmet demand."""
    generator = np.random.default_rng(0)
    is_active = np.indices((2,) * AGENT_COUNT).reshape(AGENT_COUNT, 1, -1)
    shortfall = np.maximum(np.linspace(1, 5, STATE_COUNT)[:, None] - is_active.sum(0), 0)
    rewards = -generator.uniform(0.6, 1.4, (AGENT_COUNT, 1, 1)) * is_active - 0.5 * shortfall
    return generator.dirichlet(np.ones(STATE_COUNT), (STATE_COUNT, 2**AGENT_COUNT)), rewards


def build_gossip_plan(transitions: np.ndarray, rewards: np.ndarray) -> Plan:
    """Write the MDP to table.npz, and return a plan that trains on it with the baseline's graph and loss."""
    shape = (STATE_COUNT, *[2] * AGENT_COUNT)
    np.savez("table", transitions=transitions.reshape(*shape, -1), rewards=rewards.reshape(-1, *shape))
    return load_plan(
        {
            "task": {"kind": "table", "file": "table.npz"},
            "learner": {"features": "joint"},
            "exchange": {"edges": EDGES},
            "network": {"delay": "0ms..20ms", "loss": LOSS_PROBABILITY},
            "stop": {"steps": ENV_COUNT * TICK_COUNT},
        }
    )


def time_simulator(plan: Plan) -> float:
    return time_call(lambda: Simulation(plan, lambda record: None).run())


def run_numpy_baseline(transitions: np.ndarray, rewards: np.ndarray) -> None:
    policy = train_policy(transitions, rewards, EDGES, TICK_COUNT, LOSS_PROBABILITY)
    mdp = Mdp(transitions, rewards.mean(0), (2,) * AGENT_COUNT)
    gain = mdp.compute_gain(np.stack([1 - policy, policy], -1))
    initial_gain = mdp.compute_gain(mdp.build_uniform_policy())
    assert gain - initial_gain > 0.8 * (mdp.optimal_gain - initial_gain), f"the baseline did not learn: gain={gain}"


def benchmark_simulator() -> Iterator[Row]:
    transitions, rewards = generate_mdp()
    plan = build_gossip_plan(transitions, rewards)
    squall_times, numpy_times = [], []
    for _ in range(5):
        squall_times.append(time_simulator(plan))
        numpy_times.append(time_call(lambda: run_numpy_baseline(transitions, rewards)))
    label = f"{AGENT_COUNT * ENV_COUNT * TICK_COUNT:,} agent transitions, simulator"
    yield compare_costs(label, "s", squall_times, "plain NumPy", numpy_times, 0.5)


def benchmark_footprint() -> Iterator[Row]:
    for arguments, max_seconds in ((["--help"], 0.3), (["run", "microgrid"], 10)):
        durations = [time_command([*SQUALL_COMMAND, *arguments]) for _ in range(5)]
        yield Row(
            f"`squall {' '.join(arguments)}`",
            format_median(durations, "s"),
            "",
            f"under {max_seconds} s",
            statistics.median(durations) < max_seconds,
        )
    megabytes = measure_peak_megabytes([*SQUALL_COMMAND, "run", "microgrid", "--on", "local"], "agent")
    yield Row("Peak memory of a linear agent's process", f"{megabytes:.0f} MB", "", "under 100 MB", megabytes < 100)
