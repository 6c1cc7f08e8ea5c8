"""What ``--prefill-ahead`` gains on the question that follows an agent's tool calls."""

import argparse
import time
from functools import partial

from mlx_cache.bench.report import Progress, Table, in_turn
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import Answer, ServerProcess, figures, running
from mlx_cache.bench.workloads import Messages, prose
from mlx_cache.chat.requests.chat import tool_call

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


def compare(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    model, folder = layout.saved, layout.folder
    template = ["--chat-template", _REWRITING_TEMPLATE]
    servers = (
        ServerProcess(model, None, flags=template),
        ServerProcess(model, folder / "plain", flags=template),
        ServerProcess(model, folder / "ahead", flags=[*template, "--prefill-ahead"]),
    )
    table = Table(
        f"The question after a loop of {_TOOL_CALLS} tool calls, on {layout.name}",
        note="The template drops the loop's thinking. A user who pauses waits twice as long as the "
        "loop's last request took.",
    )
    with running(*servers):
        for pauses in (True, False):
            user = "pauses" if pauses else "answers at once"
            progress(f"Prefill ahead: the user {user}")
            runs = in_turn(servers, partial(_after_loop, pauses), _ROUNDS)
            for server, answers in zip(servers, runs, strict=True):
                name = server.name + " --prefill-ahead" * (server is servers[-1])
                table.rows.append({"user": user, "cache": name, **figures(answers, runs[0])})
    return table


def _after_loop(pauses: bool, server: ServerProcess, round_idx: int) -> Answer:
    seed = round_idx + pauses * _ROUNDS
    messages: Messages = [{"role": "user", "content": prose(4, 100 + seed)}]
    for idx in range(_TOOL_CALLS):
        thinking, calls = prose(3, idx), [tool_call(f"call{idx}", "look", {"place": idx})]
        messages += [
            {"role": "assistant", "reasoning_content": thinking, "tool_calls": calls},
            {"role": "tool", "tool_call_id": f"call{idx}", "content": prose(16, 50 + idx)},
        ]
    reply = server.chat(messages, 4)
    time.sleep(2 * reply.first_token_ms / 1e3 if pauses else 0.3)
    said = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "And now?"}]
    answer = server.chat([*messages, *said], 4)
    time.sleep(1)  # so that no server works while the next is timed
    return answer
