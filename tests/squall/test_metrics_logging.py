"""The metrics that a run logs while it is in progress."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from run_without_report import run_without_report
from simulation import simulate
from squall.runner import RunOptions, resume_run


def test_tensorboard_reads_every_row_after_resuming_from_a_truncated_record():
    result = run_without_report("average", "stop.rounds=20", "network.radio={power: 2W, bandwidth: 1kHz}", out="run")
    with (result.folder / "events.out.tfevents.squall").open("ab") as file:
        file.write(b"torn")
    rows = resume_run(result.folder, "sim", ["stop.rounds=40"], RunOptions(report=False)).metrics()
    accumulator = EventAccumulator("run").Reload()
    assert [(event.step, event.value) for event in accumulator.Scalars("messages/sent")] == [
        (row["steps"], row["messages"]["sent"]) for row in rows
    ]
    assert rows[-1]["steps"] == 8 * 40
    assert rows[-1]["energy"] == pytest.approx(rows[-1]["messages"]["sent"] * 2 / 1000)


@pytest.mark.parametrize("exchange", ["push-sum", "rounds"])
def test_byte_count_grows_during_a_run_without_a_proxy(exchange):
    rows = simulate("average", "network={}", f"exchange.kind={exchange}").rows
    middle_row, last_row = rows[len(rows) // 2], rows[-1]
    assert middle_row["messages"]["bytes"] / last_row["messages"]["bytes"] == pytest.approx(0.5, abs=0.1)
