"""The settings of the `dataset` task."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from squall_core.config.settings import normalize_choice, require_extra
from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Probability
from squall_core.errors import BadSetting
from squall_core.interfaces.task import TaskSettings
from squall_envs.dataset.task import PartitionedDataset

_PARTITION_METHODS = ("iid", "by-label", "dirichlet")
ColumnNames = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class DatasetSettings(TaskSettings):
    """Federated learning on a dataset, of which each agent holds a private shard."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    default_learner = "logistic"
    default_exchange = "rounds"
    default_stop = StopCriteria(rounds=400)

    file: str | list[str] | None = None
    """A CSV, TSV, Parquet or .npz file that is partitioned among the agents, or a list with one file per agent."""
    source: str | None = None
    """Instead of `file`, the `module:attribute` of a dataset, a pair of arrays, or a function that returns either."""
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies a default)
    """Keyword arguments for the `source` function."""
    label: str | None = None
    """The name of the column or array to predict. The others are the features."""
    partition: str = "iid"
    """How rows are partitioned among the agents: `iid`, `by-label`, `dirichlet`, or the name of a grouping column."""
    concentration: float = Field(0.5, gt=0, le=1e6)
    """The concentration (alpha) of the `dirichlet` partition. A smaller value gives more label skew."""
    test: Probability = "20%"  # type: ignore[assignment]
    """The fraction of each agent's rows that is held out as its test set. At 0, the score uses the training set."""
    scale: bool = True
    """Whether to standardize numeric columns, and to divide `uint8` images by 255."""
    ignore: ColumnNames = []  # noqa: RUF012
    """The columns to exclude from the features."""
    text: ColumnNames = []  # noqa: RUF012
    """The columns to treat as categorical, even if their values are numbers."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a CSV or TSV file. By default, it is inferred from the file."""

    @field_validator("partition", mode="before")
    @classmethod
    def _normalize_partition(cls, raw_value: Any) -> Any:
        choice = normalize_choice(raw_value) if isinstance(raw_value, str) else None
        return choice if choice in _PARTITION_METHODS else raw_value

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if bool(self.file) == bool(self.source):
            raise BadSetting("file", "set exactly one of `file` and `source`.")
        if self.test == 1:
            raise BadSetting("test", "100% leaves no rows for training; expected less than 100%.")
        if isinstance(self.file, list) and self.partition != "iid":
            raise BadSetting(
                "partition",
                f"'{self.partition}' does not apply when `file` lists one file per agent. Remove `partition`.",
            )
        if self.source and self.partition_column:
            raise BadSetting(
                "partition",
                f"'{self.partition}' is not a partition method, and a `source` has no columns. "
                f"Choose from: {', '.join(_PARTITION_METHODS)}.",
            )
        return self

    @property
    def partition_column(self) -> str | None:
        """The column that `partition` names, or None if it names a method."""
        return None if self.partition in _PARTITION_METHODS else self.partition

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> PartitionedDataset:
        if isinstance(self.file, list) and agent_count not in (None, len(self.file)):
            raise BadSetting(
                "file", f"got {len(self.file)} files for {agent_count} agents; expected one per agent. Remove `agents`."
            )
        task = PartitionedDataset(
            self, len(self.file) if isinstance(self.file, list) else agent_count or 4, seed, base_directory
        )
        for extra in task.list_extras():
            require_extra(extra)
        return task

    def files(self) -> dict[str, str]:
        return {"file": self.file} if isinstance(self.file, str) else {}

    def list_private_files(self) -> dict[int, tuple[str, str]]:
        paths = self.file if isinstance(self.file, list) else []
        return {agent: (f"file.{agent}", path) for agent, path in enumerate(paths)}

    def list_modules(self) -> list[str]:
        return [self.source.partition(":")[0]] if self.source else []
