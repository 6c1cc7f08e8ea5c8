"""What a long chat costs in passes and bytes. Only real cache widths show it."""

import random
from typing import Any

from mlx_cache.bench.contestants import APC, LRU, BenchRequest, NoCache, Ours, setting
from mlx_cache.bench.racing import Runner
from mlx_cache.bench.report import Table
from mlx_cache.bench.subject import cache_nbytes

_OPENING, _TURNS, _QUESTION, _REPLY = 1100, 8, 110, 20


class OursFlushing(Ours):
    name = "mlx-cache, flushed each turn"

    def settle(self) -> None:
        self.engine.flush()


def long_chat(model: Any, tokenizer: Any) -> Table:
    draw = random.Random(0)
    with setting(model, tokenizer) as place:
        kinds = [LRU, Ours, OursFlushing, *[APC] * APC.serves(model)]
        runners, history = [Runner(kind(place)) for kind in kinds], list[int]()
        for turn, length in enumerate([_OPENING, *[_QUESTION] * _TURNS]):
            prompt = BenchRequest(
                [*history, *(draw.randrange(3, 256) for _ in range(length))], _REPLY
            )
            replies = [runner.serve(prompt) for runner in runners]
            history = prompt.tokens + replies[0]
            if turn == 0:
                for runner in runners:
                    runner.count_from_here()
        expected = [Runner(NoCache(place)).serve(prompt)]
        rows = [runner.figures(expected, [_TURNS - 1]) for runner in runners]
    return Table(
        f"{_TURNS} turns of {_QUESTION + _REPLY} tokens, after {_OPENING:,}",
        rows,
        f"Held and written count from the first of those turns. The whole cache at the end is "
        f"{cache_nbytes(model, len(history)) / 1e6:,.0f} MB. The last reply is compared with "
        "plain mlx-lm's.",
    )
