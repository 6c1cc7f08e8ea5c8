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
from mlx_cache.bench.serve.servers import Answer, ServerProcess
from mlx_cache.bench.subject import cache_nbytes
from mlx_cache.bench.workloads import Messages
from mlx_cache.errors import CacheError

Figures = dict[str, float | None]  # None where a run cannot give that figure

_STARTING_CHUNKS = 3  # a stream's first chunk may hold only the role
_ENDLESS_TOKENS = 4000
_SHORT_QUEUE, _FULL_QUEUE = 20, 256
_HIT_DELAY_S = 0.2  # by then a cold request is being prefilled
_SAMPLE_S = 0.002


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


def _mixed(client: Client) -> Figures:
    chats = [client.cached_chat(4000), *(client.new_chat(150) for _ in range(3))]
    return {"seconds": _seconds(*client.together(chats, 48))}


@contextlib.contextmanager
def _rss_growth(server: ServerProcess) -> Iterator[list[int]]:
    """Sample how many bytes the server's processes hold over their idle level."""
    server.await_idle()
    processes = server.processes()

    def rss_nbytes() -> int:
        return sum(process.memory_info().rss for process in processes)

    before, samples, done = rss_nbytes(), [0], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_S):
            samples.append(rss_nbytes() - before)

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()


def _memory(client: Client) -> Figures:
    """Measure the memory added when short chats join a long one that is decoding."""
    long, short = client.cached_chat(6000), [client.new_chat(150) for _ in range(4)]
    with _rss_growth(client.server) as growth, client.streaming(long) as stream:
        joined = client.together(short, 16)
    layout = client.layout
    lengths = [len(layout.tokens(a.messages)) + a.tokens for a in (stream.result(), *joined)]
    own = sum(cache_nbytes(layout.model, num_tokens) for num_tokens in lengths)
    return {"added RSS / own caches": max(growth) / own}


def _hit_during_prefill(client: Client, hit: Messages, cold: Messages) -> Figures:
    """Time the hit's first token. A hit that was sent after the prefill gives no figure."""
    with ThreadPoolExecutor(1) as pool:
        prefill = pool.submit(client.ask, cold, 4)
        time.sleep(_HIT_DELAY_S / client.layout.shrink)
        answer = client.ask(hit, 4)
    is_during = answer.sent_s < prefill.result().arrivals_s[0]
    return {"the hit's first token ms": answer.first_token_ms if is_during else None}


def _stall(client: Client) -> Figures:
    hit, cold = client.next_turn(client.ask(client.cached_chat(500), 4)), client.new_chat(4000)
    with client.streaming(client.new_chat(150)):
        return _hit_during_prefill(client, hit, cold)


def _first_stall(client: Client) -> Figures:
    return _hit_during_prefill(client, client.cached_chat(500), client.new_chat(4000))


def _first_miss(client: Client) -> Figures:
    return {"first token ms": client.ask(client.new_chat(3000), 4).first_token_ms}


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
    for count in (_SHORT_QUEUE, max(_SHORT_QUEUE + 1, _FULL_QUEUE // client.layout.shrink)):
        system, _ = client.new_chat(1000)
        chats = [[system, {"role": "user", "content": f"{n} things?"}] for n in range(2 * count)]
        with client.streaming(client.new_chat(150)) as stream:
            client.together(chats[:count], 2)
            seconds = _seconds(*client.together(chats[count:], 2))
        figures[f"queue of {count}, ms a request"] = 1e3 * seconds / count
        figures[f"queue of {count}, longest gap in a stream, ms"] = _longest_gap_ms(stream.result())
        client.server.await_idle()
    return figures


def _equal(client: Client) -> Figures:
    answers = client.together([client.new_chat(150) for _ in range(4)], 64)
    return {"tokens/s": sum(a.tokens for a in answers) / _seconds(*answers)}


def _alone(client: Client) -> Figures:
    answer = client.ask(client.new_chat(2000), 48)
    return {"cold first token ms": answer.first_token_ms, "decode tokens/s": answer.tokens_per_s}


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
    "first-miss": Workload(
        "a new chat of 3,000 tokens is the first long prompt of a server that has just started",
        _first_miss,
        needs_new_server=True,
    ),
    "memory": Workload(
        "four chats of 150 tokens join a cached one of 6,000 that is decoding",
        _memory,
        needs_new_server=True,
        is_timed=False,
    ),
}
