"""The code blocks of the README and the tutorial, the manual's links, and the list of examples."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from commands import invoke_cli
from doc_runner import build_script, run_script
from project_paths import ROOT
from squall.config.example_registry import list_example_paths

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def build_script_without_install(page):
    return [line for line in build_script(page) if not line.startswith(("make ", ". .venv"))]


def collect_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_tutorial_runs_as_written():
    stdout = run_script(build_script_without_install(ROOT / "docs/tutorial.md"))
    gossip_percent, no_exchange_percent = map(float, re.findall(r"Closed (-?[\d.]+)%", stdout)[:2])
    assert no_exchange_percent < 50 < 95 < gossip_percent
    assert "<td>agent-2</td><td>back</td>" in Path("runs/stormy/report.html").read_text()
    assert Path("runs/loss/figures/gap_closed-against-network-loss.pdf").exists()
    assert list(Path("runs/pole").glob("*.gif"))


def test_readme_runs_with_a_shortened_sweep():
    lines = build_script_without_install(ROOT / "README.md")
    run_script([line.replace("--seeds 10", "--seeds 1 stop.steps=3000") for line in lines])
    assert len(Path("runs/sweep-microgrid/runs.csv").read_text().splitlines()) == 1 + 2 * 8


@pytest.mark.slow
def test_readme_runs_as_written_in_a_fresh_clone():
    subprocess.run(["git", "clone", "--quiet", ROOT, "."], check=True)
    lines = [line for line in build_script(ROOT / "README.md") if not line.startswith(("make test", "make up"))]
    run_script(lines, {name: value for name, value in os.environ.items() if name != "PYTHONPATH"})
    assert Path("runs/sweep-microgrid/runs.csv").read_text().count(",finished,") == 2 * 8 * 10


def test_every_relative_link_resolves_to_a_file_and_an_anchor():
    broken_links = []
    for page in PAGES:
        for relative_path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / relative_path if relative_path else page
            if not target.exists() or (anchor and anchor not in collect_anchors(target)):
                broken_links.append(f"{page.name}: {relative_path}#{anchor}")
    assert not broken_links


def test_examples_command_lists_durations_and_copies_without_overwriting():
    listing = invoke_cli("examples").stdout
    assert re.findall(r"^(\S+) +\d+ (?:s|min|h)  \w", listing, re.M) == list(list_example_paths())
    assert invoke_cli("examples", "OTA").returncode == 0
    assert Path("ota.yaml").read_text() == list_example_paths()["ota"].read_text()
    Path("ota.yaml").write_text("user data")
    assert (invoke_cli("examples", "ota").returncode, Path("ota.yaml").read_text()) == (2, "user data")
