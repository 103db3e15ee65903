"""The exceptions that squall reports to the user without a traceback, and functions that format error messages."""

import difflib
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

DIVERGENCE_REASON = "learning diverged"
"""The part of `reason` in summary.json by which reports recognize a diverged run. Stored runs contain this text."""


class BadInput(Exception):
    """Invalid input, detected before a run starts. The message names the file or key, and says how to fix it."""


class BadSetting(ValueError):
    """An invalid value of the settings key `key`, which is "" for the section as a whole.

    `key` is relative to the section that raises. The experiment loader prepends the parent sections and the file
    name, and raises BadInput.
    """

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key

    def add_key_prefix(self, prefix: str) -> "BadSetting":
        """Return a copy with the same cause, whose dotted key starts with `prefix`."""
        error = BadSetting(".".join(filter(None, (prefix, self.key))), str(self))
        error.__cause__ = self.__cause__
        return error


class RunError(Exception):
    """Fails a run in progress. The message must be self-contained, because no traceback is shown."""


@contextmanager
def prefix_error_key(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the key of any BadSetting that the block raises."""
    try:
        yield
    except BadSetting as error:
        raise error.add_key_prefix(prefix) from error.__cause__


def format_error(error: Exception) -> str:
    """Return the message of a RunError, or the full traceback of any other `error`."""
    return str(error) if isinstance(error, RunError) else "".join(traceback.format_exception(error))


def format_error_location(error: BaseException) -> str:
    """Return "Type: message, at file:line" for the root cause of `error`.

    The location is the innermost frame of user code, or the innermost frame if all belong to libraries.
    """
    while error.__cause__ is not None:
        error = error.__cause__
    frames = list(traceback.walk_tb(error.__traceback__))
    user_frames = [(frame, line) for frame, line in frames if not _is_library_frame(frame)]
    location = "".join(
        f", at {frame.f_code.co_filename}:{line}"
        for frame, line in (user_frames or frames)[-1:]
        if not frame.f_code.co_filename.startswith("<")
    )
    return f"{type(error).__name__}: {error}{location}"


def _is_library_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to an installed package, the standard library or squall."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_installed = "-packages" in str(frame.f_globals.get("__file__"))
    return is_installed or package in sys.stdlib_module_names or package.partition("_")[0] == "squall"


def format_suggestion(value: str, valid_values: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `value`, or lists `valid_values` if none is close."""
    choices = sorted(valid_values)
    matches = difflib.get_close_matches(value, choices, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(choices)}."
