"""Choices, patterns and grammars, as the clients of vLLM, llama.cpp and SGLang ask for them."""

import re

import pytest

from mlx_cache.chat.errors import FieldError
from tests.chat.replies.grammars.support import FORMATS, as_answer, model_of, tool, turn_of

SUM_IN_GBNF = 'root ::= number ("+" number)*  # as in "1+2"\nnumber ::= [0-9]+'
SUM_IN_LARK = 'start: NUMBER ("+" NUMBER)*\nNUMBER: /[0-9]+/'
SUMS = ["1", "12+3"], ["", "1+", "a"]
CHOICES = ["a", 'a "b"\n', "\n晴", " <tool_call>", "<other>"]
SCHEMA = {"type": "array", "items": {"type": "integer"}}
ARRAYS = ["[1, 2]", "[]"], ['["a"]', "1"]


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_choice": ["ab", "a"]}, ["a", "ab"], ["", "b", "aba", "\na"]),
        ({"structured_outputs": {"choice": ["a|b"]}}, ["a|b"], ["a"]),
        *(({n: r"^\d+/\w$"}, ["12/é"], ["1/", "1/ab", "٣/a"]) for n in ("guided_regex", "regex")),
        ({"structured_outputs": {"regex": "a\nb|c"}}, ["a\nb", "c"], ["a\nc"]),
        *(({name: SUM_IN_GBNF}, *SUMS) for name in ("grammar", "guided_grammar", "ebnf")),
        ({"structured_outputs": {"grammar": SUM_IN_LARK}}, *SUMS),
        ({"grammar": 'root ::= "stop=@a %json"'}, ["stop=@a %json"], [""]),
        *(({name: SCHEMA, "grammar": ""}, *ARRAYS) for name in ("guided_json", "json_schema")),
        ({"structured_outputs": {"json": '{"type": "array"}', "regex": None}}, ["[]"], ["{}"]),
        ({"structured_outputs": {"json_object": True}}, ['{"a": 1}'], ["[]"]),
        ({"guided_json": SCHEMA, "guided_whitespace_pattern": r"\t"}, ["[1,\t2]"], ["[1, 2]"]),
        (
            {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
            *(["[1,2]"], ["[1, 2]"]),
        ),
    ],
)
def test_only_an_answer_that_fits_is_allowed(fields, good, bad):
    model, turn = model_of("qwen3"), turn_of(**fields)
    assert [text for text in good + bad if model.accepts(turn, text)] == good


@pytest.mark.parametrize("name", [*FORMATS, "laguna"])
def test_a_choice_comes_back_to_the_character(name):
    model, turn = model_of(name), turn_of(guided_choice=CHOICES)
    for choice in CHOICES:
        text = as_answer(name, f"§{choice}§") if name != "laguna" else f"\n</think>\n§{choice}§\n"
        assert model.accepts(turn, text)
        assert model.read(turn, text).text == choice


def test_whatever_is_allowed_around_a_pattern_is_no_part_of_the_answer():
    for name in ("qwen3", "glm4moe", "qwen3_coder"):
        model, turn = model_of(name), turn_of(guided_regex="\n?[a-c]{2}", thinks=False)
        for seed in range(8):
            text = model.tokenizer.decode(model.random_reply(turn, seed)[:-1])
            assert re.fullmatch("\n?[a-c]{2}", model.read(turn, text).text)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_choice": []}, "guided_choice: List should have at least 1"),
        ({"structured_outputs": {"choice": [1]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"jsn": "{}"}}, "structured_outputs.jsn"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"grammar": SUM_IN_GBNF, "grammar_lazy": True}, "grammar_lazy"),
        ({"guided_json": "{"}, "guided_json is not JSON"),
        ({"guided_json": "[]"}, "guided_json must be a schema"),
        ({"guided_regex": "(?=a)"}, "guided_regex cannot be enforced.*look-around"),
        ({"guided_regex": "a" * 200_001}, "guided_regex.*the most is 200,000"),
        ({"grammar": "root ::= a"}, "grammar cannot be enforced.*'a' not found"),
        ({"grammar": 'start: a\na[stop="b"]: /a*/'}, "grammar.*stop is not supported"),
        ({"grammar": 'start: "' + '\\"' * 40_000}, "grammar cannot be enforced"),
        ({"grammar": "start: %json {}"}, "grammar.*%json is not supported"),
        ({"grammar": "start: a\n" + 'a: ("a")\n' * 500}, "grammar.*the most is 1,000"),
        ({"guided_regex": "a", "schema": SCHEMA}, "guided_regex and response_format cannot both"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "cannot both"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_its_name(fields, message):
    with pytest.raises(FieldError, match=message):
        model_of("qwen3").grammar(turn_of(**fields))


def test_a_pattern_goes_with_tools_only_if_none_may_be_called():
    model, offered = model_of("qwen3"), tool("f", {"type": "object"})
    assert model.accepts(turn_of(offered, guided_regex="a", tool_choice="none"), "a")
    with pytest.raises(FieldError, match="guided_regex cannot be obeyed beside tools"):
        model.grammar(turn_of(offered, guided_regex="a"))


@pytest.mark.parametrize("prefix", ["r", "R"])
def test_the_longest_chain_of_rules_that_is_taken_does_not_overflow_the_stack(prefix):
    chain = "".join(f'{prefix}{at}: "a" {prefix}{at + 1}\n' for at in range(998))
    turn = turn_of(grammar=f'start: {prefix}0\n{chain}{prefix}998: "a"')
    assert not model_of("smollm2").accepts(turn, "aa")
