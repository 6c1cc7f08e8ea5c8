import argparse

import mlx.core as mx
import pytest

from mlx_cache.bench import diffusion
from mlx_cache.bench.diffusion import llada
from mlx_cache.diffusion import FeatureCache

pytestmark = pytest.mark.slow


def run(*arguments):
    parser = argparse.ArgumentParser()
    diffusion.add_arguments(parser)
    return diffusion.run(parser.parse_args(arguments), lambda _: None)


@pytest.fixture
def small_shapes(monkeypatch):
    sizes = {"PROMPT_TOKENS": 16, "RESPONSE_TOKENS": 8, "WIDTH": 32, "NUM_LAYERS": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(llada, name, size)
    mx.disable_compile()
    yield
    mx.enable_compile()


def test_the_llada_table_compares_with_the_uncached_run(small_shapes, monkeypatch):
    [table] = run("--only", "llada")
    assert "100.0% of the rows" not in table.note
    assert table.rows[2]["unchanged %"] < table.rows[0]["unchanged %"] == 100
    monkeypatch.setattr(llada, "FeatureCache", lambda: FeatureCache(1, 1, 1))
    [exact] = run("--only", "llada")
    assert "100.0% of the rows" in exact.note
    assert exact.rows[1]["unchanged %"] == 100


@pytest.mark.full
def test_the_image_table_gives_the_baselines_the_same_work(monkeypatch, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from mlx_cache.bench.diffusion import images

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    network = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    monkeypatch.setattr(images, "load", lambda: (network.requires_grad_(False), {}))
    monkeypatch.setattr(images, "CONVERGED_STEPS", 60)
    [table] = run("--only=images", "--seeds=1", f"--plot={tmp_path}/a.png")
    full, fewer, predicted, _, _, solver = (row["evaluations"].median for row in table.rows)
    assert full == 50 > fewer == predicted == solver
    assert all(row["dB to every step"].median > 0 for row in table.rows[1:])
    assert (tmp_path / "a.png").stat().st_size
