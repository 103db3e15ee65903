"""The file formats of `--figures`. This module does not import Matplotlib, so the option can be validated early."""

from collections.abc import Sequence
from typing import Any

from squall_core.errors import BadInput, format_suggestion

FIGURE_METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None},
    "png": {},
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
}
"""The `metadata` argument of `savefig`, by format. Omitting the date makes the files reproducible."""


def parse_figure_formats(figures: Sequence[str]) -> list[str]:
    """Return the lower-case format names in `figures`, whose entries may be comma-separated lists."""
    entries = [figures] if isinstance(figures, str) else figures
    names = [name.strip(" .").lower() for entry in entries for name in entry.split(",")]
    for name in names:
        if name not in FIGURE_METADATA:
            raise BadInput(f"--figures: '{name}' is not a format. {format_suggestion(name, FIGURE_METADATA)}")
    return names
