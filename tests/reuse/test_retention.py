"""Which checkpoints and window rows a conversation leaves behind."""

import pytest
import transformers
from hypothesis import given, seed
from hypothesis import strategies as st

from mlx_cache import CacheEngine
from mlx_cache.bench.tiny import CHATML
from mlx_cache.reuse.boundaries import ChatMarkers
from mlx_cache.store.retention import sparser_further_back
from mlx_cache.store.tiers.base import TierError
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.disk.files import Files
from mlx_cache.tokens import as_tokens
from tests import zoo
from tests.conftest import SMOLLM2
from tests.support import ask, entry_files, prefilled, run, shared, tokenizer, tokens

# Like Qwen's: a tool's result is a user message, and thinking before the last real one is dropped.
THINKING = (
    "{% set last = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|start|>{% if m.role == 'tool' %}user\n[{{ m.content }}]"
    "{% else %}{{ m.role }}\n{% if m.thinking and loop.index0 > last.user %}({{ m.thinking }})"
    "{% endif %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n({% endif %}"
)
FILLER = "Answer with care, and never guess. " * 9


def lost(engine, prompt, max_tokens=2, **options):
    """How many tokens that matched were prefilled again."""
    run(engine.generate_step(prompt, max_tokens=max_tokens, **options))
    reuse = engine.last_reuse
    return min(reuse.matched_tokens, len(prompt) - 1) - reuse.cached_tokens


def checkpoints_in(folder):
    return sum(b'"kind":"checkpoint"' in path.read_bytes()[:200] for path in entry_files(folder))


def render(messages, template=CHATML):
    return tokenizer(template).apply_chat_template(messages, add_generation_prompt=True)


@seed(0)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=300))
def test_few_checkpoints_thinned_turn_by_turn_bound_every_edits_loss(turns):
    kept, end = [], 0
    for length in turns:
        end += length
        kept = sparser_further_back([*kept, end], end, 100, {end})
    for below, above in zip([0, *kept], kept, strict=False):
        assert above - below <= max(100, (end - above) // 2)
    assert len(kept) <= 4 + 4 * (end // 100).bit_length()


@pytest.mark.parametrize("name", [zoo.full("qwen3_5"), "lfm2"])
@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "disk"])
@pytest.mark.slow
def test_a_long_chat_holds_few_checkpoints_and_an_edit_loses_a_bounded_share(
    name, on_disk, tmp_path
):
    model, options = shared(name), {"prefill_step_size": 64}
    engine, history = CacheEngine(model, cache_dir=tmp_path if on_disk else None), []
    for turn in range(20):
        history += tokens(40, turn)
        history += run(engine.generate_step(history, max_tokens=4, **options))[0]
        assert engine.last_reuse.cached_tokens == 44 * turn
        engine.flush()
    assert engine.stats()["memory_checkpoints"] <= 14  # of 60 that were made
    if on_disk:
        assert engine.stats()["disk_files"] <= 14 + 4
        engine = CacheEngine(model, cache_dir=tmp_path)
    for edit in range(1, len(history), 13):
        cached = engine.explain([*history[:edit], 1, 1]).reuse.cached_tokens
        assert edit - cached <= max(64, (len(history) - edit) // 2)
    ask(engine, model, [*history[:500], 1, 1])
    assert engine.check() == []


def test_a_conversation_never_drops_what_others_need():
    model = shared("qwen3_5")
    engine, warmed, pinned = CacheEngine(model), tokens(30), tokens(60)
    engine.prefill(warmed)
    engine.prefill(pinned, pin=True)
    history = pinned + tokens(40, 1)
    lost(engine, history)
    history = history[:90] + tokens(40, 2)
    lost(engine, tokens(60) + tokens(40, 1)[:30] + tokens(40, 3))  # a fork at 90
    for turn in range(4):
        history += run(engine.generate_step(history, max_tokens=2))[0] + tokens(30, 10 + turn)
    for length in (30, 59, 60):
        assert engine.explain([*history[:length], 1]).reuse.cached_tokens == length
    assert engine.explain([*history[:90], 1]).reuse.cached_tokens >= 90 - 16


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_text"])
@pytest.mark.parametrize("restarts", [zoo.full(False), True], ids=["memory", "disk"])
@pytest.mark.slow
def test_a_template_that_rewrites_back_to_the_last_user_message(name, restarts, tmp_path):
    def start():
        return CacheEngine(
            shared(name), tokenizer(THINKING), cache_dir=tmp_path if restarts else None
        )

    engine, messages, held = start(), [{"role": "system", "content": "Be brief, and be right."}], []
    for task in range(3):
        messages.append({"role": "user", "content": f"Please do task number {task}."})
        for call in range(4):
            assert lost(engine, render(messages, THINKING), max_tokens=18) <= 16
            messages.append(
                {"role": "assistant", "thinking": "Let me see.", "content": f"f({call})"}
            )
            messages += [{"role": "tool", "content": "Some result, at some length."}] * (call < 3)
            if restarts:
                engine.close()
                engine = start()
        held.append(engine.stats()["memory_checkpoints"] + checkpoints_in(tmp_path))
    # After a restart, one of the branches that a rewrite abandons is found, and not all of them.
    assert all(count <= 8 + 4 * task * restarts for task, count in enumerate(held))


def with_clock(time):
    return f"{FILLER}{FILLER[:270]}Time: {time}"


def with_counter(count):
    return f"{FILLER}Request {count}. {FILLER}"


def with_tools(order):
    return FILLER + "".join(
        f'{{"name": "{name}", "about": "It does one thing."}}' for name in order
    )


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_text"])
@pytest.mark.parametrize(
    "systems",
    [
        [*map(with_clock, ["14:07:33", "14:07:51", "14:08:02", "14:10:40", "15:00:09"])],
        [*map(with_counter, [1098, 1099, 1100, 1200, 2000])],
        [
            with_tools(order.split())
            for order in ("a get_b get_c", "a get_c get_b", "a x get_c", "a y x")
        ],
    ],
    ids=["clock", "counter", "tools"],
)
@pytest.mark.slow
def test_a_fork_that_drifts_loses_little_from_the_third_request_on(name, systems, tmp_path):
    losses = []
    for idx, system in enumerate(systems):
        question = {"role": "user", "content": f"And what about question {idx}?"}
        with CacheEngine(shared(name), tokenizer(), cache_dir=tmp_path) as engine:
            losses.append(lost(engine, render([{"role": "system", "content": system}, question])))
            assert engine.last_reuse.matched_tokens > 300 or not idx
    assert max(losses[2:]) <= 32


@pytest.mark.parametrize("name", ["qwen3_5", zoo.full("gemma3_text")])
@pytest.mark.parametrize("limit", ["memory_limit", "disk_limit"])
@pytest.mark.slow
def test_a_prompt_that_does_not_fit_keeps_its_longest_usable_prefix(name, limit, tmp_path):
    model, short, long = shared(name), tokens(100, 1), tokens(3000)
    place = {"cache_dir": tmp_path, "memory_limit": 0} if limit == "disk_limit" else {}
    engine = CacheEngine(model, **place | {limit: "1MB"}, block_size=64)
    for prompt in (short, long):
        lost(engine, prompt)
    engine.flush()
    reuse = engine.explain(long).reuse
    assert reuse.matched_tokens == reuse.cached_tokens  # no row without a place to resume
    assert reuse.cached_tokens * engine._open(long, {}).runner.token_nbytes > 600_000
    if limit == "memory_limit":
        assert engine.explain(short).reuse.cached_tokens == 99
    ask(engine, model, long[: reuse.cached_tokens + 5])
    assert engine.check() == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2", "gemma3_text"])
def test_with_cheap_checkpoints_a_partly_evicted_prompt_still_resumes(name):
    model, prompt = shared(name), tokens(1400)
    engine = CacheEngine(model)
    lost(engine, prompt)
    engine._manager.store.shrink(1100 * (engine._open(prompt, {}).runner.token_nbytes + 8))
    assert ask(engine, model, prompt[:1100], max_tokens=2)[1].cached_tokens == 1024


def go_on(engine, history, turns=3):
    for turn in range(turns):
        history = history + tokens(40, 50 + turn)
        history += run(engine.generate_step(history, max_tokens=2))[0]


def after_restart(model, folder, prompt):
    return CacheEngine(model, cache_dir=folder).explain(prompt).reuse.cached_tokens


@pytest.mark.parametrize("again", ["generate", "pin"])
def test_a_passed_checkpoint_that_is_stored_again_stays_on_disk(again, tmp_path):
    model, prompt = shared("lfm2"), tokens(100)
    with CacheEngine(model, cache_dir=tmp_path) as engine:
        go_on(engine, prompt + ask(engine, model, prompt)[0])
        engine.prefill(prompt, pin=True) if again == "pin" else ask(engine, model, prompt)
    assert after_restart(model, tmp_path, prompt) == 99
    assert bool(list(tmp_path.rglob("*.pin"))) == (again == "pin")


@pytest.mark.parametrize("raises", [True, False], ids=["fault", "no room"])
def test_the_disk_drops_nothing_that_it_could_not_replace(raises, tmp_path, monkeypatch):
    def refuse(*arguments):
        if raises:
            raise TierError("no space left")
        return 0

    model, prompt = shared("lfm2"), tokens(100)
    with CacheEngine(model, cache_dir=tmp_path) as engine:
        reply, _ = ask(engine, model, prompt)
        engine.flush()
        monkeypatch.setattr(DiskTier, "put", refuse)
        go_on(engine, prompt + reply)
    assert after_restart(model, tmp_path, [*prompt, *reply, 1]) == 104


def test_no_conversation_drops_what_was_committed_or_what_the_first_release_wrote(tmp_path):
    model, old, committed = shared("lfm2"), tokens(100, 1), tokens(100, 2)
    with CacheEngine(model, cache_dir=tmp_path) as engine:
        engine.prefill(old)
    Files(tmp_path).index.unlink()  # so that it has no marks, as then
    with CacheEngine(model, cache_dir=tmp_path) as engine:
        engine.commit(committed, prefilled(model, committed))
        for document in (old, committed):
            go_on(engine, document)
    assert [after_restart(model, tmp_path, [*each, 1]) for each in (old, committed)] == [100, 100]


@pytest.mark.slow
@pytest.mark.parametrize("result", ["", "Done.", "{}\n"])
def test_a_tools_result_is_no_user_message_however_its_end_is_tokenized(result):
    chat = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    template = THINKING.replace("[{{ m.content }}]", "<result>\n{{ m.content }}\n</result>")
    chat.chat_template = template.replace("<|start|>", "<|im_start|>").replace(
        "<|end|>", "<|im_end|>"
    )
    messages = [{"role": role, "content": "Go on."} for role in ("user", "assistant")]
    messages.append({"role": "tool", "content": result})
    prompt = chat.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    user_end = ChatMarkers(chat).find(as_tokens(prompt)).user_end
    assert (
        chat.decode(prompt[:user_end])
        == "<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n"
    )
