"""The HTML page on one run, with its figures, summary, events, links and settings."""

from collections.abc import Sequence
from typing import Any

from squall.report import rendering
from squall.report.panels import Panel, RunData, games, gradients, learning, network, server
from squall.run_directory import EXPERIMENT_FILE
from squall.run_directory.results import Result

_MAX_TABLE_ROWS = 500
_OPTIONAL_SUMMARY_KEYS = ("air", "connected", "gap_closed", "lost", "nodes", "notes", "server")
"""Keys that the templates read but only some summaries have. They default to None."""
_PLOT_FUNCTIONS = (
    learning.plot_learning_curve,
    learning.plot_task_scores,
    learning.plot_estimates,
    learning.plot_disagreement,
    server.plot_rounds,
    server.plot_staleness,
    server.plot_local_steps,
    gradients.plot_practice_loss,
    gradients.plot_worker_similarity,
    gradients.plot_practice_similarity,
    gradients.plot_cosines,
    gradients.plot_heat_map,
    server.plot_aggregation_error,
    server.plot_error_by_distance,
    server.plot_energy_by_distance,
    network.plot_network,
)


def load_run_data(result: Result) -> RunData:
    return RunData(result.summary, result.metrics(), result.rounds(), result.air(), result.similarity())


def build_panels(run: RunData, metrics: Sequence[str] = ()) -> list[Panel]:
    """Return the built-in panels that apply to `run`, then panels for `metrics` and for the user's custom metrics."""
    game_plots = [plot for key, plots in games.PLOTS_BY_SUMMARY_KEY.items() if key in run.summary for plot in plots]
    return [
        *filter(None, (plot(run) for plot in (*game_plots, *_PLOT_FUNCTIONS))),
        *learning.plot_custom_metrics(run, metrics),
    ]


def render_run_page(result: Result, panels: list[Panel] | None = None, template: str = "run", **variables: Any) -> str:
    """Return the page's HTML. By default, `panels` are built from the run's logs. `variables` go to the template."""
    links, experiment_path = result.summary.get("links", []), result.folder / EXPERIMENT_FILE
    return rendering.render_template(
        template,
        summary=dict.fromkeys(_OPTIONAL_SUMMARY_KEYS) | result.summary,
        panels=build_panels(load_run_data(result)) if panels is None else panels,
        events=[row for row in result.events() if row["event"] != "started"][:_MAX_TABLE_ROWS],
        links=links[:_MAX_TABLE_ROWS],
        link_count=len(links),
        experiment_yaml=experiment_path.read_text("utf-8") if experiment_path.exists() else "",
        **variables,
    )
