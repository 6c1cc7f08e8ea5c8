"""Tiny models, a tiny tokenizer, and the oracle: stock mlx-lm without the cache."""

import contextlib
import functools
import json
import random
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_cache.bench.tiny import CHATML, tiny_tokenizer
from tests import zoo

ROOT = Path(__file__).parent.parent
ZOO, LAYOUTS = zoo.ALL, zoo.COMMON


def build(name, **changes):
    """A new model, which the test may change."""
    return zoo.build(name, {"config": ZOO[name]["config"] | changes})


shared = functools.cache(build)


def tokens(count, seed=0):
    draw = random.Random(seed)
    return [draw.randrange(3, 256) for _ in range(count)]


def tokenizer(template=CHATML, eos=()):
    """It stops only at ``eos``, so that a reply's length is the test's to choose."""
    wrapper = TokenizerWrapper(tiny_tokenizer(template))
    wrapper.eos_token_ids = set(eos)
    return wrapper


def run(steps):
    """The tokens and logprobs of ``generate_step`` or ``stream_generate``."""
    pairs = [item if isinstance(item, tuple) else (item.token, item.logprobs) for item in steps]
    return [t for t, _ in pairs], np.array(mx.stack([p for _, p in pairs]).astype(mx.float32))


def cold(model, prompt, **options):
    return run(generate_step(mx.array(prompt), model, **{"max_tokens": 4} | options))


def assert_same(ours, theirs, tolerance=2e-4):
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=tolerance, rtol=0)


def ask(engine, model, prompt, tolerance=2e-4, **options):
    """Generate through the engine, hold the result to a cold run, and return reply and reuse."""
    ours = run(engine.generate_step(prompt, **{"max_tokens": 4} | options))
    stock = {k: v for k, v in options.items() if k not in ("salt", "store", "compiled")}
    assert_same(ours, cold(model, prompt, **stock), tolerance)
    return ours[0], engine.last_reuse


def plain_logprobs(model, prompt):
    """A row for each token, from one pass."""
    logits = model(mx.array(prompt)[None], cache=make_prompt_cache(model))[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def assert_scores(engine, model, prompt, endings, **options):
    """Score through the engine, hold each result to a plain pass, and return the reuse."""
    for ending, score in zip(endings, engine.score(prompt, endings, **options), strict=True):
        rows = plain_logprobs(model, prompt + ending[:-1])[-len(ending) :]
        expected = rows[range(len(ending)), ending]
        np.testing.assert_allclose(score.token_logprobs, expected, atol=2e-4, rtol=0)
        assert (score.tokens, score.logprob) == (ending, sum(score.token_logprobs))
        assert score.is_greedy == (rows.argmax(axis=-1).tolist() == ending)
    return engine.last_reuse


def prefilled(model, prompt, max_kv_size=None):
    cache = make_prompt_cache(model, max_kv_size)
    model(mx.array(prompt)[None], cache=cache)
    mx.eval([layer.state for layer in cache])
    return cache


def unseen(function):
    """A patch that the identity takes for one of the cache's own, to count or to simulate with."""

    def call(*args, **keywords):
        return function(*args, **keywords)

    return types.FunctionType(
        call.__code__, {"__name__": "mlx_cache.spy"}, closure=call.__closure__
    )


def entry_files(folder):
    return sorted(Path(folder).rglob("*.safetensors"))


def folder_nbytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def python(code, *args, check=True, **keywords):
    """Run code in a new process."""
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, timeout=600, **keywords
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def save_model(name, folder, **changes):
    """A folder that ``mlx_lm.load`` reads."""
    folder.mkdir(parents=True, exist_ok=True)
    build(name, **changes).save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(ZOO[name]["config"] | changes))
    tiny_tokenizer().save_pretrained(folder)
    return folder


def in_4_bits(folder):
    """Rewrite a saved model as most are published: in bfloat16, with 4-bit projections."""
    path, packed = str(folder / "model.safetensors"), {}
    for name, weight in mx.load(path).items():
        packed[name] = weight = weight.astype(mx.bfloat16)
        if name.endswith("_proj.weight") and "vision" not in name and weight.shape[-1] % 32 == 0:
            names = [name.replace("weight", part) for part in ("weight", "scales", "biases")]
            packed.update(zip(names, mx.quantize(weight, group_size=32), strict=True))
    mx.eval(packed)
    mx.save_safetensors(path, packed, {"format": "mlx"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization"] = {"group_size": 32, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def as_release(version):
    """Store as 0.1, or as 0.2 and 0.3, did: under a hash of a sample of each weight."""
    from mlx_cache.models.identity.digests import Digests, Identity

    hashed, idx = Identity._hash, -1 if version == "0.1" else 0
    with mock.patch.object(Identity, "_hash", lambda *given: Digests(hashed(*given).sampled[idx])):
        yield
