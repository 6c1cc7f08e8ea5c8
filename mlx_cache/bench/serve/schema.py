"""What a JSON schema costs in decode speed."""

import argparse
import time
from typing import Any

from mlx_cache.bench.report import Progress, Spread, Table, in_turn
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import ServerProcess, running
from mlx_cache.errors import CacheError

_ROUNDS = 5
_TOKENS = 96
_CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "population": {"type": "integer", "minimum": 0, "maximum": 50_000_000},
        "climate": {"enum": ["cold", "mild", "hot"]},
        "history": {"type": "string"},
    },
    "required": ["name", "population", "climate", "history"],
}
_SCHEMA = {"type": "array", "items": _CITY, "minItems": 20}  # longer than any reply that is timed
_FORMAT = {"type": "json_schema", "json_schema": {"name": "cities", "schema": _SCHEMA}}


def compare(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    server = ServerProcess(layout.saved, layout.folder / "schema", ["--no-drafts"])

    def speed(response_format: Any, round_idx: int) -> float:
        progress(f"Decoding with and without a schema: round {round_idx + 1}")
        server.await_idle()
        found, seconds = _reply(server, num_tokens, response_format)
        if found != num_tokens:
            raise CacheError(f"a reply has {found} tokens instead of {num_tokens}")
        return num_tokens / seconds

    with running(server):
        # The first requests fill the cache, compile the grammar, and find a length that both reach.
        num_tokens = _reply(server, max(2, _TOKENS // args.shrink), None)[0]
        if num_tokens < 2:
            raise CacheError("the model's reply is too short to time")
        _reply(server, 1, _FORMAT)
        free, typed = in_turn([None, _FORMAT], speed, _ROUNDS)
    speeds = {"unconstrained tok/s": Spread.of(free), "schema tok/s": Spread.of(typed)}
    return Table(
        f"Decoding under a schema on {layout.name}",
        [{**speeds, "ratio": Spread.of_ratios(typed, free)}],
        f"Replies of {num_tokens} tokens to one cached prompt, by turns, with no drafts. "
        "Each is timed from its request to its last token.",
    )


def _reply(server: ServerProcess, max_tokens: int, response_format: Any) -> tuple[int, float]:
    """Ask for a reply, and return its count of tokens and its seconds."""
    question = {"role": "user", "content": "List twenty cities, with the history of each."}
    body = {"messages": [question], "max_tokens": max_tokens, "response_format": response_format}
    started = time.perf_counter()
    reply = server.post("/v1/chat/completions", body | {"temperature": 0})
    return reply["usage"]["completion_tokens"], time.perf_counter() - started
