"""Decode speed with drafts, beside ``--no-drafts`` and ``mlx_lm.server``."""

import argparse
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from mlx_cache.bench.report import Cell, Progress, Spread, Table, in_turn
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import Answer, ServerProcess, running

_CODE = """def merge(left, right):
    merged, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            merged.append(left[i])
            i += 1
        else:
            merged.append(right[j])
            j += 1
    return merged + left[i:] + right[j:]


def sort(items):
    if len(items) < 2:
        return items
    middle = len(items) // 2
    return merge(sort(items[:middle]), sort(items[middle:]))
"""
_TOPICS = ("a lighthouse", "the first winter in a new city", "why bread rises", "an old violin")
_NUM_CLIENTS, _WRONG_EVERY = 4, 20

# It asks one server, and returns the replies that were timed.
_Workload = Callable[[ServerProcess, int], list[Answer]]


def compare(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    is_random = layout.name != args.model
    table = Table(
        f"Drafts on {layout.name}",
        note=f"Tokens a second once every reply has begun, in {args.repeats} rounds. A ratio "
        "is that of the speed with drafts to the other server's in the same round.",
    )
    servers = (
        ServerProcess(layout.saved, layout.folder / "drafts"),
        ServerProcess(layout.saved, layout.folder / "plain", ["--no-drafts"]),
        ServerProcess(layout.saved, None),
    )
    with running(*servers):
        for name, workload in (_random_text if is_random else _real_text)(layout).items():
            progress(f"{layout.name}: {name}")
            table.rows.append({"workload": name} | _race(servers, workload, args.repeats))
    return table


def _real_text(layout: LayoutModel) -> dict[str, _Workload]:
    def ask(text: str, num_tokens: int, server: ServerProcess, salt: str = "") -> Answer:
        messages, salt = [{"role": "user", "content": text}], salt or uuid.uuid4().hex
        return server.chat(messages, layout.reply_tokens(num_tokens), cache_salt=salt)

    def prose(server: ServerProcess, idx: int, salt: str = "") -> Answer:
        return ask(f"Write an essay on {_TOPICS[idx % len(_TOPICS)]}.", 64, server, salt)

    def again(server: ServerProcess, idx: int) -> list[Answer]:
        prose(server, idx, salt := uuid.uuid4().hex)
        return [prose(server, idx, salt)]

    copy = f"```python\n{_CODE}```\n\nRepeat this code exactly, with no changes."
    return {
        "code from the prompt": lambda server, _: [ask(copy, 128, server)],
        "the same request again": again,
        "prose": lambda server, idx: [prose(server, idx)],
        "four clients": lambda server, _: _at_once(partial(prose, server)),
    }


def _random_text(layout: LayoutModel) -> dict[str, _Workload]:
    """Random weights fall into loops unless they sample. With a seed, mlx-lm does not batch."""

    def ask(server: ServerProcess, idx: int, length: int = 500, **fields: Any) -> Answer:
        fields |= {"temperature": 5.0, "top_k": 50, "cache_salt": uuid.uuid4().hex}
        return server.chat(layout.chat(length, idx), layout.reply_tokens(256), **fields)

    def predicted(server: ServerProcess, idx: int) -> list[Answer]:
        text = list(ask(server, idx, seed=idx).text)  # a token is one character
        text[_WRONG_EVERY - 1 :: _WRONG_EVERY] = "?" * (len(text) // _WRONG_EVERY)
        prediction = {"type": "content", "content": "".join(text)}
        return [ask(server, idx, seed=idx, prediction=prediction)]

    return {
        "random text": lambda server, idx: [ask(server, idx)],
        "four clients": lambda server, _: _at_once(partial(ask, server, length=150)),
        "a prediction, wrong once in 20": predicted,
    }


def _at_once(ask: Callable[[int], Answer]) -> list[Answer]:
    with ThreadPoolExecutor(_NUM_CLIENTS) as pool:
        return list(pool.map(ask, range(_NUM_CLIENTS)))


def _race(servers: tuple[ServerProcess, ...], workload: _Workload, repeats: int) -> dict[str, Cell]:
    def speed(server: ServerProcess, round_idx: int) -> float:
        answers = workload(server, round_idx)
        server.await_idle()
        return _tokens_per_s(answers)

    ours, plain, stock = in_turn(servers, speed, repeats)
    return {
        "tok/s": Spread.of(ours),
        "over --no-drafts": Spread.of_ratios(ours, plain),
        "over mlx_lm.server": Spread.of_ratios(ours, stock),
    }


def _tokens_per_s(answers: list[Answer]) -> float:
    """Return the speed from when every reply has begun, so that no prefill is counted."""
    start_s, end_s = (max(answer.arrivals_s[idx] for answer in answers) for idx in (0, -1))
    early = sum(at <= start_s for answer in answers for at in answer.arrivals_s)
    return (sum(answer.tokens for answer in answers) - early) / max(end_s - start_s, 1e-3)
