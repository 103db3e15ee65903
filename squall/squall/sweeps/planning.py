"""Expansion of a sweep into runs, whose settings are all validated and resolved before the first run starts."""

import hashlib
import itertools
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from squall.package_names import SQUALL_PACKAGES
from squall.planning.inputs import hash_file, list_private_files
from squall.planning.loader import ExperimentSource, convert_setting_errors, find_experiment_file, load_plan
from squall.planning.plan import Plan
from squall.planning.schema_negotiation import negotiate_locally
from squall.planning.stored_settings import compute_fingerprint, dump_settings
from squall.plugins.data_files import find_kwargs_files
from squall.run_directory.allocation import to_slug
from squall.runner import create_launcher
from squall.sweeps.grid import Grid, Point, expand_grid, format_inline_yaml
from squall.sweeps.process_pool import WorkerCrash, map_in_processes
from squall_core.config.settings import normalize_key
from squall_core.errors import BadInput

_SLOW_IMPORTS = {"gymnasium", "networkx", "scipy", "torch"}
_NODE_MODULES = {
    "squall_server.parameter_server",
    *(f"squall_services.{name}.node" for name in ("monitor", "proxy", "environment")),
}
"""Modules that a run imports but planning does not."""
_hash_file_cached, _read_squall_version = cache(hash_file), cache(partial(version, "squall"))


@dataclass(frozen=True)
class PlannedRun:
    experiment_name: str
    point: Point
    settings: dict[str, Any]
    """The complete settings, so that editing the experiment file during the sweep has no effect."""
    identity_digest: str
    """A hash of everything that determines the result, except the user's code, which code.json covers."""

    @property
    def directory_name(self) -> str:
        return f"{to_slug(self.experiment_name)}-seed{self.settings['seed']}-{self.identity_digest}"


class SweepPlan(NamedTuple):
    runs: list[PlannedRun]
    preload_modules: set[str]
    """Modules to import once, before forking a process for each run."""


class _Condition(NamedTuple):
    """One experiment at one grid point."""

    experiment_name: str
    source: ExperimentSource
    point: Point
    order: int


def plan_sweep(
    sources: Sequence[ExperimentSource], grid: Grid, seed_count: int | None, runtime: str, worker_count: int
) -> SweepPlan:
    """Validate every condition, and return the runs ordered by seed, so that a partial sweep still covers its grid.

    Each condition is loaded in a separate process, because two experiments may have different modules of one name.
    """
    if seed_count and "seed" in map(normalize_key, grid):
        raise BadInput(f"seed: this key is swept together with --seeds {seed_count}. Use either seed=a,b,c or --seeds.")
    experiments = _assign_names(sources)
    points = expand_grid(grid, len(experiments) * (seed_count or 1))
    conditions = [
        _Condition(name, experiments[name], point, order)
        for order, (name, point) in enumerate(itertools.product(experiments, points))
    ]
    plans, plan_condition = {}, partial(_plan_condition, seed_count=seed_count or 1, runtime=runtime)
    with closing(map_in_processes(plan_condition, conditions, worker_count)) as results:
        for condition, result in results:
            if not isinstance(result, SweepPlan):
                prefix = f"{condition.experiment_name}: " if isinstance(result, WorkerCrash) else ""
                suffix = f" (at {' '.join(_to_overrides(condition.point))})" if condition.point else ""
                raise BadInput(f"{prefix}{result}{suffix}")
            plans[condition.order] = result
    runs_by_seed = zip(*(plans[order].runs for order in sorted(plans)), strict=True)
    return SweepPlan(
        [run for runs in runs_by_seed for run in runs],
        {name for plan in plans.values() for name in plan.preload_modules},
    )


def _assign_names(sources: Sequence[ExperimentSource]) -> dict[str, ExperimentSource]:
    """Key `sources` by file stem, or by `name` for a mapping. Where names collide, use the path or add the position."""
    if not sources:
        raise BadInput("no experiment is given. Specify a file or an example, as in: squall sweep microgrid")
    names = []
    for position, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            _require_serializable(source, f"experiment {position}")
            names.append((short_name := str(source.get("name", "experiment")), f"{short_name} {position}"))
        else:
            names.append((find_experiment_file(str(source)).stem, str(source)))
    name_counts = Counter(short_name for short_name, _ in names)
    return {
        short_name if name_counts[short_name] == 1 else long_name: source
        for (short_name, long_name), source in zip(names, sources, strict=True)
    }


def _require_serializable(source: Mapping[str, Any], label: str) -> None:
    try:
        json.dumps(source, default=partial(format_inline_yaml, key=label))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{label}: {error}. Use only strings, numbers, lists and mappings.") from None


def _to_overrides(point: Point) -> list[str]:
    """Return `key=value` overrides. Sections, kinds and presets come first, because they reset the keys they cover."""
    keys = sorted(point, key=lambda key: (key.count("."), not key.lower().endswith(("kind", "preset"))))
    return [f"{key}={point[key]}" for key in keys]


def _plan_condition(condition: _Condition, seed_count: int, runtime: str) -> SweepPlan | BadInput:
    """Plan a run for each seed. This runs in a worker process, so a BadInput is returned instead of raised."""

    def to_planned_run(plan: Plan) -> PlannedRun:
        settings = dump_settings(plan) | {"folder": str(plan.base_directory)}
        return PlannedRun(condition.experiment_name, condition.point, settings, _compute_identity_digest(plan, runtime))

    overrides = _to_overrides(condition.point)
    try:
        first_plan = load_plan(condition.source, overrides)
        if create_launcher(first_plan, runtime) is None:
            with convert_setting_errors(condition.experiment_name):
                negotiate_locally(first_plan)
        runs = [to_planned_run(first_plan)] + [
            to_planned_run(load_plan(condition.source, [*overrides, f"seed={seed}"], check_data=False))
            for seed in range(first_plan.experiment.seed + 1, first_plan.experiment.seed + seed_count)
        ]
    except BadInput as error:
        return error
    squall_modules = {name for name in sys.modules if name.partition(".")[0] in SQUALL_PACKAGES} | _NODE_MODULES
    return SweepPlan(runs, squall_modules | (_SLOW_IMPORTS & {*sys.modules, *first_plan.extras}))


def _compute_identity_digest(plan: Plan, runtime: str) -> str:
    """Hash the settings, the input files, `runtime` and squall's version.

    The digest is part of the run directory's name. Changing its components makes stored sweeps repeat all their runs.
    """
    settings = dump_settings(plan)
    # The fingerprint covers only what all nodes share, so add the remaining files and settings.
    files = [path for _, path in list_private_files(plan).values()] + list(find_kwargs_files(plan, settings).values())
    for path in (plan.base_directory / name for name in plan.experiment.data):
        files += filter(Path.is_file, [path, *sorted(path.rglob("*"))])
    components = [
        compute_fingerprint(plan, _hash_file_cached, for_storage=True),
        list(map(_hash_file_cached, files)),
        repr([plan.user_modules, *map(settings.get, ("task_per_agent", "requirements", "image"))]),
        runtime,
        _read_squall_version(),
    ]
    return hashlib.sha256(json.dumps(components, sort_keys=True).encode()).hexdigest()[:10]
