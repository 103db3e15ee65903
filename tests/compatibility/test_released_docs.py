"""The code blocks of the 0.1.0 manual, frozen in docs_0_1_0/, keep working."""

import re
from pathlib import Path

import numpy as np
import pytest

import squall
from doc_runner import build_script, iterate_code_blocks, run_script, write_files
from squall.planning.loader import load_plan

PAGE_DIRECTORY = Path(__file__).with_name("docs_0_1_0")
EXPORTED_NAMES = """
Aggregator Asynchronous BadInput BadSetting Bids Duration Environment Evaluation Exchange ExchangeSettings
Fading Gossip GossipSettings Graph GraphSettings Layout Learner LearnerSettings LinkFaultSettings Message
Model Outcome PowerControl PowerControlSettings Probability Result Rounds Route RunFailed Seat Segment
SetTimer Share Shared SharedTask SharedTaskSettings Snapshot Step Task TaskSettings Update View
compare evaluate load resume run stream sweep
"""


def read_code_block(page_name, language, index=0):
    blocks = iterate_code_blocks(PAGE_DIRECTORY / page_name)
    return [text for block_language, _, text in blocks if block_language == language][index]


def test_every_exported_name_is_still_exported():
    for name in EXPORTED_NAMES.split():
        assert name in squall.__all__
        assert getattr(squall, name) is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page_name", "run_count"),
    [
        # The terms count the `squall run` commands, the runs of the sweep, and the calls of `squall.run`.
        ("tutorial.md", 5 + 2 * 2 * 3 + 1),
        ("extending.md", 3 + 2 * 4 * 10 + 0),
        ("own-environments.md", 3 + 0 + 1),
    ],
)
def test_page_runs_as_written(page_name, run_count):
    run_script([line for line in build_script(PAGE_DIRECTORY / page_name) if not line.startswith(("make ", ". .venv"))])
    assert [squall.Result.open(path.parent).status for path in Path().rglob("summary.json")] == ["finished"] * run_count


def test_custom_kinds_locate_the_beacon():
    write_files(PAGE_DIRECTORY / "extending.md")
    median_overrides = ["exchange={kind: median:Settings, server_step: 1, decay: 0}"]
    gossip_result, air_result = squall.run("beacon.yaml"), squall.run("beacon-air.yaml")
    median_result = squall.run("beacon-air.yaml", overrides=median_overrides)
    for result in gossip_result, air_result, median_result:
        assert result.score < result.metrics()[0]["score"]
    assert gossip_result.score < 0.02


def test_notebook_example_trains_a_custom_network_on_a_custom_environment(monkeypatch):
    write_files(PAGE_DIRECTORY / "own-environments.md")
    monkeypatch.syspath_prepend(Path.cwd())
    namespace = {}
    exec(read_code_block("own-environments.md", "python", 2).replace("20_000", "2_000"), namespace)
    assert namespace["model"].predict(np.zeros((3, 4, 1)), agent=0).shape == (3, 1)


def test_python_api_examples_run():
    namespace = {"observations": np.zeros((2, 4), np.float32)}
    source = read_code_block("runs.md", "python")
    exec(
        source.replace('"seed=3"', '"seed=3", "stop.steps=3000"').replace("stop.score=490", "stop.steps=9000"),
        namespace,
    )
    assert squall.Result.open(namespace["result"].folder).steps > namespace["result"].steps

    source = read_code_block("games.md", "python").replace('"soccer"', '"soccer", overrides=["stop.steps=5000"]')
    exec(source, namespace)
    assert namespace["model"].policy(0)[namespace["state"]].sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("page_name", "other_sections"),
    [
        ("faults.md", "task: microgrid\nnetwork: {proxy: true}"),
        ("games.md", ""),
        ("networks.md", "task: average\nexchange: push-sum"),
        ("datasets.md", ""),
        ("split.md", ""),
    ],
)
def test_experiment_snippet_is_accepted(page_name, other_sections):
    text = read_code_block(page_name, "yaml")
    if page_name == "networks.md":  # The snippet's last link override requires a server, and its first gossip.
        text = re.sub(r".*from: server.*", "", text)
    Path("snippet.yaml").write_text(f"{text}\n{other_sections}")
    assert load_plan("snippet.yaml", check_data=False).topology.nodes[0] == "monitor"
