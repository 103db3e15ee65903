"""Lists and copies the bundled example experiments.

Each example starts with two comment lines: a description, and "Takes about DURATION."
"""

import shutil
import textwrap
from pathlib import Path

from squall_core.errors import BadInput, format_suggestion

_NAME_WIDTH, _DURATION_WIDTH = 18, 8


def list_example_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent.parent / "examples").glob("*.yaml"))}


def format_example_list() -> str:
    """Return a table of each example's name, duration and description, wrapped to the terminal's width."""
    lines, width = [], shutil.get_terminal_size((200, 0)).columns
    for name, path in list_example_paths().items():
        description, duration = (line.removeprefix("# ") for line in path.read_text().splitlines()[:2])
        prefix = f"{name:{_NAME_WIDTH}}{duration.removeprefix('Takes about ').rstrip('.'):>{_DURATION_WIDTH}}  "
        lines += textwrap.wrap(description, max(width, 60), initial_indent=prefix, subsequent_indent=" " * len(prefix))
    return "\n".join([*lines, "", "Run one with `squall run NAME`, or copy it with `squall examples NAME`."])


def copy_example(name: str, destination: Path) -> Path:
    """Copy an example to the file or directory `destination` without overwriting, and return the new file's path."""
    examples, name = list_example_paths(), name.lower().replace("_", "-").removesuffix(".yaml")
    if name not in examples:
        raise BadInput(f"{name}: unknown example. {format_suggestion(name, examples)}")
    path = destination / examples[name].name if destination.is_dir() else destination
    try:
        with path.open("xb") as file:
            file.write(examples[name].read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}. Choose another path: squall examples {name} FILE") from None
    return path
