"""The server under agents: a trace through each protocol, and ``--prefill-ahead``."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.serve.servers import Answer, ServerProcess, figures, running, save_model
from mlx_cache.bench.subject import load_subject
from mlx_cache.bench.traces import read_trace
from mlx_cache.bench.workloads import Messages, WorkloadTurn, prose
from mlx_cache.chat.requests.chat import Json, tool_call
from mlx_cache.errors import InputError

_ROUNDS = 4
_TOOL_CALLS = 3
# ChatML that, like Qwen3's template, shows thinking only after the last user message.
_REWRITING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content and 'user' not in "
    "messages[loop.index:] | map(attribute='role') %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def replay_trace(args: argparse.Namespace, folder: Path, progress: Progress) -> Table:
    turns = read_trace(args.trace)
    if any(turn.tokens for turn in turns):
        raise InputError(f"a server takes chats, and {args.trace} has only their hashes")
    model = save_model(*load_subject(args), folder / "model")
    table = Table(
        f"{len(turns):,} requests through each protocol, on {args.tiny or args.model}",
        note="Lost tokens are those that matched and were run again, less the prompt's last. "
        "The server restarts after half of the requests.",
    )
    for path, translate in PROTOCOLS.items():
        for half, own in enumerate((turns[: len(turns) // 2], turns[len(turns) // 2 :])):
            progress(f"{path}, part {half + 1} of 2")
            with running(ServerProcess(model, folder / translate.__name__)) as (server,):
                found = [server.post(path, translate(turn))["cache"] for turn in own]
            usable = [min(each["matched_tokens"], each["prompt_tokens"] - 1) for each in found]
            cached = [each["cached_tokens"] for each in found]
            table.rows.append(
                {
                    "route": path,
                    "restarted": bool(half) or None,
                    "prompt tokens": sum(each["prompt_tokens"] for each in found),
                    "cached": sum(cached),
                    "most lost": max(map(int.__sub__, usable, cached), default=0),
                }
            )
    return table


def _as_chat(turn: WorkloadTurn) -> Json:
    return {"messages": turn.messages, "tools": turn.tools, "max_tokens": 3}


def _as_messages(turn: WorkloadTurn) -> Json:
    messages = []
    for message in turn.messages:
        role, text = message["role"], message["content"]
        blocks: list[Json] = [{"type": "text", "text": text}] if text else []
        if role == "tool":
            result = {"tool_use_id": message["tool_call_id"], "content": text}
            role, blocks = "user", [{"type": "tool_result", **result}]
        if thinking := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thinking})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        messages.append({"role": role, "content": blocks})
    tools = [
        t["function"] | {"input_schema": t["function"]["parameters"]} for t in turn.tools or ()
    ]
    return {"messages": messages, "tools": tools, "max_tokens": 3}


def _as_responses(turn: WorkloadTurn) -> Json:
    items: list[Json] = []
    for message in turn.messages:
        if thinking := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"text": thinking}]})
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **result})
        else:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            items.append({"type": "function_call", "call_id": call["id"], **function})
    tools = [{"type": "function", **tool["function"]} for tool in turn.tools or ()]
    return {"input": items, "tools": tools, "max_output_tokens": 3}


PROTOCOLS: dict[str, Callable[[WorkloadTurn], Json]] = {
    "/v1/chat/completions": _as_chat,
    "/v1/messages": _as_messages,
    "/v1/responses": _as_responses,
}


def prefill_ahead(args: argparse.Namespace, folder: Path, progress: Progress) -> Table:
    model = save_model(*load_subject(args), folder / "model")
    template = ["--chat-template", _REWRITING_TEMPLATE]
    servers = (
        ServerProcess(model, None, flags=template),
        ServerProcess(model, folder / "plain", flags=template),
        ServerProcess(model, folder / "ahead", flags=[*template, "--prefill-ahead"]),
    )
    table = Table(
        f"The question after a loop of {_TOOL_CALLS} tool calls, on {args.tiny or args.model}",
        note="The template drops the loop's thinking. A user who pauses waits twice as long as the "
        "loop's last request took.",
    )
    with running(*servers):
        for pauses in (True, False):
            user = "pauses" if pauses else "answers at once"
            progress(f"Prefill ahead: the user {user}")
            seeds = range(pauses * _ROUNDS, (pauses + 1) * _ROUNDS)
            rounds = [[_after_loop(s, seed, args.scale, pauses) for s in servers] for seed in seeds]
            runs = list(zip(*rounds, strict=True))
            for server, answers in zip(servers, runs, strict=True):
                name = server.name + " --prefill-ahead" * (server is servers[-1])
                table.rows.append({"user": user, "server": name, **figures(answers, runs[0])})
    return table


def _after_loop(server: ServerProcess, seed: int, scale: int, pauses: bool) -> Answer:
    messages: Messages = [{"role": "user", "content": prose(4, 100 + seed)}]
    for idx in range(_TOOL_CALLS):
        thinking, calls = prose(3, idx), [tool_call(f"call{idx}", "look", {"place": idx})]
        messages += [
            {"role": "assistant", "reasoning_content": thinking, "tool_calls": calls},
            {"role": "tool", "tool_call_id": f"call{idx}", "content": prose(16 * scale, 50 + idx)},
        ]
    reply = server.chat(messages, 4)
    time.sleep(2 * reply.first_token_ms / 1e3 if pauses else 0.3)
    said = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "And now?"}]
    answer = server.chat([*messages, *said], 4)
    time.sleep(1)  # so that no server works while the next is timed
    return answer
