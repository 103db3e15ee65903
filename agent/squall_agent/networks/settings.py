"""The settings common to all neural learners: a custom torch module, and initial weights."""

from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr

from squall_core.interfaces.learner import LearnerSettings

MAX_PARAMETER_COUNT = 100_000_000
_MODEL_FILE = "model.safetensors"


class NeuralSettings(LearnerSettings):
    model: str | None = None
    """The factory of a custom torch module, as module:attribute. By default, the network has the `hidden` layers."""
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies a default)
    """Additional keyword arguments for `model`."""
    init: str | None = None
    """Initial weights: the directory of an earlier run, or a state dict in a safetensors file.
    `networked-actor-critic` takes only a run."""

    _base_directory: Path = PrivateAttr(Path())

    def resolve_defaults(self, task: Any, base_directory: Path) -> Self:
        """Return a copy in which `init` names a file: a run directory is replaced by its model file."""
        init = self.init
        if init and (base_directory / Path(init).expanduser()).is_dir():
            init = str(Path(init, _MODEL_FILE))
        resolved = self.model_copy(update={"init": init})
        resolved._base_directory = base_directory
        return resolved

    @property
    def init_path(self) -> Path:
        return self._base_directory / Path(self.init or "").expanduser()

    def files(self) -> dict[str, str]:
        return {"init": self.init} if self.init else {}

    def list_modules(self) -> list[str]:
        return [self.model.partition(":")[0]] if self.model else []
