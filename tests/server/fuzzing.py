"""Odd and huge bodies for every route, sent to a real server beside a neighbour whose reply is
checked. ``scripts/stress --fuzz`` runs it at length."""

import contextlib
import copy
import json
import math
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.server.support import ROUTES, Clients, save_scripted, system, user
from tests.servers import await_port, free_port

# These are caps, far above what a sound server needs, and no targets for speed.
MOST_S, MOST_ADDED_NBYTES = 20, 600 << 20
NEIGHBOUR = {"messages": [system(), user("Hi")], "max_tokens": 9, "logprobs": True}

_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"city": {"type": "string", "pattern": "^Z"}, "input": {"enum": ["x", 1]}},
    "patternProperties": {"^n": {"$ref": "#/$defs/n"}},
    "required": ["city"],
    "$defs": {"n": {"anyOf": [{"type": "array", "items": {}, "minItems": 1}, {"maximum": 3}]}},
}
_TOOL = {"name": "weather", "description": "Looks it up.", "parameters": _SCHEMA, "strict": True}
_SHARED = {
    **{"model": "m", "stream": False, "stop": ["zz"], "temperature": 0.5, "top_p": 0.9, "seed": 1},
    **{"top_k": 5, "min_p": 0.1, "xtc_probability": 0.1, "logit_bias": {"5": 1}},
    **{"repetition_penalty": 1.1, "repetition_context_size": 5, "presence_penalty": 0.1},
    **{"frequency_penalty": 0.1, "cache_salt": "s", "cache_store": True, "num_draft_tokens": 2},
    **{"chat_template_kwargs": {"enable_thinking": True}, "role_mapping": {"user": "U"}},
}
_TEXT = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
_CHAT = {
    "messages": [
        system(),
        {"role": "user", "content": [_TEXT, {"type": "image_url", "image_url": {"url": "data:,"}}]},
        {
            "role": "assistant",
            "reasoning": "Hm.",
            "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": '{"a": 1}'}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "sun"},
        user("And now?"),
    ],
    "tools": [{"type": "function", "function": _TOOL}],
}
_FORMAT = {"type": "json_schema", "name": "f", "schema": _SCHEMA}
_MESSAGES = {
    "system": [_TEXT],
    "messages": [
        user([_TEXT]),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Z"}},
            ],
        },
        user([{"type": "tool_result", "tool_use_id": "1", "content": [_TEXT]}, _TEXT]),
    ],
    "tools": [{"name": "weather", "input_schema": _SCHEMA, "strict": True}],
    **{"tool_choice": {"type": "auto"}, "thinking": {"type": "enabled"}, "stop_sequences": ["q"]},
}
_RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "sun"},
        user("And now?"),
    ],
    "tools": [{"type": "function", **_TOOL}, {"type": "custom", "name": "patch"}],
    **{"text": {"format": _FORMAT}, "reasoning": {"effort": "low"}, "include": ["a"]},
    **{"metadata": {"a": "b"}, "tool_choice": "auto"},
}
_COMPLETIONS = {"n": 2, "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": 1}}
BODIES = {
    ROUTES["chat"]: _SHARED | _COMPLETIONS | _CHAT | {"tool_choice": "auto"},
    "/v1/completions": _SHARED | _COMPLETIONS | {"prompt": [[5, 6]], "response_format": _FORMAT},
    ROUTES["messages"]: _SHARED | _MESSAGES,
    "/v1/messages/count_tokens": _SHARED | _MESSAGES,
    ROUTES["responses"]: _SHARED | _RESPONSES,
    "/cache/warm": _SHARED | _MESSAGES | {"pin": False},
    "/cache/explain": _SHARED | _MESSAGES,
    "/cache/unpin": _SHARED | _RESPONSES,
}
_ODD = [
    *(None, True, False, 0, -1, 128, 1 << 31, 1 << 70, 10**400, 0.5, 1e-300, 1e300, -math.inf),
    *("", " ", "nan", "\0", "\ud800", "{{ 7 * 7 }}", "<|end|>", "#", "((a{999}){999}){999}"),
    *([], {}, [None], [[]], [{}], {"type": "text"}, {"type": []}, {"$ref": "#"}, {"": None}),
]


def _nested(depth, key):
    value = 1
    for _ in range(depth):
        value = {key: value} if key else [value]
    return value


def _huge(draw, old):
    count = draw.choice([300, 15_000, 200_000])
    match draw.randrange(7):
        case 0:
            return draw.choice(["word ", " ", "a", '{[,"\\', "é"]) * draw.choice([13_000, 1 << 20])
        case 1:
            return [draw.choice([None, 0, "", "a", [], {}])] * count * 5
        case 2:
            return {str(idx): draw.choice([None, 1, {}]) for idx in range(count)}
        case 3:
            return _nested(draw.choice([30, 200, 600]), draw.choice(["", "items", "content"]))
    if isinstance(old, dict) and old:
        value = draw.choice(list(old.values()))
        return old | dict.fromkeys(map(str, range(_fitting(value, count))), value)
    return (old if isinstance(old, list | str) else [old]) * _fitting(old, count)


def _fitting(value, count):
    """At most as many copies as make 10 MB."""
    return min(count, 10_000_000 // len(json.dumps(value)))


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    for key in keys:
        yield value, key
        yield from _places(value[key])


def mutated(draw):
    """A route, a body with a few fields changed, and what was changed."""
    route = draw.choice(list(BODIES))
    body, changes = json.loads(json.dumps(BODIES[route])), []
    body["stream"] = draw.random() < 0.3
    for owner, key in draw.sample(list(_places(body)), draw.choice([1, 1, 2, 3])):
        is_huge = not changes and draw.random() < 0.4
        owner[key] = _huge(draw, owner[key]) if is_huge else copy.deepcopy(draw.choice(_ODD))
        changes.append(f"{key}={json.dumps(owner[key]):.80} ({len(json.dumps(owner[key]))})")
    return route, body | {"max_tokens": 9, "max_output_tokens": 9}, changes


class Watched:
    """``mlx-cache serve`` in a process of its own, which is ended if it takes too much memory."""

    def __init__(self, process, port):
        self._process, self.clients = process, Clients(port)
        self._expected = self._neighbours_reply()
        self._most_nbytes = psutil.Process(process.pid).memory_info().rss + MOST_ADDED_NBYTES
        threading.Thread(target=self._watch, daemon=True).start()

    def post(self, route, body, about=""):
        """The response, after checking that it harmed nobody."""
        data = json.dumps(body).encode()
        with ThreadPoolExecutor(1) as pool:
            started, pending = time.monotonic(), pool.submit(self.clients.http, "POST", route, data)
            try:
                while True:
                    ids, logprobs = self._neighbours_reply()
                    assert ids == self._expected[0]
                    assert math.dist(logprobs, self._expected[1]) < 1e-3
                    assert time.monotonic() < started + MOST_S, "it takes too long"
                    if pending.done():
                        break
                response = pending.result()
            except (OSError, AssertionError) as error:
                self._process.kill()
                raise AssertionError(f"{route} {about}: {error!r}") from error
        is_our_fault = response.status >= 500 or '"server_error"' in response.text
        is_our_fault |= '"api_error"' in response.text
        assert not is_our_fault, (route, about, response.text[:300])
        return response

    def _neighbours_reply(self):
        entries = self.clients.call("POST", ROUTES["chat"], NEIGHBOUR)["choices"][0]["logprobs"]
        return [[each[name] for each in entries["content"]] for name in ("id", "logprob")]

    def _watch(self):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            while process.memory_info().rss < self._most_nbytes:
                time.sleep(0.02)
            print("The server took too much memory.", file=sys.stderr)
            self._process.kill()


@contextlib.contextmanager
def watched(folder):
    port, model = free_port(), save_scripted("llama", folder / "model")
    flags = "--no-disk --memory-limit 20MB --context-length 4096 --log-level ERROR --port"
    command = [sys.executable, "-m", "mlx_cache", "serve", "--model", model]
    with subprocess.Popen([*command, *flags.split(), str(port)]) as process:
        try:
            await_port(port, process)
            yield Watched(process, port)
        finally:
            process.kill()


def send_mutated(server, seed, count):
    draw, statuses = random.Random(seed), Counter()
    for _ in range(count):
        statuses[f"with status {server.post(*mutated(draw)).status}"] += 1
    return statuses


def fuzz(seed, folder):
    with watched(folder) as server:
        return send_mutated(server, seed, 500)
