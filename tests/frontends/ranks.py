"""One of two ranks, as a program: each way in, on each kind of shard. It prints what it got."""

import json
import sys
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx_lm

import mlx_cache
from mlx_cache.integrations import PromptCache
from tests.support import ZOO, build, cold, run, tokenizer, tokens

PROMPT = tokens(20)
EVEN_HEADS = {"num_key_value_heads": 2, "linear_num_key_heads": 2}
group = mx.distributed.init(strict=True, backend="ring")
warnings.simplefilter("ignore")


class Summed(nn.Module):
    """It has no field that tells of the other rank."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, x):
        return mx.distributed.all_sum(self.inner(x))


def sum_mlps(model):
    for layer in model.layers:
        layer.mlp = Summed(layer.mlp)


def outcomes(name, shard, folder):
    text = ZOO[name]["config"].get("text_config")
    changes = {"text_config": text | EVEN_HEADS} if text else EVEN_HEADS
    model, chat = build(name, **changes), tokenizer()
    made_before = mlx_cache.CacheEngine(model)
    shard(model)
    if group.rank() == 0:  # a trial that only one rank made would hang, or upset all that follows
        mlx_cache.CacheEngine(model).prefill(PROMPT)
    # Rank 1 begins each time with an empty folder.
    engines = [
        mlx_cache.CacheEngine(model, chat, cache_dir=f"{folder}/{name}{n * group.rank()}")
        for n in range(2)
    ]
    expected, replies, reuses = cold(model, PROMPT)[0], [], []
    for engine in (*engines, made_before):
        replies.append(run(engine.generate_step(PROMPT, max_tokens=4))[0])
        reuses.append(engine.last_reuse)
        engine.flush()
    responses = list(mlx_cache.stream_generate(model, chat, PROMPT, 4))
    batch = engines[1].batch_generate([PROMPT], max_tokens=4, return_token_ids=True)
    with mlx_cache.install() as installed:
        replies.append(run(mlx_lm.stream_generate(model, chat, PROMPT, 4))[0])
    replies += [run(responses)[0], batch.token_ids[0]]
    theirs, vouched = PromptCache(), mlx_cache.CacheEngine(model, model_id="m")
    theirs.fetch_nearest_cache(model, PROMPT)
    reuses += [responses[-1].reuse, *batch.reuse, theirs.last_reuse, vouched.prefill(PROMPT)]
    assert installed.last_reuse.reason.startswith("bypassed")
    return {"expected": expected, "replies": replies, "reasons": [r.reason for r in reuses]}


SHARDS = {
    "qwen3_5": lambda model: model.shard(group),
    "deepseek_v3": lambda model: model.model.pipeline(group),
    "llama": sum_mlps,
}
print(json.dumps({name: outcomes(name, shard, sys.argv[1]) for name, shard in SHARDS.items()}))
