"""Discovery of stored runs, and their grouping for a comparison.

As in the design of experiments, a factor is a setting that varies between runs, a level is one of its values, and a
condition is a group of runs that differ only in their seed.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from squall.config.dotted_keys import flatten_mapping
from squall.config.yaml_io import parse_yaml
from squall.run_directory import EXPERIMENT_FILE, METRICS_FILE, SUMMARY_FILE, SWEEP_FILE
from squall.run_directory.jsonl import read_lines
from squall.run_directory.metrics import DIVERGENCE_THRESHOLD, extract_scalars, sample_indices_evenly
from squall.run_directory.results import read_document
from squall_core.arrays import Floats
from squall_core.config.migrations import RENAMED_KEYS, rename_keys, upgrade_stored_experiment
from squall_core.errors import DIVERGENCE_REASON, BadInput

FINISHED, DIVERGED, UNFINISHED = "finished", "diverged", "unfinished"
EXPERIMENT_KEY = "experiment"
_MAX_SEARCH_DEPTH, _MAX_CURVE_POINTS = 4, 400
_FALLBACK_FACTORS = (EXPERIMENT_KEY, "folder", "sweep", "run directory")
"""Keys that become factors only if no setting distinguishes the runs, as with two versions of a user's module."""


@dataclass(frozen=True)
class RunRecord:
    """What a comparison reads from one run directory."""

    directory: Path
    seed: int
    swept_values: dict[str, str]
    """The experiment's name and the run's grid point, in the user's spelling. Empty outside a sweep."""
    settings: dict[str, str]
    """The values of experiment.yaml as text, by dotted key."""
    status: str
    """The status in summary.json, or DIVERGED, or UNFINISHED if there is no summary."""
    reason: str = ""
    score_properties: dict[str, Any] = field(default_factory=dict)
    """`score_name`, `lower_is_better` and `optimal_score`, if the summary has them."""
    final_metrics: dict[str, float] = field(default_factory=dict)
    curves: dict[str, Floats] = field(default_factory=dict)
    """Each metric over the same subsample of the rows of metrics.jsonl, with NaN where it is missing."""

    def get_setting(self, key: str) -> str:
        return self.swept_values.get(key, self.settings.get(key, ""))


@dataclass(frozen=True)
class Condition:
    levels: dict[str, str]
    """The value of each factor."""
    runs: list[RunRecord]

    @property
    def finished_runs(self) -> list[RunRecord]:
        return [run for run in self.runs if run.status == FINISHED]


@dataclass(frozen=True)
class RunComparison:
    runs: list[RunRecord]
    factors: list[str]
    """A small set of keys whose values identify each condition."""
    differing_keys: list[str]
    """The factors, followed by all other keys whose values differ between runs."""
    conditions: list[Condition]

    @classmethod
    def from_directories(cls, directories: Iterable[Path]) -> "RunComparison":
        """Load the runs in or below `directories`, choose the factors, and group the runs into conditions."""
        runs_by_path: dict[Path, RunRecord] = {}
        for directory in directories:
            if not (runs := list(_find_runs(directory, _MAX_SEARCH_DEPTH))):
                raise BadInput(f"{directory}: no run was found here. Specify the directory of a run or of a sweep.")
            for run in runs:
                runs_by_path.setdefault(run.directory.resolve(), run)
        runs = _unify_key_spellings(list(runs_by_path.values()))
        # Runs with equal settings and one seed, such as a simulated and a real one, are not samples to be averaged.
        if len({str(run.settings) for run in runs}) < len(runs) and len({run.seed for run in runs}) == 1:
            runs = [replace(run, settings=run.settings | {"run directory": str(run.directory)}) for run in runs]
        factors, differing_keys = _select_factors(runs)
        conditions = [
            Condition(dict(zip(factors, levels, strict=True)), group)
            for levels, group in _group_runs(runs, factors).items()
        ]
        return cls(runs, factors, list(dict.fromkeys(factors + differing_keys)), conditions)

    @cached_property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.final_metrics))

    def list_levels(self, factor: str) -> list[str]:
        """Return the distinct values of `factor`, in order of appearance."""
        return list(dict.fromkeys(condition.levels[factor] for condition in self.conditions))


def format_unfinished_counts(runs: Iterable[RunRecord]) -> str:
    """Return counts by status, such as "2 diverged, 1 failed", or "" if all `runs` finished."""
    counts = Counter(run.status for run in runs if run.status != FINISHED)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def is_run(directory: Path) -> bool:
    return (directory / EXPERIMENT_FILE).is_file() and any(
        (directory / name).is_file() for name in (METRICS_FILE, SUMMARY_FILE)
    )


def _select_factors(runs: list[RunRecord]) -> tuple[list[str], list[str]]:
    """Return the factors, and all keys whose values differ between `runs`.

    Every swept key that varies is a factor. Other keys are added greedily if they split a group. The `kind` keys are
    tried first, so that settings which only follow from a kind do not become factors.
    """
    swept_keys = dict.fromkeys(key for run in runs for key in run.swept_values)
    setting_keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _FALLBACK_FACTORS)
    kind_keys = [key for key in setting_keys if key.endswith(".kind")]
    candidates = dict.fromkeys([*swept_keys, *kind_keys, *setting_keys, *_FALLBACK_FACTORS])
    differing_keys = [key for key in candidates if len({run.get_setting(key) for run in runs}) > 1]
    factors = [key for key in differing_keys if key in swept_keys]
    for key in differing_keys:
        if len(_group_runs(runs, [*factors, key])) > len(_group_runs(runs, factors)):
            factors.append(key)
    return factors, differing_keys


def _unify_key_spellings(runs: list[RunRecord]) -> list[RunRecord]:
    """If a sweep varied a key under its format 1 name, use that name for the key in all `runs`."""
    spellings = {}
    for run in runs:
        for key in run.swept_values.keys() - run.settings.keys():
            section, _, name = key.rpartition(".")
            if (current_key := f"{section}.{RENAMED_KEYS.get(name)}") in run.settings:
                spellings[current_key] = key
    return [
        replace(
            run, swept_values=rename_keys(run.swept_values, spellings), settings=rename_keys(run.settings, spellings)
        )
        for run in runs
    ]


def _group_runs(runs: Sequence[RunRecord], keys: Sequence[str]) -> dict[tuple[str, ...], list[RunRecord]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(map(run.get_setting, keys))].append(run)
    return groups


def _find_runs(directory: Path, max_depth: int) -> Iterator[RunRecord]:
    if (directory / SWEEP_FILE).is_file():
        yield from _load_sweep(directory)
    elif is_run(directory):
        yield _load_run(directory, 0, {})
    elif max_depth and directory.is_dir():
        for child in sorted(directory.glob("[!.]*")):
            yield from _find_runs(child, max_depth - 1)


def _load_sweep(directory: Path) -> list[RunRecord]:
    runs = [
        _load_run(directory / entry["folder"], entry["seed"], {EXPERIMENT_KEY: entry["experiment"], **entry["point"]})
        for entry in read_document(directory / SWEEP_FILE)["runs"]
    ]
    # A run that never started has no experiment.yaml, so it takes the settings of another seed at its grid point.
    settings_by_point = {str(run.swept_values): run.settings for run in runs if run.settings}
    return [
        replace(run, settings=settings_by_point.get(str(run.swept_values), {}) | {"sweep": str(directory)})
        for run in runs
    ]


def _load_run(directory: Path, seed: int, swept_values: dict[str, str]) -> RunRecord:
    """Read the run in `directory`. `seed` applies only if it has no experiment.yaml."""
    settings, path = {}, directory / EXPERIMENT_FILE
    try:
        if path.is_file():
            experiment = upgrade_stored_experiment(dict(parse_yaml(path.read_bytes(), str(path))))
            seed, experiment[EXPERIMENT_KEY] = experiment.pop("seed"), experiment.pop("name")
            settings = {
                key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
                for key, value in flatten_mapping(experiment)
            }
        rows = read_lines(directory / METRICS_FILE)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BadInput(f"{directory}: cannot read this run ({error!r}). Exclude it from the report.") from None
    samples = [extract_scalars(rows[index]) for index in sample_indices_evenly(len(rows), _MAX_CURVE_POINTS)]
    curves = {name: np.array([row.get(name, np.nan) for row in samples]) for name in set().union(*samples)}
    if not (directory / SUMMARY_FILE).exists():
        return RunRecord(directory, seed, swept_values, settings, UNFINISHED, curves=curves)
    summary = read_document(directory / SUMMARY_FILE)
    status, reason, score = summary["status"], summary["reason"], summary["score"]
    # A non-finite score is stored as null, so a null after earlier numbers is an overflow.
    has_overflowed = ("score" in curves) if score is None else abs(score) > DIVERGENCE_THRESHOLD
    if DIVERGENCE_REASON in reason or (status == FINISHED and has_overflowed):
        status, reason = DIVERGED, reason or f"the final score is not finite or exceeds {DIVERGENCE_THRESHOLD:g}"
    score_properties: dict[str, Any] = {
        key: summary[key] for key in ("score_name", "lower_is_better", "optimal_score") if key in summary
    }
    return RunRecord(
        directory, seed, swept_values, settings, status, reason, score_properties, extract_scalars(summary), curves
    )
