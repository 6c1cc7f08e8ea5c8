"""A model that would think for ever is stopped at its budget, and then answers."""

import mlx.core as mx
import pytest

from mlx_cache.chat.replies.thinking_budget import ThinkingBudget
from mlx_cache.engine.sampling import Sampler, Sampling
from tests.chat.replies.grammars.support import kimi_k3, model_of, tool, turn_of
from tests.chat.replies.support import parse, tokenizer_of, xml

THINKERS = ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "gemma4_v10", "mistral_medium_3_5"]
THINKERS += ["olmo3_think", "deepseekv4_1_flash", "gptoss", "muse_spark", "inkling"]
STRICT = tool("f", {"type": "object", "properties": {}}, strict=True)


def written(name, turn, budget, *scripts):
    """Return the text of a model that follows each script until it is overruled. It goes on to the
    next once its thinking has been closed."""
    model = model_of(name)
    limit = ThinkingBudget(model.tokenizer, budget, begins_thinking=model.begins_thinking(turn))
    sampler, reply = Sampler(Sampling(grammar=model.grammar(turn), limit=limit), []), []

    def allowed():
        logits = mx.zeros((1, len(model.tokenizer)))
        logits = sampler.masked(reply, logits) if sampler.is_constrained else logits
        return [token for token, logit in enumerate(logits[0].tolist()) if logit == 0]

    for script in scripts:
        for token in model.tokens(script):
            if token not in allowed():
                break
            reply.append(token)
        while model.dialect.thinking.end not in model.tokenizer.decode(reply):
            (forced,) = allowed()
            reply.append(forced)
    return model.tokenizer.decode(reply)


def opening(name):
    model = model_of(name)
    return "" if model.begins_thinking(turn_of()) else model.dialect.thinking.start


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("fields", [{}, {"schema": {"type": "object"}}])
def test_the_thinking_is_closed_between_characters_and_the_answer_follows(name, fields):
    model, turn = model_of(name), turn_of(STRICT, **fields) if fields else turn_of()
    answer = (model.dialect.channels.answer if model.dialect.channels else "") + '{"a": 1}'
    budget = len(model.tokens(opening(name))) + 7  # which ends inside the third character
    text = written(name, turn, budget, opening(name) + "晴" * 9, answer)
    found = model.read(turn, text)
    assert (found.thinking, found.text, found.calls) == ("晴晴晴", '{"a": 1}', [])


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_within_the_budget_and_a_later_marker_are_left_alone(name):
    markers = model_of(name).dialect.thinking
    text = f"{opening(name)}Hm.{markers.end}"
    budget = len(model_of(name).tokens(text))
    text += f"{getattr(model_of(name).dialect.channels, 'answer', '')}So:\n{markers.start}abcdefgh"
    assert written(name, turn_of(), budget, text) == text


def test_a_marker_that_the_model_has_begun_is_finished_and_not_repeated():
    thought = "<|channel|>analysis<|message|>Hm.<|end|>"
    budget = len(model_of("gptoss").tokens(thought))
    assert written("gptoss", turn_of(), budget, thought) == f"{thought}<|start|>assistant"
    assert written("qwen3", turn_of(), 3, "<think>a\nb") == "<think>a\n</think>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>\n</think>"),
        ("gptoss", "<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>"),
    ],
)
def test_the_thinking_cannot_be_opened_again(name, text):
    assert written(name, turn_of(), 0, f"{opening(name)}a", f"{opening(name)}b") == text


def test_an_answer_may_begin_with_the_token_that_begins_the_thinking():
    model, closed = kimi_k3(), "<|open|>think<|sep|>a\n<|close|>think<|sep|>"
    limit, width = ThinkingBudget(model.tokenizer, 0, begins_thinking=False), len(model.tokenizer)
    assert limit.allowed(model.tokens(closed), width) is None
    allowed = limit.allowed(model.tokens(f"{closed}<|open|>"), width)
    assert allowed[model.tokens("rt")].tolist() == [True, False]  # "response", but not "think"


def test_a_call_that_the_budget_has_cut_does_not_pass_for_a_whole_one():
    text = xml(text="half of a file\n</think>")
    for budget, num_calls in [(text.index("\n</think>"), 0), (len(text) + 1, 1)]:
        found = parse(tokenizer_of("qwen3_5_think"), text, thinks=True, thinking_budget=budget)
        assert len(found.calls) == num_calls
