"""Reading the user's text files, with size limits and encoding detection."""

import os
from pathlib import Path

from squall_core.errors import BadSetting

# The encodings that spreadsheets and shells write. With more candidates, short files are often misdetected.
_CANDIDATE_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def require_file(path: Path, max_bytes: float) -> None:
    """Raise BadSetting unless `path` is a readable file of at most `max_bytes`."""
    if not path.is_file():
        raise BadSetting("", f"{path}: no such file. Relative paths start at the experiment file's directory.")
    if not os.access(path, os.R_OK):
        raise BadSetting("", f"{path}: the file is not readable. Check its permissions.")
    if (size_bytes := path.stat().st_size) > max_bytes:
        raise BadSetting(
            "", f"{path}: {size_bytes:,} bytes exceed the limit of {max_bytes / 2**20:,.0f} MiB. Use a smaller file."
        )


def detect_encoding(first_bytes: bytes, path: Path) -> str:
    """Return the encoding of the file at `path`, detected from its `first_bytes`. Raise BadSetting if none matches."""
    import charset_normalizer

    if (match := charset_normalizer.from_bytes(first_bytes, cp_isolation=_CANDIDATE_ENCODINGS).best()) is None:
        raise BadSetting("", f"{path}: the file is not text in a supported encoding. Save it as UTF-8.")
    return "utf-8" if match.encoding in ("ascii", "utf_8") else match.encoding


def read_text(path: Path, max_bytes: int) -> str:
    """Return the decoded contents of `path` without a byte order mark, or raise BadSetting."""
    require_file(path, max_bytes)
    return (data := path.read_bytes()).decode(detect_encoding(data, path), "replace").removeprefix("\ufeff")
