"""The time and peak memory of training on a table with a million rows."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from measure import SQUALL_COMMAND, Row

import squall


def write_table(path: str, row_count: int) -> float:
    """Write a linearly separable dataset. Return its size in megabytes as NumPy or pandas would load it."""
    generator = np.random.default_rng(0)
    features = generator.standard_normal((row_count, 100), np.float32)
    labels = (features @ generator.standard_normal(100, np.float32) > 0).astype(int)
    if path.endswith(".npz"):
        np.savez(path, x=features, y=labels)
        return features.nbytes / 2**20
    columns = {f"x{index}": column for index, column in enumerate(features.T)}
    pyarrow.csv.write_csv(pa.table(columns | {"y": labels}), path)
    return 2 * features.nbytes / 2**20


def measure_table_training(path: str) -> tuple[float, float]:
    """Train on the table at `path`. Return the wall-clock seconds and the peak RSS in megabytes."""
    Path("table.yaml").write_text(json.dumps({"task": {"kind": "dataset", "file": path, "label": "y"}}))
    command, started_at = [*SQUALL_COMMAND, "run", "table.yaml", f"--out={path}.run"], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    resource_usage = os.wait4(process.pid, 0)[2]
    assert (squall.Result.open(f"{path}.run").score or 0) > 0.95
    return time.perf_counter() - started_at, resource_usage.ru_maxrss / 1024


def benchmark_large_table() -> Iterator[Row]:
    for extension in ("csv", "npz"):
        paths = f"small.{extension}", f"large.{extension}"
        # Write in a separate process, because a child process inherits its parent's peak RSS.
        with ProcessPoolExecutor(1) as executor:
            _, table_megabytes = executor.map(write_table, paths, [100_000, 1_000_000])
        (small_seconds, _), (large_seconds, peak_megabytes) = map(measure_table_training, paths)
        yield Row(
            f"Peak memory, a million rows by 100 columns, .{extension}",
            f"{peak_megabytes:,.0f} MB",
            f"table size: {table_megabytes:,.0f} MB",
            f"{peak_megabytes / table_megabytes:.1f}x, at most 3x",
            peak_megabytes <= 3 * table_megabytes,
        )
        yield Row(
            f"Training time, compared with a tenth of the rows, .{extension}",
            f"{large_seconds:.1f} s",
            f"{small_seconds:.1f} s",
            f"{large_seconds / small_seconds:.1f}x, at most 10x",
            large_seconds <= 10 * small_seconds,
        )
