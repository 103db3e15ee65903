"""The `clusters` task: decentralized load balancing among N compute clusters on a graph, each controlled by one agent.

Time is in ticks; one tick is one step of all B copies of the environment. A cluster runs one job at a time, in the
order of acceptance. Its backlog is the time until it finishes all accepted jobs, and a job's wait is the time from its
arrival until it starts, including transfers.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from squall_core.arrays import Bools, Floats, Ints, NamedArrays
from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Count
from squall_core.errors import BadSetting
from squall_core.graphs import GRAPHS, Edge, Graph, GraphSettings
from squall_core.interfaces.environment import Environment, Outcome, View
from squall_core.interfaces.task import SharedTaskSettings, require_agent_count
from squall_core.randomness import stream
from squall_envs.games.stochastic_game import Game, sample_actions
from squall_envs.mdp.base import SCORE_WINDOW_STEPS

MAX_CLUSTERS = 100
BACKLOG_THRESHOLDS = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 5, 8])
"""In multiples of the mean job size. A cluster observes the number of thresholds that its backlog exceeds."""
_HIGH_LOAD, _LOW_LOAD = 0.9, 0.3
_WARMUP_TICKS, _MEASURED_TICKS, _BASELINE_EPISODES, _MAX_EVALUATION_ENVS = 200, 400, 100, 2000


class LoadBalancingTask(Game):
    """Action 0 accepts the jobs that reach a cluster in this tick, and action k forwards them to its k-th neighbor."""

    score_name = "mean wait in ticks"
    state_count, discount = len(BACKLOG_THRESHOLDS) + 1, 0.0

    def __init__(self, settings: "LoadBalancingSettings", loads: list[float], graph: Graph, seed: int) -> None:
        self.settings, self.loads, self.agents, self._seed = settings, np.array(loads), graph.agents, seed
        next_hops = [[cluster, *neighbors] for cluster, neighbors in enumerate(graph.out_neighbours)]
        self.action_counts = tuple(map(len, next_hops))
        self.next_hops = np.array([np.resize(row, max(self.action_counts)) for row in next_hops])
        """The cluster to which each cluster's actions send a job, shape [N, A]. Short rows are padded by repetition."""

    def environment(self, env_count: int, generator: np.random.Generator) -> "QueueEnvironment":
        return QueueEnvironment(self, env_count, generator)

    def has_reliable_score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> bool:
        return bool(world_metrics.get("settled"))

    def get_summary_details(self, agent_arrays: Sequence[NamedArrays]) -> dict[str, Any]:
        accept_probabilities = [
            arrays["policy"][:, 0].round(3).tolist() if "policy" in arrays else None for arrays in agent_arrays
        ]
        return {"clusters": {"baselines": self.baselines, "keeping": accept_probabilities}}

    def get_notes(self) -> list[str]:
        waits = (f"{name} {'unbounded' if wait is None else f'{wait:.3g}'}" for name, wait in self.baselines.items())
        return [f"Mean waits of the baselines, in ticks: {', '.join(waits)}."]

    def evaluate_policies(
        self, policies: Sequence[Floats], episode_count: int, generator: np.random.Generator
    ) -> dict[str, Floats]:
        def step_policies(env: QueueEnvironment) -> None:
            env.step(sample_actions(policies, env.build_view().observations, generator))

        env_counts = np.diff([*range(0, episode_count, _MAX_EVALUATION_ENVS), episode_count])
        return {
            self.score_name: np.concatenate(
                [self._simulate_waits(step_policies, env_count, generator) for env_count in env_counts]
            )
        }

    @cached_property
    def baselines(self) -> dict[str, float | None]:
        """The mean wait under each of three fixed routing rules, or None if it is unbounded."""
        generator = stream(self._seed, "baselines")
        uniform_policies = [np.full((self.state_count, count), 1 / count) for count in self.action_counts]
        random_waits = self.evaluate_policies(uniform_policies, _BASELINE_EPISODES, generator)[self.score_name]
        dispatcher_waits = self._simulate_waits(QueueEnvironment.step_dispatcher, _BASELINE_EPISODES, generator)
        return {
            "keeping every job": self.compute_wait_without_forwarding(),
            "random forwarding": float(random_waits.mean()),
            "all-seeing dispatcher": float(dispatcher_waits.mean()),
        }

    def compute_wait_without_forwarding(self) -> float | None:
        """Return the exact mean wait if every cluster accepts all its jobs, or None if a queue is unstable.

        Each cluster is a GI/M/1 queue with geometric interarrival times T. The mean wait is job_size * s / (1 - s),
        where s < 1 solves s = E[exp(-(1 - s) * T / job_size)].
        """
        from scipy.optimize import brentq

        if self.loads.max() >= 1:
            return None
        job_size = self.settings.job_size

        def compute_mean_wait(load: float) -> float:
            def compute_residual(idle_probability: float) -> float:
                # The equation in terms of idle_probability = 1 - s, with its trivial root s = 1 divided out.
                growth = math.expm1(idle_probability / job_size)
                return growth / idle_probability / (load / job_size + growth) - 1

            return job_size / brentq(compute_residual, 1e-300, 1) - job_size

        return float(sum(load * compute_mean_wait(load) for load in self.loads if load) / self.loads.sum())

    @cached_property
    def transfer_ticks(self) -> Floats:
        """The transfer time along the shortest path between clusters, shape [N, N]. It is infinite beyond `hops`."""
        from scipy.sparse.csgraph import shortest_path

        adjacency = np.zeros((self.agents, self.agents))
        np.put_along_axis(adjacency, self.next_hops, 1, axis=1)
        hops = shortest_path(adjacency)
        # The clip avoids inf * 0 for unreachable clusters.
        return np.where(hops <= self.settings.hops, hops.clip(max=self.agents) * self.settings.transfer, np.inf)

    def _simulate_waits(
        self, step_env: Callable[["QueueEnvironment"], None], env_count: int, generator: np.random.Generator
    ) -> Floats:
        """Call `step_env` once per tick on a new environment, and return the waits [env_count] after the warmup.

        Each copy's total wait is divided by the mean job count of all copies, so the mean is that over all jobs.
        """
        env, totals = self.environment(env_count, generator), np.zeros((2, env_count))
        for tick in range(_WARMUP_TICKS + _MEASURED_TICKS):
            step_env(env)
            totals += env.tick_totals * (tick >= _WARMUP_TICKS)
        return totals[0] / (totals[1].mean() or 1)


class QueueEnvironment(Environment):
    """Simulates the job queues of all clusters in `env_count` independent copies."""

    def __init__(self, task: LoadBalancingTask, env_count: int, generator: np.random.Generator) -> None:
        self._task, self._settings, self._generator = task, task.settings, generator
        self._env_indices = np.arange(env_count)
        self._backlog = np.zeros((task.agents, env_count))
        self.tick_totals = np.zeros((2, env_count))
        """The total wait and the number of the jobs that arrived in the last tick, shape [2, B]."""
        self._recent_totals: deque[Floats] = deque(maxlen=math.ceil(SCORE_WINDOW_STEPS / env_count))
        """The `tick_totals` of each recent tick, summed over the copies."""

    def build_view(self) -> View:
        return View(list(np.searchsorted(BACKLOG_THRESHOLDS * self._settings.job_size, self._backlog)))

    def reset(self) -> View:
        return self.build_view()

    def step(self, actions: Ints) -> Outcome:
        """Route the new jobs by `actions` [B, N]. A cluster that decides on a job gets minus its remaining wait."""
        backlog, ticks_per_hop = self._backlog.copy(), self._settings.transfer
        clusters = np.arange(self._task.agents)[:, None]
        next_hops = self._task.next_hops[clusters, actions.T]
        # path[k] [N, B] is the location, after k hops, of a job that arrives at each cluster.
        path, hop_counts = [np.broadcast_to(clusters, next_hops.shape)], np.zeros(next_hops.shape)
        for _ in range(self._settings.hops):
            path.append(next_hops[path[-1], self._env_indices])
            hop_counts += path[-1] != path[-2]
        has_job, waits = self._run_tick(lambda origin: (path[-1][origin], ticks_per_hop * hop_counts[origin]))
        rewards = np.zeros(next_hops.shape)
        for hop, locations in enumerate(path[:-1]):
            has_decision = has_job & (hop <= hop_counts)
            remaining_waits = waits[has_decision] - hop * ticks_per_hop
            np.subtract.at(rewards, (locations[has_decision], has_decision.nonzero()[1]), remaining_waits)
        return Outcome(backlog.T, rewards, self.build_view())

    def step_dispatcher(self) -> None:
        """Run one tick of the centralized baseline: each job goes to the reachable cluster that can start it first."""

        def route_to_earliest_start(origin: int) -> tuple[Ints, Floats]:
            transfer_ticks = self._task.transfer_ticks[origin]
            destinations = np.maximum(self._backlog, transfer_ticks[:, None]).argmin(0)
            return destinations, transfer_ticks[destinations]

        self._run_tick(route_to_earliest_start)

    def metrics(self) -> dict[str, float]:
        total_wait, job_count = sum(self._recent_totals, np.zeros(2)).tolist()
        is_window_full = len(self._recent_totals) == self._recent_totals.maxlen
        return {"score": total_wait / job_count, "settled": is_window_full} if job_count else {}

    def state(self) -> NamedArrays:
        return {"recent": np.array(self._recent_totals), "backlog": self._backlog}

    def restore(self, state: NamedArrays) -> None:
        self._recent_totals.extend(state["recent"])
        self._backlog = state["backlog"].copy()

    def _run_tick(self, route_job: Callable[[int], tuple[Ints, Floats]]) -> tuple[Bools, Floats]:
        """Sample and enqueue one tick's jobs. Return where a job arrived and how long it waits, both [N, B].

        `route_job(origin)` returns the destinations [B] and transfer times [B] of the jobs that arrive at `origin`.
        """
        job_size, shape = self._settings.job_size, self._backlog.shape
        has_job = self._generator.random(shape) < self._task.loads[:, None] / job_size
        service_times, waits = self._generator.exponential(job_size, shape), np.zeros(shape)
        for origin in self._generator.permutation(self._task.agents):
            (destinations, transfer_ticks), env_indices = route_job(origin), has_job[origin].nonzero()[0]
            queues = destinations[env_indices], env_indices
            waits[origin, env_indices] = start_times = np.maximum(self._backlog[queues], transfer_ticks[env_indices])
            self._backlog[queues] = start_times + service_times[origin, env_indices]
        self._backlog = np.maximum(self._backlog - 1, 0)
        self.tick_totals = np.stack((waits.sum(0), has_job.sum(0)))
        self._recent_totals.append(self.tick_totals.sum(1))
        return has_job, waits


class LoadBalancingSettings(SharedTaskSettings):
    """Clusters on a graph receive jobs, and each decides whether to run a job or forward it to a neighbor."""

    default_learner = "wpl"
    default_exchange = "none"
    default_stop = StopCriteria(steps=500_000)

    copies: Count = Field(256, le=65_536)
    loads: list[Annotated[float, Field(ge=0)]] | None = Field(None, min_length=2, max_length=MAX_CLUSTERS)
    """Each cluster's arriving work, as a fraction of its capacity. By default, 0.9 for the first third, else 0.3."""
    graph: Literal["ring", "exponential", "complete", "random"] = "ring"
    """The topology that connects the clusters."""
    edges: list[Edge] | None = Field(None, max_length=MAX_CLUSTERS**2)
    """Undirected edges, as pairs of cluster indices. They override `graph`."""
    job_size: float = Field(2.0, ge=1, le=20)
    """The mean running time of a job, in ticks."""
    transfer: float = Field(0.2, ge=0, le=1e6)
    """The time to forward a job by one hop, in ticks."""
    hops: Count = Field(3, le=16)
    """The maximum number of hops of a job. The cluster that the last hop reaches must run it."""

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> LoadBalancingTask:
        cluster_count = len(self.loads) if self.loads else agent_count or 9
        require_agent_count(agent_count, cluster_count, "`loads`")
        if not 2 <= cluster_count <= MAX_CLUSTERS:
            raise BadSetting("", f"`agents` is {cluster_count}; expected 2 to {MAX_CLUSTERS}, one per cluster.")
        loads = self.loads or [_HIGH_LOAD if 3 * index < cluster_count else _LOW_LOAD for index in range(cluster_count)]
        if not 1e-6 <= max(loads) <= self.job_size:
            raise BadSetting(
                "loads",
                f"the largest load is {max(loads):g}; expected a value from 1e-6 to `job_size` ({self.job_size:g}), "
                "because a cluster receives at most one job per tick.",
            )
        edges = (
            list(GraphSettings.parse(self.graph, GRAPHS).edges(cluster_count, stream(seed, "clusters")))
            if self.edges is None
            else self.edges
        )
        for edge in edges:
            if not all(0 <= cluster < cluster_count for cluster in edge):
                raise BadSetting(
                    "edges", f"{list(edge)} is out of range; expected cluster indices from 0 to {cluster_count - 1}."
                )
        return LoadBalancingTask(self, loads, Graph.from_edges(cluster_count, edges).to_undirected(), seed)
