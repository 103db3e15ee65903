"""The live page: an HTTP server that renders the report of a run in progress from its run directory."""

import logging
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from squall.run_directory import LIVE_FILE, REPORT_FILE, SUMMARY_FILE, SWEEP_FILE
from squall.run_directory.results import Result, read_document
from squall_core.errors import BadInput

LOOPBACK = "127.0.0.1"
_STALE_AFTER_SECONDS = 15
"""The page shows a warning when live.json is older than this."""
_SHUTDOWN_GRACE_SECONDS = 4
_MAX_LISTED_NODES = 50


class LiveReportApp:
    """A WSGI application that renders the page on each request."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        self._render_lock = threading.Lock()  # Matplotlib's settings are global.
        self._last_rendered_at, self._has_served_final_page = -math.inf, False

    def wait_for_final_request(self) -> None:
        """If a browser is polling, wait up to the grace period for it to fetch the final page."""
        for _ in range(10 * _SHUTDOWN_GRACE_SECONDS):
            with self._render_lock:
                is_done = (
                    self._has_served_final_page or time.monotonic() > self._last_rendered_at + _SHUTDOWN_GRACE_SECONDS
                )
            time.sleep(0.1)  # Before returning, so that the last response can be sent.
            if is_done:
                return

    def __call__(self, environ: Any, start_response: Any) -> Any:
        return self._handle_request(Request(environ))(environ, start_response)

    def _handle_request(self, request: Request) -> Response:
        # Prevents DNS rebinding, in which a website resolves its own host name to this address to read the page.
        if request.headers.get("Host", "").partition(":")[0] not in (LOOPBACK, "localhost"):
            return Response(f"The Host header must be {LOOPBACK} or localhost. Open this page at {LOOPBACK}.", 403)
        if request.path == "/live.js":
            return Response(Path(__file__).with_name("live.js").read_bytes(), mimetype="text/javascript")
        if request.path != "/":
            return Response("Not found. The live page is at /.", 404)
        with self._render_lock:
            html, self._last_rendered_at = self._render_page(), time.monotonic()
        return Response(html, mimetype="text/html", headers={"Cache-Control": "no-store"})

    def _render_page(self) -> str:
        """Render summary.json if the run has ended, otherwise live.json, or a placeholder if neither exists."""
        from squall.report import run_page

        summary: dict[str, Any] = {"name": self._run_directory.resolve().name, "status": "waiting"}
        age_seconds = 0.0
        with suppress(BadInput, FileNotFoundError):
            age_seconds = time.time() - (self._run_directory / LIVE_FILE).stat().st_mtime
            summary = read_document(self._run_directory / LIVE_FILE)
        with suppress(BadInput):
            summary, age_seconds, self._has_served_final_page = Result.open(self._run_directory).summary, 0.0, True
        nodes_lost_first = sorted(summary.get("nodes", {}).items(), key=lambda item: item[1]["state"] != "lost")
        return run_page.render_run_page(
            Result(self._run_directory, summary),
            [] if summary["status"] == "waiting" else None,
            "live",
            nodes=nodes_lost_first[:_MAX_LISTED_NODES],
            stale_seconds=age_seconds if age_seconds > _STALE_AFTER_SECONDS else None,
        )


def serve_live_page(run_directory: Path, port: int, host: str = LOOPBACK, exit_on_stdin_close: bool = False) -> None:
    """Serve the page until the run ends or, with `exit_on_stdin_close`, until standard input is closed."""
    if not run_directory.is_dir():
        raise BadInput(f"{run_directory}: no such directory. Specify the directory of a run in progress.")
    if (run_directory / SWEEP_FILE).exists():
        raise BadInput(f"{run_directory}: this is a sweep. Specify the directory of one of its runs.")
    if (run_directory / SUMMARY_FILE).exists() and not exit_on_stdin_close:
        raise BadInput(f"{run_directory}: this run has ended. Open its {REPORT_FILE}, or resume it first.")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise BadInput(
            f"--port: cannot listen on port {port}: {os.strerror(error.errno or 0)}. Specify a different port."
        ) from None
    with listener:
        server = make_server(host, port, app := LiveReportApp(run_directory), threaded=True, fd=listener.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"Live page: http://{LOOPBACK}:{server.socket.getsockname()[1]}/", file=sys.stderr, flush=True)
    if exit_on_stdin_close:
        sys.stdin.read()
    else:
        while not (run_directory / SUMMARY_FILE).exists():
            time.sleep(0.2)
    app.wait_for_final_request()


@contextmanager
def start_live_server(run_directory: Path) -> Iterator[None]:
    """Serve the page from a child process while the context is open, so that rendering does not block the run."""
    command = [sys.executable, "-m", "squall", "watch", "--exit-on-stdin-close", "--", str(run_directory)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield
