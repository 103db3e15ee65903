"""The `squall` CLI. Commands import their dependencies lazily, which keeps `--help` fast and node processes small."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from squall.cli import deployment, nodes
from squall.cli.options import EXIT_CODES, ExperimentArgument, OutOption, OverridesArgument
from squall.cpu_count import SINGLE_THREAD_ENVIRONMENT
from squall_core.errors import BadInput, RunError

if TYPE_CHECKING:
    import pandas as pd

    from squall.run_directory.results import Result

app = typer.Typer(
    help="Train agents across networks that delay, lose and fade. Start with: squall run microgrid",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(deployment.app)
app.add_typer(nodes.app)

RuntimeOption = Annotated[
    str,
    typer.Option(
        "--on", metavar="sim|local|docker|ray", help="Runtime: simulator, local processes, containers or Ray cluster."
    ),
]
LiveOption = Annotated[bool, typer.Option("--live", help="Serve a live report on 127.0.0.1.")]
CoresOption = Annotated[
    int | None,
    typer.Option("--cores", metavar="N", help="CPU cores for the simulator. Default: all, or 1 with user code."),
]
MetricsOption = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="NAME", help="Metric to plot, such as messages.lost. Default: the score."),
]
FiguresOption = Annotated[
    list[str] | None, typer.Option("--figures", metavar="pdf,svg,png", help="Also save each figure in these formats.")
]


@app.command()
def run(
    experiment: ExperimentArgument,
    overrides: OverridesArgument = None,
    runtime: RuntimeOption = "sim",
    output_directory: OutOption = None,
    live: LiveOption = False,
    core_count: CoresOption = None,
) -> None:
    """Run an experiment and write its report."""
    from squall.planning.loader import load_plan
    from squall.runner import RunOptions, execute_plan

    plan = load_plan(experiment, overrides or ())
    _exit_with_result(
        execute_plan(plan, runtime, output_directory, RunOptions(progress=True, live=live, cores=core_count))
    )


@app.command()
def resume(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR", help="Directory of the run.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[stop.KEY=VALUE]...", help="New stop criteria.")
    ] = None,
    runtime: RuntimeOption = "sim",
    live: LiveOption = False,
    core_count: CoresOption = None,
) -> None:
    """Resume a run from its checkpoints."""
    from squall.runner import RunOptions, resume_run

    _exit_with_result(
        resume_run(run_directory, runtime, overrides or [], RunOptions(progress=True, live=live, cores=core_count))
    )


@app.command()
def sweep(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="EXPERIMENT... [KEY=A,B,C]...", help="Experiment files or examples, and the values of each key."
        ),
    ],
    seed_count: Annotated[
        int | None, typer.Option("--seeds", metavar="N", help="Number of seeds, counting from each experiment's seed.")
    ] = None,
    runtime: RuntimeOption = "sim",
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Sweep directory. Default: ./runs/sweep-NAME.")
    ] = None,
    worker_count: Annotated[
        int | None, typer.Option("--workers", metavar="N", help="Number of concurrent runs. Default: one per core.")
    ] = None,
    metrics: MetricsOption = None,
    figure_formats: FiguresOption = None,
) -> None:
    """Run a grid of settings over seeds and compare the runs. Finished runs are skipped."""
    from squall.report.formats import parse_figure_formats
    from squall.sweeps.grid import parse_grid
    from squall.sweeps.runner import run_sweep

    parse_figure_formats(figure_formats or ())  # Reject an unknown format before any run starts.
    axes = [argument for argument in arguments if "=" in argument and not os.access(argument, os.F_OK)]
    experiments = [argument for argument in arguments if argument not in axes]
    sweep_directory = run_sweep(
        experiments,
        parse_grid(axes),
        seed_count,
        runtime,
        output_directory,
        worker_count,
        progress=True,
        metrics=metrics or (),
    )
    if (_compare_runs([sweep_directory], None, metrics, figure_formats)["status"] != "finished").any():
        raise typer.Exit(EXIT_CODES["failed"])


@app.command()
def report(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run or sweep directories, or their parents.")
    ],
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="DIR",
            help="Output directory. Default: that of a single run or sweep, otherwise a new one in ./runs.",
        ),
    ] = None,
    metrics: MetricsOption = None,
    figure_formats: FiguresOption = None,
) -> None:
    """Write an HTML report that compares runs, with its data as CSV."""
    _compare_runs(directories, output_directory, metrics, figure_formats)


@app.command()
def watch(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR", help="Directory of a run in progress.")],
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="TCP port. Default: any free port.")] = 0,
    exit_on_stdin_close: Annotated[bool, typer.Option(hidden=True)] = False,
    in_container: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Serve a run's live report on 127.0.0.1 until the run ends."""
    from squall.report.live import LOOPBACK, serve_live_page

    # Docker forwards a published port to the container's external interface. Compose publishes it on loopback only.
    serve_live_page(run_directory, port, "0.0.0.0" if in_container else LOOPBACK, exit_on_stdin_close)


@app.command("eval")
def evaluate(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR", help="Directory of a run that has ended.")],
    episodes: Annotated[int, typer.Option(metavar="N", help="Number of episodes.")] = 100,
    seed: Annotated[int, typer.Option(metavar="N", help="Random seed of the episodes.")] = 0,
    gif: Annotated[bool, typer.Option(help="Record one episode as a GIF, if the environment can render.")] = True,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Evaluate on another environment: an ID, or a Pong variant or variant set."),
    ] = None,
) -> None:
    """Evaluate a trained policy on new episodes."""
    from squall.inference.evaluation import evaluate

    print(evaluate(run_directory, episodes=episodes, seed=seed, gif=gif, envs=env or ()))


@app.command()
def check(experiment: ExperimentArgument, overrides: OverridesArgument = None) -> None:
    """Validate an experiment and print it with all defaults resolved."""
    from squall.config.yaml_io import to_yaml
    from squall.planning.loader import convert_setting_errors, load_plan
    from squall.planning.schema_negotiation import negotiate_locally
    from squall.planning.stored_settings import dump_settings

    plan = load_plan(experiment, overrides or ())
    with convert_setting_errors(experiment):
        negotiate_locally(plan)
    print(to_yaml(dump_settings(plan)), end="")


@app.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of experiment files, for editors."""
    from squall.config.json_schema import format_schema

    print(format_schema(), end="")


@app.command("examples")
def list_or_copy_examples(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Example to copy.")] = None,
    destination: Annotated[Path, typer.Argument(metavar="[FILE]", help="Destination. Default: ./NAME.yaml.")] = Path(),
) -> None:
    """List the bundled examples, or copy one for editing."""
    from squall.config.example_registry import copy_example, format_example_list

    print(format_example_list() if name is None else f"Wrote {copy_example(name, destination)}")


def _compare_runs(
    directories: list[Path], output_directory: Path | None, metrics: list[str] | None, figure_formats: list[str] | None
) -> "pd.DataFrame":
    from squall.report.compare import compare

    frame = compare(directories, out=output_directory, metrics=metrics or (), figures=figure_formats or ())
    print(f"{frame.attrs['table']}\nReport: {frame.attrs['report']}")
    return frame


def _exit_with_result(result: "Result") -> None:
    print(result)
    if result.summary["reason"]:
        print(f"Error: {result.summary['reason']}", file=sys.stderr)
    raise typer.Exit(EXIT_CODES[result.status])


def main() -> None:
    """Run the CLI, and convert expected errors into a message and an exit code."""
    defaults = SINGLE_THREAD_ENVIRONMENT | {"GRPC_VERBOSITY": "NONE", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    os.environ.update(defaults | dict(os.environ))
    try:
        app(prog_name="squall")
    except (BadInput, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(EXIT_CODES["bad input" if isinstance(error, BadInput) else "failed"])
    except KeyboardInterrupt:
        sys.exit(EXIT_CODES["interrupted"])
