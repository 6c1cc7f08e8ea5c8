"""The start-up line says when memory limits the context, and what would help."""

import pytest

from mlx_cache.models.loading import served
from mlx_cache.models.loading.models import LoadSettings
from mlx_cache.models.measuring import DeviceMemory
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.server.context_note import context_note
from tests.support import save_model


def test_a_context_that_fits_needs_no_advice():
    note = context_note(4096, 50_000, 2 * 10**9, DeviceMemory.here(), can_quantize=True)
    assert note == "a prompt and its reply may have 4,096 tokens (50,000 would fit in 2 GB)"


@pytest.mark.parametrize(
    ("memory_gib", "working_set_mib", "share", "can_quantize", "advice"),
    [
        (24, 18_186, 1, True, "use --kv-bits 8 or `sudo sysctl iogpu.wired_limit_mb=20480`"),
        (64, 49_152, 1, False, "use `sudo sysctl iogpu.wired_limit_mb=57344`"),
        (24, 18_186, 0.5, False, "use a larger --total-memory"),
        (24, 20_480, 1, False, "use a smaller model"),
    ],
)
def test_a_limited_context_comes_with_what_would_help(
    memory_gib, working_set_mib, share, can_quantize, advice
):
    device = DeviceMemory(memory_gib << 30, working_set_mib << 20)
    total_nbytes = int(share * device.default_total_nbytes)
    note = context_note(262_144, 31_000, total_nbytes, device, can_quantize=can_quantize)
    assert note.startswith("memory limits a prompt and its reply to 31,000 tokens")
    assert advice in note


def test_only_the_first_load_tries_kv_bits_for_the_advice(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(served, "_would_quantize", lambda runner: asked.append(runner) or True)
    load = served.ModelKey("m", save_model("llama", tmp_path)), LoadSettings(), int, Ranks()
    first = served.load_replacing(*load)
    served.load_replacing(*load, first.base)
    assert (first.info.can_quantize, asked) == (True, [first.runner])
