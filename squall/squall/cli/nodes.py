"""The commands that run a single node in this process.

Each command is a dataclass, so that it can inherit options. Typer turns the fields into the command's parameters,
and runs the command by instantiating the class.
"""

import os
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from squall.cli.options import EXIT_CODES, ExperimentArgument, OutOption, OverridesArgument
from squall_core.errors import BadInput

if TYPE_CHECKING:
    from squall.deployment.node_process.address_resolution import NodeOptions

app = typer.Typer()

PeerOption = Annotated[
    list[str] | None,
    typer.Option(
        "--peer",
        metavar="NODE=HOST:PORT",
        help="Address at which to connect to a node. Default: from `hosts`, or its fixed port on 127.0.0.1.",
    ),
]


@dataclass(kw_only=True)
class _Command(ABC):
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Listen address. Default: from `hosts`, or a fixed port on 127.0.0.1."),
    ] = None
    wait: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Timeout for waiting on other nodes. Default: 2min, or none with `hosts`."),
    ] = None
    state_directory: Annotated[
        Path, typer.Option("--state", metavar="DIR", help="With `hosts`, the node stores its state in DIR/NODE.")
    ] = Path("state")
    exit_on_stdin_close: Annotated[bool, typer.Option(hidden=True)] = False
    optional_node: Annotated[bool, typer.Option(hidden=True)] = False
    heartbeat: Annotated[Path | None, typer.Option(hidden=True)] = None

    def __post_init__(self) -> None:
        if not (self.exit_on_stdin_close or self.optional_node):
            # A manually started node may be given mDNS names such as laptop.local, which gRPC's resolver lacks.
            os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
        status = self.run()
        sys.stdout.flush()
        # sys.exit would join the worker thread, and hang if that is blocked in a job.
        os._exit(EXIT_CODES[status])

    @abstractmethod
    def run(self) -> str:
        """Run the node and return its final status, a key of EXIT_CODES."""

    def build_options(self, peers: list[str] | None = None) -> "NodeOptions":
        from squall.deployment.node_process.address_resolution import NodeOptions
        from squall_core.config.units import TIME

        try:
            wait_seconds = None if self.wait is None else TIME.parse(self.wait)
        except ValueError as error:
            raise BadInput(f"--wait: {error}") from None
        return NodeOptions(
            listen=self.listen,
            peers=peers or (),
            wait_seconds=wait_seconds,
            state_directory=self.state_directory,
            exit_on_stdin_close=self.exit_on_stdin_close,
            is_optional=self.optional_node,
            heartbeat_file=self.heartbeat,
        )


@app.command("join", help="Join a run from a device, using the monitor's settings.")
@dataclass(kw_only=True)
class JoinCommand(_Command):
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="This device's directory from `squall certs`.")]
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE|PATH", help="Module, file or directory that the fetched settings may use."),
    ] = None
    peers: PeerOption = None

    def run(self) -> str:
        from squall.deployment.node_process.credential_bundles import join_run

        return join_run(self.bundle, self.allow or (), self.build_options(self.peers))


@dataclass(kw_only=True)
class _ExperimentCommand(_Command):
    experiment: ExperimentArgument
    overrides: OverridesArgument = None
    certs_directory: Annotated[
        Path, typer.Option("--certs", metavar="DIR", help="Directory written by `squall certs`.")
    ] = Path("certs")


@app.command("monitor", help="Run the monitor, which writes the run directory.")
@dataclass(kw_only=True)
class MonitorCommand(_ExperimentCommand):
    output_directory: OutOption = None
    resume: Annotated[bool, typer.Option("--resume", help="Resume the run in --out, if there is one.")] = False
    original_file: Annotated[Path | None, typer.Option("--original", hidden=True)] = None

    def run(self) -> str:
        from squall.deployment.node_process.monitor import serve_monitor

        return serve_monitor(
            self.experiment,
            self.overrides or (),
            self.certs_directory,
            self.build_options(),
            output_directory=self.output_directory,
            original_file=self.original_file,
            resume=self.resume,
        )


@app.command("server", help="Run the parameter server in this process.")
@app.command("world", help="Run the shared multi-agent environment in this process.")
@dataclass(kw_only=True)
class NodeCommand(_ExperimentCommand):
    context: typer.Context
    peers: PeerOption = None

    @property
    def node_name(self) -> str:
        return str(self.context.info_name)

    def run(self) -> str:
        from squall.deployment.node_process.node import serve_node

        return serve_node(
            self.node_name, self.experiment, self.overrides or (), self.certs_directory, self.build_options(self.peers)
        )


@app.command("proxy", help="Run a proxy, which emulates network delay and loss.")
@dataclass(kw_only=True)
class ProxyCommand(NodeCommand):
    index: Annotated[int, typer.Option("--id", metavar="N", help="Index of the proxy, from 0.")] = 0

    @property
    def node_name(self) -> str:
        return f"proxy-{self.index}" if self.index else "proxy"


@app.command("agent", help="Run one agent in this process.")
@dataclass(kw_only=True)
class AgentCommand(NodeCommand):
    index: Annotated[int, typer.Option("--id", metavar="N", help="Index of the agent, from 0.")]

    @property
    def node_name(self) -> str:
        return f"agent-{self.index}"
