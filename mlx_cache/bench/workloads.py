"""The chats that the benchmarks replay. Each is a generator that is sent the model's replies."""

import json
import random
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from mlx_cache.errors import InputError
from mlx_cache.inputs.textfile import read_text

Messages = list[dict[str, Any]]

_NOUNS = ["harbour", "mill", "bridge", "school", "market", "tower", "garden", "station"]
_TRAITS = ["old", "busy", "quiet", "narrow", "bright", "cold", "green", "empty"]


@dataclass(frozen=True)
class Turn:
    messages: Messages
    conversation: int = 0
    measured: bool = True  # False for a request that no cache could have known
    suffix: str = ""  # what the template adds for this request, and drops from the history
    restarts: bool = False  # the process has started again just before
    tools: Any = None


Workload = Generator[Turn, str, None]


def prose(sentences: int, seed: int) -> str:
    """About seven tokens a sentence, and unlike any other seed's from its first word."""
    draw = random.Random(seed)
    said = (
        f"The {draw.choice(_NOUNS)} is very {draw.choice(_TRAITS)} today." for _ in range(sentences)
    )
    return f"{seed}. {' '.join(said)}"


def chat(scale: int) -> Workload:
    messages = _opening(prose(8 * scale, 1), 0)
    for turn in range(4):
        reply = yield Turn(messages, measured=turn > 0)
        messages = _continued(messages, reply, turn + 1)


def document(scale: int) -> Workload:
    for turn in range(4):
        yield Turn(_opening(prose(20 * scale, 2), turn), measured=turn > 0)


def agent(scale: int) -> Workload:
    messages = _opening(prose(8 * scale, 3), 0)
    for turn in range(4):
        yield Turn(messages, measured=turn > 0, suffix="<think>\n")
        messages = _continued(messages, f"Calling tool {turn}.", turn + 1)


def interleaved(scale: int) -> Workload:
    chats = [_opening(prose(24 * scale, 10 + idx), idx) for idx in range(3)]
    for turn in range(2):
        for idx, messages in enumerate(chats):
            reply = yield Turn(messages, idx, measured=turn > 0)
            chats[idx] = _continued(messages, reply, idx + 3)


def restart(scale: int) -> Workload:
    messages = _opening(prose(12 * scale, 5), 0)
    for turn in range(3):
        reply = yield Turn(messages, measured=turn > 0, restarts=turn > 0)
        messages = _continued(messages, reply, turn + 1)


WORKLOADS: dict[str, Callable[[int], Workload]] = {
    workload.__name__: workload for workload in (chat, document, agent, interleaved, restart)
}


def read_trace(path: str) -> list[Turn]:
    """A JSONL file: each line an OpenAI chat request, or just its list of messages."""
    turns: list[Turn] = []
    conversations: dict[str, int] = {}  # told apart by how they begin
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            request = json.loads(line.lstrip("\ufeff"))
            request = request if isinstance(request, dict) else {"messages": request}
            messages = [{**m, "role": m["role"], "content": _text(m)} for m in request["messages"]]
            if not messages:
                raise ValueError("it has no messages")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {number}, is no chat request: {cause}") from None
        opening = messages[: 1 + (messages[0]["role"] == "system")]
        conversation = conversations.setdefault(json.dumps(opening), len(conversations))
        turns.append(Turn(messages, conversation, tools=request.get("tools")))
    if not turns:
        raise InputError(f"{path} holds no requests")
    return turns


def replayed(turns: list[Turn]) -> Workload:
    for turn in turns:  # noqa: UP028, since a list cannot be sent the replies
        yield turn


def play(workload: Workload, answer: Callable[[Turn], str]) -> None:
    turn = next(workload)
    while True:
        reply = answer(turn)
        try:
            turn = workload.send(reply)
        except StopIteration:
            return


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _opening(system: str, question: int) -> Messages:
    return [{"role": "system", "content": system}, _question(question)]


def _continued(messages: Messages, reply: str, question: int) -> Messages:
    return [*messages, {"role": "assistant", "content": reply}, _question(question)]


def _question(idx: int) -> dict[str, str]:
    return {"role": "user", "content": f"{_NOUNS[idx % len(_NOUNS)].title()}: how is it today?"}
