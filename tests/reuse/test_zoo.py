"""Every promise of reuse, on every cache layout, against stock mlx-lm's logprobs."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_cache import CacheEngine
from mlx_cache.bench.tiny import CHATML
from tests import zoo
from tests.support import LAYOUTS, ZOO, ask, build, prefilled, tokenizer, tokens

STEP = 32
EXACT = [name for name, entry in ZOO.items() if not entry.get("split_dependent")]
SPLIT_DEPENDENT = [name for name in ZOO if name not in EXACT]


class Asker:
    """Asks one engine, or a new one on the same folder each time."""

    def __init__(self, model, folder, reopen, tokenizer=None):
        self.model, self.reopen = model, reopen
        self.open = lambda: CacheEngine(
            model, tokenizer, cache_dir=folder if reopen else None, block_size=16
        )
        self.engine = self.open()
        self.rows_only = self.engine.config.supports_full_block_slicing()

    def __call__(self, prompt, **options):
        if self.reopen:
            self.engine.close()
            self.engine = self.open()
        options = {"prefill_step_size": STEP, "max_tokens": 3} | options
        reply, reuse = ask(self.engine, self.model, prompt, **options)
        assert reuse.tier == (
            ("disk" if self.reopen else "memory") if reuse.cached_tokens else None
        )
        return reply, reuse

    def expect(self, prompt, matched, at_least, **options):
        _, reuse = self(prompt, **options)
        exact = min(matched, len(prompt) - 1)
        assert reuse.matched_tokens == matched
        assert (exact if self.rows_only else at_least) <= reuse.cached_tokens <= exact


def other(token):
    return 3 + (token - 2) % 250


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.slow
def test_every_architecture_resumes_exactly_at_a_next_turn_and_a_branch(name):
    asker, prompt = Asker(build(name), None, reopen=False), tokens(40)
    reply, _ = asker(prompt, max_tokens=2)
    asker.expect([*prompt, *reply, 5], 42, at_least=41, max_tokens=1)
    asker.expect([*prompt[:35], other(prompt[35]), 5], 35, at_least=40 - 16, max_tokens=1)


@pytest.mark.parametrize("reopen", [zoo.full(False), True], ids=["memory", "disk"])
@pytest.mark.parametrize("name", zoo.per_layout(EXACT))
@pytest.mark.slow
def test_every_scenario_is_reused_and_exact(name, reopen, tmp_path):
    asker = Asker(build(name), tmp_path, reopen)
    prompt = tokens(75)
    reply, reuse = asker(prompt)
    assert (reuse.cached_tokens, reuse.reason) == (0, "nothing stored begins like this prompt")

    asker.expect(prompt, 75, at_least=74)
    asker.expect(prompt + reply + tokens(7, 1), 78, at_least=77)
    asker.expect([*prompt[:70], other(prompt[70]), *tokens(9, 2)], 70, at_least=75 - 16)
    asker.expect([*prompt[:50], other(prompt[50]), *prompt[51:60]], 50, at_least=50 - STEP)
    # A shared system prompt of 21 raw tokens: the second question marks the place for the third.
    asker.expect([*prompt[:21], other(prompt[21]), 7, 8], 21, at_least=0)
    asker.expect([*prompt[:21], other(other(prompt[21])), 9], 21, at_least=21)

    def interrupt(done, total):
        if done >= STEP:
            raise KeyboardInterrupt

    fresh = [other(prompt[0]), *tokens(44, 3)]
    with pytest.raises(KeyboardInterrupt):
        next(
            asker.engine.generate_step(
                fresh, prefill_step_size=STEP, prompt_progress_callback=interrupt
            )
        )
    asker.expect(fresh, STEP, at_least=STEP)

    asker.engine.commit(prompt[:40], prefilled(asker.model, prompt[:40]))
    asker.expect([*prompt[:40], other(prompt[40]), 5], 40, at_least=40)
    assert asker.engine.check() == []


@pytest.mark.parametrize("reopen", [zoo.full(False), True], ids=["memory", "disk"])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("merged", [False, True], ids=["own-turn", "merged-into-user"])
@pytest.mark.slow
def test_a_system_prompt_is_reused_from_the_second_question(name, reopen, merged, tmp_path):
    gemma_like = (
        "<|start|>user\n{{ messages[0].content }}\n\n{% for m in messages[1:] %}"
        "{% if not loop.first %}<|start|>{{ m.role }}\n{% endif %}"
        "{{ m.content }}<|end|>\n{% endfor %}"
    )
    chat = tokenizer(gemma_like) if merged else tokenizer()
    asker = Asker(build(name), tmp_path, reopen, chat)
    system = {
        "role": "system",
        "content": "One.\n\nTwo.\n\nYou answer in one line, and never guess.",
    }
    questions = [
        "Why is the sky blue?\n\nIt is May.\n\nThe day is clear.",
        "How far away is the moon?",
    ]
    first, second = (
        chat.apply_chat_template([system, {"role": "user", "content": q}]) for q in questions
    )
    asker(first, prefill_step_size=2048)
    _, reuse = asker(second, prefill_step_size=2048)
    assert system["content"] in chat.decode(second[: reuse.cached_tokens])


@pytest.mark.parametrize("reopen", [zoo.full(False), True], ids=["memory", "disk"])
@pytest.mark.parametrize("name", zoo.per_layout(SPLIT_DEPENDENT))
@pytest.mark.parametrize("step", [STEP, zoo.full(2048)])
@pytest.mark.slow
def test_a_model_that_minds_the_split_gets_mlx_lms_answer(name, reopen, step, tmp_path):
    asker = Asker(build(name), tmp_path, reopen)
    prompt = tokens(150)
    reply, _ = asker(prompt, prefill_step_size=step)
    assert asker(prompt, prefill_step_size=step)[1].cached_tokens == 149
    for later in (prompt + reply + [5, 6], [*prompt[:140], 3, 4, 5], prompt[:145]):
        _, reuse = asker(later, prefill_step_size=step)
        assert "depends on where the prefill is split" in reuse.reason
    asker(prompt[:100], prefill_step_size=step)
    asker(prompt, prefill_step_size=step + 7)


def test_dynamic_rope_is_reused_up_to_its_trained_length():
    model = build("llama+dynamic_ntk")
    engine, prompt = CacheEngine(model), tokens(200)
    ask(engine, model, prompt[:90])
    assert ask(engine, model, prompt[:129], max_tokens=9)[1].cached_tokens == 90
    assert ask(engine, model, prompt, prefill_step_size=64)[1].cached_tokens == 128
    assert ask(engine, model, prompt)[1].cached_tokens == 0  # one step, all of it rescaled


@pytest.mark.parametrize("weights", ["bfloat16", "float16", "4-bit"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5", "falcon_h1"])
@pytest.mark.slow
def test_narrow_weights_resume_bit_for_bit(name, weights, tmp_path):
    model = build(name)
    if weights == "4-bit":
        nn.quantize(
            model,
            32,
            4,
            class_predicate=lambda _, m: type(m) is nn.Linear and m.weight.shape[1] % 32 == 0,
        )
    else:
        model.set_dtype(getattr(mx, weights))
    # The last 16 tokens are one step, so the engine cuts just where mlx-lm does.
    prompt, options = tokens(48), {"prefill_step_size": 16, "tolerance": 0}
    with CacheEngine(model, cache_dir=tmp_path) as engine:
        ask(engine, model, prompt, **options)
        assert ask(engine, model, prompt, **options)[1].cached_tokens == 47
    reuse = ask(CacheEngine(model, cache_dir=tmp_path), model, prompt, **options)[1]
    assert (reuse.cached_tokens, reuse.tier) == (47, "disk")


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.slow
def test_a_rewrite_or_an_edit_inside_a_long_reply(name, tmp_path):
    asker = Asker(build(name), tmp_path, reopen=True)
    reply, _ = asker(tokens(20), max_tokens=75)
    chat = tokens(20) + reply + tokens(3, 1)
    asker(chat)
    asker.expect([*chat[:-8], other(chat[-8]), 5], 90, at_least=98 - 16)
    asker.expect([*chat[:70], other(chat[70]), 5], 70, at_least=70 - STEP)


@pytest.mark.parametrize("preamble", ["", "<|start|>rules\\nNone.<|end|>"])
def test_a_system_prompt_is_found_after_a_preamble_and_before_a_history(preamble, tmp_path):
    chat = tokenizer(preamble + CHATML)
    asker = Asker(build("gemma3_text"), tmp_path, False, chat)
    system = {"role": "system", "content": "You answer in one line, and you never guess."}
    history = [
        {"role": role, "content": "Some earlier words."} for role in ("user", "assistant") * 3
    ]
    asker(chat.apply_chat_template([system, *history]), prefill_step_size=2048)
    second = chat.apply_chat_template([system, {"role": "user", "content": "Why?"}])
    _, reuse = asker(second, prefill_step_size=2048)
    assert system["content"] in chat.decode(second[: reuse.cached_tokens])
