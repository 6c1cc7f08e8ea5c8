"""Tiny random checkpoints with LLaDA's and Dream's published names, and torch references."""

import json

import mlx.core as mx
import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from mlx_cache.bench.tiny import tiny_tokenizer

VOCAB, MASK = 288, 287
LLADA = {
    "model_type": "llada",
    "architectures": ["LLaDAModelLM"],
    "auto_map": {"AutoConfig": "configuration_llada.LLaDAConfig"},
    "activation_type": "silu",
    "alibi": False,
    "attention_layer_norm": False,
    "block_type": "llama",
    "d_model": 64,
    "embedding_size": VOCAB,
    "eos_token_id": 2,
    "include_bias": False,
    "include_qkv_bias": False,
    "input_emb_norm": False,
    "layer_norm_type": "rms",
    "mask_token_id": MASK,
    "mlp_hidden_size": 96,
    "n_heads": 4,
    "n_kv_heads": 4,
    "n_layers": 2,
    "rms_norm_eps": 1e-5,
    "rope": True,
    "rope_theta": 500000.0,
    "scale_logits": False,
    "vocab_size": VOCAB,
    "weight_tying": False,
}
DREAM = {
    "model_type": "Dream",
    "architectures": ["DreamModel"],
    "auto_map": {"AutoConfig": "configuration_dream.DreamConfig"},
    "eos_token_id": 256,
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 96,
    "mask_token_id": MASK,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": False,
    "vocab_size": VOCAB,
}


def _shapes(config):
    if config["model_type"] == "llada":
        block = {f"{name}.weight": (64, 64) for name in ("q_proj", "k_proj", "v_proj", "attn_out")}
        block |= {"ff_proj.weight": (96, 64), "up_proj.weight": (96, 64), "ff_out.weight": (64, 96)}
        block |= {"attn_norm.weight": (64,), "ff_norm.weight": (64,)}
        shapes = {f"blocks.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
        shapes |= {"wte.weight": (VOCAB, 64), "ln_f.weight": (64,)}
        shapes |= {} if config.get("weight_tying") else {"ff_out.weight": (VOCAB, 64)}
        return {f"model.transformer.{name}": shape for name, shape in shapes.items()}
    block = {"self_attn.o_proj.weight": (64, 64), "mlp.down_proj.weight": (64, 96)}
    for name, width in [("q", 64), ("k", 32), ("v", 32)]:
        block[f"self_attn.{name}_proj.weight"] = (width, 64)
        block[f"self_attn.{name}_proj.bias"] = (width,)
    block |= {"mlp.gate_proj.weight": (96, 64), "mlp.up_proj.weight": (96, 64)}
    block |= {"input_layernorm.weight": (64,), "post_attention_layernorm.weight": (64,)}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    ends = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCAB, 64))
    return shapes | ends | {"model.norm.weight": (64,)}


def save(folder, config, bits=None):
    """Write a checkpoint, and return its weights as a reference should see them."""
    mx.random.seed(0)
    weights, saved = {}, {}
    for name, shape in _shapes(config).items():
        noise = mx.random.normal(shape)
        weights[name] = saved[name] = 1 + 0.3 * noise if len(shape) == 1 else noise / 6
        if bits and len(shape) == 2:
            packed = mx.quantize(weights[name], group_size=32, bits=bits)
            weights[name] = mx.dequantize(*packed, group_size=32, bits=bits)
            for part, array in zip(("weight", "scales", "biases"), packed, strict=True):
                saved[name.removesuffix("weight") + part] = array
    if bits:
        config = config | {"quantization": {"group_size": 32, "bits": bits}}
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model-00001-of-00001.safetensors"), saved)
    (folder / "config.json").write_text(json.dumps(config))
    if config["model_type"] == "llada":
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(["<|eot_id|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
    else:
        _save_dreams_tokenizer(folder)
    return weights


def _save_dreams_tokenizer(folder):
    """As published: a vocabulary and merges, under a class that only the checkpoint defines."""
    vocab = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    special = {256: "<|endoftext|>", 257: "<|im_end|>"}
    settings = {
        "tokenizer_class": "DreamTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]},
        "added_tokens_decoder": {i: {"content": t, "special": True} for i, t in special.items()},
        "eos_token": special[256],
        "chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
    }
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def reference_logits(config, weights, tokens):
    """In torch: the logits ``(L, vocabulary)`` that predict each of one sequence's tokens."""
    torch = pytest.importorskip("torch")
    weights = {name: torch.from_numpy(np.array(array)) for name, array in weights.items()}
    forward = _llada if config["model_type"] == "llada" else _dream
    with torch.no_grad():
        return mx.array(forward(torch, config, weights, torch.tensor(tokens)).numpy())


def _llada(torch, config, weights, tokens):
    functional = torch.nn.functional
    weights = {name.removeprefix("model.transformer."): w for name, w in weights.items()}
    angles = torch.arange(len(tokens))[:, None] * config["rope_theta"] ** -(torch.arange(8) / 8)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return functional.rms_norm(x, (64,), weights[f"{name}.weight"], config["rms_norm_eps"])

    def rotate(x):
        turned = torch.complex(x[..., :8], x[..., 8:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    x = weights["wte.weight"][tokens]
    for block in ("blocks.0", "blocks.1"):
        h = norm(f"{block}.attn_norm", x)
        q, k, v = (linear(f"{block}.{n}_proj", h).view(-1, 4, 16).transpose(0, 1) for n in "qkv")
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v)
        x = x + linear(f"{block}.attn_out", mixed.transpose(0, 1).flatten(1))
        h = norm(f"{block}.ff_norm", x)
        gated = functional.silu(linear(f"{block}.ff_proj", h)) * linear(f"{block}.up_proj", h)
        x = x + linear(f"{block}.ff_out", gated)
    return linear("wte" if config["weight_tying"] else "ff_out", norm("ln_f", x))


def _dream(torch, config, weights, tokens):
    from transformers import Qwen2Config, Qwen2ForCausalLM

    fields = {name: value for name, value in config.items() if name != "model_type"}
    model = Qwen2ForCausalLM(Qwen2Config(**fields)).eval()
    model.load_state_dict(weights)
    everything = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool)
    logits = model(tokens[None], attention_mask=everything).logits[0]
    return torch.cat([logits[:1], logits[:-1]])
