"""The chat templates that trl ships, but for those for training."""

import copy
import functools
import importlib.util
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.chat.templates.template import ChatTemplate
from tests.chat.replies.support import real_template
from tests.chat.templates.support import REFUSE

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)
# Like Mistral Nemo's, which trl lacks: what is said must alternate, and an id has nine characters.
NEMO = """{% set ns = namespace(said=0) %}{{ tools | tojson }}{% for m in messages %}
{% if m.role in ('user', 'assistant') and not m.tool_calls %}
{% if (m.role == 'user') != (ns.said % 2 == 0) %}REFUSE{% endif %}{% set ns.said = ns.said + 1 %}
{% elif m.role == 'system' and not loop.first %}REFUSE{% endif %}
{% if m.role == 'tool' and m.tool_call_id | length != 9 %}REFUSE{% endif %}
[{{ m.content }} {{ m.tool_call_id }}]{% for call in m.tool_calls %}
{% if call.id | length != 9 %}REFUSE{% endif %}({{ call.function | tojson }} {{ call.id }})
{% endfor %}{% endfor %}""".replace("REFUSE", REFUSE)


@functools.cache
def base_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])  # so that mlx-lm would turn thinking on
    tokenizer.bos_token = "<|start|>"
    return tokenizer


@functools.cache
def template_of(name):
    """With the tokenizer as ``bare``, and the last request that it has rendered as ``last``."""
    bare = copy.copy(base_tokenizer())
    bare.chat_template = NEMO if name == "nemo" else real_template(name)
    wrapper = TokenizerWrapper(bare)
    template, apply = ChatTemplate(wrapper), wrapper.apply_chat_template

    def recording(messages, **keywords):
        template.last = {"messages": messages, "tools": keywords.get("tools")}
        return apply(messages, **keywords)

    template.bare = bare
    object.__setattr__(wrapper, "apply_chat_template", recording)
    return template
