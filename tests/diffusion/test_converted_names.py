"""LLaDA as it is converted for MLX, where the blocks keep their authors' names."""

import json

import mlx.core as mx
import pytest

from mlx_cache.diffusion import MaskedDenoiser, load
from tests.diffusion.checkpoints import LLADA, MASK, save

OUTSIDE = {"wte": "model.embed_tokens", "ln_f": "model.norm", "blocks": "model.layers"}


def logits(folder):
    return MaskedDenoiser(load(folder)[0], [[5, 9, 200]])([[MASK, 4, MASK]])


def convert(source, target, head):
    """Returns the converted weights. The authors' names are held to torch elsewhere."""
    weights = {}
    for name, array in mx.load(str(next(source.glob("*.safetensors")))).items():
        first, rest = name.removeprefix("model.transformer.").split(".", 1)
        weights[f"{OUTSIDE.get(first, head)}.{rest}"] = array
    next(target.glob("*.safetensors")).unlink()
    mx.save_safetensors(str(target / "model.safetensors"), weights)
    return weights


@pytest.mark.parametrize("head", ["model.lm_head", "lm_head"])
@pytest.mark.parametrize("bits", [None, 4])
def test_a_conversion_gives_the_originals_logits(head, bits, tmp_path):
    original, converted = tmp_path / "original", tmp_path / "converted"
    for folder in (original, converted):
        save(folder, LLADA, bits)
    weights = convert(original, converted, head)
    assert {"model.layers.1.attn_out.weight", f"{head}.weight"} <= weights.keys()
    assert mx.array_equal(logits(converted), logits(original))


def test_a_setting_for_one_quantized_module_follows_its_name(tmp_path):
    original, converted = tmp_path / "original", tmp_path / "converted"
    for folder in (original, converted):
        save(folder, LLADA)
    weights, name = convert(original, converted, "model.lm_head"), "model.layers.0.ff_proj"
    packed = mx.quantize(weights[f"{name}.weight"], mode="mxfp8")
    weights |= {f"{name}.weight": packed[0], f"{name}.scales": packed[1]}
    mx.save_safetensors(str(converted / "model.safetensors"), weights)
    own = {"group_size": 32, "bits": 8, "mode": "mxfp8"}
    config = LLADA | {"quantization": {"group_size": 32, "bits": 4, name: own, "model.norm": False}}
    (converted / "config.json").write_text(json.dumps(config))
    module = load(converted)[0].network.layers[0].mlp.gate_proj
    assert (module.mode, module.bits) == ("mxfp8", 8)
