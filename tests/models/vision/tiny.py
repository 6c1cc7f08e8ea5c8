"""Tiny random-weight instances of mlx-vlm's model classes, each with mlx-vlm's own processor."""

import copy
import functools
import importlib
import json
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx_vlm
import numpy as np
import transformers
from mlx.utils import tree_flatten
from mlx_vlm.tokenizer_utils import NaiveStreamingDetokenizer
from mlx_vlm.utils import StoppingCriteria, update_module_configs
from PIL import Image

from mlx_cache import vlm
from mlx_cache.bench.tiny import tiny_tokenizer
from tests import zoo
from tests.support import assert_same

IMAGE, VIDEO, OPEN, CLOSE, AUDIO = range(256, 261)
# So that a reply neither ends nor holds a mark, and can be part of the next prompt.
_LETTERS_ONLY = dict.fromkeys([*range(37), *range(256, 272)], -100.0)
_MARKS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<open>",
    "eoi_token": "<close>",
    "audio_token": "<audio>",
}
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "vocab_size": 272,
    "rope_theta": 100.0,
    "max_position_embeddings": 4096,
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 16,
}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_MROPE = {"type": "default", "mrope_section": [6, 5, 5]}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_HYBRID = {
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": _MROPE | {"rope_theta": 100.0, "partial_rotary_factor": 1.0},
}
_WINDOWS = {"sliding_window": 12, "sliding_window_pattern": 2, "num_hidden_layers": 4}
_GEMMA4 = _WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": 272}
_GEMMA4_TOWER = {
    "model_type": "gemma4_vision",
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 8,
    "pooling_kernel_size": 2,
    "position_embedding_size": 64,
}
_DEEP = {"deepstack_visual_indexes": [0]}
_SIGLIP = {"model_type": "siglip_vision_model"}
# A name is a package of mlx_vlm.models, optionally followed by +variant. Each has its changes to
# the text model's config and to the vision tower's.
CONFIGS = {
    "idefics3": ({"model_type": "llama"}, {}),
    "smolvlm": ({"model_type": "llama"}, {"model_type": "smolvlm_vision"}),
    "llava": ({"model_type": "llama"}, {"model_type": "clip_vision_model"}),
    "qwen2_vl": ({"rope_scaling": _MROPE}, _QWEN_TOWER | {"embed_dim": 16, "hidden_size": 64}),
    "qwen2_5_vl": (
        {"rope_scaling": _MROPE},
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ({"rope_scaling": _MROPE}, _QWEN_TOWER | _DEEP),
    "qwen3_vl_moe": ({"rope_scaling": _MROPE} | _EXPERTS, _QWEN_TOWER | _DEEP),
    "qwen3_5": (_HYBRID, _QWEN_TOWER),
    "qwen3_5_moe": (_HYBRID | _EXPERTS, _QWEN_TOWER),
    "gemma3": (_WINDOWS | {"mm_tokens_per_image": 16, "query_pre_attn_scalar": 32}, _SIGLIP),
    "gemma4": (
        _GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
        _GEMMA4_TOWER,
    ),
    "gemma4+bidirectional": (
        _GEMMA4
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        | {"use_bidirectional_attention": "vision"},
        _GEMMA4_TOWER,
    ),
    "paligemma": ({"model_type": "gemma"}, _SIGLIP | {"projection_dim": 64}),
}
CACHED = [name for name in CONFIGS if name != "paligemma"]


def picture(seed, size=(24, 16)):
    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


@dataclass
class Subject:
    model: Any
    processor: Any
    mark: str  # what stands for a picture in a prompt

    def stream(self, function, text, images, **options):
        """``text`` has an @ for each picture."""
        prompt = text.replace("@", self.mark)
        options = {"max_tokens": 4, "logit_bias": _LETTERS_ONLY} | options
        return function(self.model, self.processor, prompt, images, **options)

    def ask(self, engine, text, images=None, tolerance=2e-4, **options):
        """Generate through the engine, hold that to stock mlx-vlm, and return the last result."""
        ours = list(self.stream(vlm.stream_generate, text, images, engine=engine, **options))
        stock = {k: v for k, v in options.items() if k not in ("salt", "store", "compiled")}
        theirs = list(self.stream(mlx_vlm.stream_generate, text, images, **stock))
        assert_same(outcome(ours), outcome(theirs), tolerance)
        return ours[-1]

    def spans(self, text, images):
        """Where each run of image tokens begins and ends."""
        prompt = text.replace("@", self.mark)
        ids = mlx_vlm.prepare_inputs(self.processor, images=images, prompts=prompt)["input_ids"]
        is_image = np.pad(np.array(ids[0]) == IMAGE, 1)
        return np.flatnonzero(is_image[1:] != is_image[:-1]).reshape(-1, 2).tolist()


def outcome(results):
    told = [(r.token, r.text, r.prompt_tokens, r.finish_reason, r.token_ids) for r in results]
    return told, np.array(mx.stack([r.logprobs for r in results]).astype(mx.float32))


def _config(name, changes):
    arch, (text, tower) = name.partition("+")[0], copy.deepcopy(CONFIGS[name])
    text = _TEXT | {"model_type": arch} | text | changes
    return (text if arch.startswith("qwen2") else {}) | {
        "model_type": arch,
        "text_config": text,
        "vision_config": _TOWER | {"model_type": arch} | tower,
        "hidden_size": 64,
        "vocab_size": 272,
        "eos_token_id": [2],
        "image_token_id": IMAGE,
        "image_token_index": IMAGE,
        "video_token_id": VIDEO,
        "audio_token_id": AUDIO,
        "vision_start_token_id": OPEN,
    }


def save(name, folder, template):
    """A folder that ``mlx_vlm.load`` reads, with ``load_processor`` in place of its own.
    ``template`` has an @ for a picture."""
    subject = shared(name)
    is_tied = "lm_head" not in subject.model.language_model
    config = _config(name, {"tie_word_embeddings": is_tied} if name.startswith("qwen") else {})
    folder.mkdir(parents=True)
    weights = dict(tree_flatten(subject.model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    subject.processor.tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template.replace("@", subject.mark))
    return folder


def load_processor(folder, *_, **__):
    processor = _processor(json.loads((folder / "config.json").read_text())["model_type"])
    processor.chat_template = (folder / "chat_template.jinja").read_text()
    return processor


def build(name, **changes):
    """A new model, which the test may change."""
    arch, config = name.partition("+")[0], _config(name, changes)
    package = importlib.import_module(f"mlx_vlm.models.{arch}")
    parsed = package.ModelConfig.from_dict(config)
    mx.random.seed(0)
    model = package.Model(update_module_configs(parsed, package, config, ["text", "vision"]))
    zoo.reinit(model)
    model.eval()
    mx.eval(model.parameters())
    marks = {"qwen": "<open><image><close>", "gemma3": "<open>"}
    mark = next((mark for key, mark in marks.items() if arch.startswith(key)), "<image>")
    return Subject(model, _processor(arch), mark)


shared = functools.cache(build)


class _Resizer(transformers.SiglipImageProcessorPil):
    def __call__(self, images, **options):
        return super().__call__(images)  # LLaVA's processor passes it the tokenizer's options too


def _processor(arch):
    def processing(name):
        return importlib.import_module(f"mlx_vlm.models.{name}.processing_{name}")

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(_MARKS.values()), special_tokens=True)
    for name, mark in _MARKS.items():
        setattr(tokenizer, name, mark)
    tokenizer.image_token_id = IMAGE
    square = {"height": 16, "width": 16}
    if arch.startswith("qwen"):
        qwen = processing("qwen3_vl")
        images = qwen.Qwen3VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=4096)
        kind = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}.get(arch)
        kind = getattr(processing(arch), kind) if kind else qwen.Qwen3VLProcessor
        processor = kind(images, tokenizer, qwen.Qwen3VLVideoProcessor(patch_size=4))
    elif arch in ("idefics3", "smolvlm"):
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}, do_image_splitting=False
        )
        kind = "Idefics3Processor" if arch == "idefics3" else "SmolVLMProcessor"
        processor = getattr(processing(arch), kind)(images, tokenizer, image_seq_len=4)
    elif arch == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=square)
        processor = processing(arch).Gemma3Processor(images, tokenizer, image_seq_length=16)
    elif arch == "gemma4":
        gemma = processing(arch)
        images = gemma.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=16)
        processor = gemma.Gemma4Processor(images, tokenizer)
    else:
        images = _Resizer(size=square)
        processor = processing("llava").LlavaProcessor(images, tokenizer, patch_size=4)
    processor.detokenizer = NaiveStreamingDetokenizer(tokenizer)
    tokenizer.stopping_criteria = StoppingCriteria([2], tokenizer)
    return processor
