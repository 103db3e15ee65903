"""The number of usable CPU cores, and thread limits for processes that share them."""

import os
import sys

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
"""Environment variables that limit OpenMP and BLAS to one thread, to avoid oversubscribing the CPU."""


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
