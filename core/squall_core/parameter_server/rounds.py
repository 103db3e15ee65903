"""The settings of `exchange: rounds`: synchronous aggregation on a parameter server, as in FedAvg."""

import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from squall_core.config.settings import DerivedDefault
from squall_core.config.units import Duration, Probability
from squall_core.errors import BadSetting
from squall_core.interfaces.node_spec import PlanningContext
from squall_core.parameter_server.settings import ParameterServerSettings
from squall_core.wireless.settings import OverTheAirSettings

ADAPTIVE_LOCAL_STEPS = "adaptive"
"""The value of `local_steps` with which the server chooses the number for each round."""


def _parse_local_steps(raw_value: Any) -> int | str:
    if str(raw_value).strip().lower() == ADAPTIVE_LOCAL_STEPS:
        return ADAPTIVE_LOCAL_STEPS
    if isinstance(raw_value, bool) or not isinstance(raw_value, int) or raw_value < 1:
        raise ValueError(f"must be a positive integer or '{ADAPTIVE_LOCAL_STEPS}', but is {reprlib.repr(raw_value)}.")
    return raw_value


class BaseRoundsSettings(ParameterServerSettings):
    """The keys and their validation. `squall.Rounds` adds the methods that build the nodes."""

    local_steps: Annotated[
        int | str,
        PlainValidator(_parse_local_steps, json_schema_input_type=int | Literal["adaptive"]),
        PlainSerializer(lambda local_steps: local_steps),
    ] = 1
    """The number of local updates per agent and round. With `adaptive`, the server chooses it for each round to
    minimize the loss within `stop.time`."""
    phi: float = Field(3e-4, gt=0)
    """The control parameter of `local_steps: adaptive` (Wang et al., 2019). A smaller value gives more local steps."""
    participation: Probability = "100%"  # type: ignore[assignment]
    """The fraction of the agents that is sampled for each round."""
    deadline: Duration | None = None
    """The timeout for a round's updates, from the start of the round. By default, 10 s or 4 times the latency of the
    first update, whichever is longer, and up to 30 times that latency for agents that still answer pings."""
    uplink: Annotated[Literal["digital", "over-the-air"], DerivedDefault] = "digital"
    """Whether agents upload their updates as packets or as analog signals. By default, `over-the-air` if `air` is set,
    and otherwise `digital`."""
    air: OverTheAirSettings = None  # type: ignore[assignment]
    """The settings of the `over-the-air` uplink."""

    @model_validator(mode="after")
    def _validate_and_set_default_uplink(self) -> Self:
        if not self.participation:
            raise BadSetting("participation", "0% selects no agents. Write more than 0%.")
        if "air" in self.model_fields_set and "uplink" not in self.model_fields_set:
            object.__setattr__(self, "uplink", "over-the-air")  # The model is frozen.
        return self

    def resolve_defaults(self, context: PlanningContext) -> Self:
        if self.local_steps == ADAPTIVE_LOCAL_STEPS:
            if not context.traits.evaluates_loss:
                raise BadSetting(
                    "local_steps",
                    f"'adaptive' needs a loss, which learner '{context.learner.kind}' cannot evaluate. Write a number.",
                )
            if not context.stop_criteria.time:
                raise BadSetting("local_steps", "'adaptive' needs a time budget. Set one, such as `stop: {time: 30s}`.")
            if self.is_analog or self.significance or self.precision == "bfloat16":
                raise BadSetting(
                    "local_steps",
                    "'adaptive' cannot be combined with uplink='over-the-air', precision='bfloat16' or "
                    "`significance`. Write a number.",
                )
        return super().resolve_defaults(context)

    @property
    def is_analog(self) -> bool:
        return self.uplink == "over-the-air"

    @property
    def is_synchronous(self) -> bool:
        return self.local_steps == 1 and self.participation == 1
