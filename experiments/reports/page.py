"""A report as one HTML file, with nothing to fetch."""

import base64
import io
import re
from dataclasses import dataclass
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from experiments.folder import write_text
from experiments.reports.wording import Grid

TEMPLATE = Path(__file__).with_name("page.html")


@dataclass
class PageSection:
    """A heading, followed by whichever of a paragraph, a table and a figure it is given."""

    title: str
    text: str = ""
    table: Grid | None = None
    figure: Figure | None = None
    labels: int = 1  # leading columns of the table that are text


def write_page(
    path: Path, title: str, lead: str, warnings: list[str], sections: list[PageSection]
) -> None:
    """Writes the page. All text is escaped, so it may come from a user's file."""
    template = jinja2.Environment(autoescape=True).from_string(TEMPLATE.read_text(encoding="utf-8"))
    page = template.render(
        title=title,
        lead=lead,
        warnings=warnings,
        sections=sections,
        data_url=_data_url,
        pieces=_pieces,
    )
    write_text(path, page)


def _pieces(cell: str) -> list[str]:
    """Splits a number from its interval, and that at its ends: a wide table wraps only there."""
    return re.split(r" (?=±|\(|to )", str(cell))


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=160)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
