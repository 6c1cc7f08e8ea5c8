"""A Mac and a Linux box share a Qwen-VL's entries, though mlx-vlm builds its RoPE by the device."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_cache import CacheEngine
from mlx_cache.models.identity import outline as mlx_outline
from mlx_cache.models.vision.tracked import View
from tests.models.identity.support import last_bits, one_value
from tests.models.vision.tiny import build, picture
from tests.support import as_release

TEXT = "Look at @ and say what it is."


def ropes(subject):
    return [module for module in subject.model.modules() if hasattr(module, "fused_apply")]


def as_on_a_mac(name, change=np.array):
    """With no Metal, mlx-vlm finds no kernel to fuse with, and computes as it does on Linux."""
    subject = build(name)
    for rope in ropes(subject):
        rope.fused_apply, rope._compiled_apply = True, {}
        rope._inv_freq = mx.array(change(np.array(rope._inv_freq)))
    return subject


def is_hit(subject, folder):
    with CacheEngine(subject.model, subject.processor, cache_dir=folder) as engine:
        result = subject.ask(engine, TEXT, [picture(0)])
    return result.reuse.cached_tokens == result.prompt_tokens - 1


def digest(subject):
    return CacheEngine(subject.model)._tracked.snapshot().digest


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "qwen3_5"])
def test_the_device_does_not_count_and_the_slightest_real_change_does(name):
    here = digest(build(name))
    assert digest(as_on_a_mac(name)) == digest(as_on_a_mac(name, last_bits)) == here
    assert digest(as_on_a_mac(name, one_value)) != here


def test_linux_hits_what_a_mac_has_stored(tmp_path):
    assert not is_hit(as_on_a_mac("qwen2_vl", last_bits), tmp_path)
    assert is_hit(build("qwen2_vl"), tmp_path)


def test_fusing_counts_where_it_would_drop_the_scale():
    subjects = [build("qwen3_vl"), as_on_a_mac("qwen3_vl")]
    for rope in (rope for subject in subjects for rope in ropes(subject)):
        rope.attention_scaling = 1.2
    assert digest(subjects[0]) != digest(subjects[1])


@pytest.mark.parametrize(
    ("writer", "readers"),
    [("linux", ["mac"]), ("mac", ["linux", "mac"]), ("other bits", ["other bits"])],
)
def test_what_version_0_2_0_stored_still_hits(writer, readers, tmp_path, monkeypatch):
    subjects = {
        "linux": build("qwen2_vl"),
        "mac": as_on_a_mac("qwen2_vl"),
        "other bits": as_on_a_mac("qwen2_vl", last_bits),
    }
    plan = mlx_outline._plan

    def earlier_plan(*args):
        return plan(*args)._replace(is_multimodal_rope=False)

    for reader in readers:
        # That version hashed this RoPE like any other.
        with monkeypatch.context() as patch, as_release("0.2"):
            patch.setattr(mlx_outline, "_plan", earlier_plan)
            assert not is_hit(subjects[writer], tmp_path / reader)
        assert is_hit(subjects[reader], tmp_path / reader)


def tower_modules(subject):
    return View(subject.model).unprobed_modules()


def write_a_tower_weight(subject, monkeypatch):
    layer = next(m for m in tower_modules(subject) if isinstance(m, nn.Linear))
    np.array(layer.weight, copy=False)[1, 2] += 1


def wrap_a_tower_class(subject, monkeypatch):
    kind = type(subject.model.vision_tower.blocks[0].mlp)
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda module, x: 2 * call(module, x))


def set_a_private_field(subject, monkeypatch):
    subject.model.vision_tower.blocks[0].attn._temperature = 2.0


@pytest.mark.parametrize("change", [write_a_tower_weight, wrap_a_tower_class, set_a_private_field])
def test_a_change_in_the_vision_tower_counts_though_no_probe_runs_it(change, monkeypatch):
    subject = build("qwen2_vl")
    engine = CacheEngine(subject.model, subject.processor)
    for expected in (False, True):
        assert (subject.ask(engine, TEXT, [picture(0)]).reuse.cached_tokens > 0) == expected
    change(subject, monkeypatch)
    assert subject.ask(engine, TEXT, [picture(0)]).reuse.cached_tokens == 0
