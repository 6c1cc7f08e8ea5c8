"""Switching among adapters of one base model."""

import json
import weakref

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model

from mlx_cache.models import measuring
from mlx_cache.models.batching import batches
from mlx_cache.models.identity import digests
from tests.server.support import ROUTES, running, save_adapter, system, user
from tests.support import cold, save_model

CHAT = [system(), user("Why?")]


def save_base(folder, *, is_quantized):
    """In bfloat16, so that the server casts it."""
    model, _, config = mlx_lm.load(save_model("llama", folder), return_config=True)
    model.set_dtype(mx.bfloat16)
    if is_quantized:
        model, config = quantize_model(model, config, group_size=32, bits=4)
        assert "scales" in model.layers[0].mlp.up_proj
    mx.eval(model)
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_full(folder, base):
    """A full fine-tune of the last layer."""
    weights = mx.load(str(base / "model.safetensors"))
    last = max(name.split(".")[2] for name in weights if ".layers." in name)
    tuned = {n: 1.5 * w for n, w in weights.items() if f".{last}." in n and w.dtype != mx.uint32}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), tuned)
    (folder / "adapter_config.json").write_text('{"fine_tune_type": "full"}')
    return folder


def weights_of(server):
    return [weight for _, weight in tree_flatten(server.scheduler.runner.target.model.parameters())]


def counted(function):
    def call(*given):
        call.count += 1
        return function(*given)

    call.count = 0
    return call


def stock(base, adapter):
    model, tokenizer = mlx_lm.load(base, adapter_path=adapter)
    model.set_dtype(mx.float32)
    tokens, logprobs = cold(model, tokenizer.apply_chat_template(CHAT, add_generation_prompt=True))
    return tokens, logprobs.max(1)


@pytest.mark.parametrize("is_quantized", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_switch_takes_only_the_adapters_bytes_and_loses_no_cache(
    is_quantized, tmp_path, monkeypatch
):
    base = save_base(tmp_path / "base", is_quantized=is_quantized)
    lora, dora = (save_adapter(tmp_path / kind, kind=kind) for kind in ("lora", "dora"))
    full = save_full(tmp_path / "full", base)
    expected = {adapter: stock(base, adapter) for adapter in (None, lora, dora, full)}
    assert len({round(float(logprobs[0]), 3) for _, logprobs in expected.values()}) == 4
    hashed, hash_whole = [], digests.hash_whole
    for module, trial in ((measuring, "measure"), (batches, "_judge")):
        monkeypatch.setattr(module, trial, counted(getattr(module, trial)))
    monkeypatch.setattr(digests, "hash_whole", lambda new: hashed.extend(new) or hash_whole(new))
    with running(base, "--adapter-path", lora, "--no-drafts") as server:
        assert server.openai.models.retrieve("default_model:base").id == "default_model:base"
        seen, tokenizer = set(), server.scheduler.info.tokenizer
        # Each adapter, with the one whose weights the switch to it must read.
        turns = [(lora, None), (None, None), (dora, dora), (full, full), (None, full), (lora, lora)]
        for adapter, read in turns:
            before = [weakref.ref(weight) for weight in weights_of(server)]
            hashed.clear()
            reply = server.openai.chat.completions.create(
                model="gpt-4o" if adapter == lora else "default_model:base",
                messages=CHAT,
                max_tokens=4,
                logprobs=True,
                extra_body={"adapters": str(adapter) if adapter in (dora, full) else None},
            )
            found = reply.choices[0].logprobs.content
            assert [each.id for each in found] == expected[adapter][0]
            np.testing.assert_allclose([e.logprob for e in found], expected[adapter][1], atol=2e-4)
            cached = reply.usage.prompt_tokens - 1 if adapter in seen else 0
            assert reply.usage.prompt_tokens_details.cached_tokens == cached
            seen.add(adapter)

            own = mx.load(str(read / "adapters.safetensors")).values() if read else ()
            kept = {id(weight()) for weight in before if weight() is not None}
            sizes = {id(weight): weight.size for weight in weights_of(server)}
            assert kept <= sizes.keys()  # what the last adapter added or this one replaces is freed
            assert sum(sizes[each] for each in sizes.keys() - kept) == sum(w.size for w in own)
            assert sum(each.size for each in hashed) == sum(w.size for w in own)
        assert server.scheduler.info.tokenizer is tokenizer
    assert measuring.measure.count == batches._judge.count == len(seen)


@pytest.mark.full
def test_a_switch_keeps_the_draft_model(tmp_path):
    base, lora = save_base(tmp_path / "base", is_quantized=False), save_adapter(tmp_path / "lora")
    draft = save_model("llama", tmp_path / "draft", num_hidden_layers=1)
    with running(base, "--draft-model", draft) as server:
        first = weakref.ref(server.scheduler.runner.draft.model)
        for adapter in (lora, None, lora):
            body = {"messages": CHAT, "max_tokens": 4, "logprobs": True}
            reply = server.call(
                "POST", ROUTES["chat"], body | {"adapters": adapter and str(adapter)}
            )
            found = reply["choices"][0]["logprobs"]["content"]
            assert [each["id"] for each in found] == stock(base, adapter)[0]
            assert server.scheduler.runner.draft.model is first()
