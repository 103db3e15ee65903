"""The report and the live page, rendered by the system's Chromium."""

import http.client
import re
import shutil
import socket
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import squall
from commands import run_command, wait_until
from squall.deployment.compose import render_compose_file

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
PARTITION_AND_CRASH = "faults=[{at: 2s, partition: [[0, 1, 2], [3, 4, 5]]}, {at: 2s, crash: 5}]"


@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := shutil.which("chromium")):
        pytest.fail("these tests need `chromium` on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium_path) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """A function that opens a URL. A console error or warning, or a request outside that URL, fails the test."""
    page, errors = browser.new_page(), []
    page.on("console", lambda message: errors.append(message.text) if message.type in ("error", "warning") else None)
    page.on("pageerror", errors.append)

    def reject_request(route):
        errors.append(route.request.url)
        route.abort()

    def open_url(url):
        page.route(re.compile(f"^(?!{re.escape(url)})"), reject_request)
        page.goto(url)
        return page

    yield open_url
    page.close()
    assert not errors


def read_live_url(process):
    return next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))[0]


def assert_learning_curve_updates(page):
    curve = page.get_by_alt_text("Learning curve")
    for _ in range(2):
        expect(curve).not_to_have_attribute("src", curve.get_attribute("src"))


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_report_renders_every_figure_without_horizontal_overflow(open_page, kind):
    if kind == "run":
        report = squall.run("microgrid", overrides=["stop.steps=30000", PARTITION_AND_CRASH]).report
    else:
        report = squall.sweep("average", {"agents": [3, 6], "network.loss": ["0%", "50%"]}, seeds=2).attrs["report"]
    page = open_page(Path(report).resolve().as_uri())
    image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(image_widths) >= 4
    assert all(image_widths)
    for viewport_width in (1280, 360):
        page.set_viewport_size({"width": viewport_width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width


@pytest.mark.parametrize("runtime", ["sim", "local"])
def test_live_page_updates_until_the_run_ends(open_page, start_command, runtime):
    launcher = start_command(
        "run", "microgrid", "stop={steps: 100000000}", PARTITION_AND_CRASH, "--on", runtime, "--live"
    )
    page = open_page(read_live_url(launcher))
    assert_learning_curve_updates(page)
    expect(page.locator("#nodes tr", has_text="agent-5")).to_contain_text("lost")
    expect(page.locator("#nodes tr", has_text="agent-0")).to_contain_text("running")
    expect(page.locator("#links tr", has_text="2 → 3")).to_contain_text("down")
    expect(page.locator("#links tr", has_text="4 → 5")).to_contain_text("down")
    expect(page.locator("#links tr", has_text="0 → 1")).to_contain_text(re.compile("up|lossy"))
    page.get_by_text("Experiment", exact=True).click()
    assert_learning_curve_updates(page)
    expect(page.locator("#experiment")).to_have_attribute("open", "")
    launcher.terminate()
    expect(page.locator("h1")).to_contain_text("interrupted")
    assert launcher.wait(30) == 130


def test_live_server_listens_only_on_loopback_and_rejects_other_host_headers(start_command):
    Path("run").mkdir()
    server = start_command("watch", "run")
    port = int(read_live_url(server).rstrip("/").rpartition(":")[2])
    assert [connection.laddr.ip for connection in psutil.Process(server.pid).net_connections()] == ["127.0.0.1"]

    def fetch_status(host_header, path="/"):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", path, headers={"Host": host_header})
        return connection.getresponse().status

    assert fetch_status(f"localhost:{port}") == 200
    assert fetch_status("other.test") == 403
    assert fetch_status("localhost", "/../x") == 404
    second_server = run_command("watch", "run", "--port", port)
    assert second_server.returncode == 2
    assert "Specify a different port" in second_server.stderr


@pytest.mark.docker
def test_live_page_updates_under_compose(open_page, compose):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    Path("docker-compose.yml").write_text(render_compose_file("microgrid", ["agents=2", "stop={time: 40s}"]))
    compose("--profile", "live", "up", "--build", "--detach", SQUALL_LIVE_PORT=port)
    wait_until(lambda: "Live page" in compose("logs", "live"))
    port_bindings = compose.inspect_containers()["live"]["NetworkSettings"]["Ports"]["7480/tcp"]
    assert [binding["HostIp"] for binding in port_bindings] == ["127.0.0.1"]
    page = open_page(f"http://127.0.0.1:{port}/")
    assert_learning_curve_updates(page)
    expect(page.locator("h1")).to_contain_text("finished")
    wait_until(
        lambda: {container["State"]["Status"] for container in compose.inspect_containers().values()} == {"exited"}
    )
