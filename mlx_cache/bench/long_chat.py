"""What a long chat costs in bytes. Only real cache widths show it."""

import random
from pathlib import Path
from typing import Any

from mlx_cache.bench.contestants import LRU, BenchRequest, NoCache, Ours, setting
from mlx_cache.bench.racing import Runner
from mlx_cache.bench.report import Spread, Table

_OPENING, _TURNS, _QUESTION, _REPLY = 1100, 8, 110, 20


class OursFlushing(Ours):
    name = "mlx-cache, flushed each turn"

    def settle(self) -> None:
        self.engine.flush()


def long_chat(model: Any, tokenizer: Any) -> Table:
    table = Table(
        f"{_TURNS} turns of {_QUESTION + _REPLY} tokens, after {_OPENING:,}",
        note="Held and written count from the first of those turns, and held is each cache's own "
        "count. The last reply is compared with plain mlx-lm's.",
    )
    draw, history = random.Random(0), list[int]()
    with setting(model, tokenizer) as place:
        ours = Ours(place)
        caches: list[LRU | Ours] = [LRU(place), ours, OursFlushing(place)]
        runners = [Runner(cache) for cache in caches]
        files: dict[Path, int] = {}  # the sizes of all that were written, and maybe replaced since

        def written(cache: NoCache) -> int:
            folder = place.folder / cache.name
            files.update({path: path.stat().st_size for path in folder.rglob("*.safetensors")})
            return sum(size for path, size in files.items() if path.is_relative_to(folder))

        for turn, length in enumerate([_OPENING, *[_QUESTION] * _TURNS]):
            question = [draw.randrange(3, 256) for _ in range(length)]
            prompt = BenchRequest(history + question, _REPLY)
            for runner in runners:
                history = prompt.tokens + runner.serve(prompt, measured=turn > 0)
                written(runner.contestant)
            if turn == 0:
                ours.engine.flush()
                at_first = [(cache.held_nbytes(), written(cache)) for cache in caches]
        expected = [Runner(NoCache(place)).serve(prompt)]
        for cache, runner, (held, wrote) in zip(caches, runners, at_first, strict=True):
            growth = cache.held_nbytes() - held
            row = runner.finish(expected, [_TURNS])
            row["× LRU's"] = Spread.of_ratios(runner.first_token_ms, runners[0].first_token_ms)
            sizes = {"held MB": growth / 1e6, "written MB": (written(cache) - wrote) / 1e6}
            table.rows.append(row | sizes)
    return table
