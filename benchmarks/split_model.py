"""The accuracy of the split planner: its predicted latency, and its choice of cut point."""

import json
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from measure import TEST_SUPPORT_DIRECTORY, Row

import squall

sys.path.append(str(TEST_SUPPORT_DIRECTORY))
from resnet import write_resnet_inputs


def measure_split_latency(experiment: dict[str, Any], runtime: str, *overrides: str) -> tuple[dict[str, Any], float]:
    """Run `experiment`. Return the planner's output and the median latency of a batch in seconds."""
    result = squall.run(experiment, runtime, overrides=overrides)
    split_plan = json.loads((result.folder / "agreed.json").read_text())["exchange"]
    shutil.rmtree(result.folder)
    return split_plan, result.summary["agents"]["latency"][0]


def compare_with_all_cuts(experiment: dict[str, Any]) -> Row:
    split_plan, planned_cut_latency = measure_split_latency(experiment, "local")
    latencies = {
        cut: planned_cut_latency
        if [cut] == split_plan["cuts"]
        else measure_split_latency(experiment, "local", f"exchange.cuts={cut}")[1]
        for cut in range(1, len(split_plan["blocks"]))
    }
    print(", ".join(f"cut {cut}: {1000 * latency:.0f} ms" for cut, latency in latencies.items()))
    best_cut = min(latencies, key=latencies.__getitem__)
    return Row(
        f"The planner's cut compared with all {len(latencies)}, on local processes",
        f"cut {split_plan['cuts'][0]}: {1000 * planned_cut_latency:.0f} ms",
        f"the best, cut {best_cut}: {1000 * latencies[best_cut]:.0f} ms",
        f"{planned_cut_latency / latencies[best_cut] - 1:+.0%}, within 10%",
        planned_cut_latency <= 1.1 * latencies[best_cut],
    )


def benchmark_split_planner() -> Iterator[Row]:
    split_plan, measured_latency = measure_split_latency(write_resnet_inputs(7)[0], "docker")
    predicted_latency = split_plan["predicted"]["latency"]
    relative_error = predicted_latency / measured_latency - 1
    yield Row(
        "Latency of a split ResNet-18 across containers",
        f"{1000 * measured_latency:.0f} ms",
        f"predicted: {1000 * predicted_latency:.0f} ms",
        f"{relative_error:+.0%}, within 25%",
        abs(relative_error) <= 0.25,
    )
    # Use only 3 images, because there is a run for each cut and the slowest cuts take seconds per image.
    yield compare_with_all_cuts(write_resnet_inputs(3)[0])
