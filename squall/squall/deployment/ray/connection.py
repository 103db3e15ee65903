"""Connects to the Ray cluster at RAY_ADDRESS, and reports a failure as a one-line error."""

import importlib.util
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from squall.package_names import SQUALL_PACKAGES
from squall_core.errors import BadInput

_CONNECT_TIMEOUT_SECONDS = 5
_DEFAULT_CLIENT_PORT = 10001
_DRIVER_ENV_VARS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the whole working directory to every machine, including private files.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Only a keepalive ping detects that a task's machine is unresponsive, which takes seven minutes by default.
# Ray's gRPC servers accept at most one ping per minute.
_KEEPALIVE_ENV_VARS = {"RAY_grpc_client_keepalive_time_ms": "65000", "RAY_grpc_client_keepalive_timeout_ms": "20000"}


def connect_ray() -> None:
    """Initialize Ray, unless the user's program already has. If no cluster is found, start a local one."""
    if importlib.util.find_spec("ray") is None:
        raise BadInput("--on ray: Ray is not installed. Install it with: pip install 'squall[ray]'")
    for name, value in (_DRIVER_ENV_VARS | _KEEPALIVE_ENV_VARS).items():  # Ray reads these at import time.
        os.environ.setdefault(name, value)
    import ray
    from ray._private.services import get_ray_address_from_environment

    if ray.is_initialized():
        return
    address = os.environ.get("RAY_ADDRESS")
    try:
        address = get_ray_address_from_environment(address or None, None) or "local"
        if address == "local":
            print("RAY_ADDRESS names no cluster, so Ray starts one on this machine.", file=sys.stderr)
        else:
            _probe_port(address)
        # Upload this installation of squall, so that workers run the same code whichever version they have.
        packages = [importlib.import_module(name).__path__[0] for name in sorted(SQUALL_PACKAGES)]
        with _suppress_ray_output(), tempfile.TemporaryDirectory() as empty_directory:
            ray.init(
                address,
                runtime_env={
                    "py_modules": packages,
                    "excludes": ["__pycache__"],
                    # Without this, a worker would import from its own directory at the driver's path.
                    "working_dir": empty_directory,
                    "env_vars": _KEEPALIVE_ENV_VARS,
                },
                include_dashboard=False,
                logging_level="ERROR",
                log_to_driver=False,
            )
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()).rstrip(".")
        raise BadInput(
            f"--on ray: cannot connect to a Ray cluster at {address} ({reason}). "
            "Set RAY_ADDRESS to HEAD:6379 on one of the cluster's machines, or to ray://HEAD:10001 elsewhere."
        ) from None


@contextmanager
def _suppress_ray_output() -> Iterator[None]:
    """Redirect file descriptor 2 to /dev/null, so that warnings from Ray's C++ code do not obscure an error."""
    saved_stderr = os.dup(2)
    with Path(os.devnull).open("wb") as devnull:
        os.dup2(devnull.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)


def _probe_port(address: str) -> None:
    """Raise OSError if nothing listens at `address`. Ray itself would retry for more than ten minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    port = url.port or (_DEFAULT_CLIENT_PORT if url.scheme else None)
    if url.scheme not in ("", "ray") or not (url.hostname and port):
        raise ValueError("expected HOST:PORT or ray://HOST:PORT")
    socket.create_connection((url.hostname, port), _CONNECT_TIMEOUT_SECONDS).close()
    # The port is open, so a single attempt shows whether the listener is Ray.
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")
