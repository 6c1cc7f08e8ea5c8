import json

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

from mlx_cache import CacheEngine, InputError, UnsupportedError
from tests.support import LAYOUTS, ask, assert_same, build, cold, prefilled, shared, tokens

PROMPT = tokens(50)


@pytest.mark.parametrize("name", [*LAYOUTS, "mamba2"])
def test_files_go_both_ways(name, tmp_path):
    model, path = shared(name), tmp_path / "prompt.safetensors"
    exporter = CacheEngine(model)
    exporter.prefill(PROMPT + tokens(9, 1))
    exporter.export_prompt_cache(path, PROMPT)
    assert_same(
        cold(model, [5, 6], prompt_cache=load_prompt_cache(str(path))), cold(model, [*PROMPT, 5, 6])
    )

    save_prompt_cache(str(path), prefilled(model, PROMPT))
    importer = CacheEngine(model)
    importer.import_prompt_cache(path.rename(tmp_path / "any name"), PROMPT)
    assert ask(importer, model, [*PROMPT, 5, 6])[1].cached_tokens == 50


@pytest.mark.parametrize(
    "options", [{}, {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}]
)
def test_an_export_holds_nothing_beyond_its_prompt(tmp_path, options):
    engine, path = CacheEngine(shared("llama")), tmp_path / "prompt.safetensors"
    engine.prefill(PROMPT + tokens(9, 1), **options)
    engine.export_prompt_cache(path, PROMPT, **options)
    assert {array.shape[-2] for array in mx.load(str(path)).values() if array.ndim} == {50}
    assert path.stat().st_mode & 0o777 == 0o600


def older_layout(path):
    cache = prefilled(shared("llama"), PROMPT)
    arrays = {f"{i}.{j}": a for i, c in enumerate(cache) for j, a in enumerate(c.keys_and_values())}
    mx.save_safetensors(
        str(path), arrays, {"0.0": "", "0.1": "", "2.0": "KVCache", "2.1": "KVCache"}
    )


def saved(model, prompt):
    return lambda path: save_prompt_cache(str(path), prefilled(model(), prompt))


def header_only(metadata):
    text = json.dumps({"__metadata__": metadata}).encode()
    return lambda path: path.write_bytes(len(text).to_bytes(8, "little") + text)


def llama():
    return shared("llama")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (saved(llama, PROMPT[:49]), "prompt's length: it holds 49 tokens, not 50"),
        (saved(lambda: shared("mamba2"), PROMPT), "does not fit the model"),
        (saved(lambda: build("llama", rope_theta=9), PROMPT), "other weights or tokens"),
        (saved(llama, [*PROMPT[:-1], 1]), "other weights or tokens"),
        (
            lambda path: CacheEngine(llama()).export_prompt_cache(
                path, [*PROMPT[:20], 1, *PROMPT[21:]]
            ),
            "other tokens",
        ),
        (older_layout, "older than 0.32"),
        (lambda path: None, "cannot read"),
        (lambda path: path.write_text("not a cache"), "not a prompt cache file"),
        (header_only({"1.0": "KVCache", "1.99999999999": "KVCache"}), "numbers beyond"),
        (header_only({"1.0": "PromptTrie"}), "no handler"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(tmp_path, write, cause):
    engine, path = CacheEngine(llama()), tmp_path / "prompt.safetensors"
    write(path)
    with pytest.raises(InputError, match=cause):
        engine.import_prompt_cache(path, PROMPT)
    assert engine.stats()["memory_bytes"] == 0


def test_an_export_that_cannot_be_made_says_why(tmp_path):
    with pytest.raises(UnsupportedError, match="LayerCache"):
        CacheEngine(shared("deepseek_v41+exact")).export_prompt_cache(tmp_path / "file", PROMPT)
    with pytest.raises(InputError, match="cannot write"):
        CacheEngine(llama()).export_prompt_cache(tmp_path / "no/folder", PROMPT)


@pytest.mark.parametrize(
    ("name", "other"),
    [*((name, [*PROMPT[:25], 1, *PROMPT[26:]]) for name in LAYOUTS), ("mamba2", PROMPT[:7])],
)
def test_a_file_of_mlx_lms_for_another_prompt_is_refused(tmp_path, name, other):
    model, path = shared(name), tmp_path / "prompt.safetensors"
    save_prompt_cache(str(path), prefilled(model, PROMPT))
    with pytest.raises(InputError, match="other weights or tokens"):
        CacheEngine(model).import_prompt_cache(path, other)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5", "mamba2"])
def test_rounding_and_other_splits_do_not_refuse_a_true_file(tmp_path, name):
    model, path = build(name), tmp_path / "prompt.safetensors"
    model.set_dtype(mx.bfloat16)
    cache = prefilled(model, PROMPT[:9])
    list(
        generate_step(
            mx.array(PROMPT[9:]), model, max_tokens=0, prompt_cache=cache, prefill_step_size=7
        )
    )
    save_prompt_cache(str(path), cache)
    engine = CacheEngine(model)
    engine.import_prompt_cache(path, PROMPT)
    assert engine.fetch([*PROMPT, 5]).reuse.cached_tokens == 50
