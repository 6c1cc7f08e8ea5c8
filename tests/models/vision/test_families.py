"""Every cached family gives stock mlx-vlm's logprobs, wherever a request resumes."""

import mlx.core as mx
import mlx_vlm
import pytest
from PIL import Image

from mlx_cache import CacheEngine, vlm
from mlx_cache.models.vision.families import FAMILIES
from mlx_cache.store.behaviour import PROBE_TOKENS
from tests import zoo
from tests.models.vision import tiny
from tests.models.vision.tiny import CACHED, outcome, picture
from tests.support import assert_same, unseen

pytestmark = pytest.mark.slow

TEXT = "A system text, before any picture. "
QUESTION = "What is in it, would you say?"
A, B = picture(1), picture(2, (16, 32))
LAYOUTS = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4+bidirectional"]


def engine_for(subject, **options):
    return CacheEngine(subject.model, subject.processor, block_size=8, **options)


def test_every_family_is_tested():
    assert {name.partition("+")[0] for name in CACHED} == FAMILIES.keys()


@pytest.mark.parametrize("name", zoo.by_default(CACHED, *LAYOUTS))
def test_text_and_pictures_are_reused_up_to_where_a_prompt_parts(name, tmp_path):
    subject = tiny.shared(name)
    first, second = subject.spans(f"{TEXT}@ and @", [A, B])

    def cached(text, images):
        return subject.ask(engine, TEXT + text, images).reuse.cached_tokens

    with engine_for(subject, cache_dir=tmp_path) as engine:
        assert cached("Hello.", None) == 0
        assert len(TEXT) - 16 <= cached(f"@{QUESTION}", [A]) <= len(TEXT)
        assert cached("@Why?", [A]) >= first[1]
        assert len(TEXT) <= cached("@Why?", [picture(3)]) <= first[0]
        assert first[1] <= cached(f"@ and @{QUESTION}", [A, B]) <= second[0]
        assert first[1] <= cached("@ and @Why?", [A, A]) <= second[0]
    with engine_for(subject, cache_dir=tmp_path) as engine:
        assert cached("@ and @How?", [A, B]) >= second[1]
        assert engine.last_reuse.tier == "disk"
        assert not engine.check()


@pytest.mark.parametrize("name", [n for n in CACHED if n not in ("smolvlm", "qwen3_5_moe")])
def test_steps_that_end_inside_pictures_change_nothing(name):
    subject = tiny.shared(name)
    engine = engine_for(subject)
    subject.ask(engine, "See @ here.", [A], prefill_step_size=5)
    result = subject.ask(engine, "See @ and @ and @.", [A, B, A], prefill_step_size=5)
    assert result.reuse.cached_tokens >= subject.spans("See @", [A])[0][1]
    assert subject.ask(engine, "See @ too.", [A], prefill_step_size=None).reuse.cached_tokens


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_next_turn_goes_on_from_the_reply(name):
    subject = tiny.shared(name)
    engine, prompt = engine_for(subject), f"{TEXT}@{QUESTION}"
    first = subject.ask(engine, prompt, [A], max_tokens=20)
    reply = subject.processor.tokenizer.decode(first.token_ids)
    second = subject.ask(engine, f"{prompt}{reply} And @?", [A, B])
    assert second.reuse.cached_tokens == first.total_tokens


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_tower_sees_only_the_pictures_that_were_not_skipped(name, monkeypatch):
    subject = tiny.shared(name)
    tower = type(subject.model.get("vision_tower") or subject.model.vision_model)
    call, seen = tower.__call__, []

    def counted(self, pixels, *args, **kwargs):
        if not isinstance(pixels, list):
            seen.append(pixels.size)
        return call(self, pixels, *args, **kwargs)

    def pixels_seen(text, images):
        seen.clear()
        list(subject.stream(vlm.stream_generate, text, images, engine=engine))
        return sum(seen)

    monkeypatch.setattr(tower, "__call__", unseen(counted))
    engine = engine_for(subject)
    one = pixels_seen(f"@{QUESTION}", [A])
    assert one > 0
    assert pixels_seen("@Why?", [A]) == 0
    assert pixels_seen("@ and @Why?", [A, picture(3)]) == one


def test_a_tiled_picture_is_reused_up_to_the_first_tile_that_differs():
    subject = tiny.build("idefics3")
    subject.processor.image_processor.do_image_splitting = True
    whole, marked = picture(1, (32, 32)), picture(1, (32, 32))
    marked.putpixel((31, 31), (1, 2, 3))
    tiles, engine = subject.spans("@", [whole]), engine_for(subject)
    assert len(tiles) == 5
    subject.ask(engine, "@What?", [whole])
    assert subject.ask(engine, "@How?", [whole]).reuse.cached_tokens > tiles[-1][1]
    assert subject.ask(engine, "@What?", [marked]).reuse.cached_tokens == tiles[3][0]


def test_a_request_resumes_between_two_equal_pictures_that_touch():
    subject = tiny.shared("llava")
    engine = engine_for(subject)
    subject.ask(engine, "@?", [A])
    assert subject.ask(engine, "@@?", [A, A]).reuse.cached_tokens == 16
    assert subject.ask(engine, "@@", [A, A]).reuse.cached_tokens == 16  # not inside a picture


def test_equal_patches_in_another_grid_are_another_picture():
    subject = tiny.shared("qwen3_vl")
    engine, wide = engine_for(subject), Image.new("RGB", (32, 16), "red")
    subject.ask(engine, "@What?", [wide])
    tall = wide.transpose(Image.Transpose.ROTATE_90)
    assert subject.ask(engine, "@What?", [tall]).reuse.cached_tokens <= 1


def test_a_picture_whose_tokens_do_not_see_each_other_is_another_picture():
    subject = tiny.shared("gemma4+bidirectional")
    engine = engine_for(subject)
    inputs = mlx_vlm.prepare_inputs(subject.processor, images=[A], prompts="See <image> here.")
    marked = subject.ask(engine, "See @ here.", [A])
    given = {name: inputs[name] for name in ("input_ids", "pixel_values")}
    unmarked = subject.ask(engine, "", **given)
    assert unmarked.reuse.cached_tokens == len("See ") + 1
    assert mx.abs(marked.logprobs - unmarked.logprobs).max() > 0.01


def test_requests_that_take_turns_keep_their_own_positions():
    subject = tiny.shared("qwen3_vl")
    engine, asked = engine_for(subject), [("@Why?", [A]), ("@ and @?", [B, B])]
    streams = [subject.stream(vlm.stream_generate, *each, engine=engine) for each in asked]
    for each, ours in zip(asked, zip(*zip(*streams, strict=True), strict=True), strict=True):
        assert_same(outcome(ours), outcome(list(subject.stream(mlx_vlm.stream_generate, *each))))


@pytest.mark.parametrize(
    ("name", "start"), [("qwen3_vl", 0), ("qwen3_vl", 40), ("qwen3_vl", 5000), ("qwen3_5", 0)]
)
def test_quantized_state_is_shared_where_a_cold_run_quantizes_alike(name, start):
    subject = tiny.shared(name)
    engine = engine_for(subject)
    options = {"kv_bits": 8.0, "kv_group_size": 32, "quantized_kv_start": start}
    options |= {"prefill_step_size": 16, "tolerance": 0.02}  # rounding can move a value a level
    subject.ask(engine, f"{TEXT}@{QUESTION}", [A], **options)
    result = subject.ask(engine, f"{TEXT}@Why, my friend, why?", [A], **options)
    assert result.reuse.cached_tokens >= subject.spans(f"{TEXT}@", [A])[0][1]


def test_a_hybrid_takes_its_checkpoints_inside_one_pass(monkeypatch):
    subject = tiny.shared("qwen3_5")
    engine, kind, widths = engine_for(subject), type(subject.model.language_model), []
    call = kind.__call__

    def counted(self, tokens, *args, **kwargs):
        widths.append(tokens.shape[1])
        return call(self, tokens, *args, **kwargs)

    monkeypatch.setattr(kind, "__call__", unseen(counted))
    *_, last = subject.stream(vlm.stream_generate, f"{TEXT}@{QUESTION}", [A], engine=engine)
    assert widths == [len(PROBE_TOKENS), last.prompt_tokens - 1] + [1] * 5
