"""The exit codes, arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

EXIT_CODES = {"finished": 0, "failed": 1, "bad input": 2, "interrupted": 130}

ExperimentArgument = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="Path of a YAML file, or name of a bundled example.")
]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, such as network.loss=20%.")
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Run directory. Default: a new one in ./runs.")
]
