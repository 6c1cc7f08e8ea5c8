"""The chats that the benchmarks replay. Each is a generator that is sent the model's replies."""

import random
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]

_NOUNS = ["harbour", "mill", "bridge", "school", "market", "tower", "garden", "station"]
_TRAITS = ["old", "busy", "quiet", "narrow", "bright", "cold", "green", "empty"]


@dataclass(frozen=True)
class WorkloadTurn:
    messages: Messages
    conversation: int = 0
    measured: bool = True  # False for a request that no cache could have known
    suffix: str = ""  # what the template adds for this request, and drops from the history
    restarts: bool = False  # the process has started again just before
    tools: Any = None
    tokens: list[int] | None = None  # in place of the messages


Workload = Generator[WorkloadTurn, str, None]
SystemPrompts = Callable[[int, int], str]  # like ``prose``: from a length in sentences and a seed


def prose(sentences: int, seed: int) -> str:
    """Make up sentences of about seven tokens. Each seed's text has its own first word."""
    draw = random.Random(seed)
    said = (
        f"The {draw.choice(_NOUNS)} is very {draw.choice(_TRAITS)} today." for _ in range(sentences)
    )
    return f"{seed}. {' '.join(said)}"


def chat(system: SystemPrompts) -> Workload:
    messages = _opening(system(8, 1), 0)
    for turn in range(4):
        reply = yield WorkloadTurn(messages, measured=turn > 0)
        messages = _continued(messages, reply, turn + 1)


def document(system: SystemPrompts) -> Workload:
    for turn in range(4):
        yield WorkloadTurn(_opening(system(20, 2), turn), measured=turn > 0)


def agent(system: SystemPrompts) -> Workload:
    messages = _opening(system(8, 3), 0)
    for turn in range(4):
        yield WorkloadTurn(messages, measured=turn > 0, suffix="<think>\n")
        messages = _continued(messages, f"Calling tool {turn}.", turn + 1)


def interleaved(system: SystemPrompts) -> Workload:
    chats = [_opening(system(24, 10 + idx), idx) for idx in range(3)]
    for turn in range(2):
        for idx, messages in enumerate(chats):
            reply = yield WorkloadTurn(messages, idx, measured=turn > 0)
            chats[idx] = _continued(messages, reply, idx + 3)


def restart(system: SystemPrompts) -> Workload:
    messages = _opening(system(12, 5), 0)
    for turn in range(3):
        reply = yield WorkloadTurn(messages, measured=turn > 0, restarts=turn > 0)
        messages = _continued(messages, reply, turn + 1)


WORKLOADS: dict[str, Callable[[SystemPrompts], Workload]] = {
    workload.__name__: workload for workload in (chat, document, agent, interleaved, restart)
}


def play(workload: Workload, answer: Callable[[WorkloadTurn], str]) -> None:
    turn = next(workload)
    while True:
        reply = answer(turn)
        try:
            turn = workload.send(reply)
        except StopIteration:
            return


def _opening(system: str, question: int) -> Messages:
    return [{"role": "system", "content": system}, _question(question)]


def _continued(messages: Messages, reply: str, question: int) -> Messages:
    return [*messages, {"role": "assistant", "content": reply}, _question(question)]


def _question(idx: int) -> dict[str, str]:
    return {"role": "user", "content": f"{_NOUNS[idx % len(_NOUNS)].title()}: how is it today?"}
