"""Bytes held and written, with the cache widths of real models."""

import pytest

from mlx_cache import CacheEngine
from mlx_cache.bench.tiny import tiny_model
from mlx_cache.store.backends.tensors import total_nbytes
from tests import zoo
from tests.support import run, tokenizer, tokens

NAMES = [
    "llama",
    zoo.full("gemma3_text"),
    "gpt_oss",
    zoo.full("qwen3_5"),
]
TURNS, QUESTION, REPLY, BLOCK = 8, 110, 20, 256


class Chat:
    def __init__(self, name, folder):
        self.engine = CacheEngine(tiny_model(f"{name}+life"), tokenizer(), cache_dir=folder)
        layout = self.engine._tracked.snapshot().layout
        self.token_nbytes = total_nbytes(layout.rows) + total_nbytes(layout.window_rows or {})
        self.checkpoint_nbytes = layout.checkpoint_nbytes
        self.written_checkpoint_nbytes = 0 if layout.window else layout.checkpoint_nbytes
        self.history = []
        self.turn(1100 if layout.window else 100)  # so that every window is full
        self.engine.flush()

    def turn(self, length=QUESTION):
        resumable = len(self.history)
        self.history += tokens(length, resumable)
        self.history += run(self.engine.generate_step(self.history, max_tokens=REPLY))[0]
        assert self.engine.last_reuse.cached_tokens == resumable

    def growth(self, work):
        before = self.engine.stats()
        work()
        self.engine.flush()
        after = self.engine.stats()
        return [after[key] - before[key] for key in ("disk_bytes_written", "memory_bytes")]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_chat_writes_and_holds_little_more_than_its_new_rows(name, tmp_path):
    chat = Chat(name, tmp_path)
    row, checkpoint = chat.token_nbytes, chat.written_checkpoint_nbytes
    new = TURNS * (QUESTION + REPLY)
    written, held = chat.growth(lambda: [chat.turn() for _ in range(TURNS)])
    assert new * row <= written <= 1.1 * ((new + BLOCK) * row + 8 * checkpoint)
    assert held <= (2 * new + 2 * BLOCK) * row + 8 * checkpoint
    for _ in range(2):
        written, _ = chat.growth(chat.turn)
        assert written <= (QUESTION + REPLY + BLOCK) * row + 3 * checkpoint + 20_000  # headers
