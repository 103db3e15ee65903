"""Compare the baseline with Shared and Global Practice on the Hard set at a small scale. Prints docs/a3c.md's tables.

practice_study.py DIRECTORY    resumes the runs that DIRECTORY already contains
"""

import sys
from pathlib import Path

import numpy as np
from scipy import stats

import squall

SEEDS = range(3)
EXPERIMENT = {
    "task": {"kind": "pong", "variants": "hard"},
    "learner": {"filters": [16, 32, 32], "hidden": [256], "networks": "merged", "learning_rate": 0.0015},
    "exchange": {"analyze_every": 25},
    "stop": {"rounds": 1500},
}
# The thesis's interval, 500 updates of 128 steps, equals 125 updates of this experiment.
PRACTICE_OVERRIDE = "learner.practice={{sampling: {}, initial: 50000, every: 125, steps: 5000}}"
OVERRIDES_BY_METHOD = {
    "Baseline": [],
    "Shared": [PRACTICE_OVERRIDE.format("shared")],
    "Global": [PRACTICE_OVERRIDE.format("global")],
}
SIMILARITY_MEASURES = ["rbf", "rbf-shuffled", "linear", "linear-shuffled", "linear-unbiased", "cosine"]


def run_or_resume(output_directory: Path, method: str, seed: int) -> squall.Result:
    run_directory = output_directory / f"{method.lower()}-{seed}"
    if run_directory.exists():
        return squall.resume(run_directory)
    return squall.run(EXPERIMENT, out=run_directory, overrides=[f"seed={seed}", *OVERRIDES_BY_METHOD[method]])


def format_confidence_interval(values: np.ndarray) -> str:
    """Format the mean of `values` with its 95% Student's t confidence interval."""
    low, high = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    return f"{np.mean(values):.1f} ({low:.1f} to {high:.1f})"


def print_score_table(results: dict[tuple[str, int], squall.Result]) -> None:
    scores_by_method = {
        method: np.array([np.mean(list(results[method, seed].summary["scores"].values())) for seed in SEEDS])
        for method in OVERRIDES_BY_METHOD
    }
    print("| Method | Score by seed | Mean | Paired difference from the baseline |\n|---|---|---|---|")
    for method, scores in scores_by_method.items():
        seed_scores = ", ".join(f"{score:.1f}" for score in scores)
        difference = "" if method == "Baseline" else format_confidence_interval(scores - scores_by_method["Baseline"])
        print(f"| {method} | {seed_scores} | {format_confidence_interval(scores)} | {difference} |")


def print_similarity_table(results: dict[tuple[str, int], squall.Result]) -> None:
    print(f"\n| Pair | Layer | {' | '.join(SIMILARITY_MEASURES)} |\n|{'---|' * (2 + len(SIMILARITY_MEASURES))}")
    pairs = [pair for seed in SEEDS for row in results["Global", seed].similarity() for pair in row["pairs"]]
    for label, has_practice in (("Two workers", False), ("A worker and Practice", True)):
        for layer in ("convolution 1", "convolution 2"):
            selected = [pair for pair in pairs if pair["layer"] == layer and (pair["b"] == "practice") == has_practice]
            means = [np.nanmean(np.array([pair[name] for pair in selected], float)) for name in SIMILARITY_MEASURES]
            print(f"| {label} | {layer} | {' | '.join(f'{mean:.2f}' for mean in means)} |")


def main(output_directory: Path) -> None:
    results = {
        (method, seed): run_or_resume(output_directory, method, seed)
        for seed in SEEDS
        for method in OVERRIDES_BY_METHOD
    }
    print_score_table(results)
    print_similarity_table(results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
