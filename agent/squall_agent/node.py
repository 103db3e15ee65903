"""The agent node, which connects a learner to an exchange.

The learner computes local updates. The exchange holds the shared vector (the parameters that the agents combine),
schedules the updates and communicates with the other nodes. In a multi-agent task, the agent also sends an action
for each tick of the world, the node that steps the common environment.
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from squall_core.arrays import ACTION_DTYPE, NamedArrays, add_prefix, encode_arrays, is_finite, select_prefix
from squall_core.distributions import UNIT_MEAN_DISTRIBUTIONS
from squall_core.errors import DIVERGENCE_REASON, RunError
from squall_core.interfaces.exchange import Exchange, LearnerOperation, Seat
from squall_core.interfaces.exchange_settings import ExchangeSettings
from squall_core.interfaces.learner import Learner, Shared, Update
from squall_core.interfaces.node_spec import BuildContext
from squall_core.interfaces.observability import TabularPolicy
from squall_core.interfaces.task import SharedTask
from squall_core.node.base import Effect, Effects, Message, RunJob
from squall_core.node.names import WORLD, format_agent_name
from squall_core.node.reporting import ReportingNode, convert_metrics
from squall_core.randomness import restore_generator, serialize_generator, stream
from squall_protos import wire_pb2 as wire

MAX_BUFFERED_TICKS = 4096
"""The number of world ticks that are kept for the next local update. Older ticks are dropped."""
MAX_CONSECUTIVE_REJECTIONS = 100
"""The number of consecutive non-finite updates after which the agent fails as diverged."""


class Agent(ReportingNode):
    """Runs the learner's jobs for the exchange, validates their results, and enforces the stop criteria."""

    def __init__(
        self, context: BuildContext, exchange_settings: ExchangeSettings, index: int, learner: Learner
    ) -> None:
        super().__init__(format_agent_name(index), context.reporting)
        self._context, self._exchange_settings, self._index, self._learner = context, exchange_settings, index, learner
        self._stop_criteria = context.get_agent_stop_criteria(index)
        self._has_world = isinstance(context.task, SharedTask)
        self._action_dtype = context.task.action_dtype if isinstance(context.task, SharedTask) else ACTION_DTYPE
        self._interval_generator = stream(context.seed, "clock", index)
        self._action_generator = stream(context.seed, "actions", index)
        self._exchange_generator = stream(context.seed, "exchange", index)
        self._policy = learner.policy()
        self._held_action = b""
        self._buffered_steps: deque[wire.Step] = deque(maxlen=MAX_BUFFERED_TICKS)
        self._round_count = self._step_count = self._rejection_count = self._consecutive_rejection_count = 0
        self._interval_seconds = 0.0
        self._initial_values = learner.initial()
        self._graph_metrics = exchange_settings.get_graph_metrics(context.graph, index)

    def finish(self, now: float, status: wire.Status, reason: str = "") -> list[Effect]:
        """Close the learner and stop the world. After an interrupt, the world continues without this agent."""
        self._learner.close()
        stops_world = self._has_world and status != wire.INTERRUPTED
        stop_requests = [Message(self.name, WORLD, wire.StopRequest(status=status))] if stops_world else []
        return [*stop_requests, *super().finish(now, status, reason)]

    def build_report(self, is_final: bool) -> wire.StatusReport:
        values = self._exchange.values()
        snapshot = self._learner.snapshot(values)
        has_model = is_final and not self._context.server_saves_model
        model = add_prefix("model", self._learner.model(values)) if has_model else {}
        counts = {"rounds": self._round_count, "rejected_updates": self._rejection_count}
        metric_groups = self._graph_metrics, snapshot.metrics, self._exchange.metrics(), counts
        return wire.StatusReport(
            step_count=0 if self._has_world else self._step_count,  # The world counts its steps itself.
            metrics={name: value for group in metric_groups for name, value in convert_metrics(group).items()},
            arrays=encode_arrays(snapshot.arrays | model),
            links=self._traffic.encode(),
        )

    def state(self) -> NamedArrays:
        return {
            # With `server_saves_model`, the server's checkpoint holds the shared vector.
            **({} if self._context.server_saves_model else {"shared": self._exchange.values()}),
            "counts": np.array([self._round_count, self._step_count, self._rejection_count]),
            "clock": serialize_generator(self._interval_generator),
            "dice": serialize_generator(self._action_generator),
            "choices": serialize_generator(self._exchange_generator),
            **add_prefix("exchange", self._exchange.state()),
            **self._traffic.state(),
            **add_prefix("learner", self._learner.state()),
        }

    def restore(self, state: NamedArrays) -> None:
        self._round_count, self._step_count, self._rejection_count = state["counts"].tolist()
        restore_generator(self._interval_generator, state["clock"])
        restore_generator(self._action_generator, state["dice"])
        restore_generator(self._exchange_generator, state["choices"])
        self._traffic.restore(state)
        self._learner.restore(select_prefix("learner", state))
        self._policy = self._learner.policy()
        self._initial_values = state.get("shared", self._initial_values)
        self._exchange.restore(select_prefix("exchange", state))

    def build_seat(self) -> Seat:
        """Return the context from which this agent's exchange is built."""
        task = self._context.task
        return Seat(
            agent=self._index,
            group=next((members for members in task.groups.values() if self._index in members), range(task.agents)),
            generator=self._exchange_generator,
            graph=self._context.graph,
            layout=self._learner.layout,
            initial=self._initial_values,
            next_gap=self._sample_interval,
            learn=self._create_job,
            learner=self._learner,
            get_step_count=lambda: self._step_count,
            mean_intervals=self._context.mean_intervals,
            relative_rates=self._context.relative_rates,
            is_restarted=self.is_restarted,
            expected_seconds=self._context.expected_seconds,
        )

    def replace_learner(self, wrap: Callable[[Learner], Learner]) -> None:
        """Replace the learner by `wrap(learner)`, such as a proxy for another process. Call it before `on_start`."""
        self._learner = wrap(self._learner)

    @cached_property
    def _exchange(self) -> Exchange:
        """The exchange is built on first use, so that it starts from the shared vector that `restore` loaded."""
        return self._exchange_settings.build(self.build_seat())

    def _sample_interval(self) -> float:
        """Sample the time until the next local update, in seconds."""
        mean, settings = self._context.mean_intervals[self._index], self._exchange_settings
        if settings.gaps == "uniform":
            self._interval_seconds = mean * (1 + settings.jitter * (2 * self._interval_generator.random() - 1))
        else:
            self._interval_seconds = mean * UNIT_MEAN_DISTRIBUTIONS[settings.gaps].sample(self._interval_generator)
        return self._interval_seconds

    def _create_job(self, shared: Shared, operation: LearnerOperation | None = None) -> RunJob:
        """Return the job that runs `operation`, by default `Learner.improve`, on the buffered world ticks."""
        steps = list(self._buffered_steps)
        self._buffered_steps.clear()
        self._is_job_running = True
        if not self._has_world:
            shared.progress = self._stop_criteria.compute_progress(
                steps=self._step_count, rounds=self._round_count, seconds=shared.now
            )
        job = (
            partial(operation, self._learner, shared, steps)
            if operation
            else partial(self._learner.improve, shared, steps)
        )
        return RunJob(job, self._interval_seconds * self._context.step_lasts_period, self._learner.runs_inline)

    def _select_action(self, step: wire.Step) -> Effects:
        """Buffer `step` for the next local update, and reply to the world with an action."""
        assert self._policy is not None, "Learner.policy() returned None, but the task has a world to act in"
        # A step without a reward is the first of a started or restarted world. Dropping its tick number keeps the
        # learner from forming a transition with the preceding step.
        self._buffered_steps.append(
            step if step.reward else wire.Step(observation=step.observation, allowed=step.allowed, present=step.present)
        )
        # If any action is masked, the held action may be illegal, so a new one is sampled.
        if not (self._context.holds_actions and self._held_action and 0 not in step.allowed):
            self._held_action = self._policy(step, self._action_generator).astype(self._action_dtype).tobytes()
        reply = wire.Action(tick=step.tick, actions=self._held_action)
        if isinstance(self._policy, TabularPolicy):
            reply.strategy = self._policy.strategy
        return (Message(self.name, WORLD, reply),)

    def _validate_update(self, update: Update) -> Update:
        """Return `update`, or an empty one if its change is not finite. Raise RunError for a wrong type or shape."""
        if not isinstance(update, Update):
            raise RunError(
                f"{type(self._learner).__name__}.improve returned a {type(update).__name__}; "
                "expected squall.Update(change)."
            )
        if update.change is None:
            return update
        if getattr(update.change, "shape", None) != self._initial_values.shape:
            raise RunError(
                f"{type(self._learner).__name__}.improve returned a change of shape {np.shape(update.change)} "
                f"({type(update.change).__name__}); expected a NumPy array of the shared vector's shape, "
                f"{self._initial_values.shape}."
            )
        if is_finite(update.change):
            self._consecutive_rejection_count = 0
            return update
        self._rejection_count += 1
        self._consecutive_rejection_count += 1
        return Update(steps=update.steps)

    def _handle_start(self, now: float) -> Effects:
        if self._stop_criteria.compute_progress(steps=self._step_count, rounds=self._round_count) >= 1:
            return self._request_stop(wire.FINISHED)
        return self._exchange.on_start(now)

    def _handle_message(self, now: float, message: Message) -> Effects:
        if message.sender == WORLD:
            return self._select_action(message.body) if type(message.body) is wire.Step else ()
        return self._stop_if_exchange_ended(self._exchange.on_message(now, message))

    def _handle_timer(self, now: float, token: Any) -> Effects:
        if not self._has_world and self._stop_criteria.compute_progress(seconds=now) >= 1:
            return self._request_stop(wire.FINISHED)
        return self._stop_if_exchange_ended(self._exchange.on_timer(now, token))

    def _handle_job_result(self, now: float, result: Update) -> Effects:
        self._round_count += 1
        update = self._validate_update(result)
        self._step_count += update.steps
        self._policy, self._held_action = update.policy or self._policy, b""
        effects = self._exchange.on_update(now, update)
        if update.messages:
            effects = [*effects, *update.messages]
        if self._consecutive_rejection_count >= MAX_CONSECUTIVE_REJECTIONS:
            self._pending_stop = (
                wire.FAILED,
                f"{DIVERGENCE_REASON}: {MAX_CONSECUTIVE_REJECTIONS} consecutive updates were not finite",
            )
        elif self._stop_criteria.compute_progress(steps=self._step_count, rounds=self._round_count) >= 1:
            self._request_stop(wire.FINISHED)
        if self._pending_stop:  # Discard the next job, which the exchange may already have requested.
            self._is_job_running = False
            return [effect for effect in effects if type(effect) is Message]
        return effects

    def _stop_if_exchange_ended(self, effects: Effects) -> Effects:
        if (finish := self._exchange.pending_finish) is not None:
            self._request_stop(finish.status, finish.reason)
        return effects
