"""Whatever an agent sends back as history is read, and shown as text where it can be."""

import json

import pytest
from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from mlx_cache.chat.requests import anthropic, responses
from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.templates.template import ChatTemplate
from mlx_cache.errors import InputError
from tests.chat.requests.support import READERS, TEMPLATE, said
from tests.chat.sdk_types import SHOWN, samples
from tests.support import tokenizer

# As strict as real ones: it knows four roles, and takes only an object as a call's arguments.
SDK_TYPES = [
    ("messages", MessageParam),
    ("messages", BetaMessageParam),
    ("responses", ResponseInputItemParam),
    ("responses", BetaResponseInputItemParam),
    ("chat", ChatCompletionMessageParam),
]
# These hold nothing for the model: settings, encrypted thinking, and tools that are not offered.
SILENT = {"redacted_thinking", "fallback", "mcp_tool_listing", "mcp_list_tools"}
SILENT |= {"tool_addition", "tool_removal", "additional_tools", "tool_search_output"}
SILENT |= {"configuration_update", "compaction_trigger"}


def shown(protocol, *history):
    chat = TEMPLATE.adapt(READERS[protocol](list(history)).without_images())
    TEMPLATE.prompt(chat, {})
    return TEMPLATE.render(chat, {})


def history_of(hint, optional):
    """The server resolves an item_reference before the chat is read."""
    entries = samples(hint, optional)
    return [e for e in entries if e.get("role") or e.get("type") not in (None, "item_reference")]


def kind_of(entry):
    content = entry.get("content")
    is_wrapper = entry.get("type") in (None, "message") and isinstance(content, list)
    return content[0]["type"] if is_wrapper else entry.get("type")


@pytest.mark.parametrize(("protocol", "hint"), SDK_TYPES, ids=range(len(SDK_TYPES)))
def test_every_type_of_the_official_clients_is_shown_or_becomes_a_note(protocol, hint):
    entries = history_of(hint, "given")
    assert len(set(map(kind_of, entries))) >= {"messages": 16, "responses": 38, "chat": 6}[protocol]
    for entry in entries:
        text = shown(protocol, said("user", "a"), entry, said("user", "z"))
        signs = (SHOWN, "omitted", f"[{kind_of(entry)}: ", "(")
        assert kind_of(entry) in SILENT or any(sign in text for sign in signs), entry
        assert "z" in text


@pytest.mark.parametrize(("protocol", "hint"), SDK_TYPES, ids=range(len(SDK_TYPES)))
def test_null_in_an_optional_field_counts_as_absent(protocol, hint):
    for entries in zip(history_of(hint, "null"), history_of(hint, "absent"), strict=True):
        null, absent = (shown(protocol, entry, said("user", "z")) for entry in entries)
        assert null == absent, entries


@pytest.mark.parametrize("protocol", READERS)
def test_a_part_of_a_future_type_is_its_text_or_a_note(protocol):
    assert shown(protocol, said("user", [{"type": "new", "text": "a"}])) == "<user>a"
    note = "<user>[hologram omitted: this model cannot read it]"
    assert shown(protocol, said("user", [{"type": "hologram", "data": "AAAA"}])) == note


def test_an_item_of_a_future_type_is_shown_without_its_ids_secrets_and_files():
    fields = {"id": "1", "word": "a", "in": {"encrypted_b": "b"}, "file": "QUFB" * 300}
    shown_fields = {"file": "[file omitted: this model cannot read it]", "in": {}, "word": "a"}
    assert (
        shown("responses", {"type": "new", **fields}) == f"<user>[new: {json.dumps(shown_fields)}]"
    )


def test_a_pdf_beside_a_tools_result_is_a_note():
    result = {"type": "tool_result", "tool_use_id": "1", "content": "read"}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    note = "[document omitted: this model cannot read it]"
    assert shown("messages", said("user", [result, pdf])) == f"<tool>read<user>{note}"


def test_a_picture_in_any_role_is_a_note_for_a_model_that_takes_only_text():
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    chat = READERS["chat"]([said(role, picture) for role in ("system", "user", "tool")])
    contents = [message["content"] for message in chat.without_images().request()["messages"]]
    assert contents == ["[image omitted: this model cannot read it]"] * 3


def test_a_system_entry_without_content_changes_nothing():
    entry, chat = {"role": "system", "output_config": {"effort": "low"}}, [said("user", "a")]
    assert shown("messages", *chat, entry) == shown("messages", *chat)


def test_a_hosted_search_and_what_it_found_are_text():
    use = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "q"}}
    found = {"type": "search_result", "title": "T", "source": "S"}
    found["content"] = [{"type": "text", "text": "body"}]
    assert shown("messages", said("assistant", [use]), said("user", [found])) == (
        '<assistant>\n[server_tool_use: {"input": {"query": "q"}, "name": "web_search"}]\n'
        "<user>T\nS\n\nbody"
    )


def test_a_summary_stands_for_what_came_before_it_unless_it_failed():
    def after(content):
        reply = [{"type": "compaction", "content": content}, {"type": "text", "text": "b"}]
        return shown("messages", said("user", "a"), said("assistant", reply))

    assert after("s") == "<user>A summary of the conversation so far:\ns<assistant>b"
    assert after(None) == "<user>a<assistant>b"


def test_a_built_in_tool_that_the_client_runs_is_a_call_and_a_result():
    call = {"type": "local_shell_call", "id": "x", "call_id": "1", "action": "ls", "status": "s"}
    result = {"type": "local_shell_call_output", "id": "1", "output": "a.py"}
    text = '[local_shell_call_output: {"output": "a.py"}]'
    assert shown("responses", call, result) == f"<assistant>local_shell(action=ls)<tool>{text}"
    assert shown("responses", result) == f"<user>{text}"


def test_a_legacy_function_call_is_a_tool_call():
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": 1}'}}
    result = {"role": "function", "name": "f", "content": "2"}
    assert shown("chat", call, result) == "<assistant>f(x=1)<tool>2"
    chat = READERS["chat"]([said("user", "a"), call, result])
    shows_any_role = ChatTemplate(tokenizer("{{ tools }}{{ messages }}"))
    assert shows_any_role.adapt(chat) == chat


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"x": "cut', 'input={"x": "cut'),
        ("[1]", "input=[1]"),
        (json.dumps('{"x": 1}'), "x=1"),
        ('{"x": "\\ud83d"}', "x=?"),
        ("", ""),
    ],
)
def test_a_calls_arguments_may_be_any_text(arguments, expected):
    function = {"name": "f", "arguments": arguments}
    item = {"type": "function_call", "call_id": "1", **function}
    message = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    assert shown("responses", item) == shown("chat", message) == f"<assistant>f({expected})"


def test_a_template_that_takes_arguments_only_as_text_gets_text():
    each = "{% for m in messages %}{{ m.content }}"
    calls = "{% for call in m.tool_calls %}{{ '=' + call.function.arguments }}{% endfor %}"
    template = ChatTemplate(tokenizer(each + calls + "{% endfor %}"))
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"x":1}'}
    chat = template.adapt(READERS["responses"]([call]))
    assert template.render(chat, {}) == '={"x": 1}'
    assert template.adapt(chat) == chat


def test_a_tools_description_that_was_cut_inside_an_emoji_is_still_read():
    tool, schema = {"name": "f", "description": "a\ud83d"}, {"title": "b\ud83d"}
    function = {"type": "function", "parameters": schema, **tool}
    for chat in (
        Chat.of({"messages": [], "tools": [{"type": "function", "function": function}]}),
        anthropic.read_chat({"messages": [], "tools": [tool | {"input_schema": schema}]}),
        responses.read_chat({"input": "Hi", "tools": [function]}),
    ):
        read = chat.tools[0]["function"]
        assert (read["description"], read["parameters"]) == ("a?", {"title": "b?"})


def test_thinking_that_was_cut_or_altered_is_still_read():
    item = {
        "type": "reasoning",
        "summary": [{"text": "a\ud83d"}],
        "encrypted_content": "mlx-cache:A",
    }
    assert shown("responses", item) == "<assistant>a?"
    assert shown("chat", {"role": "assistant", "reasoning": "a\ud83d"}) == "<assistant>a?"


@pytest.mark.parametrize(
    ("protocol", "entry", "error"),
    [
        ("messages", said("user", [{"type": "text"}]), "messages.1.content.0.text is missing"),
        ("messages", said("robot", ""), "messages.1.role must be 'user', "),
        ("chat", said("user", [{"type": "text", "text": 5}]), "messages.1.content.0.text must be"),
        ("chat", 5, "messages.1: expected an object"),
        ("responses", {"type": "function_call", "name": "f"}, "input.1.call_id is missing"),
        ("responses", {"id": "msg_1"}, "input.1: this item_reference .* store: false"),
        ("responses", {"type": "compaction_trigger"}, "input.1: compaction_trigger is not"),
    ],
)
def test_an_error_names_the_field(protocol, entry, error):
    with pytest.raises(InputError, match=f"^{error}") as raised:
        READERS[protocol]([said("user", "a"), entry])
    assert error.startswith(raised.value.path)


@pytest.mark.parametrize("reader", [anthropic, responses])
def test_a_declared_hosted_tool_is_refused_in_the_words_on_which_agents_drop_it(reader):
    with pytest.raises(InputError, match=r"^tools\.0: Input tag 'web_search_1' found using 'type'"):
        reader.read_chat({"messages": [], "input": [], "tools": [{"type": "web_search_1"}]})
