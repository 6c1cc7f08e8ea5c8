"""What the commands print. Users' text is shown as text, never as markup or terminal codes."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from mlx_cache.reuse.report import Reuse

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def visible(text: str) -> str:
    """Escape whatever would look like a space or like nothing, so two texts can be compared."""
    return "".join(c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)


def print_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value))


def print_table(title: str, rows: Iterable[Mapping[str, object]], note: str = "") -> None:
    listed = list(rows)
    columns = list(dict.fromkeys(name for row in listed for name in row))
    table = Table(*columns, title=Text(printable(title)), title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in listed:
        table.add_row(*(Text(printable(row.get(name, ""))) for name in columns))
    console = Console(width=None if sys.stdout.isatty() else 200)
    console.print(table)
    if note:
        console.print(Text(note), end="\n\n")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(reuse: Reuse, verb: str = "reused") -> str:
    source = f" from {reuse.tier}" if reuse.tier else ""
    why = f" ({reuse.reason})" if reuse.reason else ""
    why += f", and drafted {reuse.drafted_tokens:,} of the reply's" if reuse.drafted_tokens else ""
    return f"{verb} {reuse.cached_tokens:,} of {reuse.prompt_tokens:,} prompt tokens{source}{why}"


@contextlib.contextmanager
def prefill_bar() -> Iterator[Callable[[int, int], None]]:
    """Give a progress callback, whose bar is on standard error while a prefill runs."""
    bar = Progress(
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    )
    task = bar.add_task("Prefill", start=False)

    def on_step(done: int, total: int) -> None:
        if done < total and total > 64 and not bar.live.is_started:
            bar.start()
        if done:
            bar.start_task(task)
        bar.update(task, completed=done, total=total)
        if done >= total and bar.live.is_started:
            bar.stop()

    try:
        yield on_step
    finally:
        if bar.live.is_started:
            bar.stop()
