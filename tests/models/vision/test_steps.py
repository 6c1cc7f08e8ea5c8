"""mlx-vlm's ``generate_step``, cached."""

import importlib

import mlx_vlm
import pytest
from mlx_vlm.generate import generate_step

import mlx_cache
from mlx_cache import CacheEngine, vlm
from tests.models.vision import tiny
from tests.support import assert_same, run

pytestmark = pytest.mark.slow

COMMON = ("qwen3_vl", "gemma3")
NAMES = [pytest.param(n, marks=() if n in COMMON else pytest.mark.full) for n in tiny.CONFIGS]


def steps(function, subject, text, **options):
    prompt, pictures = text.replace("@", subject.mark), [tiny.picture(1)] * text.count("@")
    given = dict(mlx_vlm.prepare_inputs(subject.processor, images=pictures or None, prompts=prompt))
    ids, pixels, mask = (
        given.pop(n, None) for n in ("input_ids", "pixel_values", "attention_mask")
    )
    options |= {"max_tokens": 3, "repetition_penalty": 1.5}
    return run(function(ids, subject.model, pixels, mask, **given, **options))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", ["Look at @ and say.", "No picture here."])
def test_a_miss_and_a_hit_give_mlx_vlms_steps(name, text):
    subject = tiny.shared(name)
    engine, expected = CacheEngine(subject.model), steps(generate_step, subject, text)
    for _ in range(2):
        assert_same(steps(vlm.generate_step, subject, text, engine=engine), expected)
    reuse = engine.last_reuse
    assert reuse.cached_tokens == (0 if name == "paligemma" else reuse.prompt_tokens - 1)


def test_install_reaches_it_and_counts_each_call_once():
    subject, package = tiny.shared("qwen3_vl"), importlib.import_module("mlx_vlm.generate")
    expected = steps(generate_step, subject, "At @.")
    with mlx_cache.install() as cache:
        assert_same(steps(package.generate_step, subject, "At @."), expected)
        result = subject.stream(vlm.generate, "At @.", [tiny.picture(1)])
        assert result.cached_tokens == result.prompt_tokens - 1
        assert_same(steps(package.generate_step, subject, "At @.", max_kv_size=99), expected)
        assert cache.last_reuse.reason.startswith("bypassed: max_kv_size")
        assert cache.stats()["requests"] == 3
    assert package.generate_step is generate_step
