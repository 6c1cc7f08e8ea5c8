"""Workloads of requests that overlap. Each runs once on one server, and returns its figures."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from mlx_cache.bench.report import distinct_tokens
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.memory import rss_growth
from mlx_cache.bench.serve.servers import Answer, ServerProcess
from mlx_cache.bench.subject import cache_nbytes
from mlx_cache.bench.workloads import Messages
from mlx_cache.errors import CacheError

Figures = dict[str, float | None]  # None where a run cannot give that figure

_STARTING_CHUNKS = 3  # a stream's first chunk may hold only the role
_ENDLESS_TOKENS = 4000
_SHORT_QUEUE, _FULL_QUEUE = 20, 256
_HIT_DELAY_S = 0.2  # by then a cold request is being prefilled


class Client:
    """Sends one run's requests, and keeps the answers. A seed gives each server the same chats."""

    def __init__(self, server: ServerProcess, layout: LayoutModel, seed: int) -> None:
        self.server, self.layout = server, layout
        self.answers: list[Answer] = []
        self._seeds = itertools.count(100 * seed)

    def new_chat(self, num_tokens: int) -> Messages:
        return self.layout.chat(num_tokens, next(self._seeds))

    def cached_chat(self, num_tokens: int) -> Messages:
        """Return the second turn of a chat whose first turn the server has answered."""
        return self.next_turn(self.ask(self.new_chat(num_tokens), 4))

    def next_turn(self, answer: Answer) -> Messages:
        self.server.await_idle()
        said = {"role": "assistant", "content": answer.text}
        return [*answer.messages, said, {"role": "user", "content": "And then?"}]

    def ask(self, messages: Messages, max_tokens: int) -> Answer:
        answer = self.server.chat(messages, self.layout.reply_tokens(max_tokens))
        self.answers.append(answer)
        return answer

    @contextlib.contextmanager
    def streaming(self, messages: Messages) -> Iterator[Future[Answer]]:
        """Keep a reply streaming from the start of the block, and cut it off at the end.

        A reply of a fixed length could end before the server has looked at other requests.
        """
        under_way, done = threading.Event(), threading.Event()

        def hangs_up(num_chunks: int) -> bool:
            if num_chunks == _STARTING_CHUNKS:
                under_way.set()
            return done.is_set()

        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(self.server.chat, messages, _ENDLESS_TOKENS, hangs_up)
            stream.add_done_callback(lambda _: under_way.set())
            try:
                under_way.wait()
                yield stream
            finally:
                done.set()
        if not stream.result().is_cut:
            raise CacheError("the stream ended before the requests that were to overlap it")
        self.answers.append(stream.result())

    def together(self, chats: Sequence[Messages], max_tokens: int) -> list[Answer]:
        with ThreadPoolExecutor(len(chats)) as pool:
            return list(pool.map(self.ask, chats, itertools.repeat(max_tokens)))


def _seconds(*answers: Answer) -> float:
    return max(a.arrivals_s[-1] for a in answers) - min(a.sent_s for a in answers)


def _longest_gap_ms(stream: Answer) -> float:
    return 1e3 * max(later - earlier for earlier, later in itertools.pairwise(stream.arrivals_s))


def _shared(client: Client) -> Figures:
    system, _ = client.new_chat(3000)
    chats = [[system, {"role": "user", "content": f"{idx} things?"}] for idx in range(6)]
    answers = client.together(chats, 4)
    prefilled = sum(a.prompt_tokens - (a.cached_tokens or 0) for a in answers)
    is_reported = any(a.cached_tokens is not None for a in answers)
    distinct = distinct_tokens(map(client.layout.tokens, chats))
    return {
        "seconds": _seconds(*answers),
        "prefilled / distinct tokens": prefilled / distinct if is_reported else None,
    }


def _shared_memory(client: Client) -> Figures:
    with rss_growth(client.server) as growth:
        _shared(client)
    return {"added RSS, MB": max(growth) / 1e6}


def _mixed(client: Client) -> Figures:
    chats = [client.cached_chat(4000), *(client.new_chat(150) for _ in range(3))]
    return {"seconds": _seconds(*client.together(chats, 48))}


def _memory(client: Client) -> Figures:
    """Measure the memory added when short chats join a long one that is decoding."""
    long, short = client.cached_chat(6000), [client.new_chat(150) for _ in range(4)]
    with rss_growth(client.server) as growth, client.streaming(long) as stream:
        joined = client.together(short, 16)
    layout = client.layout
    lengths = [len(layout.tokens(a.messages)) + a.tokens for a in (stream.result(), *joined)]
    own = sum(cache_nbytes(layout.model, num_tokens) for num_tokens in lengths)
    return {"added RSS / own caches": max(growth) / own}


def _hit_during_prefill(client: Client, hit: Messages, cold: Messages) -> float | None:
    """Return the milliseconds to the hit's first token, or None if it came after the prefill."""
    with ThreadPoolExecutor(1) as pool:
        prefill = pool.submit(client.ask, cold, 4)
        time.sleep(_HIT_DELAY_S / client.layout.shrink)
        answer = client.ask(hit, 4)
    return answer.first_token_ms if answer.sent_s < prefill.result().arrivals_s[0] else None


def _stall(client: Client) -> Figures:
    alone = client.ask(client.cached_chat(500), 4)
    hit, cold = client.next_turn(alone), client.new_chat(4000)
    with client.streaming(client.new_chat(150)) as stream:
        during_ms = _hit_during_prefill(client, hit, cold)
    return {
        "hit alone, first token ms": alone.first_token_ms,
        "hit during the prefill, first token ms": during_ms,
        "longest gap in the stream, ms": _longest_gap_ms(stream.result()),
    }


def _first_stall(client: Client) -> Figures:
    during_ms = _hit_during_prefill(client, client.cached_chat(500), client.new_chat(4000))
    return {"hit during the prefill, first token ms": during_ms}


def _restart(client: Client) -> Figures:
    held = client.ask(client.cached_chat(4000), 4)
    alone, beside = client.next_turn(held), client.cached_chat(4000)
    client.server.restart()
    restored = client.ask(alone, 4)
    client.server.await_idle()
    with client.streaming(client.new_chat(150)) as stream:
        client.ask(beside, 4)
    return {
        "before the restart, first token ms": held.first_token_ms,
        "after it, first token ms": restored.first_token_ms,
        "after it, tokens skipped": restored.cached_tokens,
        "longest gap in a stream beside it, ms": _longest_gap_ms(stream.result()),
    }


def _queue(client: Client) -> Figures:
    """The cost is taken from a second burst, since the first also prefills the system prompt."""
    figures: Figures = {}
    costs_ms = []
    for count in (_SHORT_QUEUE, max(_SHORT_QUEUE + 1, _FULL_QUEUE // client.layout.shrink)):
        system, _ = client.new_chat(1000)
        chats = [[system, {"role": "user", "content": f"{n} things?"}] for n in range(2 * count)]
        with client.streaming(client.new_chat(150)) as stream:
            client.together(chats[:count], 2)
            costs_ms.append(1e3 * _seconds(*client.together(chats[count:], 2)) / count)
        figures[f"queue of {count}, ms a request"] = costs_ms[-1]
        figures[f"queue of {count}, longest gap in a stream, ms"] = _longest_gap_ms(stream.result())
        client.server.await_idle()
    return figures | {"a request's cost, full queue / short queue": costs_ms[1] / costs_ms[0]}


def _equal(client: Client) -> Figures:
    answers = client.together([client.new_chat(150) for _ in range(4)], 64)
    return {"tokens/s": sum(a.tokens for a in answers) / _seconds(*answers)}


def _alone(client: Client) -> Figures:
    answer = client.ask(client.new_chat(2000), 48)
    decode_s = answer.arrivals_s[-1] - answer.arrivals_s[0]
    return {
        "cold first token ms": answer.first_token_ms,
        "decode tokens/s": (answer.tokens - 1) / decode_s if decode_s else None,
    }


def _streaming(client: Client) -> Figures:
    streamed = client.ask(client.new_chat(50), 128)
    client.server.await_idle()
    whole = client.server.chat_unstreamed(client.new_chat(50), streamed.max_tokens)
    client.answers.append(whole)
    return {"speed streamed / not streamed": _seconds(whole) / _seconds(streamed)}


class Workload(NamedTuple):
    about: str
    run: Callable[[Client], Figures]
    needs_new_server: bool = False
    is_timed: bool = True  # else it measures memory, once


WORKLOADS = {
    "first-stall": Workload(
        "a hit arrives during a cold prefill of 4,000 tokens, on a server that has just started",
        _first_stall,
        needs_new_server=True,
    ),
    "stall": Workload("a hit arrives during such a prefill, while a stream is running", _stall),
    "shared": Workload("six requests at once share a new system prompt of 3,000 tokens", _shared),
    "mixed": Workload("a cached chat of 4,000 tokens and three of 150 decode 48 tokens", _mixed),
    "restart": Workload("chats of 4,000 tokens go on after a restart of the server", _restart),
    "queue": Workload("20 and then 256 chats at once share a new system prompt", _queue),
    "equal": Workload("four chats of 150 tokens decode 64 tokens", _equal),
    "alone": Workload("one new chat of 2,000 tokens decodes 48 tokens", _alone),
    "streaming": Workload("one short chat decodes 128 tokens", _streaming),
    "shared-memory": Workload(
        "the six requests of shared", _shared_memory, needs_new_server=True, is_timed=False
    ),
    "memory": Workload(
        "four chats of 150 tokens join a cached one of 6,000 that is decoding",
        _memory,
        needs_new_server=True,
        is_timed=False,
    ),
}
