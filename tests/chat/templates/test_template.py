"""A conversation renders to tokens that begin with those of its previous turn."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mlx_cache.bench.tiny import CHATML, tiny_tokenizer
from mlx_cache.chat import prompts
from mlx_cache.chat.requests import anthropic, responses
from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.templates.template import ChatTemplate
from mlx_cache.chat.templates.tool_order import ToolOrders
from tests.chat.templates.support import ALTERNATING, EACH, MARK, REFUSE, SHOW, TEMPLATES
from tests.support import tokenizer

TOOLS = "{{ tools or '' }}"  # the template has a place for them


def chat_of(roles):
    names = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    messages = [{"role": names[role], "content": f"text{idx}"} for idx, role in enumerate(roles)]
    return Chat.of({"messages": messages})


def rendered(source, chat):
    template = ChatTemplate(tokenizer(source))
    return template.tokenizer.decode(template.tokens(chat, {}))


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_system_message_is_shown_in_its_place_whatever_the_template_takes(kind):
    source, roles = EACH.replace("BODY", TEMPLATES[kind] + ALTERNATING + SHOW), "sdusatsassuau"
    turns = [rendered(source, chat_of(roles[:end])) for end in (4, 7, 11, 13)]
    for earlier, later in itertools.pairwise(turns):
        assert later.startswith(earlier.removesuffix(">"))
    places = [turns[-1].index(f"text{idx}") for idx in range(len(roles))]
    assert places == sorted(places)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_system_prompt_alone_is_the_start_of_its_conversations(kind):
    source = EACH.replace("BODY", TEMPLATES[kind] + SHOW)
    assert rendered(source, chat_of("su")) == rendered(source, chat_of("s")) + "text1]>"


def test_a_template_that_takes_a_late_system_message_gets_it_unchanged():
    chat = chat_of("suasu")
    assert ChatTemplate(tokenizer(CHATML)).adapt(chat) == chat


@pytest.mark.parametrize("read", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("given", ["reasoning_content", "thinking", "reasoning"])
def test_thinking_is_handed_back_under_the_name_that_the_template_reads(read, given):
    chat = chat_of("uau")
    chat.messages[1][given] = "hm"
    assert "(hm)[assistant" in rendered(EACH.replace("BODY", f"({{{{ m.{read} }}}}){SHOW}"), chat)


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cch=1;\nBe brief.",
        [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: cch=2;", "Be brief.")],
    ],
)
def test_the_billing_header_is_dropped_in_each_form(system):
    message = {"role": "system", "content": system}
    for chat in (
        Chat.of({"messages": [message]}),
        anthropic.read_chat({"system": system, "messages": []}),
    ):
        assert chat.request()["messages"] == [{"role": "system", "content": "Be brief."}]


def test_marks_are_found_after_a_tool_and_inside_and_at_the_end_of_a_message():
    tools = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    template = ChatTemplate(tokenizer(tools + EACH.replace("BODY", SHOW)))
    a, b, c = ({"type": "text", "text": text, **MARK} for text in "abc")
    chat = anthropic.read_chat(
        {
            "tools": [{"name": "f", "input_schema": {}, **MARK}],
            "system": [a, b],
            "messages": [{"role": "user", "content": [c]}],
        }
    )
    prompt, chat = template.tokens(chat, {}), template.adapt(chat)
    found = [template.tokenizer.decode(prompt[:at]) for at in template.marks(chat, prompt, {})]
    assert found == ["f;", "f;[system:a", "f;[system:a\n\nb"]
    assert "cache_control" not in str(chat.request())


def test_a_mark_in_the_system_prompt_is_found_without_rendering_the_history():
    refusing = "{{ raise_exception('no') if m.content == 'later' }}"
    template = ChatTemplate(tokenizer(EACH.replace("BODY", refusing + SHOW)))
    turns = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "later"}]
    system = [{"type": "text", "text": "a", **MARK}]
    chat = anthropic.read_chat({"system": system, "messages": turns})
    prompt = np.array(template.tokenizer.encode("[system:a][user:b][assistant:later]"))
    assert template.marks(chat, prompt, {}) == [len("[system:a")]


class Counting:
    """A tokenizer that counts what it is given."""

    def __init__(self, source):
        self.inner, self.renders, self.encoded = tokenizer(source), 0, 0

    def apply_chat_template(self, *args, **keywords):
        self.renders += 1
        return self.inner.apply_chat_template(*args, **keywords)

    def encode(self, text, **keywords):
        self.encoded += len(text)
        return self.inner.encode(text, **keywords)


@pytest.mark.parametrize("tools_first", [True, False])
def test_four_marks_cost_one_render_and_one_encoding_even_where_a_probe_moves_text(tools_first):
    tools = "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}!"
    trimmed = "[{{ m.role }}:{{ m.content | trim }}]"
    after_first = "{% if loop.first %}" + tools + "{% endif %}"
    body = EACH.replace("BODY", trimmed + ("" if tools_first else after_first))
    template = ChatTemplate(counting := Counting(tools * tools_first + body))
    texts = [" ".join(f"{word}{idx}" for idx in range(200)) for word in "sab"]
    system, a, b = ([{"type": "text", "text": f"{text}\n\n", **MARK}] for text in texts)
    turns = [("user", a), ("assistant", "ok"), ("user", b), ("assistant", "ok"), ("user", "end")]
    request = {"system": system, "messages": [{"role": r, "content": c} for r, c in turns]}
    request["tools"] = [
        {"name": "e", "input_schema": {}},
        {"name": "f", "input_schema": {}, **MARK},
    ]
    chat = anthropic.read_chat(request)
    prompt, chat = template.tokens(chat, {}), template.adapt(chat)
    counting.renders = counting.encoded = 0
    found, text = template.marks(chat, prompt, {}), counting.inner.decode(prompt)
    assert found == sorted([text.index("!"), *(text.index(each) + len(each) for each in texts)])
    assert counting.renders == 1
    assert counting.encoded < len(text) + 100


def test_a_prompt_is_the_tokenizers_own_and_not_its_text_encoded():
    class OwnRenderer(Counting):
        def apply_chat_template(self, *args, tokenize, **keywords):
            found = super().apply_chat_template(*args, tokenize=tokenize, **keywords)
            return [7, *found] if tokenize else found

    chat, bare = chat_of("su"), ChatTemplate(tiny_tokenizer())
    own = ChatTemplate(OwnRenderer(CHATML))
    assert list(bare.prompt(chat, {})) == bare.tokenizer.encode(bare.render(chat, {}))
    assert list(own.tokens(chat, {})) == list(own.prompt(chat, {})) == [7, *bare.prompt(chat, {})]


def test_threads_share_a_template_and_agree_on_one_order_of_tools():
    tools = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}"
    template, orders = ChatTemplate(tokenizer(tools + CHATML)), ToolOrders()

    def prompt(names):
        chat = Chat(chat_of("suasu").messages, [{"name": name} for name in names])
        return tuple(template.tokens(orders.stable(chat, None, remember=True), {}))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(prompt, itertools.permutations("abcd")))) == 1


def test_tools_keep_their_first_order_within_a_salt():
    orders, one, two = ToolOrders(), {"name": "z", "x": 1}, {"name": "a"}
    first, shuffled = Chat([], [one, two]), Chat([], [two, {"x": 1, "name": "z"}])
    orders.stable(shuffled, None, remember=False)
    assert orders.stable(first, None, remember=True) == first
    assert str(orders.stable(shuffled, None, remember=True)) == str(first)
    marked = orders.stable(Chat([], [two | MARK, one]), None, remember=True)
    assert marked.tools == [one, two | MARK]
    assert orders.stable(shuffled, "other", remember=True) == shuffled


def test_a_namespaces_tools_and_calls_get_the_same_full_name():
    tools = [
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}
    ]
    call = {"type": "function_call", "call_id": "1", "namespace": "files", "name": "read"}
    result = {"type": "function_call_output", "call_id": "1", "output": "ok"}
    chat = responses.read_chat({"tools": tools, "input": [call, result]})
    called, answered = chat.messages
    assert called["tool_calls"][0]["function"] == {"name": "files__read", "arguments": {}}
    assert chat.tools[0]["function"]["name"] == answered["name"] == "files__read"


def test_text_before_a_call_joins_the_thinking_if_the_template_takes_only_one_of_them():
    body = "{% if m.content and m.thinking %}" + REFUSE + "{% endif %}({{ m.thinking }})" + SHOW
    chat = chat_of("uat")
    chat.messages[1] |= {"reasoning": "hm ", "tool_calls": [{"id": "1"}]}
    assert "(hm text1)[assistant:]" in rendered(TOOLS + EACH.replace("BODY", body), chat)


def test_anthropics_form_is_known_without_a_system_prompt():
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    for request in (
        {"messages": [{"role": "assistant", "content": [use]}]},
        {"messages": [], "tools": [{"name": "f", "input_schema": {}}]},
    ):
        assert prompts.read_chat(request).chat == anthropic.read_chat(request)
        assert "function" in str(prompts.read_chat(request).chat)


@pytest.mark.parametrize(
    ("typed", "role"),
    [("User", "user"), (" user ", "user"), ("SYSTEM", "system"), ("Developer", "system")],
)
def test_a_role_as_people_type_it_gives_the_same_prompt(typed, role):
    source = EACH.replace("BODY", "{% if m.role in ('system', 'user') %}" + SHOW + "{% endif %}")
    chats = (Chat.of({"messages": [{"role": each, "content": "Hi"}]}) for each in (typed, role))
    found, expected = (rendered(source, chat) for chat in chats)
    assert found == expected
    assert found.startswith(f"[{role}:Hi]")
