"""Handing a user's values to a chat template as its variables, and as nothing else."""

import functools
import inspect
from typing import Any

from mlx_cache.chat.requests.fields import Json


def as_variables(tokenizer: Any, variables: Json) -> Json:
    """Return the keywords of ``apply_chat_template`` that give the template these variables.

    transformers would take some names for options of its own, which change the tokenizer for every
    thread or replace the template. Those reach the template through assignments put before it.
    """
    keywords = {name: value for name, value in variables.items() if name not in _option_names()}
    template = getattr(tokenizer, "chat_template", None)
    if isinstance(template, str):
        read = {n: v for n, v in variables.items() if n not in keywords and n in template}
        if assignments := "".join(f"{{% set {name} = _given.{name} %}}" for name in read):
            # Jinja drops the line break after a tag, which must not be the template's own first.
            keywords |= {"chat_template": f"{assignments}\n{template}", "_given": read}
    return keywords


@functools.cache
def _option_names() -> frozenset[str]:
    from transformers import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    functions = PreTrainedTokenizerBase.apply_chat_template, render_jinja_template
    names = {name for each in functions for name in inspect.signature(each).parameters}
    # transformers passes these three on to the template.
    return frozenset(names - {"documents", "tools", "add_generation_prompt"})
