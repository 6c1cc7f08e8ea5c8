"""Changes to a model, and differences in rounding."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.utils import linear_to_lora_layers


def attention(model):
    return model.layers[0].self_attn


def add_adapter(model):
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
    layer = attention(model).k_proj
    layer.lora_b = mx.random.normal(layer.lora_b.shape)


def edit_one_value_in_place(model):
    attention(model).v_proj.linear.weight[3, 5] += 1


def swap_layers(model):
    model.model.layers.reverse()


CHANGES = {
    "a weight replaced": lambda m: m.model.embed_tokens.update(
        {"weight": m.model.embed_tokens.weight * 2}
    ),
    "one value edited in place": edit_one_value_in_place,
    "the adapter rescaled": lambda m: setattr(attention(m).k_proj, "scale", 3.0),
    "another dtype": lambda m: m.set_dtype(mx.bfloat16),
    "another RoPE base": lambda m: setattr(attention(m).rope, "base", 500),
    "another argument": lambda m: setattr(m.args, "rope_theta", 500),
    "layers swapped": swap_layers,
    "quantized": lambda m: nn.quantize(m, 32, 8),
}


def last_bits(values):
    steps = np.random.default_rng(0).integers(-3, 4, values.shape, np.int32) * np.isfinite(values)
    return (values.view(np.int32) + steps).view(np.float32)


def one_value(values):
    values[1] *= 1.00001
    return values
