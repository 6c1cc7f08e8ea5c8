"""Random histories and tools, of all the kinds that the three protocols allow."""

import functools
import itertools
import json
import random

from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from mlx_cache.chat.requests.reading import read_turn
from tests.chat.sdk_types import samples

SDK_TYPES = {
    "chat": ChatCompletionMessageParam,
    "messages": BetaMessageParam,
    "responses": ResponseInputItemParam,
}
KINDS = ["user"] * 3 + ["assistant"] * 2 + ["calls"] * 3 + ["system", "result", "any"]
ODD_TEXTS = ["<|channel|>final<|message|>", "<\uff5cdeepseek_image\uff5c>", "é\n\n", "{{ x }}"]
VALUES = [None, True, 0, 1.5, "", "text", [], [1, "a"], {}, {"a": {"b": [None]}}]
TYPES = ["string", "integer", "number", "boolean", "array", "object", "null"]


@functools.cache
def sdk_entries(protocol):
    entries = samples(SDK_TYPES[protocol], "given") + samples(SDK_TYPES[protocol], "absent")
    skipped = (None, "item_reference", "compaction_trigger")
    found = [each for each in entries if each.get("role") or each.get("type") not in skipped]
    return [each for each in found if "compaction" not in str(each)]  # it replaces what came before


class History:
    """Each text that a template must show holds a word of its own, such as w12w."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()
        self.protocol = list(SDK_TYPES)[seed % 3]
        self.tools = [self._tool(f"f{at}") for at in range(self.random.choice([0, 1, 2]))]
        self.entries, self.ends = [], []
        for kind in [*self.random.choices(KINDS, k=self.random.randrange(1, 7)), "user"]:
            self.entries += (added := self._entries(kind))
            if kind != "any" and (
                added[-1].get("role") in ("user", "tool") or "output" in added[-1]
            ):
                self.ends.append(len(self.entries))

    def chats(self):
        """The chat of each turn."""
        for end in self.ends:
            name = "input" if self.protocol == "responses" else "messages"
            body = json.loads(json.dumps({name: self.entries[:end], "tools": self.tools}))
            yield read_turn(body, self.protocol, wants_reply=False).chat.without_images()

    def _text(self, letter="w"):
        word = f"{letter}{next(self._numbers)}{letter}"
        odd = f"{word} {self.random.choice(ODD_TEXTS)} end"
        return self.random.choices([word, odd, "", " "], [12, 2, 2, 1])[0]

    def _some(self, **fields):
        return {name: value for name, value in fields.items() if self.random.random() < 0.6}

    def _entries(self, kind):
        if kind == "any":
            return [self.random.choice(sdk_entries(self.protocol))]
        if kind == "result":  # whose call has been cut from the history
            return [self._result("gone")]
        if kind != "calls":
            return [{"role": kind, "content": self._text()}]
        forms = ["call_{}", "toolu_01A09q90qw90lq917835lq9{}", "abcd{:05}"]
        ids = [self.random.choice(forms).format(next(self._numbers)) for _ in range(2)]
        ids = ids[: self.random.choice([1, 1, 2])]
        answered = self.random.sample(ids, self.random.choice([len(ids)] * 5 + [0, 1]))
        return [*self._reply(ids), *map(self._result, answered)]

    def _reply(self, ids):
        """Templates drop old thinking, and some drop the text beside a call, so those are t12t."""
        text, thinking = (self.random.choice(["", self._text("t")]) for _ in range(2))
        arguments = [self._some(a=self._text(), b=self.random.choice(VALUES)) for _ in ids]
        calls = list(zip(ids, arguments, strict=True))
        if self.protocol == "messages":
            blocks = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": text}]
            blocks += [{"type": "tool_use", "id": i, "name": "f0", "input": a} for i, a in calls]
            return [{"role": "assistant", "content": blocks}]
        cut = self.random.choice([None] * 7 + [-1])  # as by max_tokens
        calls = [(i, {"name": "f0", "arguments": json.dumps(a)[:cut]}) for i, a in calls]
        if self.protocol == "responses":
            items = [{"type": "reasoning", "summary": [{"text": thinking}]}]
            items += [{"role": "assistant", "content": text}]
            return items + [{"type": "function_call", "call_id": i, **f} for i, f in calls]
        calls = [{"id": i, "type": "function", "function": f} for i, f in calls]
        return [{"role": "assistant", "content": text, "reasoning": thinking, "tool_calls": calls}]

    def _result(self, call_id):
        if self.protocol == "messages":
            block = {"type": "tool_result", "tool_use_id": call_id, "content": self._text()}
            return {"role": "user", "content": [block]}
        if self.protocol == "responses":
            return {"type": "function_call_output", "call_id": call_id, "output": self._text()}
        return {"role": "tool", "tool_call_id": call_id, "content": self._text()}

    def _tool(self, name):
        properties = {key: self._schema(2) for key in self.random.sample(["a", "b", "items"], 2)}
        schema = {"type": "object"} | self._some(properties=properties, required=["a"])
        tool = {"name": name} | self._some(description=self._text("d"))
        if self.protocol == "messages":
            return tool | {"input_schema": schema}
        tool |= self.random.choice([{"parameters": schema}] * 4 + [{}])
        return {"type": "function"} | ({"function": tool} if self.protocol == "chat" else tool)

    def _schema(self, depth):
        choice = self.random.choice
        if self.random.random() < 0.1:
            return choice([True, False, {}])
        keywords = {
            "type": self.random.sample(TYPES, 2),
            "enum": self.random.sample(VALUES, 2),
            "const": choice(VALUES),
            "default": choice(VALUES),
            "$ref": "#",
            "nullable": True,
        }
        if depth:
            inner = [self._schema(depth - 1), self._schema(depth - 1)]
            keywords |= dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), inner)
            keywords |= {"items": choice([inner[0], inner]), "additionalProperties": inner[1]}
            keywords |= {"properties": {"type": inner[0], "c": inner[1]}, "required": ["c"]}
        chosen = self.random.sample(list(keywords), self.random.randrange(4))
        usual = self._some(type=choice(TYPES), description="about it")
        return usual | {name: keywords[name] for name in chosen}
