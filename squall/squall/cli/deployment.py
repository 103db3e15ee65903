"""The commands that prepare a deployment: Docker Compose files and TLS certificates."""

from pathlib import Path
from typing import Annotated

import typer

from squall.cli.options import ExperimentArgument, OverridesArgument

app = typer.Typer()


@app.command("compose")
def print_compose_file(experiment: ExperimentArgument, overrides: OverridesArgument = None) -> None:
    """Print a Docker Compose file with one container per node."""
    from squall.deployment.compose import render_compose_file

    print(render_compose_file(experiment, overrides or ()), end="")


@app.command("certs")
def create_certificates(
    experiment: ExperimentArgument,
    overrides: OverridesArgument = None,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Output directory, with one subdirectory per node.")
    ] = Path("certs"),
) -> None:
    """Create TLS certificates for manually started nodes."""
    from squall.deployment.node_process.credential_bundles import write_bundles

    nodes = write_bundles(experiment, overrides or (), output_directory)
    print(f"Wrote {len(nodes)} directories in {output_directory}. Each node needs only the one with its name.")


@app.command("compose-setup", hidden=True)
def run_compose_setup(
    experiment: ExperimentArgument, user: Annotated[str, typer.Option()], overrides: OverridesArgument = None
) -> None:
    from squall.deployment.compose import prepare_compose_run

    prepare_compose_run(experiment, overrides or (), user)
