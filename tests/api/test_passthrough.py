"""With a library that the cache cannot work with, programs go on without it."""

import subprocess
import sys

import mlx_lm
import pytest

import mlx_cache
from mlx_cache.api import passthrough
from mlx_cache.api.installing import Installation
from tests.support import ROOT, assert_same, cold, python, run, shared, tokenizer, tokens

PROMPT = tokens(20)
PROGRAM = f"""
import sys, warnings
sys.path.append({str(ROOT)!r})
warnings.filterwarnings("always", "mlx-cache")
import mlx_lm, mlx_vlm
from mlx_cache import batch_generate, generate, generate_step, install, stream_generate, vlm
from tests.support import assert_same, cold, run, shared, tokenizer, tokens
from tests.models.vision import tiny

model, chat, prompt = shared("llama"), tokenizer(), tokens(20)
ours = dict(max_tokens=4, salt="a", store=False, compiled=True, compressor=None, engine=None)
expected = cold(model, prompt)
assert_same(run(generate_step(prompt, model, **ours)), expected)
assert_same(run(responses := list(stream_generate(model, chat, prompt, **ours))), expected)
batch = batch_generate(model, chat, [prompt, "Text."], return_token_ids=True, **ours)
assert batch.token_ids[0] == expected[0]
with install(memory_limit="1MB") as cache:
    assert generate(model, chat, prompt, **ours) == mlx_lm.generate(model, chat, prompt, **ours)
assert cache.stats()["requests"] == 2
seen, asked = tiny.build("llava"), ("What is @?", [tiny.picture(0)])
result = seen.stream(vlm.generate, *asked, salt="a")
assert result.text == seen.stream(mlx_vlm.generate, *asked).text
for reuse in (responses[-1].reuse, batch.reuse[1], cache.last_reuse, result.reuse):
    assert "0.99.0 is installed" in reuse.reason, reuse
assert next(seen.stream(vlm.stream_generate, *asked, salt="a")).reuse == result.reuse
sys.exit(5)
"""


@pytest.mark.full
def test_another_version_of_mlx_lm_gives_one_warning_and_its_own_answers(tmp_path, monkeypatch):
    pytest.importorskip("mlx_vlm")
    (tmp_path / "mlx_lm-0.99.0.dist-info").mkdir()
    (tmp_path / "mlx_lm-0.99.0.dist-info/METADATA").write_text("Name: mlx-lm\nVersion: 0.99.0\n")
    (tmp_path / "agent.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    command = [sys.executable, "-m", "mlx_cache", "run", "--cache-dir", "cache", "agent.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert done.returncode == 5, done.stderr
    assert done.stderr.count("UserWarning: mlx-cache: generating without the cache") == 1
    assert "0.99.0 is installed" in done.stderr.splitlines()[-1]


@pytest.fixture
def afresh():
    yield
    passthrough.why_unavailable.cache_clear()
    passthrough.warn_once.cache_clear()


def test_a_supported_version_that_lacks_a_name_is_passed_through_too(monkeypatch, afresh):
    model = shared("llama")
    passthrough.why_unavailable.cache_clear()
    monkeypatch.delitem(sys.modules, "mlx_cache.api.dropin", raising=False)
    monkeypatch.setitem(sys.modules, "mlx_cache.models.tracked", None)  # its import now fails
    with pytest.warns(UserWarning, match="not as mlx-cache expects"), mlx_cache.install() as cache:
        replies = run(mlx_lm.stream_generate(model, tokenizer(), PROMPT, 4, salt="a"))
    assert_same(replies, cold(model, PROMPT))
    assert cache.last_reuse.reason.startswith("bypassed")


def test_a_store_that_cannot_be_opened_does_not_stop_the_program(tmp_path, afresh):
    model = shared("llama")
    (tmp_path / "file").touch()
    with Installation(cache_dir=tmp_path / "file"), pytest.warns(UserWarning, match="without the"):
        replies = run(mlx_lm.stream_generate(model, tokenizer(), PROMPT, 4))
    assert_same(replies, cold(model, PROMPT))


def test_an_mlx_vlm_with_other_modules_can_still_be_imported(tmp_path):
    (tmp_path / "mlx_vlm.py").write_text("def generate(): return 'theirs'")
    code = """
import sys, mlx_cache
sys.path.insert(0, sys.argv[1])
with mlx_cache.install():
    import mlx_vlm
    assert mlx_vlm.generate() == "theirs"
"""
    assert "mlx-cache: generating without the cache" in python(code, tmp_path).stderr


def test_a_models_own_handler_is_imported_only_when_it_is_met():
    code = """
import sys
sys.modules["mlx_lm.models.deepseek_v41"] = None  # as if this release did not have it
from mlx_cache import CacheEngine, CacheType, CacheTypeRegistry
del sys.modules["mlx_lm.models.deepseek_v41"]
print(CacheTypeRegistry.get_handler(CacheType.LAYER_CACHE).cache_class.__module__)
"""
    assert python(code).stdout == "mlx_lm.models.deepseek_v41\n"
