"""The code blocks of docs/extending.md."""

import csv
from pathlib import Path

import numpy as np
import pytest

import squall
from beacon_plugins import PLUGINS_PAGE, assert_all_plugins_ran
from doc_runner import build_script, iterate_code_blocks, run_script


def test_every_plugin_module_is_under_50_lines():
    modules = [text for language, _, text in iterate_code_blocks(PLUGINS_PAGE) if language == "python"]
    assert len(modules) == 6
    assert max(len(text.splitlines()) for text in modules) < 50


@pytest.mark.slow
def test_plugins_page_runs_as_written():
    run_script(build_script(PLUGINS_PAGE))
    assert squall.Result.open("runs/broadcast").summary["gap_closed"] > 0.9
    assert_all_plugins_ran(*(squall.Result.open(f"runs/{name}").summary for name in ("beacon", "beacon-air")))
    assert list(Path("runs/sweep-air/figures").glob("air*error-against-*power*.png"))
    with Path("runs/sweep-air/runs.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))

    def select_errors(rule, power):
        rule_rows = (row for row in rows if rule in row["exchange.air.power_control"])
        return np.array([float(row["air.error"]) for row in rule_rows if row["network.radio.power"] == power])

    assert len(rows) == 2 * 4 * 10
    assert (select_errors("damped", "1e-7W") < select_errors("inversion", "1e-7W")).tolist() == [True] * 10
    assert (select_errors("damped", "1e-4W") > select_errors("inversion", "1e-4W")).tolist() == [True] * 10
