"""HTML reports on one run or on many. Except for the live page, each is self-contained and has no JavaScript."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from squall.run_directory.results import Result


def render_report(result: "Result") -> str:
    """Return the report page of one run."""
    from squall.report.run_page import render_run_page  # Deferred, because Matplotlib is slow to import.

    return render_run_page(result)
