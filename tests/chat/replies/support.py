"""Tokenizers with real chat templates, and a parser that is fed text cut anywhere."""

import functools
import importlib.util
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jiter
import pytest
from mlx_lm import tokenizer_utils

from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.chat.replies.events import CallEnd, End, as_message
from mlx_cache.chat.replies.parsing.parser import ReplyParser
from mlx_cache.chat.requests.chat import Chat, function_tool
from mlx_cache.chat.requests.turn import ModelChoice, Turn
from mlx_cache.engine.jobs import Token

TYPES = {"path": "string", "text": "string", "count": "integer", "share": "number"}
TYPES |= {"force": "boolean", "lines": "array", "options": "object"}
PROPERTIES = {name: {"type": kind, "description": "d"} for name, kind in TYPES.items()}
TOOLS = [
    function_tool(name, "d", {"type": "object", "properties": PROPERTIES})
    for name in ("write", "files.read-all")
]
MARKERS = {"gemma4": ["<|channel>", "<channel|>"], "gptoss": [], "llama3": [], "smollm2": []}
# Importing trl would need its dependencies, which scripts/test does not install.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")


def in_full(*values):
    """Return cases that much resemble others, and so run only with ``--full``."""
    return [pytest.param(each, marks=pytest.mark.full) for each in values]


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


class Pieces:
    """A detokenizer to which each token is its own text."""

    def reset(self):
        self._text = ""

    def add_token(self, text):
        self._text += text

    def finalize(self):
        pass

    @property
    def last_segment(self):
        text, self._text = self._text, ""
        return text


@functools.cache
def tokenizer_of(name, **config):
    """As mlx-lm loads it, which chooses its parser by the template."""
    tokenizer = tiny_tokenizer(real_template(name))
    markers = next((m for start, m in MARKERS.items() if name.startswith(start)), None)
    tokenizer.add_tokens(["<think>", "</think>"] if markers is None else markers)
    tokenizer.bos_token = "<|start|>"
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        loaded = tokenizer_utils.load(Path(folder), defaults=config)
    loaded._detokenizer = Pieces()
    return loaded


@dataclass
class Parsed:
    events: list
    unread: str  # the pieces that the parser did not wait for

    def __post_init__(self):
        self.message, self.end = as_message(self.events), self.events[-1]
        assert isinstance(self.end, End)
        self.text, self.thinking = self.message["content"], self.message["reasoning"]
        self.are_whole = [each.is_whole for each in self.events if isinstance(each, CallEnd)]
        self.written = [tuple(call["function"].values()) for call in self.message["tool_calls"]]
        self.calls = []
        for (name, arguments), is_whole in zip(self.written, self.are_whole, strict=True):
            self.calls.append((name, json.loads(arguments) if is_whole else None))
            if not is_whole:  # the SDKs can read it as a start, and nobody as a whole
                assert isinstance(jiter.from_json(arguments.encode(), partial_mode=True), dict)
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)

    @property
    def gist(self):
        return self.thinking, self.text, self.written, self.are_whole


def parser_for(tokenizer, *, tools=TOOLS, thinks=False, **fields):
    turn = Turn(ModelChoice(), Chat([], tools), **fields)
    return ReplyParser(tokenizer, turn, begins_thinking=thinks, is_clipped=False)


def parse(tokenizer, pieces, *, finish="stop", **options):
    """A string is fed one character at a time."""
    parser, events = parser_for(tokenizer, **options), []
    tokens = iter([*map(Token, pieces), Token("", finish)])
    while not parser.has_ended:
        events += parser.feed(next(tokens))
    return Parsed(events, "".join(token.id for token in tokens))


def cut(text, random):
    places = sorted(random.choices(range(len(text) + 1), k=random.randrange(len(text) + 1)))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


def xml(name="write", **arguments):
    values = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def glm(name="write", **arguments):
    values = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in arguments.items())
    return f"<tool_call>{name}{''.join(values)}</tool_call>"


def tagged_json(arguments, name="write"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
