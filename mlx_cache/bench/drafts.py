"""Replay recorded replies through the drafters, with no model, and compute the gain in decoding."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mlx_cache import templates
from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.subject import DEFAULT_MODEL
from mlx_cache.bench.traces import read_trace
from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.templates.template import ChatTemplate
from mlx_cache.engine.drafts.drafter import MAX_DRAFT_TOKENS
from mlx_cache.engine.drafts.lookup import LookupDrafter
from mlx_cache.engine.drafts.policy import WAIT_COST, Drafts, PassCosts
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import hide_unwatched_progress, model_folder, naming_failures
from mlx_cache.textfile import read_text
from mlx_cache.tokens import as_tokens, shared_length

# rapid-mlx published these, for 4-bit weights.
PUBLISHED_COSTS = {
    "a 27B on an M4 Pro": PassCosts(((2, 1.04), (9, 3.93), (13, 4.96), (32, 5.12), (33, 9.7))),
    "a 4B on an M2 Pro": PassCosts(((2, 1.69), (3, 2.38), (4, 3.09), (8, 5.91), (16, 6.14))),
}

# SmolLM2's own template has no place for tools, so this one writes calls in Qwen's XML.
_DEFAULT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ '\n' if not loop.first else '\n\n' if m.content else '' }}"
    "<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class DecodeTally:
    """This counts what follows each reply's first token, which the prefill gives."""

    num_tokens: int = 0
    num_kept: int = 0
    cost: float = 0.0  # in decode steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="chat requests, one a line, as `serve --record` writes them")
    add(
        "--model",
        help="take its tokenizer and chat template, and no weights "
        "(default: SmolLM2's tokenizer, with calls in Qwen's XML)",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the model's")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    chats = list(_chats_up_to_each_reply(args.file))
    if not chats:
        raise InputError(f"{args.file} holds no reply: no request has an assistant's message")
    template = ChatTemplate(_load_tokenizer(args))
    end_tokens = template.tokenizer.eos_token_ids
    tallies = {name: DecodeTally() for name in PUBLISHED_COSTS}
    for idx, chat in enumerate(chats):
        if idx % 50 == 0:
            progress(f"Reply {idx + 1:,} of {len(chats):,}")
        prompt, reply = _prompt_and_reply(template, chat)
        for name, costs in PUBLISHED_COSTS.items():
            drafts = Drafts([LookupDrafter(as_tokens(prompt))], costs, end_tokens)
            replay_reply(drafts, reply, tallies[name])
    table = Table(
        f"Drafts on {len(chats):,} replies, computed from published costs",
        note="No model ran: each pass is charged what rapid-mlx published for its width, and each "
        f"wait for a token {WAIT_COST} of a decode step. Drafts come from the request's own "
        "prompt and reply, and the request runs alone.",
    )
    if not any(chat.messages[-1].get("reasoning_content") for chat in chats):
        table.note += " These replies have no thinking, which repeats less."
    for name, tally in tallies.items():
        num_tokens = tally.num_tokens
        table.rows.append(
            {
                "costs of": name,
                "tokens": num_tokens,
                "× decode speed": num_tokens / tally.cost if num_tokens else None,
                "% from drafts": 100 * tally.num_kept / num_tokens if num_tokens else None,
            }
        )
    return [table]


def replay_reply(drafts: Drafts, reply: list[int], tally: DecodeTally) -> None:
    """Make the engine's decisions for a reply whose tokens are known, and add up their cost."""
    num_drawn, draft = 1, list[int]()
    while num_drawn < len(reply):
        if draft:  # the last pass checked it, so every token has been read
            draft = drafts.choose(MAX_DRAFT_TOKENS)
        else:
            is_waiting = drafts.is_promising()
            drafts.extend(reply[num_drawn - 1])
            tally.cost += WAIT_COST * is_waiting
            draft = drafts.choose(MAX_DRAFT_TOKENS) if is_waiting else []
        num_kept = shared_length(
            draft, reply[num_drawn : min(num_drawn + len(draft), len(reply) - 1)]
        )
        for token in reply[num_drawn : num_drawn + num_kept + 1] if draft else ():
            drafts.extend(token)
        num_drawn += num_kept + 1
        tally.num_tokens += num_kept + 1
        tally.num_kept += num_kept
        tally.cost += drafts.costs.of_drafts[len(draft) - 1] if draft else 1


def _chats_up_to_each_reply(path: str) -> Iterator[Chat]:
    """Yield a chat that ends with each assistant's message, where that message is first seen.
    Later requests repeat it, maybe without its thinking or after another system prompt."""
    seen: set[str] = set()
    for turn in read_trace(path):
        if turn.tokens is not None:
            raise InputError(f"{path} has hashes of blocks, and drafts need the replies' text")
        messages = turn.messages
        for idx, message in enumerate(messages):
            if idx and message["role"] == "assistant":
                said = [messages[idx - 1]["content"], message["content"], message.get("tool_calls")]
                if (key := json.dumps(said)) not in seen:
                    seen.add(key)
                    yield Chat.of({"messages": messages[: idx + 1], "tools": turn.tools})


def _prompt_and_reply(template: ChatTemplate, chat: Chat) -> tuple[list[int], list[int]]:
    """Return the tokens of the prompt for the chat's last message, and those of that message."""
    prompt = template.prompt(template.adapt(Chat(chat.messages[:-1], chat.tools)), {}).tolist()
    whole = templates.tokenize(template.tokenizer, **template.adapt(chat).request())
    reply = whole[shared_length(prompt, whole) :]
    ends = (idx for idx, token in enumerate(reply, 1) if token in template.tokenizer.eos_token_ids)
    return prompt, reply[: next(ends, None)]


def _load_tokenizer(args: argparse.Namespace) -> Any:
    from mlx_lm.utils import load_tokenizer

    name = args.model or DEFAULT_MODEL
    config: dict[str, Any] = {"model_max_length": sys.maxsize}  # no model runs, so none is too long
    if args.chat_template or not args.model:
        path = args.chat_template
        config["chat_template"] = read_text(path) if path else _DEFAULT_TEMPLATE
    hide_unwatched_progress()
    folder = model_folder(name)
    with naming_failures(name, is_on_hub=folder is None):
        return load_tokenizer(str(folder or name), config)
