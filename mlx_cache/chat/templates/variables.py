"""Handing values to a chat template as its variables, and as nothing else."""

import functools
import inspect
import re
from datetime import datetime
from typing import Any

from mlx_cache.chat.requests.chat import Chat, Json
from mlx_cache.templates import source_of

OWN_THINKING = "_own_thinking"  # with this variable, the template finds enable_thinking undefined
_DATES = "_dates"
# transformers lets no function into a template, so a macro takes the place of its clock.
_CLOCK = (
    "{% set _now = strftime_now %}{% macro strftime_now(format) %}"
    "{{ _dates[format] if format in _dates else _now(format) }}{% endmacro %}"
)


def date_variables(template: str, moment: datetime) -> Json:
    """Return the variables that make the template take that moment for the present."""
    formats = re.findall(r"""strftime_now\(\s*(['"])(.*?)\1""", template)
    return {_DATES: {each: moment.strftime(each) for _, each in formats}}


def as_keywords(tokenizer: Any, chat: Chat, variables: Json) -> Json:
    """Return the keywords of ``apply_chat_template`` for a chat that awaits a reply.

    transformers would take some variables for options of its own, which change the tokenizer for
    every thread or replace the template. Those reach the template through assignments before it.
    """
    keywords = {name: value for name, value in variables.items() if name not in _option_names()}
    if template := source_of(tokenizer):
        read = {n: v for n, v in variables.items() if n not in keywords and n in template}
        prelude = "".join(f"{{% set {name} = _given.{name} %}}" for name in read)
        prelude += _CLOCK * (_DATES in variables)
        prelude += "{% set enable_thinking = _given.nothing %}" * (OWN_THINKING in variables)
        if prelude:  # Jinja drops the line break after a tag, which must not be the template's own
            keywords |= {"chat_template": f"{prelude}\n{template}", "_given": read}
    return keywords | chat.request() | {"add_generation_prompt": True}


@functools.cache
def _option_names() -> frozenset[str]:
    from transformers import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    functions = PreTrainedTokenizerBase.apply_chat_template, render_jinja_template
    names = {name for each in functions for name in inspect.signature(each).parameters}
    # transformers passes these three on to the template.
    return frozenset(names - {"documents", "tools", "add_generation_prompt"})
