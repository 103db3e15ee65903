"""The `table` task: a finite multi-agent MDP whose tables are loaded from the user's .npz file.

Shapes use N agents, S states, Ai actions of agent i, and K critic features.
"""

import math
import zipfile
import zlib
from functools import cached_property
from pathlib import Path

import numpy as np

from squall_core.arrays import Bools, Floats, Ints
from squall_core.errors import BadSetting, format_suggestion
from squall_core.interfaces.task import SharedTaskSettings, require_agent_count
from squall_envs.mdp.base import FiniteTask

MAX_ENTRIES, MAX_STATES, MAX_FEATURES = 250_000_000, 4_000, 4_000
_ROW_SUM_TOLERANCE = 1e-4
_LAYOUTS = {"transitions": "[S, A1..AN, S]", "rewards": "[N, S, A1..AN]", "features": "[S, A1..AN, K]"}
_READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class TabularMdpSettings(SharedTaskSettings):
    """A finite multi-agent MDP that is loaded from a file."""

    file: str
    """The path of an .npz file with the arrays `transitions`, `rewards` and, optionally, the critic's `features`."""

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> "TabularMdp":
        task = TabularMdp(base_directory / Path(self.file).expanduser())
        require_agent_count(agent_count, task.agents, task.path.name)
        return task

    def files(self) -> dict[str, str]:
        return {"file": self.file}


class TabularMdp(FiniteTask):
    """Loads each array on first use, so that an agent's process never loads the rewards, which are private."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._member_by_name, shapes = self._read_headers()
        self._validate_shapes(shapes)
        self.state_count, *action_counts, _ = shapes["transitions"]
        self.agents, self.action_counts = len(action_counts), tuple(action_counts)
        self.feature_count = shapes["features"][-1] if "features" in shapes else None

    @property
    def is_solvable(self) -> bool:
        return True

    def compute_mean_rewards(self, states: Ints, actions: Ints) -> Floats:
        return self._rewards[:, self.compute_pair_indices(states, actions)]

    def compute_transitions(self, states: Ints, actions: Ints) -> Floats:
        return self._transitions[self.compute_pair_indices(states, actions)]

    def compute_features(self, states: Ints, actions: Ints) -> Floats:
        return self._features.take(self.compute_pair_indices(states, actions), axis=0)

    def check(self) -> None:
        _ = self._transitions, self._rewards, self.feature_count and self._features  # Loading validates the values.

    @cached_property
    def _rewards(self) -> Floats:
        return self._load_array("rewards").reshape(self.agents, -1)

    @cached_property
    def _features(self) -> Floats:
        return self._load_array("features").reshape(self.pair_count, -1)

    @cached_property
    def _transitions(self) -> Floats:
        transitions = self._load_array("transitions")
        if transitions.min() < 0:
            index = _find_first_index(transitions < 0)
            raise self._build_error(f"transitions{list(index)} is {transitions[index]:g}; expected a value >= 0.")
        sums = transitions.sum(-1)
        if (is_invalid := np.abs(sums - 1) > _ROW_SUM_TOLERANCE).any():
            index = _find_first_index(is_invalid)
            raise self._build_error(
                f"the row transitions{list(index)} sums to {sums[index]:.6g}; expected 1 ({is_invalid.sum()} of "
                f"{is_invalid.size} rows are invalid). Divide each row by its sum along the last axis."
            )
        transitions /= sums[..., None]
        return transitions.reshape(-1, self.state_count)

    def _read_headers(self) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
        """Return the archive member and the shape of each array, by its lowercase name.

        Reading only the headers allows an oversized table to be rejected before it is decompressed.
        """
        member_by_name, shapes = {}, {}
        try:
            with zipfile.ZipFile(self.path) as archive:
                for member in archive.namelist():
                    if (name := member.removesuffix(".npy").lower()) not in _LAYOUTS:
                        raise self._build_error(f"unknown array '{name}'. {format_suggestion(name, _LAYOUTS)}")
                    with archive.open(member) as file:
                        np.lib.format.read_magic(file)
                        shapes[name], _, dtype = np.lib.format.read_array_header_1_0(file)
                    if dtype.kind not in "biuf":
                        raise self._build_error(f"'{name}' has dtype {dtype}. Save it as an array of real numbers.")
                    member_by_name[name] = member
        except BadSetting:  # It is a ValueError, which _READ_ERRORS would catch.
            raise
        except FileNotFoundError:
            raise BadSetting(
                "file", f"{self.path} does not exist. Paths are relative to the experiment file."
            ) from None
        except _READ_ERRORS as error:
            raise self._build_read_error(error) from error
        return member_by_name, shapes

    def _validate_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for name in ("transitions", "rewards"):
            if name not in shapes:
                raise self._build_error(f"the array '{name}' is missing. Add it with shape {_LAYOUTS[name]}.")
        shape = shapes["transitions"]
        if len(shape) < 3 or shape[0] != shape[-1] or 0 in shape:
            raise self._build_error(f"'transitions' has shape {list(shape)}; expected {_LAYOUTS['transitions']}.")
        feature_count = max((1, *shapes.get("features", ())[-1:]))
        expected_shapes = {"rewards": (len(shape) - 2, *shape[:-1]), "features": (*shape[:-1], feature_count)}
        for name, expected in expected_shapes.items():
            if shapes.get(name, expected) != expected:
                raise self._build_error(
                    f"'{name}' has shape {list(shapes[name])}; expected {_LAYOUTS[name]} = {list(expected)}, "
                    f"because 'transitions' has shape {list(shape)}."
                )
        for count, limit, unit in (
            (sum(map(math.prod, shapes.values())), MAX_ENTRIES, "entries"),
            (shape[0], MAX_STATES, "states"),
            (feature_count, MAX_FEATURES, "features"),
        ):
            if count > limit:
                raise self._build_error(f"the MDP has {count:,} {unit}; the limit is {limit:,}. Use a smaller table.")

    def _load_array(self, name: str) -> Floats:
        """Return the array `name` as float64. Raise BadSetting if it is unreadable or has a non-finite entry."""
        try:
            with np.load(self.path) as archive:
                array = np.ascontiguousarray(archive[self._member_by_name[name]], dtype=np.float64)
        except _READ_ERRORS as error:
            raise self._build_read_error(error) from error
        if not np.isfinite(array).all():
            index = _find_first_index(~np.isfinite(array))
            raise self._build_error(f"{name}{list(index)} is {array[index]}; expected a finite number.")
        return array

    def _build_read_error(self, cause: Exception) -> BadSetting:
        return self._build_error(f"cannot read the file ({cause}). Write it with numpy.savez.")

    def _build_error(self, message: str) -> BadSetting:
        return BadSetting("file", f"{self.path.name}: {message}")


def _find_first_index(mask: Bools) -> tuple[int, ...]:
    """Return the index of the first true entry of `mask`."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
