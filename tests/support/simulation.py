"""Run an experiment in the simulator and keep its records in memory."""

from types import SimpleNamespace

from squall.planning.loader import load_plan
from squall.planning.schema_negotiation import negotiate_locally
from squall.simulation.event_driven import Simulation
from squall_core.node.checkpoints import parse_checkpoint
from squall_services.monitor.records import CheckpointRecord, FinalResultRecord, LogLines, MetricsRecord


def simulate(experiment, *overrides, cores=1):
    """Run `experiment` with `overrides`, and return its results. No run directory or report is written.

    `rows` holds the lines of metrics.jsonl, and `slots` those of air.jsonl. `checkpoints` has each node's last arrays.
    """
    plan, records = load_plan(experiment, overrides), []
    plan = negotiate_locally(plan)
    Simulation(plan, records.append).run(cores)
    (result,) = [record for record in records if isinstance(record, FinalResultRecord)]

    def collect_lines(log_name):
        batches = [record.lines for record in records if isinstance(record, LogLines) and record.log == log_name]
        return [line for batch in batches for line in batch]

    return SimpleNamespace(
        plan=plan,
        summary=result.summary,
        model=result.model,
        rows=[record.row for record in records if isinstance(record, MetricsRecord)],
        rounds=collect_lines("rounds"),
        slots=collect_lines("air"),
        events=collect_lines("events"),
        similarity=collect_lines("similarity"),
        checkpoints={
            record.node: parse_checkpoint(record.data).arrays
            for record in records
            if isinstance(record, CheckpointRecord)
        },
    )
