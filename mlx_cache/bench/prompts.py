"""Turning a chat's turn into the tokens that every contestant gets."""

from typing import Any

from mlx_cache.bench.contestants import BenchRequest
from mlx_cache.bench.workloads import WorkloadTurn
from mlx_cache.templates import tokenize

_REPLY_TOKENS = 3


def prompt_of(tokenizer: Any, turn: WorkloadTurn) -> BenchRequest:
    if turn.tokens is not None:
        return BenchRequest(turn.tokens, _REPLY_TOKENS, turn.conversation)

    def render(messages: Any, **how: Any) -> list[int]:
        return tokenize(tokenizer, messages, tools=turn.tools, **how)

    tokens, ends = render(turn.messages, add_generation_prompt=True), []
    if turn.messages[0]["role"] == "system":
        blank = render([turn.messages[0], {"role": "user", "content": ""}])
        ends.append(
            next((at for at, (a, b) in enumerate(zip(blank, tokens, strict=False)) if a != b), 0)
        )
    tokens += tokenizer.encode(turn.suffix, add_special_tokens=False)
    if tokenizer.has_thinking:
        ends.append(tokenizer.rfind_think_start(tokens, start=len(tokens) - 11))
    return BenchRequest(tokens, _REPLY_TOKENS, turn.conversation, tuple(ends))
