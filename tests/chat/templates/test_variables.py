"""A client's ``chat_template_kwargs`` are the template's variables, and nothing else."""

from datetime import datetime

import pytest

from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.templates.template import ChatTemplate
from mlx_cache.chat.templates.variables import OWN_THINKING, date_variables
from tests.support import tokenizer

CHAT = Chat.of({"messages": [{"role": "user", "content": "A question of some length. " * 9}]})


@pytest.mark.parametrize(
    "variables",
    [
        {"truncation": True, "max_length": 30},
        {"padding": "max_length", "max_length": 1 << 40},
        {"chat_template": "{% for _ in range(9) %}another{% endfor %}"},
        {"tokenizer_kwargs": {"truncation": True, "max_length": 3}},
        {"tokenize": False, "return_tensors": "np", "return_dict": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"return_assistant_tokens_mask": True, "sanitize_control_tokens": True},
        {"self": 1, "conversation": [], "conversations": [], "messages": [], "kwargs": {}},
    ],
)
def test_the_tokenizers_options_have_no_effect_on_this_or_any_other_prompt(variables):
    template = ChatTemplate(tokenizer())
    expected, backend = list(template.prompt(CHAT, {})), template.tokenizer.backend_tokenizer
    assert list(template.prompt(CHAT, variables)) == expected
    assert (backend.truncation, backend.padding) == (None, None)


def test_a_template_can_read_a_variable_that_is_named_like_an_option():
    template = ChatTemplate(tokenizer("\n{{ max_length }} {{ mood }} {{ documents[0].title }}"))
    variables = {"max_length": 3, "mood": "calm", "documents": [{"title": "T"}]}
    assert template.render(CHAT, variables) == "\n3 calm T"


@pytest.mark.parametrize(
    "variables", [{}, {"max_length": 3}, {OWN_THINKING: True}, date_variables("", datetime.now())]
)
def test_a_template_that_reads_only_lists_of_parts_gets_the_text_whatever_its_variables(variables):
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    template = ChatTemplate(tokenizer(f"\n{parts}{{# max_length #}}"))
    assert template.render(CHAT, variables) == "\n" + CHAT.request()["messages"][0]["content"]
