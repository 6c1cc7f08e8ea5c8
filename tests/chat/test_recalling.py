"""The cache survives the night, and a client that rewrites calls."""

import json
import tracemalloc
from datetime import datetime

import mlx_lm
import pytest

from mlx_cache import CacheEngine
from mlx_cache.chat.dated_pins import NotedPin, noted_pins
from mlx_cache.chat.prompts import read_chat
from mlx_cache.chat.recalling import note_reply, note_request, recalled
from mlx_cache.chat.requests.chat import function_tool, tool_call
from mlx_cache.chat.templates import dates
from mlx_cache.chat.templates.written_calls import with_calls_as_written
from mlx_cache.cli import main
from mlx_cache.engine.jobs import StoppingError
from mlx_cache.server import pin_keeper
from mlx_cache.store import PrefixStore
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.notes import Notes
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.tokens import as_tokens
from tests.chat.replies.support import real_template
from tests.chat.requests.support import TEMPLATE as PLAIN
from tests.chat.requests.support import said
from tests.chat.templates.real import NAMES, template_of
from tests.server.support import TEMPLATE, running, save_scripted, system, until, user

DATED = "Day {{ strftime_now('%d %b %Y') }}.{{ '\\n' }}" + TEMPLATE
FLAG = {"type": "boolean", "default": False}
EDIT = function_tool("edit", "Edit.", {"properties": {"all": FLAG, "each": {"items": {}}}})


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        monkeypatch.setattr(dates, "now", lambda: datetime(2031, 3, day, 9))

    set_day(1)
    return set_day


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = save_scripted("qwen3_next", tmp_path_factory.mktemp("models") / "dated")
    (folder / "chat_template.jinja").write_text(DATED)
    return folder


def test_every_template_that_prints_a_date_can_be_given_another():
    names = [name for name in NAMES if "strftime_now" in real_template(name)]
    assert len(names) >= 9
    then, later = datetime(2031, 2, 28), datetime(2031, 3, 1)
    for name in names:
        template, changed = template_of(name), 0
        for messages in ([user("Hi")], [system(), user("Hi")]):
            chat = template.adapt(read_chat(messages, [EDIT]).chat)
            old, new = (
                as_tokens(template.prompt(chat, template.traits.date_variables(moment)))
                for moment in (then, later)
            )
            moved = NotedPin(None, old, then, None).as_of(later, template.tokenizer)
            assert moved.tolist() == new.tolist(), name
            changed += old.tolist() != new.tolist()
        assert changed, name


def test_a_conversation_keeps_its_date_and_a_new_one_gets_todays(set_day):
    notes, template = Notes(), template_of("gptoss")

    def day_of(*texts, reply="Yes.", **fields):
        messages = [said(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]
        turn = recalled(read_chat({"messages": messages, **fields}), template, notes)
        note_request(turn, notes)
        note_reply(turn, said("assistant", reply), notes)
        return int(template.render(turn.chat, turn.template_settings).split("2031-03-")[1][:2])

    examples = "Example", "Answer", "What day is it?"
    assert [day_of("Hi", reply="One"), day_of(*examples), day_of("No", cache_store=False)] == [
        1
    ] * 3
    set_day(2)
    assert [day_of("Hi", reply="Two"), day_of(*examples), day_of("No", "Yes.", "So")] == [2] * 3
    set_day(3)
    assert [day_of("Hi", " One\n", "So"), day_of("Hi", "Two", "So")] == [1, 2]
    assert day_of("Hi", "One", "So", "Edited", "And") == 1
    assert day_of("Hi", "One", "So", cache_salt="s") == 3


def test_a_reply_that_the_client_begins_is_new_and_one_that_was_cut_is_not(set_day):
    notes, template = Notes(), template_of("gptoss")

    def day_of(begun, reply):
        messages = [user("What day is it?"), said("assistant", begun) | {"prefix": True}]
        turn = recalled(read_chat(messages), template, notes)
        note_request(turn, notes)
        note_reply(turn, said("assistant", reply), notes)
        return turn.date.day

    assert [day_of("It is", " the"), day_of("Say", "")] == [1, 1]
    set_day(2)
    assert [day_of("It is", " now"), day_of("Say", ""), day_of("It is the", " first")] == [2, 2, 1]


@pytest.mark.parametrize(
    ("written", "returned", "is_restored"),
    [
        ({"z": 1, "a": 2}, {"all": False, "a": 2, "z": 1}, True),
        ({"z": 1, "all": False}, {"z": 1}, True),
        ({"each": [{"2": 1.0, "1": None}]}, {"each": [{"1": None, "2": 1}]}, True),
        ({"z": 1, "a": 2}, {"a": 2, "z": 1, "all": True}, False),
        ({"z": 1, "a": 2}, {"a": 2, "z": 1, "all": 0}, False),
        ({"z": 1, "a": 2}, {"a": 3, "z": 1}, False),
        ({"z": 1, "a": 2}, {"a": 2, "z": 1, "other": None}, False),
    ],
)
def test_only_a_call_with_the_same_meaning_is_restored(written, returned, is_restored):
    def reply(arguments):
        return {"role": "assistant", "tool_calls": [tool_call("1", "edit", json.dumps(arguments))]}

    def shown(**fields):
        turn = read_chat({"messages": [user("Hi"), reply(returned)], "tools": [EDIT], **fields})
        (call,) = recalled(turn, PLAIN, notes).chat.messages[1]["tool_calls"]
        return json.dumps(call["function"]["arguments"])

    note_reply(read_chat([user("Hi")], [EDIT]), reply(written), notes := Notes())
    assert shown() == json.dumps(written if is_restored else returned)
    assert shown(cache_salt="another") == json.dumps(returned)


def test_a_call_keeps_its_arguments_when_its_tools_defaults_change():
    def tool(name):
        return function_tool("edit", "Edit.", {"properties": {name: FLAG}})

    reply = {"role": "assistant", "tool_calls": [tool_call("1", "edit", '{"m": 1}')]}
    note_reply(read_chat([user("Hi")], [tool("a")]), reply, notes := Notes())
    chat = recalled(read_chat([user("Hi"), reply], [tool("z")]), PLAIN, notes).chat
    assert chat.messages[1]["tool_calls"][0]["function"]["arguments"] == {"m": 1}


def test_many_defaults_for_many_items_take_no_memory_by_their_product():
    item = {"properties": {str(at): FLAG for at in range(300)}}
    tool = function_tool("edit", "Edit.", {"properties": {"each": {"items": item}}})
    call = tool_call("1", "edit", json.dumps({"each": [{}] * 300}))
    chat = read_chat([user("Hi"), {"role": "assistant", "tool_calls": [call]}], [tool]).chat
    tracemalloc.start()
    with_calls_as_written(chat, None, Notes())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300_000


def test_the_disk_keeps_few_notes_and_a_clear_leaves_none(tmp_path):
    def opened():
        return PrefixStore(MLXBackend(), 0, [DiskTier(tmp_path, 60_000)])

    store, keys = opened(), [bytes([at]) for at in range(30)]
    for key in keys:
        store.notes.write(key, [1], is_lasting=key == keys[0])
    store.close()
    store = opened()
    assert sorted(store.notes.read(keys)) == [keys[0], *keys[-16:]]
    store.notes.write(keys[1], 1)
    store.clear()
    assert store.notes.read(keys) == {}
    store.close()


def pinned_texts(server):
    return sorted(server.call("GET", "/cache/pins")["texts"].values())


def test_chats_and_pins_hit_after_a_night_and_a_restart(scripted, set_day, tmp_path, monkeypatch):
    monkeypatch.setattr(pin_keeper, "LOOK_INTERVAL_S", 0.02)
    (file := tmp_path / "system.txt").write_text("First.")
    flags = scripted, "--system-prompt-file", file
    schema = {"type": "object", "properties": {"all": FLAG}}
    asked = {"model": "m", "max_tokens": 20, "tools": [{"name": "weather", "input_schema": schema}]}
    pinned, salted = {"messages": [system("Own.")]}, {"messages": [system()], "cache_salt": "s"}
    with running(*flags, cache_dir=tmp_path / "cache") as server:
        for body in (pinned, salted):
            server.call("POST", "/cache/warm", body | {"pin": True})
        first = server.anthropic.messages.create(messages=[user("Hi")], **asked)
    *_, call = blocks = [block.model_dump(exclude_none=True) for block in first.content]
    call["input"] = {"all": False, **dict(reversed(call["input"].items()))}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Sun"}
    messages = [user("Hi"), said("assistant", blocks), user([result])]

    set_day(2)
    file.write_text("Second.")
    with running(*flags, cache_dir=tmp_path / "cache") as server:
        usage = server.anthropic.messages.create(messages=messages, **asked).usage
        assert usage.cache_read_input_tokens >= sum(
            [first.usage.input_tokens, first.usage.output_tokens, -1]
        )
        renew, switches = pin_keeper.PinKeeper._renew, [StoppingError()]

        def interrupted(keeper, pin, salt, moment, tokenizer):
            if moment.day == 3 and switches:  # a switch of the model ends its jobs so
                raise switches.pop()
            renew(keeper, pin, salt, moment, tokenizer)

        monkeypatch.setattr(pin_keeper.PinKeeper, "_renew", interrupted)
        for day in (2, 3):
            set_day(day)
            expected = [f"Day 0{day} Mar 2031.\n<|start|>system\n{t}." for t in ("Own", "Second")]
            until(lambda e=expected: [t.split("<|end|>")[0] for t in pinned_texts(server)] == e)
        assert server.chat([system("Second."), user("Hi")], max_tokens=1)["cached_tokens"] > 30
        old_ids = {pin["id"] for pin in server.call("GET", "/cache/stats")["pins"]}
        server.chat([user("Hi")], max_tokens=1, cache_salt="s")
        until(lambda: len(old_ids - {p.id for p in server.scheduler.manager.store.pins()}) == 1)
        assert server.chat([system(), user("Hi")], cache_salt="s")["cached_tokens"] > 90
        assert len(server.scheduler.manager.store.pins()) == 3
        monkeypatch.setattr(pin_keeper.PinKeeper, "_follow_date", lambda *_: None)
        set_day(4)
        for body in (pinned, salted):
            assert server.call("POST", "/cache/unpin", body) == {"unpinned": True}
        assert len(server.scheduler.manager.store.pins()) == 1


def test_a_pin_under_another_salt_leaves_the_start_up_pin_its_file(scripted, tmp_path):
    (file := tmp_path / "system.txt").write_text("First.")
    with running(scripted, "--system-prompt-file", file) as server:
        body = {"messages": [system("First.")], "cache_salt": "s", "pin": True}
        server.call("POST", "/cache/warm", body)
        pins = noted_pins(server.scheduler.manager.store)
        assert sorted(pin.origin is None for pin in pins) == [False, True]


def test_the_library_and_the_commands_know_an_earlier_day(scripted, set_day, tmp_path, capsys):
    chat = [system(), user("Hi")]
    with CacheEngine(*mlx_lm.load(str(scripted)), cache_dir=tmp_path) as engine:
        engine.prefill([system()], pin=True)
        reply = engine.chat(chat, thinking=False)
        set_day(2)
        engine.prefill([system()], pin=True)
        store = engine._manager.store
        assert len(store.pins()) == 1
        assert not engine.unpin([system("Never pinned.")])
        assert len(store.notes._lasting) == 1
        chat += [reply.message, user("So")]
        later = engine.explain(chat).reuse
        assert later.matched_tokens >= reply.reuse.prompt_tokens - 1
    set_day(3)
    flags = ["--model", str(scripted), "--cache-dir", str(tmp_path)]
    (file := tmp_path / "chat.json").write_text(json.dumps(chat))
    assert main(["explain", *flags, "--messages", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["matched_tokens"] == later.matched_tokens
    assert main(["unpin", *flags, "--system-prompt", system()["content"]]) == 0
    assert main(["unpin", *flags, "--system-prompt", system()["content"]]) == 2
