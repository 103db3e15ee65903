"""The top-level settings of an experiment file.

Each section is validated in isolation here. planning/resolution.py validates the sections against one another.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, SerializeAsAny, ValidationInfo, field_validator

from squall.config.hosts import ALL_AGENTS, Host, normalize_node_keys
from squall.config.registry import EXCHANGES, LEARNERS, TASKS
from squall.plugins.requirements import validate_requirement
from squall_core.config.settings import DerivedDefault, Settings, normalize_key
from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Count
from squall_core.errors import BadSetting
from squall_core.faults import MAX_FAULTS, Fault
from squall_core.interfaces.exchange_settings import BaseExchangeSettings
from squall_core.interfaces.learner import LearnerSettings
from squall_core.interfaces.task import TaskSettings
from squall_core.node.names import SERVICES
from squall_services.proxy.settings import NetworkSettings

MAX_AGENTS = 10_000
DEPLOYMENT_KEYS = {"hosts", "requirements", "image", "data"}
"""The keys that only affect where and how nodes run. Nodes of one run may have different values for them."""


class Experiment(Settings):
    name: Annotated[str, DerivedDefault] = Field("experiment", max_length=200, coerce_numbers_to_str=True)
    """The name of the run, used for its directory and its report. By default, the name of the experiment file."""
    seed: int = 0
    """The seed from which all random number generators are derived."""
    agents: Annotated[Count, Field(le=MAX_AGENTS)] | None = None
    """The number of agents. By default, the task determines it."""
    task: SerializeAsAny[TaskSettings]
    """The environment or dataset to train on."""
    task_per_agent: dict[str, dict[str, Any]] = Field({})
    """Overrides of `task` keys for individual agents, by agent index. A mapping such as `kwargs` is merged by key."""
    learner: SerializeAsAny[LearnerSettings] = None  # type: ignore[assignment]
    """The algorithm that computes each agent's local updates. A list has one learner per player. By default, the
    task determines it."""
    exchange: SerializeAsAny[BaseExchangeSettings] = None  # type: ignore[assignment]
    """The protocol by which agents combine their updates, such as FedAvg (`rounds`) or gossip (`push-sum`). By
    default, the task determines it."""
    network: NetworkSettings = None  # type: ignore[assignment]
    """The delay, loss and bandwidth of each link, in each direction. A string is shorthand for `preset`."""
    speeds: list[Annotated[float, Field(ge=1e-4, le=1e4)]] | None = None
    """The relative speed of each agent, which divides its `exchange.period`. By default, 1 for every agent."""
    faults: list[Fault] = Field([], max_length=MAX_FAULTS)
    """The node and link faults to inject, each with a start time and a duration."""
    stop: StopCriteria = None  # type: ignore[assignment]
    """The stop criteria. The run ends when the first one is met. By default, the task determines them."""
    step_duration: Literal["instant", "period"] | None = Field(None, exclude_if=lambda value: value is None)
    """The virtual time that a local update takes in the simulator. By default, `period` for torch learners with
    no shared environment and no gossip, which lets them use several cores, and otherwise `instant`."""
    folder: str | None = None
    """The base directory for relative paths and user modules. By default, the directory of the experiment file."""
    data: list[str] = Field([], max_length=1000)
    """The files and directories, inside the base directory, that user code opens. Containers and Ray get copies."""
    requirements: list[Annotated[str, AfterValidator(validate_requirement)]] = Field([], max_length=1000)
    """The pip packages that user code needs, or the path of a requirements file. Containers and Ray install them."""
    image: str | None = Field(None, pattern=r"^\w[\w./:@-]*$", max_length=500)
    """The Docker base image, with Python 3.11 or later, on which squall and the `requirements` are installed."""
    hosts: dict[str, Host] = Field({})
    """The addresses of manually started nodes, by node name. With this section, each node stores its state locally
    and waits for its peers with no timeout."""

    @field_validator("data", "requirements", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _coerce_to_list(cls, raw_value: Any) -> Any:
        return [raw_value] if isinstance(raw_value, str) else raw_value or []

    @field_validator("hosts", mode="before")
    @classmethod
    def _normalize_host_keys(cls, raw_value: Any) -> dict[str, Any]:
        return normalize_node_keys(raw_value, (*sorted(SERVICES), ALL_AGENTS))

    @field_validator("hosts")
    @classmethod
    def _reject_shared_address(cls, hosts: dict[str, Host]) -> dict[str, Host]:
        if ALL_AGENTS in hosts and (address := hosts[ALL_AGENTS].address):
            raise BadSetting(
                f"{ALL_AGENTS}.address", f"agents cannot share the address {address}. Set one under each agent-N."
            )
        return hosts

    @field_validator("task_per_agent", mode="before")
    @classmethod
    def _normalize_task_overrides(cls, raw_value: Any) -> dict[str, Any]:
        return {
            agent: {normalize_key(key): value for key, value in section.items()}
            if isinstance(section, dict)
            else section
            for agent, section in normalize_node_keys(raw_value).items()
        }

    @field_validator("task", mode="before")
    @classmethod
    def _parse_task(cls, raw_value: Any) -> TaskSettings:
        return TaskSettings.parse(raw_value, TASKS)

    @field_validator("learner", mode="before")
    @classmethod
    def _parse_learner(cls, raw_value: Any, info: ValidationInfo) -> LearnerSettings:
        section = {"kind": "mixed", "players": raw_value} if isinstance(raw_value, list) else raw_value
        return LearnerSettings.parse(section, LEARNERS, getattr(info.data.get("task"), "default_learner", None))

    @field_validator("exchange", mode="before")
    @classmethod
    def _parse_exchange(cls, raw_value: Any, info: ValidationInfo) -> BaseExchangeSettings:
        return BaseExchangeSettings.parse(
            raw_value, EXCHANGES, getattr(info.data.get("task"), "default_exchange", None)
        )

    @field_validator("stop")
    @classmethod
    def _apply_default_stop(cls, stop: StopCriteria, info: ValidationInfo) -> StopCriteria:
        return info.data["task"].default_stop if stop == StopCriteria() and "task" in info.data else stop
