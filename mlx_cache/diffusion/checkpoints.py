"""Loading LLaDA and Dream checkpoints onto mlx-lm's Llama and Qwen2 classes."""

import json
import re
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import try_to_load_from_cache
from mlx_lm.models import llama, qwen2
from mlx_lm.utils import load_model, load_tokenizer
from transformers import PretrainedConfig

from mlx_cache.diffusion.llama import LlamaAdapter
from mlx_cache.errors import CacheError, UnsupportedError, first_line
from mlx_cache.models.loading.models import LoadError, fetch_model, model_folder, naming_failures

Config = dict[str, Any]

# By model type, the settings for which mlx-lm's blocks compute what the published code does.
_SUPPORTED: dict[str, Config] = {
    "llada": {
        "block_type": "llama",
        "activation_type": "silu",
        "layer_norm_type": "rms",
        "rope": True,
        "alibi": False,
        "include_bias": False,
        "include_qkv_bias": False,
        "attention_layer_norm": False,
        "input_emb_norm": False,
        "scale_logits": False,
        "clip_qkv": None,
        "rope_scaling": None,
    },
    "dream": {"hidden_act": "silu", "rope_scaling": None},
}
# LLaDA's authors begin every name with "model.transformer.". Conversions for MLX have Llama's names
# outside the blocks, except for the head, and inside a block either the authors' or Llama's.
_LLADA_PREFIXES = {
    "model.transformer.wte": "model.embed_tokens",
    "model.transformer.ln_f": "model.norm",
    "model.transformer.ff_out": "lm_head",
    "model.transformer.blocks": "model.layers",
    "model.lm_head": "lm_head",
}
_LLADA_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "up_proj": "mlp.up_proj",
    "ff_proj": "mlp.gate_proj",
    "ff_out": "mlp.down_proj",
}
_CONFIG = "config.json"
_END_OF_TURN = {"llada": "<|eot_id|>", "dream": "<|im_end|>"}


def load(name: str | Path) -> tuple[LlamaAdapter, Any]:
    """Load a LLaDA or Dream model and its tokenizer, from a folder or the Hugging Face Hub.

    The checkpoint may be quantized. None of its Python files is run.
    """
    try:
        config = _read_config(name)
        family = _checked_family(config)
        folder = fetch_model(name, ["*.json", "model*.safetensors", "*.txt", "*.jinja"])
        network, config = _load_network(folder, family, config)
        model = LlamaAdapter(network, config["mask_token_id"], shifts_logits=family == "dream")
        if model.mask_id not in range(model.vocab_size):
            raise ValueError(f"mask_token_id {model.mask_id!r} is outside the vocabulary")
        return model, _load_tokenizer(folder, family, config)
    except CacheError:
        raise
    except Exception as error:  # the hub, the tokenizer and MLX each raise their own kinds
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise LoadError(name, cause) from error


def is_diffusion_model(name: str, *, must_exist: bool) -> bool:
    """Tell whether ``name`` is LLaDA or Dream."""
    model_folder(name)  # a missing folder is an error for any kind of model
    try:
        with naming_failures(name):
            return _family(_read_config(name)) in _SUPPORTED
    except LoadError:
        if must_exist:
            raise
        return False  # whoever loads the model next reports the cause


def _read_config(name: str | Path) -> Config:
    cached = None if model_folder(name) else try_to_load_from_cache(str(name), _CONFIG)
    path = Path(cached) if isinstance(cached, str) else fetch_model(name, [_CONFIG]) / _CONFIG
    return dict(json.loads(path.read_bytes()))


def _family(config: Config) -> str:
    return str(config.get("model_type")).lower()


def _checked_family(config: Config) -> str:
    family = _family(config)
    if family not in _SUPPORTED:
        raise UnsupportedError(f"only LLaDA and Dream load here, not the model type {family!r}")
    if "num_experts" in config:  # LLaDA-MoE has LLaDA's model type
        raise UnsupportedError(f"{family} with experts (num_experts) is not supported")
    for field, supported in _SUPPORTED[family].items():
        if config.get(field, supported) != supported:
            raise UnsupportedError(
                f"{family} is supported with {field} = {supported!r}, not {config[field]!r}"
            )
    return family


class _LLaDA(llama.Model):
    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        return super().sanitize({_llama_name(name): array for name, array in weights.items()})


def _llama_name(name: str) -> str:
    """Translate the name of one of LLaDA's weights or modules to Llama's."""
    for published, ours in _LLADA_PREFIXES.items():
        if name.startswith(published):
            name = ours + name.removeprefix(published)
    in_block = r"^(model\.layers\.\d+\.)(\w+)"
    return re.sub(in_block, lambda m: m[1] + _LLADA_BLOCK_NAMES.get(m[2], m[2]), name)


def _load_network(folder: Path, family: str, config: Config) -> tuple[Any, Config]:
    fields = {"rope_theta": config["rope_theta"]}  # mlx-lm's defaults are not these models'
    if family == "dream":
        classes = qwen2.Model, qwen2.ModelArgs
        fields["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
    else:
        classes = _LLaDA, llama.ModelArgs
        fields |= {
            "hidden_size": config["d_model"],
            "num_hidden_layers": config["n_layers"],
            "num_attention_heads": config["n_heads"],
            "num_key_value_heads": config.get("n_kv_heads"),
            "intermediate_size": config["mlp_hidden_size"],
            "vocab_size": config.get("embedding_size") or config["vocab_size"],
            "tie_word_embeddings": config["weight_tying"],
        }
        if quantization := config.get("quantization"):  # it may have settings for single modules
            fields["quantization"] = {_llama_name(k): v for k, v in quantization.items()}
    network, config = load_model(
        folder, model_config=fields, get_model_classes=lambda config: classes
    )
    return network, config


def _load_tokenizer(folder: Path, family: str, config: Config) -> Any:
    # Given no config, transformers would read the model's and warn that it does not know the type.
    options: Config = {"trust_remote_code": False, "config": PretrainedConfig()}
    if family == "dream":
        options["tokenizer_type"] = "qwen2"  # Dream's own class is a copy of Qwen2's
    tokenizer = load_tokenizer(folder, options, eos_token_ids=config.get("eos_token_id"))
    if _END_OF_TURN[family] in tokenizer.get_vocab():
        tokenizer.add_eos_token(_END_OF_TURN[family])
    return tokenizer
