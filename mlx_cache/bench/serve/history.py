"""What a long history adds to a turn. On a tiny recurrent model, none of it is the model's work."""

import argparse

from mlx_cache.bench.report import Progress, Spread, Table
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import ServerProcess, running
from mlx_cache.bench.workloads import prose

_LENGTHS, _ROUND_TOKENS, _TURNS = (2_000, 200_000), 700, 9


def compare(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    table = Table(f"A short turn after a long history, on {layout.name}")
    document = layout.chat(_ROUND_TOKENS * layout.shrink, 0)[0]["content"]
    server = ServerProcess(layout.saved, layout.folder / "history", ["--context-length", "0"])
    with running(server):
        for length in _LENGTHS:
            progress(f"A history of {length // layout.shrink:,} tokens")
            messages, answers = [], []
            for idx in range(length // layout.shrink // _ROUND_TOKENS):
                messages.append({"role": "user", "content": f"{idx} of {length}. {document}"})
                messages.append({"role": "assistant", "content": prose(1, idx)})
            for idx in range(1 + _TURNS):  # the first is a miss
                messages.append({"role": "user", "content": f"{idx} things?"})
                answers.append(last := server.chat(messages, 4))
                messages.append({"role": "assistant", "content": last.text})
                server.await_idle()
            row = {"prompt tokens": last.prompt_tokens, "cached": last.cached_tokens}
            table.rows.append(
                row | {"first token ms": Spread.of(a.first_token_ms for a in answers[1:])}
            )
    return table
