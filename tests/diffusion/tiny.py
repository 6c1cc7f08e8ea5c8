"""Real model classes at tiny size, with random weights."""

import mlx.core as mx
import pytest
from mlx.utils import tree_map

MASK = 63


def llada2(**changes):
    module = pytest.importorskip("mlx_vlm.models.llada2_moe")
    config = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 64,
        "moe_intermediate_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "rope_theta": 100.0,
        "mask_token_id": MASK,
        "pad_token_id": 62,
    }
    model = module.Model(module.ModelConfig(**config | changes))
    mx.random.seed(0)

    def draw(weight):
        noise = mx.random.normal(weight.shape)
        return 1 + 0.1 * noise if weight.ndim == 1 else noise * weight.shape[-1] ** -0.5

    model.update(tree_map(draw, model.parameters()))
    mx.eval(model.parameters())
    return model


def flux2():
    """The transformer, and its arguments after the latents ``(1, 16, 8)``."""
    module = pytest.importorskip("mlx_vlm.models.flux2.transformer.transformer")
    mx.random.seed(0)
    transformer = module.Flux2Transformer(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        timestep_guidance_channels=16,
        axes_dims_rope=(4, 4, 4, 4),
    )
    inputs = {
        "encoder_hidden_states": mx.random.normal((1, 3, 12)),
        "img_ids": mx.array([[0, row // 4, row % 4, 0] for row in range(16)]),
        "txt_ids": mx.array([[0, 0, 0, row] for row in range(3)]),
    }
    return transformer, inputs


def tokens(*shape, seed=0):
    return mx.random.randint(0, 62, shape, key=mx.random.key(seed))
