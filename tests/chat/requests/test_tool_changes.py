"""Tools come and go, and each turn's prompt still begins with the previous turn's."""

import itertools

from mlx_cache.chat.requests import anthropic, responses
from mlx_cache.chat.templates.tool_order import ToolOrders
from tests.chat.requests.support import TEMPLATE, said


def tool(name, **more):
    return {"name": name, "description": f"does {name}", "input_schema": {}, **more}


def function(name):
    return {"type": "function", "name": name, "description": f"does {name}"}


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def definition(declared):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": declared}}


def served(chat):
    """The prompt and the names that may be called, after all that the server does to a chat."""
    chat = TEMPLATE.adapt(ToolOrders().stable(chat.without_images(), None, remember=True))
    return TEMPLATE.render(chat, {}), "".join(t["function"]["name"] for t in chat.callable_tools)


def turns(read, entries):
    """What each entry adds to the prompt, and the names that may be called after it."""
    history = [said("user", "Hi")]
    found = [served(read(history))]
    for entry in entries:
        history = [*history, said("assistant", "ok"), entry]
        found.append(served(read(history)))
    assert all(later.startswith(earlier) for (earlier, _), (later, _) in itertools.pairwise(found))
    added = [new.removeprefix(old) for (old, _), (new, _) in itertools.pairwise(found)]
    return [found[0][0], *added], [names for _, names in found]


def test_messages_add_and_remove_tools():
    tools = [tool("a"), tool("b", defer_loading=True)]
    blocks = [change("addition", "b"), change("removal", "a"), definition(tool("c"))]
    blocks += [change("addition", "a"), definition({"type": "web_search_1", "name": "w"})]
    texts, names = turns(
        lambda history: anthropic.read_chat({"tools": tools, "messages": history}),
        [said("system", [block]) for block in blocks],
    )
    assert names == ["a", "ab", "b", "bc", "bca", "bca"]
    assert texts[0] == "a;<user>Hi"
    assert ["does" in text for text in texts] == [False, True, False, True, False, False]
    assert "a is no longer available" in texts[2]
    assert "a is now available" in texts[4]


def test_a_tool_search_loads_a_deferred_tool_where_it_finds_it():
    references = [{"type": "tool_reference", "tool_name": name} for name in "ab"]
    result = said("user", [{"type": "tool_result", "tool_use_id": "1", "content": references}])
    tools = [tool("a"), tool("b", defer_loading=True), tool("c", defer_loading=True)]
    text, names = served(anthropic.read_chat({"tools": tools, "messages": [result]}))
    assert text.startswith('a;<tool>a\n\nThe tool b is now available: {"description": "does b"')
    assert names == "ab"


def test_a_summary_carries_the_changes_of_what_it_replaces():
    summary = {"type": "compaction", "content": "s", "tool_changes": [definition(tool("c"))]}
    history = [said("system", [definition(tool("b"))]), said("assistant", [summary])]
    text, names = served(anthropic.read_chat({"tools": [tool("a")], "messages": history}))
    assert (names, "does c" in text, "does b" in text) == ("ac", True, False)


def test_responses_add_remove_and_replace_tools():
    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    group = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}
    items = [
        {"type": "additional_tools", "tools": [function("b"), {"type": "web_search"}]},
        update(add=[{"definition": group}], remove=[{"type": "function", "name": "a"}]),
        update(remove=[{"type": "namespace", "name": "n"}]),
        update(replace=[{"reference": {"type": "function", "name": "a"}}]),
        {"type": "tool_search_output", "tools": [function("d")]},
    ]
    request = {"tools": [function("a")]}
    texts, names = turns(lambda history: responses.read_chat(request | {"input": history}), items)
    assert names == ["a", "ab", "bn__c", "b", "a", "ad"]
    assert "does b" in texts[1]
    known = responses.read_tools(request | {"input": items})
    assert [each.full_name for each in known] == ["a", "b", "n__c", "d"]


def test_the_last_configuration_update_of_each_setting_holds():
    settings = [{"reasoning": {"effort": "low"}}, {"reasoning": {"effort": "none"}}, {"text": None}]
    items = [{"type": "configuration_update", **each} for each in settings]
    request = {"input": items, "text": {"verbosity": "low"}}
    assert responses.with_updates(request) == request | settings[1]
