"""Going on with a reply: under every real template, through the SDKs, and in the library."""

import mlx_lm
import pytest

from mlx_cache import CacheEngine
from mlx_cache.chat.continuing import outline
from mlx_cache.chat.errors import FieldError
from mlx_cache.chat.prompts import chat_tokens, read_chat
from mlx_cache.chat.replies.events import as_message
from mlx_cache.chat.replies.parsing.parser import ReplyParser
from mlx_cache.chat.requests.chat import tool_call
from mlx_cache.chat.requests.reading import read_turn
from mlx_cache.engine.jobs import Token
from mlx_cache.errors import InputError
from mlx_cache.tokens import as_tokens
from tests.chat.replies.grammars.support import model_of
from tests.chat.requests.support import said
from tests.chat.templates.real import NAMES
from tests.server.support import ANSWER, THOUGHT, running, save_scripted, user
from tests.support import build, save_model

QUESTION = user("Go.")
ONE_OF_EACH = ["qwen3", "qwen3_6", "gptoss", "gemma4", "cohere2", "llama3_2", "glm4moe", "laguna"]


@pytest.mark.parametrize("names", [ONE_OF_EACH, pytest.param(NAMES, marks=pytest.mark.full)])
def test_a_begun_reply_stands_as_the_template_shows_it_and_the_parser_goes_on(names):
    num_compared = 0
    for name in names:
        model = model_of(name)
        tokenizer, template, markers = model.tokenizer, model.template, model.dialect.thinking
        before = chat_tokens(read_chat({"messages": [QUESTION], "thinking": True}), tokenizer)
        for thinking, text in [("", "So\n"), ("Hm", "So\n"), ("Hm", "")][: 3 if markers else 1]:
            begun = said("assistant", text) | {"reasoning": thinking, "prefix": True}
            turn = read_chat({"messages": [QUESTION, begun], "thinking": True})
            tokens = chat_tokens(turn, tokenizer)
            shown = tokenizer.decode(tokens)
            assert (tokens[: len(before)], shown.endswith(text or thinking)) == (before, True), name

            whole = read_chat({"messages": [QUESTION, begun | {"prefix": False}], "thinking": True})
            own = template.probe(template.adapt(whole.chat), template.settings(whole))
            has_all = thinking in own and (thinking or not markers or markers.end not in own)
            if text and has_all and own.startswith(tokenizer.decode(before)):
                assert own.startswith(shown.rstrip()), name
                num_compared += 1

            is_open = bool(markers) and tokenizer.decode(before).rstrip().endswith(markers.start)
            how = {"begins_thinking": is_open, "is_clipped": False}
            how["begun"] = outline(turn.begun, as_tokens(before), tokenizer)
            parser = ReplyParser(tokenizer, turn, **how)
            pieces = [*map(Token, model.tokens(" on")), Token(0, "stop")]
            message = as_message([event for each in pieces for event in parser.feed(each)])
            expected = ("", " on") if text else (" on", "")
            assert (message["reasoning"], message["content"]) == expected, name
    assert num_compared > len(names) / 2


@pytest.mark.parametrize(
    ("last", "fields", "path"),
    [
        (QUESTION, {"continue_final_message": True}, "continue_final_message"),
        (said("assistant", "So"), {"add_generation_prompt": False}, "add_generation_prompt"),
        ({"role": "assistant", "prefix": True, "tool_calls": [tool_call("1", "f", "")]}, {}, "m"),
    ],
)
def test_what_cannot_be_continued_is_refused(last, fields, path):
    with pytest.raises(FieldError, match=f"^{path}"):
        read_turn({"messages": [QUESTION, last], **fields}, "chat")


def test_a_chat_that_ends_in_a_call_can_be_counted_though_not_continued():
    call = said("assistant", [{"type": "tool_use", "id": "1", "name": "f", "input": {}}])
    body = {"messages": [QUESTION, call], "max_tokens": 1}
    assert len(read_turn(body, "messages", wants_reply=False).chat.messages) == 2
    with pytest.raises(FieldError, match="cannot be continued"):
        read_turn(body, "messages")


def test_a_cut_reply_is_resumed_from_the_cache_on_both_routes(tmp_path):
    with running(save_scripted("qwen3_next", tmp_path)) as server:
        create, asked = server.openai.chat.completions.create, {"thinking": False}
        for salt, mark, fields in (
            ("a", {"prefix": True}, {}),
            ("b", {}, {"continue_final_message": True, "add_generation_prompt": False}),
        ):
            body = asked | {"cache_salt": salt}
            cut = create(model="m", messages=[QUESTION], max_tokens=2, extra_body=body)
            begun = said("assistant", cut.choices[0].message.content) | mark
            rest = create(model="m", messages=[QUESTION, begun], extra_body=body | fields)
            assert begun["content"] + rest.choices[0].message.content == ANSWER
            assert rest.usage.prompt_tokens == cut.usage.total_tokens
            assert rest.usage.prompt_tokens_details.cached_tokens == cut.usage.total_tokens - 1

        client = server.anthropic.messages
        cut = client.create(model="m", messages=[QUESTION], max_tokens=2)
        assert [block.thinking for block in cut.content] == [THOUGHT]
        messages = [QUESTION, said("assistant", cut.content)]
        with client.stream(model="m", messages=messages, max_tokens=1) as stream:
            rest = stream.get_final_message()
        total = cut.usage.input_tokens + cut.usage.cache_read_input_tokens + 2
        assert (rest.usage.cache_read_input_tokens, rest.usage.input_tokens) == (total - 1, 1)
        assert client.count_tokens(model="m", messages=messages).input_tokens == total


def test_the_library_resumes_with_the_tokens_of_an_uncut_reply(tmp_path):
    printable = {str(token): 30 for token in range(100, 120)}
    with CacheEngine(*mlx_lm.load(str(save_model("mamba2", tmp_path)))) as engine:
        fields = {"logit_bias": printable}
        whole = engine.chat([QUESTION], max_tokens=24, salt="cold", **fields)
        cut = engine.chat([QUESTION], max_tokens=12, **fields)
        messages = [QUESTION, cut.message]
        rest = engine.chat(messages, max_tokens=12, continue_final_message=True, **fields)
        assert (cut.text + rest.text, len(rest.text)) == (whole.text, 12)
        assert rest.reuse.cached_tokens == cut.reuse.prompt_tokens + 11


@pytest.mark.parametrize("name", ["smollm2", "mistral"])  # which puts a space before an answer
def test_a_format_holds_for_the_whole_of_a_continued_reply(name):
    with CacheEngine(build("llama", vocab_size=272), model_of(name).tokenizer) as engine:

        def rest_of(text):
            messages = [QUESTION, said("assistant", text) | {"prefix": True}]
            return engine.chat(messages, guided_choice=["red wine", "blue sky"]).text

        assert rest_of("blue") == " sky"
        with pytest.raises(InputError, match="does not fit its format"):
            rest_of("green")
        messages = [QUESTION, said("assistant", '{"a": ') | {"prefix": True}]
        assert engine.chat(messages, guided_json={"const": {"a": 1}}).parsed == {"a": 1}
