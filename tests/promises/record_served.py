"""Record what a release's server replies.

    python -m tests.promises.record_served CHECKOUT > tests/promises/served-VERSION.json

Every request is sent again to models whose weights differ in their fifth digit, which is far more
than two processors' rounding does. The replies must agree, so they hold on any machine.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx

from tests.promises.served import ROOT, differences, exchange, flag_defaults, in_folder, save_models
from tests.serving.support import SCHEMA, THOUGHT, Clients, system, user

CHAT, TEXT = "POST /v1/chat/completions", "POST /v1/completions"
MESSAGES, RESPONSES = "POST /v1/messages", "POST /v1/responses"
STREAM, USAGE = {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}
HI, ASKED = [user("Hi")], [system("Be brief."), user("Weather?")]
OURS, THEIRS = {"Origin": "http://ours.test"}, {"Origin": "http://theirs.test"}


def chat(route=CHAT, **fields):
    return route, {"messages": HI, "max_tokens": 8} | fields


def text(**fields):
    return TEXT, {"prompt": "Once upon", "max_tokens": 8} | fields


def messages(**fields):
    return chat(MESSAGES, **{"model": "claude-x"} | fields)


def responses(**fields):
    return RESPONSES, {"model": "gpt-x", "input": "Hi", "max_output_tokens": 8} | fields


def sampling():
    hot, few = {"temperature": 1.0, "seed": 7}, {"logit_bias": {"70": 9, "71": 9, "72": 9}}
    samplers = [
        *({}, {"seed": 8}, {"temperature": 0.3}, {"top_p": 0.3}, {"top_k": 3}, {"min_p": 0.5}),
        {"xtc_probability": 1.0, "xtc_threshold": 0.01},
        {"logit_bias": {"70": 4.5}},
    ]
    penalties = [
        few | {f"{kind}_penalty": 3.0} | size
        for kind in ("repetition", "presence", "frequency")
        for size in ({}, {f"{kind}_context_size": 2})
    ]
    return [
        *(chat(**hot | each) for each in samplers),
        *(chat(**each, seed=7) for each in (few, *penalties)),
        *(chat(**each) for each in penalties[::2]),
        text(**hot, top_k=20),
        text(**penalties[0]),
        chat(**hot, **STREAM),
        *(ask(temperature=1.0, top_p=0.001) for ask in (messages, responses)),
        messages(temperature=1.0, top_k=1),
    ]


def routes():
    return [
        *(("GET /health",), ("GET /v1/models",), ("GET /nothing",), ("POST /v1/nothing", {})),
        *(chat(), chat(**STREAM), chat(**USAGE), chat("POST /chat/completions")),
        *(text(), text(**STREAM), text(**USAGE), text(model="default_model", stop=[])),
        *(messages(), messages(**STREAM), messages(max_tokens=0, system="Only warm this.")),
        chat("POST /v1/messages?beta=true"),
        chat("POST /v1/messages/count_tokens", system="Be brief."),
        *(responses(), responses(**STREAM), responses(instructions="Hm.", metadata={"a": "b"})),
        chat(max_completion_tokens=3),
        chat(logprobs=True, top_logprobs=2, max_tokens=2),
        chat(user="me", store=False, unknown=1, stream_options={}, chat_template_kwargs={}),
        chat(messages=[{"role": "developer", "content": [{"type": "text", "text": "Hm."}]}, *HI]),
    ]


def mistakes():
    fields = {"temperature": -1, "top_p": 2, "top_k": -1, "min_p": 2, "max_tokens": -1, "seed": -1}
    fields |= {"repetition_penalty": -1, "xtc_threshold": 2.0, "logit_bias": {"999": 1}, "stop": 5}
    return [
        *(chat(**{name: value}) for name, value in fields.items()),
        *((CHAT, {}), (CHAT, []), (TEXT, {}), chat(messages="Hi"), chat(cache_salt=5)),
        *((MESSAGES, {"messages": HI}), messages(messages=[{"role": "x", "content": ""}])),
        messages(tools=[{"type": "web_search_20250305", "name": "web_search"}]),
        *((RESPONSES, {}), responses(previous_response_id="resp_1"), responses(background=True)),
        responses(tools=[{"type": "web_search"}]),
    ]


def tools():
    function = {"name": "weather", "description": "", "parameters": SCHEMA}
    arguments = {"city": "Bern"}
    called = {"name": "weather", "arguments": json.dumps(arguments)}
    reply = {"role": "assistant", "reasoning": THOUGHT}
    reply["tool_calls"] = [{"id": "c1", "type": "function", "function": called}]
    chat_turn = [reply, {"role": "tool", "tool_call_id": "c1", "content": "sun"}]
    thought = {"type": "thinking", "thinking": THOUGHT, "signature": "mlx-cache"}
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "sun"}
    messages_turn = [{"role": "assistant", "content": [thought, use]}, user([result])]
    responses_turn = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
        {"type": "function_call", "call_id": "c1", **called},
        {"type": "function_call_output", "call_id": "c1", "output": "sun"},
    ]
    for_chat = {"tools": [{"type": "function", "function": function}], "max_tokens": 20}
    for_messages = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 20}
    for_responses = {"tools": [{"type": "function", **function}], "max_output_tokens": 20}
    custom = {"type": "custom", "name": "weather"}
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    turns = [
        *(chat(messages=ASKED + turn, **for_chat) for turn in ([], chat_turn)),
        *(messages(messages=ASKED + turn, **for_messages) for turn in ([], messages_turn)),
        *(responses(input=ASKED + turn, **for_responses) for turn in ([], responses_turn)),
    ]
    return [
        *turns,
        *((route, body | STREAM) for route, body in turns[:5]),
        chat("POST /v1/messages/count_tokens", **for_messages),
        *(chat(**no_thinking), chat(max_tokens=2)),
        messages(thinking={"type": "disabled"}),
        messages(thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=2),
        *(messages(**no_thinking, stop_sequences=["sunny"], **how) for how in ({}, STREAM)),
        responses(reasoning={"effort": "none"}),
        responses(tools=[custom], include=["reasoning.encrypted_content"]),
        responses(tools=[custom], parallel_tool_calls=False, **STREAM),
    ]


def cache_routes():
    opening, asked = {"messages": ASKED[:1]}, {"messages": ASKED}
    salted, unstored = {"cache_salt": "a", **asked}, {"cache_store": False}
    return [
        ("POST /cache/warm", opening | {"pin": True}),
        *(chat(**asked), chat(**salted), chat(**salted), messages(**salted)),
        *(responses(cache_salt="b"), text(**unstored), text(**unstored), chat(**asked, **unstored)),
        ("POST /cache/explain", {"messages": [ASKED[0], user("Wind?")]}),
        *(("POST /cache/explain", salted), ("GET /cache/stats",), ("GET /cache/requests",)),
        *(("GET /metrics", None, OURS), ("GET /cache", None, {}), ("GET /cache/nothing",)),
        *(("POST /cache/unpin", opening), ("POST /cache/unpin", opening)),
        *(("POST /cache/warm", asked | unstored), ("POST /cache/warm", {"messages": []})),
        ("POST /cache/warm", asked | {"model": f"{ROOT}/other"}),
        *(("GET /cache/stats", None, sent) for sent in (THEIRS, {"Host": "theirs.test"})),
        ("OPTIONS /cache/stats", None, THEIRS),
        *(("DELETE /cache",), ("GET /cache/requests",), chat(**asked)),
    ]


def cors():
    preflight = {"Access-Control-Request-Method": "POST"}
    return [
        *(("OPTIONS /v1/messages", None, origin | preflight) for origin in (OURS, THEIRS)),
        *(("GET /health", None, origin) for origin in (OURS, THEIRS, {})),
        *(("OPTIONS /v1/chat/completions", None, {}), (CHAT, {}, OURS)),
        *((*text(max_tokens=1, **how), OURS) for how in ({}, STREAM)),
    ]


def switching():
    llama, other = f"{ROOT}/llama", f"{ROOT}/other"
    return [
        *(chat(), chat(model=other), messages(model=other), text(model=other)),
        chat(model=llama, adapters=f"{ROOT}/adapter"),
        chat(draft_model=other, num_draft_tokens=2),
        *(chat(model=llama), responses(model="default_model")),
    ]


def servers():
    """By name: the model, the flags and the requests."""
    template = "{{ word }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    defaults = "--temp 0.9 --top-p 0.8 --top-k 30 --min-p 0.05 --max-tokens 5"
    roles = {"system": "S:", "user": "U:", "assistant": "A:", "stop": "|"}
    return {
        "routes": ("llama", [], routes() + mistakes() + cors()),
        "sampling": ("llama", [], sampling()),
        "tools and thinking": ("scripted", [], tools()),
        "cache routes": ("llama", [], cache_routes()),
        "switching": ("llama", [], switching()),
        "no template": (
            "bare",
            ["--allowed-origins", "http://ours.test,http://more.test"],
            [chat(messages=ASKED), chat(messages=ASKED, role_mapping=roles), messages(), *cors()],
        ),
        "defaults": (
            "llama",
            [*defaults.split(), "--chat-template", template, "--chat-template-args", '{"word": 1}'],
            [
                *((CHAT, {"messages": HI, "seed": 3}), (TEXT, {"prompt": "Hi", "seed": 3})),
                chat(temperature=0, chat_template_kwargs={"word": "another"}),
                messages(temperature=0),
            ],
        ),
        "adapter": ("llama", ["--adapter-path", f"{ROOT}/adapter"], [chat(), text(), messages()]),
        "draft": (
            "llama",
            ["--draft-model", f"{ROOT}/other", "--num-draft-tokens", "2"],
            [chat(), chat(**USAGE), messages()],
        ),
        "quantized": (
            "llama",
            ["--kv-bits", "2", "--kv-group-size", "32", "--quantized-kv-start", "0"],
            [text(max_tokens=4), text(max_tokens=4, **USAGE)],
        ),
    }


@contextlib.contextmanager
def released_server(checkout, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        clients = Clients(free.getsockname()[1])
    command = [sys.executable, "-m", "mlx_cache", "serve", "--no-disk", f"--port={clients.port}"]
    environment = os.environ | {"PYTHONPATH": checkout}
    with subprocess.Popen([*command, *flags], cwd=checkout, env=environment) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError):
                    clients.http("GET", "/health")
                    break
                time.sleep(0.1)
            yield clients
        finally:
            process.terminate()


def replies(checkout, root, model, flags, requests):
    with released_server(checkout, ["--model", root / model, *in_folder(flags, root)]) as clients:
        return [exchange(clients, root, *request) for request in requests]


def disturb(root):
    for path in root.glob("*/*.safetensors"):
        weights = mx.load(str(path))
        weights = {name: w * (1 + 2e-5 * mx.random.normal(w.shape)) for name, w in weights.items()}
        mx.eval(weights)
        mx.save_safetensors(str(path), weights)


def record(checkout, folder):
    exact, disturbed = folder / "exact", folder / "disturbed"
    save_models(exact)
    save_models(disturbed)
    disturb(disturbed)
    for name, (model, flags, requests) in servers().items():
        first, again = (replies(checkout, r, model, flags, requests) for r in (exact, disturbed))
        assert not (found := differences(first, again, name)), found
        exchanges = [list(pair) for pair in zip(requests, first, strict=True)]
        yield name, {"model": model, "flags": flags, "exchanges": exchanges}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        recorded = dict(record(os.path.abspath(sys.argv[1]), Path(folder).resolve()))
    compact = json.dumps({"flags": flag_defaults(), "servers": recorded}, separators=",:")
    print(compact.replace('[["GET', '\n[["GET').replace('[["POST', '\n[["POST'))
