"""Checks of the beacon experiments in docs/extending.md, which use a plugin of every kind."""

import squall
from project_paths import ROOT

PLUGINS_PAGE = ROOT / "docs/extending.md"


def assert_beacon_located(summary):
    assert (summary["status"], summary["score_name"]) == ("finished", "distance from the beacon"), summary
    assert 0 < summary["task"]["nearest"] <= summary["score"] < 0.01, summary
    assert max(map(abs, summary["agents"]["range_error"])) < 0.01, summary


def assert_all_plugins_ran(gossip_summary, air_summary):
    """Check the summaries of beacon.yaml and beacon-air.yaml for the metrics that each plugin records."""
    assert_beacon_located(gossip_summary)
    assert_beacon_located(air_summary)
    assert all(gap > 0 for gap in gossip_summary["agents"]["gap"]), gossip_summary
    assert sum(gossip_summary["agents"]["receivers"]) == len(gossip_summary["links"]), gossip_summary
    assert 0.1 < gossip_summary["network"]["jammed"] / gossip_summary["messages"]["sent"] < 0.3, gossip_summary
    assert all(gain > 0 for gain in air_summary["agents"]["weakest_gain"]), air_summary


def run_beacon_experiments(run_experiment):
    """Call `run_experiment` with the arguments of `squall run` for both experiments, and yield their summaries."""
    for name in "beacon", "beacon-air":
        run_experiment(f"{name}.yaml", "--out", name)
        yield squall.Result.open(name).summary
