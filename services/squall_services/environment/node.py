"""The `world` node: it steps a vectorized multi-agent environment in lockstep with remote agents.

A tick is one step of all B copies of the environment. For each tick, the node sends a Step message to each of the N
agents and collects their Action messages.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from squall_core.arrays import NamedArrays, add_prefix, select_prefix
from squall_core.config.stop_criteria import StopCriteria
from squall_core.interfaces.environment import Outcome, View
from squall_core.interfaces.observability import ObservableFields
from squall_core.interfaces.task import SharedTask, SharedTaskSettings
from squall_core.node.base import Effect, Effects, Message, RunJob, SetTimer
from squall_core.node.names import MONITOR, WORLD, format_agent_name
from squall_core.node.reporting import ReportingNode, ReportingOptions, convert_metrics
from squall_core.randomness import restore_generator, serialize_generator, stream
from squall_protos import wire_pb2 as wire


class World(ReportingNode):
    """Runs a tick when it is due and all actions have arrived, or else `settings.deadline` after it was due.

    An agent that misses the deadline has its last action repeated, and is not waited for until it responds again.
    """

    counts_traffic = False

    def __init__(
        self,
        task: SharedTask,
        settings: SharedTaskSettings,
        stop_criteria: StopCriteria,
        seed: int,
        options: ReportingOptions,
        observable_fields: Sequence[ObservableFields],
    ) -> None:
        """`observable_fields[i]` selects what agent i is sent besides its observation, action and reward."""
        super().__init__(WORLD, options)
        self._settings, self._stop_criteria = settings, stop_criteria
        self._generator = stream(seed, "environment")
        self._environment = task.environment(settings.copies, self._generator)
        self._index_by_agent = {format_agent_name(index): index for index in range(task.agents)}
        self._action_counts = np.array(task.action_counts)
        self._action_dtype, widths = task.action_dtype, task.action_widths
        self._latest_actions = [bytes(settings.copies * width * self._action_dtype.itemsize) for width in widths]
        self._action_columns = [slice(*bounds) for bounds in pairwise(accumulate(widths, initial=0))]
        self._observable_fields, self._distinct_observable_fields = observable_fields, set(observable_fields)
        sends_strategies = any(ObservableFields.STRATEGIES in fields for fields in observable_fields)
        self._strategies = [np.full(count, 1 / count).tobytes() for count in task.action_counts if sends_strategies]
        """Each agent's latest action probabilities in a matrix game. Empty unless some agent observes them."""
        self._responsive_agents = set(self._index_by_agent)
        self._pending_agents: set[str] = set()
        self._tick = self._repeated_action_count = 0
        self._next_tick_at = 0.0
        self._is_tick_overdue = False

    def _handle_start(self, now: float) -> Effects:
        if self._has_reached_limit(now):
            return self._request_stop(wire.FINISHED)
        self._next_tick_at = now
        return self._request_actions(now, self._environment.reset(), None)

    def _handle_message(self, now: float, message: Message) -> Effects:
        sender, body = message.sender, message.body
        if type(body) is not wire.Action or (index := self._index_by_agent.get(sender)) is None:
            return ()
        self._responsive_agents.add(sender)
        if len(actions := body.actions) == len(self._latest_actions[index]):
            self._latest_actions[index] = actions
            if self._strategies and len(body.strategy) == len(self._strategies[index]):
                self._strategies[index] = body.strategy
            if body.tick == self._tick:
                self._pending_agents.discard(sender)
        is_ready = self._is_tick_overdue and self._pending_agents.isdisjoint(self._responsive_agents)
        return self._start_tick() if is_ready else ()

    def _accepts_stop(self, request: Message) -> bool:
        """Accept a stop from the monitor, or from an agent that finished or failed. An interrupted one may restart."""
        is_final = request.body.status in (wire.FINISHED, wire.FAILED)
        return request.sender == MONITOR or (request.sender in self._index_by_agent and is_final)

    def _handle_timer(self, now: float, token: int) -> Effects:
        """The timer fires when the tick after number `token` is due, and again at its deadline."""
        if token != self._tick or self._is_job_running:
            return ()
        if self._is_tick_overdue:
            self._responsive_agents -= self._pending_agents
        elif not self._pending_agents.isdisjoint(self._responsive_agents):
            self._is_tick_overdue = True
            return [SetTimer(now + self._settings.deadline, token)]
        return self._start_tick()

    def _handle_job_result(self, now: float, result: Outcome) -> Effects:
        self._tick += 1
        # Tick times are sums of floats, so the tick at the time limit may be early by a rounding error.
        if self._has_reached_limit(now + 1e-9):
            self._request_stop(wire.FINISHED)
        return () if self._pending_stop else self._request_actions(now, result.view, result)

    def finish(self, now: float, status: wire.Status, reason: str = "") -> list[Effect]:
        """Finish, and also stop the agents unless `status` is INTERRUPTED, after which this node may restart."""
        agents = () if status == wire.INTERRUPTED else self._index_by_agent
        effects = [
            *(Message(WORLD, agent, wire.StopRequest(status=status)) for agent in agents),
            *super().finish(now, status, reason),
        ]
        self._environment.close()
        return effects

    def build_report(self, is_final: bool) -> wire.StatusReport:
        metrics = convert_metrics(self._environment.metrics()) | {"repeated_actions": self._repeated_action_count}
        return wire.StatusReport(step_count=self._tick * self._settings.copies, metrics=metrics)

    def state(self) -> NamedArrays:
        return {
            "counts": np.array([self._tick, self._repeated_action_count]),
            "generator": serialize_generator(self._generator),
            **add_prefix("environment", self._environment.state()),
        }

    def restore(self, state: NamedArrays) -> None:
        self._tick, self._repeated_action_count = state["counts"].tolist()
        restore_generator(self._generator, state["generator"])
        self._environment.restore(select_prefix("environment", state))

    def _has_reached_limit(self, now: float) -> bool:
        return self._stop_criteria.compute_progress(steps=self._tick * self._settings.copies, seconds=now) >= 1

    def _start_tick(self) -> Effects:
        self._is_tick_overdue, self._is_job_running = False, True
        self._repeated_action_count += len(self._pending_agents)
        self._played_strategies = b"".join(self._strategies)
        return [RunJob(partial(self._step_environment, self._latest_actions.copy()))]

    def _step_environment(self, encoded_actions: list[bytes]) -> Outcome:
        """Decode each agent's actions and step the environment. This may run on a worker thread.

        Discrete actions [B, N] are clamped to the valid range. Others, [B, sum of widths], are made finite.
        """
        dtype, env_count = self._action_dtype, self._settings.copies
        if len(self._action_counts):
            actions_by_agent = np.frombuffer(b"".join(encoded_actions), dtype).reshape(-1, env_count)
            actions = np.minimum(actions_by_agent.T, self._action_counts - 1, order="C")
        else:
            actions = np.nan_to_num(
                np.hstack([np.frombuffer(encoded, dtype).reshape(env_count, -1) for encoded in encoded_actions])
            )
        self._joint_action = actions.astype(dtype)
        outcome = self._environment.step(actions)
        if not np.isfinite(outcome.rewards.sum()):
            agent, env_index = divmod(np.isfinite(outcome.rewards).argmin(), outcome.rewards.shape[1])
            raise ValueError(
                f"the environment returned reward={outcome.rewards[agent, env_index]} for agent {agent}; "
                "expected a finite number"
            )
        return outcome

    def _request_actions(self, now: float, view: View, outcome: Outcome | None) -> list[Effect]:
        """Send each agent its Step, and schedule the next tick. `outcome` is None after the initial reset."""
        common_by_fields = {
            fields: self._encode_common_fields(fields, outcome) for fields in self._distinct_observable_fields
        }
        per_agent = {name: arrays for name in ("allowed", "present") if (arrays := getattr(view, name)) is not None}
        per_agent |= outcome.own if outcome else {}
        effects: list[Effect] = []
        for agent, index in self._index_by_agent.items():
            common = common_by_fields[self._observable_fields[index]]
            step = wire.Step(tick=self._tick, observation=view.observations[index].tobytes(), **common)
            if outcome is not None and "reward" not in common:
                step.reward = outcome.rewards[index].tobytes()
            if outcome is not None and "actions" not in common:
                step.actions = self._joint_action[:, self._action_columns[index]].tobytes()
            for name, arrays in per_agent.items():
                setattr(step, name, arrays[index].tobytes())
            effects.append(Message(WORLD, agent, step))
        self._pending_agents = set(self._index_by_agent)
        self._next_tick_at = max(self._next_tick_at + self._settings.tick, now)
        effects.append(SetTimer(self._next_tick_at, self._tick))
        return effects

    def _encode_common_fields(self, observable_fields: ObservableFields, outcome: Outcome | None) -> dict[str, Any]:
        """Return the Step fields that are identical for all agents with these `observable_fields`."""
        if outcome is None:
            return {}
        arrays = dict(outcome.episodes)
        if ObservableFields.STATE in observable_fields:
            arrays["state"] = outcome.state
        else:
            arrays.pop("final_state", None)
        if ObservableFields.ACTIONS in observable_fields:
            arrays["actions"] = self._joint_action
        if ObservableFields.TEAM_REWARD in observable_fields:
            arrays["reward"] = outcome.rewards.mean(0)
        if ObservableFields.REWARDS in observable_fields:
            arrays["rewards"] = outcome.rewards
        encoded = {name: array.tobytes() for name, array in arrays.items()}
        if ObservableFields.STRATEGIES in observable_fields:
            encoded["strategies"] = self._played_strategies
        return encoded
