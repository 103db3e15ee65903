"""Estimates a run's duration, and derives each node's stop criteria and the interval between status reports."""

import math

from squall.planning.plan import Plan
from squall_core.config.stop_criteria import StopCriteria
from squall_core.interfaces.task import SharedTaskSettings

_TARGET_REPORT_COUNT = 150
_MIN_REPORT_SECONDS, _MAX_REPORT_SECONDS = 0.02, 2.0
_MAX_REPORT_SECONDS_WITH_TARGET_SCORE = 0.1


class RunTiming:
    """The timing that follows from `exchange.period`, `speeds` and `stop`. Times are on the run's clock.

    Attributes:
        period: The mean seconds between the local updates of an agent with speed 1.
        mean_intervals: The mean seconds between local updates, per agent.
        relative_rates: Each agent's update rate divided by the mean over all agents.
        expected_seconds: The estimated duration of the run, or infinity if it only stops on a score.
        report_seconds: The interval between a node's status reports.
    """

    def __init__(self, plan: Plan) -> None:
        experiment = plan.experiment
        assert experiment.speeds is not None
        assert experiment.exchange.period is not None
        self._stop, self._agent_count, self._topology = experiment.stop, plan.task.agents, plan.topology
        self.period = experiment.exchange.period
        self.mean_intervals = [self.period / speed for speed in experiment.speeds]
        self._rates = experiment.exchange.compute_update_rates(experiment.speeds)
        self._total_rate, self._max_rate = sum(self._rates), max(self._rates)
        self.relative_rates = [rate / (self._total_rate / len(self._rates)) for rate in self._rates]
        self.expected_seconds = self._estimate_duration(plan)
        self.report_seconds = self._compute_report_interval()

    def get_agent_stop_criteria(self, agent_index: int) -> StopCriteria:
        """Return the limits that this agent enforces itself.

        A parameter server enforces all limits, and a world (the shared environment) all but `rounds`. Otherwise
        the limits are scaled by the agent's update rate, so that all agents finish at about the same time.
        """
        stop, rate = self._stop, self._rates[agent_index]
        if self._topology.graph.has_server:
            return StopCriteria()
        if self._topology.has_world:
            return StopCriteria(rounds=stop.rounds)
        steps = stop.steps and math.ceil(stop.steps * rate / self._total_rate)
        rounds = stop.rounds and math.ceil(stop.rounds * rate / self._max_rate)
        return stop.model_copy(update={"steps": steps, "rounds": rounds})

    def get_server_stop_criteria(self, member_count: int) -> StopCriteria:
        """Return the limits of a parameter server that serves `member_count` of the agents."""
        stop = self._stop
        if self._topology.has_world:
            return StopCriteria(rounds=stop.rounds)
        steps = stop.steps and math.ceil(stop.steps * member_count / self._agent_count)
        return stop.model_copy(update={"steps": steps})

    def _estimate_duration(self, plan: Plan) -> float:
        if isinstance(task := plan.experiment.task, SharedTaskSettings):
            steps_per_second = task.copies / task.tick
        else:
            steps_per_second = plan.traits.steps_per_update * self._total_rate / self.period
        progress_per_second = self._stop.compute_progress(
            steps=steps_per_second, rounds=self._max_rate / self.period, seconds=1
        )
        return 1 / progress_per_second if progress_per_second else math.inf

    def _compute_report_interval(self) -> float:
        target_seconds = self.expected_seconds / _TARGET_REPORT_COUNT
        max_seconds = _MAX_REPORT_SECONDS if self._stop.score is None else _MAX_REPORT_SECONDS_WITH_TARGET_SCORE
        # With many agents, frequent reports would cost more than the training.
        min_periods = min(max(2, self._agent_count / 10), 10)
        return max(min(target_seconds, max_seconds), min_periods * self.period, _MIN_REPORT_SECONDS)
