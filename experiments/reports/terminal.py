"""What the commands print. Users' text is never read as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from experiments.reports import wording

LOG_COLUMNS = 200  # the width of a table that goes to a file or a pipe
BAR_UPDATES = 200  # over a whole bar; one update costs more than simulating a request
MOST_GROUPS = 20  # rows in a table of custom metrics, tiers, tenants or replicas

_shown: ContextVar[set[str]] = ContextVar("shown")  # the notices not to repeat, while a job runs


def say(text: str = "") -> None:
    print(_printable(text), flush=True)


def notice(text: str) -> None:
    shown = _shown.get(set())
    if text not in shown:
        shown.add(text)
        print(f"note: {_printable(text)}", file=sys.stderr, flush=True)


@contextmanager
def showing(notices: list[str], shown: set[str]) -> Iterator[None]:
    """Prints a job's notices before it starts, and those it added when it ends.

    Each is printed only if it is not yet in `shown`, which it then joins.
    """
    outside = _shown.set(shown)
    try:
        for text in notices:
            notice(text)
        yield
        for text in notices:
            notice(text)
    finally:
        _shown.reset(outside)


def error(text: str) -> None:
    print(f"error: {_printable(text)}", file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """Prints a table. Its first `labels` columns are text, and the rest numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        if index < labels:
            grid.add_column(_printable(name), justify="left", overflow="fold")
        else:
            grid.add_column(_printable(name), justify="right", overflow="fold")
    for row in rows:
        grid.add_row(*map(_printable, row))
    width = None if sys.stdout.isatty() else LOG_COLUMNS
    Console(markup=False, emoji=False, highlight=False, width=width).print(grid)


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with how many more are done.

    It moves a bar on a terminal, and prints nothing to a log.
    """
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total)
        most_pending = (total or 0) // BAR_UPDATES
        pending = 0

        def advance(done: int) -> None:
            nonlocal pending
            pending += done
            if pending > most_pending:
                bar.advance(task, pending)
                pending = 0

        yield advance


def show_run(summary: wording.Summary) -> None:
    """Prints a run's results, without its warnings."""
    say(wording.title(summary))
    table(*wording.latency_table(summary))
    for name, value in wording.headlines(summary):
        say(f"{name:<13}{value}")
    for grid in wording.details(summary, MOST_GROUPS):
        table(*grid)


def _printable(text: str) -> str:
    """Escapes control characters: those in a name from a file could drive the terminal."""
    return "".join(map(_escape, text))


def _escape(char: str) -> str:
    if char.isprintable() or char == "\n":
        return char
    return char.encode("unicode_escape").decode()
