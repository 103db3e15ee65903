"""The report and the logs of a run with an analog uplink."""

import re

import squall


def test_analog_run_reports_aggregation_error_and_energy():
    result = squall.run("ota", overrides=["stop={rounds: 3}"], cores=1)
    html = result.report.read_text()
    headings = set(re.findall("<h2>(.*?)<", html))
    assert {"Aggregation error", "Error against distance", "Energy against distance"} <= headings
    assert "against a digital uplink" in html
    assert len(result.rounds()) == len(result.air()) == 3
