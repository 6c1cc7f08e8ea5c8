"""What the bound and the policy give popular models at their real size, on Macs of each size.

MLX is lazy, and each weight is one broadcast number, so a model of 20 GB takes no memory. Its
scratch is estimated from its shapes, as for a device with no fused attention.
"""

import copy
import functools
import importlib
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map

from mlx_cache.engine import policy
from mlx_cache.engine.core import with_lookup
from mlx_cache.engine.memory import MemoryBound
from mlx_cache.models import measuring, probe
from mlx_cache.models.attention_trial import AttentionTrial
from mlx_cache.models.options import Options
from mlx_cache.store.backends.mlx import MLXBackend
from tests import zoo
from tests.support import ROOT

CONFIGS = zoo.load("full_size.json")
WORKING_SET_MIB = {16: 10_922, 24: 18_186, 32: 21_845, 36: 27_648, 48: 36_864, 64: 49_152}


@functools.cache
def described(name):
    """The layout, and the bytes of the weights in 4 bits."""
    module = importlib.import_module(f"mlx_lm.models.{CONFIGS[name]['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(CONFIGS[name])))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model)
    weights = model.parameters()
    model.update(tree_map(lambda w: mx.broadcast_to(mx.zeros((), w.dtype), w.shape), weights))
    # These trials would run the model, and they change no size.
    with mock.patch.multiple(probe, segmented_modules=mock.DEFAULT, _sees_ahead=lambda _: False):
        layout = probe.probe(model.eval(), None, MLXBackend())
    return layout, sum(weight.nbytes for _, weight in tree_flatten(weights))


class Mac:
    def __init__(self, name, memory_gb, kv_bits=None):
        layout, weights_nbytes = described(name)
        device = measuring.DeviceMemory(memory_gb << 30, WORKING_SET_MIB[memory_gb] << 20)
        self.room = MemoryBound(device.default_total_nbytes, weights_nbytes).shared_nbytes
        options = replace(Options(kv_bits=kv_bits), rounds_kv_start=True)
        # test_attention.py holds each of these families to this outcome.
        trial = AttentionTrial([], True, expands_by_head=layout.widths.expanded > 0)
        footprint = measuring.estimate([layout], options, self.room)
        self.footprint = with_lookup(measuring.with_segments(footprint, [layout], trial))
        fitting = self.footprint.longest(self.room, policy.MIN_STEP_TOKENS)
        self.context = min(fitting, CONFIGS[name]["max_position_embeddings"])

    def step(self, length):
        """The width of a step near the end of a lone prompt of that length."""
        state = policy.SchedulerState(self.footprint, self.room, 500, 32, 8)
        state.sequences[0] = policy.SequenceStatus(
            0,
            length,
            length,
            phase=policy.Phase.PREFILLING,
            position=length - 2048,
            next_cut=length,
        )
        return policy.next_step(state).num_tokens


def cell(name, memory_gb):
    if not (mac := Mac(name, memory_gb)).context:
        return "–"
    text = f"{mac.context // 1000}k"
    is_limited = mac.context < CONFIGS[name]["max_position_embeddings"]
    if is_limited and measuring.can_quantize([described(name)[0]]):
        text += f" ({Mac(name, memory_gb, 8).context // 1000}k)"
    return f"{text}, {mac.step(mac.context * 3 // 4)}"


def test_the_largest_hybrids_leave_room_for_an_agent():
    assert Mac("Qwen3.5-27B", 24).context >= 24_000
    assert Mac("Qwen3.5-27B", 24, kv_bits=8).context >= 40_000
    assert Mac("Qwen3.5-35B-A3B", 32).context >= 60_000
    assert Mac("Qwen3.5-35B-A3B", 32).step(60_000) >= 256
    assert Mac("Qwen3.5-35B-A3B", 36).step(100_000) >= 512


def test_latent_attention_is_charged_for_its_mask():
    """mlx-lm builds heads × step × context of it, in the model's dtype."""
    footprint = Mac("GLM-4.7-Flash", 36).footprint
    assert footprint.scratch(2000, 50_000, in_segments=False) > 20 * 2000 * 50_000 * 2
    assert footprint.scratch(2000, 50_000) < 20 * 2000 * 50_000 * 2 / 2


@pytest.mark.parametrize("name", CONFIGS)
def test_the_manual_gives_what_the_product_does(name):
    weights = f"{described(name)[1] / 2**30:.1f} GiB"
    row = " | ".join([name, weights, *(cell(name, size) for size in WORKING_SET_MIB)])
    assert f"| {row} |" in (ROOT / "docs" / "limits.md").read_text(), f"| {row} |"
