"""The work of reading and adapting a chat grows in step with its length. It is counted in calls
and in bytes allocated, since copying a long list is a single call."""

import sys
import tracemalloc

import numpy as np
import pytest

from mlx_cache.chat.templates.template import ChatTemplate
from tests import zoo
from tests.chat.requests.support import READERS, said
from tests.chat.templates.support import EACH, MARK, SHOW, TEMPLATES
from tests.support import tokenizer

TEMPLATE = ChatTemplate(tokenizer(EACH.replace("BODY", TEMPLATES["refuses a late one"] + SHOW)))
TEXT = {"type": "text", "text": "a"}
USE = {"type": "tool_use", "id": "1", "name": "f"}
RESULT = {"type": "tool_result", "tool_use_id": "unknown"}
CALL = {"type": "function_call", "call_id": "1", "name": "f"}
OUTPUT = {"type": "function_call_output", "call_id": "unknown", "output": "a"}
CHATS = {
    "one role": ("messages", lambda n: [said("user", "a")] * n),
    "marked blocks": ("messages", lambda n: [said("user", [TEXT | MARK] * n)]),
    "tool results": (
        "messages",
        lambda n: [said("assistant", [USE] * n), said("user", [RESULT] * n)],
    ),
    "spaces": ("messages", lambda n: [said("assistant", [TEXT | {"text": " "}] * n + [USE])]),
    "thinking": (
        "responses",
        lambda n: [{"type": "reasoning", "summary": [{"text": "a" * 64}]}] * n,
    ),
    "calls": ("responses", lambda n: [CALL] * n + [OUTPUT] * n),
    "system messages": ("chat", lambda n: [said("user", "a")] + [said("system", "a")] * n),
}


def work(protocol, history):
    counts = [0, 0, 0]  # calls, bytes, and the bytes that were held at the last call

    def count(*_):
        held, peak = tracemalloc.get_traced_memory()
        counts[:] = counts[0] + 1, counts[1] + peak - counts[2], held
        tracemalloc.reset_peak()

    tracemalloc.start()
    sys.setprofile(count)
    try:
        chat = READERS[protocol](history).without_images()
        TEMPLATE.adapt(chat).request()
        TEMPLATE.marks(TEMPLATE.adapt(chat), np.empty(0, int), {})
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return counts[:2]


@pytest.mark.parametrize("name", zoo.by_default(CHATS, "tool results", "one role", "thinking"))
def test_a_chat_ten_times_as_long_is_ten_times_the_work(name):
    protocol, history = CHATS[name]
    work(protocol, history(2))  # the template's own trials
    short, long = (work(protocol, history(n)) for n in (60, 600))
    assert max(more / less for less, more in zip(short, long, strict=True)) < 11
