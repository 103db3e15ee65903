"""The settings that the `rounds` and `asynchronous` exchanges have in common.

In both, a parameter server sends its model to the agents. Each agent trains locally and returns a model delta or a
gradient, and the server applies their weighted mean with its own optimizer.
"""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator

from squall_core.algorithms.significance_filter import SignificanceFilterSettings
from squall_core.arrays import Precision
from squall_core.config.units import Count
from squall_core.errors import BadSetting
from squall_core.graphs import Graph
from squall_core.interfaces.aggregator import Aggregator, WeightedMean
from squall_core.interfaces.exchange_settings import ExchangeSettings
from squall_core.interfaces.learner import LearnerTraits
from squall_core.interfaces.node_spec import PlanningContext

_DEFAULT_LEARNING_RATES = {"none": 1.0, "momentum": 0.3, "adam": 0.003}
_DEFAULTS_BY_UPDATE_TYPE: dict[str, dict[str, Any]] = {
    "gradients": {
        "server_optimizer": "adam",
        "learning_rate_decay_updates": 400,
        "clip": 0.5,
        "precision": "bfloat16",
        "analyze_every": 200,
    },
    "changes": {
        "server_optimizer": "none",
        "learning_rate_decay_updates": 0,
        "precision": "float32",
        "analyze_every": 0,
    },
}


class ParameterServerSettings(ExchangeSettings):
    """An exchange in which agents communicate only with a parameter server. Most defaults depend on `updates`."""

    local_steps: Count | str = 1
    """The number of local updates that an agent makes between two uploads to the server."""
    updates: Literal["changes", "gradients"] | None = None
    """What agents upload: model deltas (`changes`) or `gradients`. By default, `gradients` if the learner supports
    them, `local_steps` is 1 and `significance` is not set."""
    server_optimizer: Literal["none", "momentum", "adam"] | None = None
    """The optimizer that applies the mean update: plain SGD (`none`, as in FedAvg), SGD with momentum (FedAvgM) or Adam
    (FedAdam). By default, `adam` for gradients and `none` for changes."""
    server_learning_rate: float | None = Field(None, gt=0)
    """The learning rate of `server_optimizer`. By default, the learner's for gradients. For changes it is 1 with
    `none`, 0.3 with `momentum` and 0.003 with `adam`, which `asynchronous` multiplies by min(1, `batch` / `agents`)."""
    learning_rate_decay_updates: int | None = Field(None, ge=0)
    """The time scale T of learning rate decay: after t server updates, the rate is divided by sqrt(1 + t / T). 0
    disables decay. By default, 400 for gradients and 0 for changes."""
    epsilon: float = Field(1e-6, gt=0)
    """The constant that the server's Adam adds to its denominator."""
    clip: float | None = Field(None, gt=0)
    """The maximum L2 norm of the mean update, applied before the optimizer. By default, 0.5 for gradients and no limit
    for changes."""
    precision: Precision | None = None
    """The data type of parameters and updates in messages. By default, `bfloat16` for gradients on a digital uplink,
    and otherwise `float32`."""
    analyze_every: int | None = Field(None, ge=0)
    """The number of server updates between two measurements of the similarity of the agents' gradients. 0 disables
    them. By default, 200 for gradients on a digital uplink, and otherwise 0."""
    significance: SignificanceFilterSettings | None = None
    """Enables Gaia's significance filter, which sends only the entries with a large relative change. A fraction such
    as `20%` is short for its `threshold`."""

    @field_validator("significance", mode="before")
    @classmethod
    def _expand_significance_shorthand(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, bool):
            return {} if raw_value else None
        return {"threshold": raw_value} if isinstance(raw_value, str | float) else raw_value

    @property
    def is_synchronous(self) -> bool:
        """True if each server update is the mean of exactly one step of every agent, all from the same parameters."""
        return False

    @property
    def is_analog(self) -> bool:
        """True if agents upload their updates as analog signals."""
        return False

    def resolve_defaults(self, context: PlanningContext) -> Self:
        can_send_gradients = (
            context.traits.gradient_learning_rate is not None and self.local_steps == 1 and not self.significance
        )
        updates = self.updates or ("gradients" if can_send_gradients else "changes")
        if updates == "gradients" and not can_send_gradients:
            raise BadSetting(
                "updates",
                "'gradients' needs one local step, no `significance`, and the learner 'a3c' or 'torch' (without "
                f"`learning_rate`); got local_steps={self.local_steps}, significance={bool(self.significance)} and "
                f"learner '{context.learner.kind}'. Remove `updates`.",
            )
        if self.is_analog and type(self).aggregator is not ParameterServerSettings.aggregator:
            raise BadSetting(
                "uplink", f"'over-the-air' bypasses the custom aggregator of {type(self).__name__}. Use 'digital'."
            )
        if self.significance and (self.is_analog or self.precision == "bfloat16"):
            conflict = "uplink='over-the-air'" if self.is_analog else "precision='bfloat16'"
            raise BadSetting("significance", f"needs a digital uplink in float32; got {conflict}. Remove one of them.")
        if self.is_analog and (self.analyze_every or self.precision == "bfloat16"):
            key = "analyze_every" if self.analyze_every else "precision"
            raise BadSetting(
                key, f"{getattr(self, key)!r} needs a digital uplink; got uplink='over-the-air'. Remove `{key}`."
            )
        analog_defaults = {"precision": "float32", "analyze_every": 0} if self.is_analog else {}
        return self.fill_defaults(**(_DEFAULTS_BY_UPDATE_TYPE[updates] | analog_defaults), updates=updates)

    def resolve_learning_rate(self, traits: LearnerTraits, agent_count: int) -> float:
        """Return `server_learning_rate`, or its default for a server with `agent_count` agents."""
        return (
            self.server_learning_rate
            or (traits.gradient_learning_rate if self.updates == "gradients" else None)
            or _DEFAULT_LEARNING_RATES[self.server_optimizer or "none"] * self.compute_update_fraction(agent_count)
        )

    def compute_update_fraction(self, agent_count: int) -> float:
        """Return the fraction of the concurrently training agents that contribute to one server update."""
        return 1.0

    def connect(self, agent_count: int, generator: np.random.Generator) -> Graph:
        return Graph.build_star(agent_count)

    def aggregator(self) -> Aggregator:
        """Build the rule that combines parameter updates on a digital uplink. Buffers always use a weighted mean."""
        return WeightedMean()
