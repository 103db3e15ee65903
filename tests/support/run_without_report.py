"""Write a run directory without the cost of rendering its report."""

from pathlib import Path

from squall.planning.loader import load_plan
from squall.runner import RunOptions, execute_plan


def run_without_report(experiment, *overrides, out=None):
    """Run `experiment` in the simulator as `squall.run` does, assert that it finishes, and return its Result."""
    plan, output_directory = load_plan(experiment, overrides), None if out is None else Path(out)
    result = execute_plan(plan, "sim", output_directory, RunOptions(report=False))
    assert result.status == "finished", result.summary["reason"]
    return result
