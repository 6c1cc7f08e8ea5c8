"""A Mac and a Linux box share a Qwen-VL's entries, though mlx-vlm builds its RoPE by the device."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_cache import CacheEngine
from mlx_cache.runners import mlx_outline
from tests.runners.test_portable_identity import last_bits, one_value
from tests.vision.tiny import build, picture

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
        with monkeypatch.context() as patch:  # that version hashed this RoPE like any other
            patch.setattr(mlx_outline, "_plan", earlier_plan)
            assert not is_hit(subjects[writer], tmp_path / reader)
        assert is_hit(subjects[reader], tmp_path / reader)
