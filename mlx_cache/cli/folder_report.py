"""What ``ls`` and ``stats`` print for people. It must fit a terminal of 80 columns."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_cache.cli.output import counted, printable
from mlx_cache.sizes import format_size

SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_Line = Mapping[str, Any]


def print_listing(models: Sequence[_Line], prompts: Sequence[_Line]) -> None:
    for model in models:
        made = ", ".join(filter(None, [model["library"], model["dtype"], "stale" * model["stale"]]))
        print(printable(model["model"] + (f" ({made})" if made else "")))
        sizes = f"{format_size(model['bytes'])}, {format_size(model['pinned_bytes'])} pinned"
        print(f"{counted(model['prompts'], 'prompt')}, {sizes}, {_use(model)}\n")
        for prompt in prompts:
            if all(prompt[key] == model[key] for key in ("model", "library", "dtype")):
                _print_prompt(prompt)
    print("A prompt's size includes the blocks that it shares with others.")
    if any(model["stale"] for model in models):
        print("What is stale was made with another version of its library.")
        print("See warm --repin and prune --stale.")


def print_totals(totals: _Line) -> None:
    for name, value in totals.items():
        shown = format_size(value) if name.endswith("bytes") else printable(value)
        print(f"{name.replace('bytes', 'size').replace('_', ' '):<13}{shown}")


def _print_prompt(prompt: _Line) -> None:
    size = f"{counted(prompt['tokens'], 'token')}, {format_size(prompt['bytes'])}"
    print(f"  {prompt['id']}  {'pinned, ' * prompt['pinned']}{size}, {_use(prompt)}")
    opening, ending = prompt["opening"], prompt["preview"]
    width = shutil.get_terminal_size(fallback=(1000, 0)).columns  # a pipe gets whole lines
    for name, text in (("begins", opening), ("ends", ending if ending != opening else "")):
        if text:
            first, later = f"    {name:<8}", " " * 12
            print(
                textwrap.fill(printable(text), width, initial_indent=first, subsequent_indent=later)
            )
    print()


def _use(line: _Line) -> str:
    """Say when a prompt was last used, and how often the whole of it was reused."""
    unit = next((unit for unit in reversed(SECONDS) if line["age_s"] >= SECONDS[unit]), "second")
    age = f"{line['age_s'] // SECONDS[unit]:.0f}{unit[0]}"
    return f"used {age} ago, {counted(line['hits'], 'full reuse')}"
