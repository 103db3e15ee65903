"""Runs in which each agent has a separate data file."""

import json
import os
import sys
from pathlib import Path

import pytest

import squall
from commands import invoke_cli, run_command
from table_files import split_dataset, write_table

AUDIT_HOOK_SOURCE = """
import os, sys

def log_csv_open(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".csv"):
        sys.stderr.write(f"opened {sys.argv[1:4]} {str(arguments[0]).split(os.sep)[-1]}\\n")

sys.addaudithook(log_csv_open)
"""


@pytest.fixture(autouse=True)
def _per_agent_files():
    """Write input.yaml, in which agent 0 reads benign.csv and agent 1 reads malignant.csv."""
    x, y = split_dataset("breast_cancer")[:2]
    files = [write_table(f"{label}.csv", x[y == label], y[y == label]) for label in ("benign", "malignant")]
    experiment = {"task": {"kind": "dataset", "file": files, "label": "label"}, "stop": {"rounds": 60}}
    Path("input.yaml").write_text(json.dumps(experiment))


def test_data_file_is_opened_only_by_its_agent():
    Path("sitecustomize.py").write_text(AUDIT_HOOK_SOURCE)  # Every Python process of the run imports it at startup.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), *sys.path])}
    process = run_command("run", "input.yaml", "--on=local", "--out=run", env=environment)
    assert {line for line in process.stderr.splitlines() if line.startswith("opened")} == {
        "opened ['agent', '--id', '0'] benign.csv",
        "opened ['agent', '--id', '1'] malignant.csv",
    }
    assert squall.Result.open("run").score > 0.93
    assert squall.resume("run", overrides=["stop.rounds=70"]).score > 0.93


@pytest.mark.parametrize("runtime", ["sim", pytest.param("local", marks=pytest.mark.slow)])
def test_column_mismatch_exits_with_code_2_and_leaves_the_output_directory_reusable(runtime):
    Path("benign.csv").write_text(Path("benign.csv").read_text().replace("x7,", "width,", 1))
    run_cli = invoke_cli if runtime == "sim" else run_command  # invoke_cli does not capture the stderr of nodes.
    process = run_cli("run", "input.yaml", f"--on={runtime}", "--out=run")
    assert process.returncode == 2
    assert "benign.csv has the column 'width', and" in process.stderr
    assert not list(Path("run").glob("*.*"))
