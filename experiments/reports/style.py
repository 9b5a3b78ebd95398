"""The look of every figure, and the page that holds them."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from experiments.folder import write_text
from experiments.wording import Grid

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
BLACK, GREY, PALE = "#222222", "#8C8C8C", "#DDDDDD"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, BLACK, GREY)

matplotlib.rcParams.update(
    {
        "svg.fonttype": "none",
        "font.family": "sans-serif",
        "font.sans-serif": ["DejaVu Sans", "Arial"],
        "font.size": 9,
        "text.parse_math": False,  # a dollar sign in a user's name stays one
        "axes.formatter.use_mathtext": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "axes.titlelocation": "left",
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
)


def panels(
    columns: int, rows: int = 1, height: float = 2.7, left: float = 0.075, top: float = 0.45
) -> tuple[Figure, Any]:
    """Margins are fixed, with `top` in inches: automatic layout would take longer than the drawing."""
    figure = Figure(figsize=(10, height))
    margins = {"left": left, "right": 0.985, "bottom": 0.55 / height, "top": 1 - top / height}
    axes = figure.subplots(
        rows, columns, squeeze=False, gridspec_kw=margins | {"wspace": 0.33, "hspace": 0.6}
    ).ravel()
    for axis in axes:
        axis.locator_params(nbins=5)
    return figure, axes


def logarithmic(axis: Any, side: str) -> None:
    axis.set(**{f"{side}scale": "log"})
    scale = getattr(axis, f"{side}axis")
    low, high = scale.get_data_interval()
    scale.set_major_locator(
        LogLocator(subs=(1, 2, 5) if side == "y" and high < 100 * low else (1,), numticks=12)
    )
    scale.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    scale.set_minor_formatter(NullFormatter())


@dataclass
class Section:
    title: str
    text: str = ""
    table: Grid | None = None
    figure: Figure | None = None
    labels: int = 1  # leading columns of the table that are text


def write_page(
    path: Path, title: str, lead: str, warnings: list[str], sections: list[Section]
) -> None:
    """One file, with nothing to fetch."""

    def image(figure: Figure) -> str:
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", dpi=160)
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    source = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True).from_string(source)
    write_text(
        path, page.render(title=title, lead=lead, warnings=warnings, sections=sections, image=image)
    )
