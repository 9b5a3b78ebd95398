"""What the commands print. Users' text is never read as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from experiments import wording


def say(text: str = "") -> None:
    print(_printable(text), flush=True)


def notice(text: str) -> None:
    print(f"note: {_printable(text)}", file=sys.stderr, flush=True)


def error(text: str) -> None:
    print(f"error: {_printable(text)}", file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are text, and the rest numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        grid.add_column(
            _printable(name), justify="left" if index < labels else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*map(_printable, row))
    Console(
        markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200
    ).print(grid)


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and nothing in a log."""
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
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
    ) as bar:
        task, pending, batch = bar.add_task(description, total=total), 0, (total or 0) // 200

        def advance(done: int) -> None:
            nonlocal pending
            if (
                pending := pending + done
            ) > batch:  # updating the bar costs more than simulating a request
                bar.advance(task, pending)
                pending = 0

        yield advance


def show_run(summary: dict[str, Any]) -> None:
    say(wording.title(summary))
    table(*wording.latency_table(summary))
    for name, value in wording.headlines(summary):
        say(f"{name:<13}{value}")
    for kind in wording.GROUPS:
        if summary[kind]:
            table(*wording.group_table(summary, kind, most=20))


def _printable(text: str) -> str:
    """Control characters in a name from a file could drive the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text
    )
