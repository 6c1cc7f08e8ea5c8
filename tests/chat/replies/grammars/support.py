"""Real chat templates on a vocabulary of bytes, and grammars as requests ask for them."""

import functools
import random
import re
import tempfile
from pathlib import Path

import numpy as np
from mlx_lm.tokenizer_utils import load
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.replies.grammars.compiling import Grammars
from mlx_cache.chat.replies.parsing.parser import ReplyParser
from mlx_cache.chat.requests import constraints
from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.requests.guided import GuidedFields
from mlx_cache.chat.requests.turn import ModelChoice, Turn
from mlx_cache.engine.grammar import Matcher
from mlx_cache.engine.jobs import Token
from tests.chat.replies.support import Parsed, in_full, real_template
from tests.server.support import user

TAGS = (
    r'<\|"\|>|<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<｜[\w▁]+｜>|｜DSML｜|<end_of_\w+>|</assistant>'  # noqa: RUF001
)
TAGS += "|</?(?:think|tool_call|arg_key|arg_value|function_calls|minimax:tool_call)>"
ENDS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"]
ENDS += ["<|observation|>", "<|user|>", "<|eot|>", "<|content_model_end_sampling|>", "</assistant>"]
ENDS += ["<end_of_turn>", "<end_of_utterance>", "<|END_OF_TURN_TOKEN|>", "<|endoftext|>"]
ENDS += ["<｜end▁of▁sentence｜>", "<|end|>", "</s>"]  # noqa: RUF001


class Model:
    """All of a model that grammars depend on."""

    def __init__(self, template, *, spelled=(), unnamed=()):
        """The ``spelled`` tags are plain text to its tokenizer, and the ``unnamed`` ones are tokens
        that the template does not mention."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(alphabet)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        tags = {*re.findall(TAGS, template), "</s>", "<other>", *unnamed} - set(spelled)
        core.add_special_tokens(sorted(tags | ({"<|constrain|>"} if "<|call|>" in tags else set())))
        inner = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="</s>", bos_token="</s>", chat_template=template
        )
        self.ends = [end for end in ENDS if end in tags]
        if "<|call|>" in tags:  # in gpt-oss it ends only one message of the reply
            self.ends.remove("<|end|>")
        with tempfile.TemporaryDirectory() as folder:
            inner.save_pretrained(folder)
            self.tokenizer = load(
                Path(folder), eos_token_ids=inner.convert_tokens_to_ids(self.ends)
            )
        self.dialect = dialect_of(self.tokenizer)
        self.grammars, self.template = Grammars(self.tokenizer), self.dialect.template

    def prompt(self, turn, *messages):
        chat = Chat.of({"messages": [user("Go."), *messages], "tools": turn.chat.tools})
        return self.template.render(self.template.adapt(chat), turn.template_settings)

    def begins_thinking(self, turn):
        return self.prompt(turn).rstrip().endswith("<think>")

    def constraint(self, turn):
        return self.grammars.of(turn, begins_thinking=self.begins_thinking(turn))

    def grammar(self, turn):
        return self.constraint(turn).grammar

    def tokens(self, text):
        """What stands between two § is spelled out, and has no special token."""
        parts = (list(part) if at % 2 else [part] for at, part in enumerate(text.split("§")))
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)
        return [token for part in parts for piece in part for token in encode(piece)]

    def read(self, turn, text, finish="stop"):
        how = {"begins_thinking": self.begins_thinking(turn), "is_clipped": False}
        parser = ReplyParser(self.tokenizer, turn, enforced=self.constraint(turn).enforced, **how)
        *reply, last = self.tokens(text + self.ends[0] * (finish == "stop"))
        tokens = [*map(Token, reply), Token(last, finish)]
        return Parsed([event for token in tokens for event in parser.feed(token)], "")

    def written(self, turn, calls, thinking=""):
        """The reply with these calls, as the template shows it."""
        made = [
            {"id": f"call0000{at}", "type": "function", "function": {"name": n, "arguments": a}}
            for at, (n, a) in enumerate(calls)
        ]
        reply = {"role": "assistant", "tool_calls": made, "reasoning_content": thinking}
        result = {"role": "tool", "tool_call_id": "call00000", "content": "Done."}
        prompt, longer = self.prompt(turn), self.prompt(turn, reply, result)
        assert longer.startswith(prompt)
        return re.split("|".join(map(re.escape, self.ends)), longer.removeprefix(prompt))[0]

    def accepts(self, turn, text):
        matcher, reply, width = Matcher(self.grammar(turn)), [], len(self.tokenizer)
        for token in self.tokens(text + self.ends[0]):
            if not matcher.allowed(reply, width)[token]:
                return False
            reply.append(token)
        return True

    def random_reply(self, turn, seed):
        """Its tokens, with the end token. Those that close something are the likeliest."""
        matcher, reply, draw = Matcher(self.grammar(turn)), [], random.Random(seed)
        width = len(self.tokenizer)
        weights = np.ones(width)
        weights[256:] = 30
        weights[self.tokenizer.encode('"]},\n', add_special_tokens=False)] = 30
        closing, closings = [], ["\n</parameter>\n<"]
        if "</arg_value>" in self.tokenizer.chat_template:
            # After a string that opens an argument of its own, the grammar allows anything.
            weights[self.tokens("</arg_key>")] = 1e-9
            gap = "\n" * ("</arg_value>\n" in self.prompt(turn))
            closings = [f"</arg_value>{gap}{tag}" for tag in ("<arg_key>", "</tool_call>")]
        while not (reply and reply[-1] in self.tokenizer.eos_token_ids):
            allowed = matcher.allowed(reply, width + 40)
            assert not allowed[width:].any()
            if not closing and draw.random() < 0.1:  # bytes at random would never spell it
                closing = self.tokens(draw.choice(closings))
            closing = closing if closing and allowed[closing[0]] else []
            chosen = closing or draw.choices(range(width), weights * allowed[:width])
            reply.append(chosen.pop(0))
        return reply


@functools.cache
def model_of(name):
    spelled = ["<think>", "</think>"] * name.startswith("olmo3")
    unnamed = ["<|tool_call_start|>", "<|tool_call_end|>"] * name.startswith("lfm2")
    return Model(real_template(name), spelled=spelled, unnamed=unnamed)


def tool(name, schema, **more):
    about = {"name": name, "description": "A tool.", "parameters": schema, **more}
    return {"type": "function", "function": about}


def turn_of(*tools, schema=None, thinks=True, **body):
    body |= {"messages": [user("Go.")], "tools": list(tools)}
    if schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    settings = {"template_settings": {"enable_thinking": thinks}}
    turn = Turn(ModelChoice(), Chat.of(body), **settings, **constraints.of_completions(body))
    return GuidedFields.read(body).with_format(turn)


@functools.cache
def kimi_k3():
    """A model whose calls cannot be forced. mlx-lm knows it by its tokens."""
    markers = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
    return Model("{{ tools }}{{ messages[-1].content }}", unnamed=markers)


FORMATS = ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "glm4_7", "llama3_1"]
FORMATS += in_full("qwen3_coder", "glm4moe", "mistral_medium_3_5", "smollm2")


def as_answer(name, text):
    """After thinking, if the model can think."""
    if name == "gptoss":
        thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        return f"{thought}<|channel|>final<|message|>{text}"
    thoughts = {"qwen3": "<think>\nHm.\n</think>\n\n", "qwen3_5_think": "Hm.\n</think>\n\n"}
    thoughts |= {"glm4moe": "\n<think>Hm.</think>\n", "glm4_7": "Hm.</think>"}
    thoughts |= {"gemma4_v10": "<|channel>thought\nHm.\n<channel|>"}
    return thoughts.get(name, "") + text
