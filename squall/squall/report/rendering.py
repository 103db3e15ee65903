"""Rendering of Jinja templates to HTML, and of Matplotlib figures to image files."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from squall.report.formats import FIGURE_METADATA


def render_template(name: str, **variables: Any) -> str:
    """Render `name`.html.jinja from this package. An undefined variable or attribute raises an error."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "to_data_url": _to_data_url,
        "format_with_unit": lambda value, unit: EngFormatter(unit, places=1)(value),
    }
    return environment.get_template(f"{name}.html.jinja").render(variables)


def render_figure(figure: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    # A fixed salt makes SVG ids reproducible. Font type 42 is TrueType; publishers reject the default, Type 3.
    with matplotlib.rc_context({"svg.hashsalt": "squall", "pdf.fonttype": 42}):
        figure.savefig(buffer, format=file_format, dpi=200, metadata=FIGURE_METADATA[file_format])
    return buffer.getvalue()


def _to_data_url(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(render_figure(figure, 'svg')).decode()}"
