"""A strict template, and each protocol's reader of a history."""

from mlx_cache.chat.requests import anthropic, responses
from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.templates.template import ChatTemplate
from tests.support import tokenizer

STRICT = """
{%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{%- for m in messages %}
  {%- if m.role not in ('user', 'assistant', 'tool') and not (loop.first and m.role == 'system') %}
    {{- raise_exception('unexpected role') }}
  {%- endif %}
  {{- '<' + m.role + '>' + m.reasoning | default('') + m.content }}
  {%- for call in m.tool_calls %}
    {{- call.function.name }}({% for k, v in call.function.arguments | items %}{{ k }}={{ v }}
    {%- endfor %})
  {%- endfor %}
{%- endfor %}"""


TEMPLATE = ChatTemplate(tokenizer(STRICT))


READERS = {
    "messages": lambda history: anthropic.read_chat({"messages": history}),
    "responses": lambda history: responses.read_chat({"input": history}),
    "chat": lambda history: Chat.of({"messages": history}),
}


def said(role, content):
    return {"role": role, "content": content}


BODIES = {
    "chat": {"messages": [said("user", "Hi")]},
    "text": {"prompt": "Hi"},
    "messages": {"messages": [said("user", "Hi")], "max_tokens": 9},
    "responses": {"input": "Hi"},
}
