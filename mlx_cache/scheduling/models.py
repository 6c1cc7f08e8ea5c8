"""Loading the model that the scheduler runs."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import load
from mlx_lm.processors import load_processor

from mlx_cache.backends.mlx import MLXBackend
from mlx_cache.errors import InputError, first_line
from mlx_cache.loading.models import cast_lazily
from mlx_cache.runners.mlx_model import TrackedModel
from mlx_cache.runners.mlx_options import Options
from mlx_cache.runners.mlx_runner import MLXRunner
from mlx_cache.scheduling.costs import arrays_in

_LENGTH_KEYS = (
    *("max_position_embeddings", "max_sequence_length", "max_seq_len", "n_positions"),
    *("seq_length", "context_length", "max_context_length", "model_max_length"),
)


class LoadError(InputError):
    def __init__(self, name: str, cause: object) -> None:
        super().__init__(f"cannot load the model {name!r}: {cause}")


@dataclass(frozen=True)
class ModelKey:
    """Two keys are equal if they lead to the same folders, however those were named."""

    name: str = field(compare=False)  # for people
    folder: Path
    adapter: Path | None = None
    draft: Path | None = None


@dataclass(frozen=True)
class LoadSettings:
    dtype: str = "auto"
    trust_remote_code: bool = False
    chat_template: str = ""
    use_default_chat_template: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of ``Options``


@dataclass(frozen=True)
class ModelInfo:
    """What other threads may know of the loaded model. It does not keep the weights alive."""

    key: ModelKey
    name: str  # as the store lists it
    tokenizer: Any
    processor: Any  # of pictures, or None
    context_length: int | None  # by its config
    vocab_size: int | None
    needs_checkpoint: bool


@dataclass(frozen=True)
class Loaded:
    info: ModelInfo
    runner: MLXRunner
    num_heads: int | None


def load_replacing(
    key: ModelKey, settings: LoadSettings, make_room: Callable[[int], None]
) -> Loaded:
    """All that can be checked without reading a weight is checked first. Only then is ``make_room``
    called, with the bytes of the weights."""
    trust = {"trust_remote_code": settings.trust_remote_code}
    template = {"chat_template": settings.chat_template} if settings.chat_template else {}
    try:
        model, tokenizer, config = load(
            str(key.folder),
            tokenizer_config=trust | template,
            adapter_path=key.adapter and str(key.adapter),
            lazy=True,
            return_config=True,
            **trust,
        )
        if settings.use_default_chat_template and tokenizer.chat_template is None:
            tokenizer.chat_template = tokenizer.default_chat_template
        draft = load(str(key.draft), lazy=True)[0] if key.draft else None
        processor = load_processor(model, config)
        models = [model] if draft is None else [model, draft]
        for each in models:
            cast_lazily(each, settings.dtype)
        make_room(sum(weight.nbytes for weight in arrays_in(models)))
        gc.collect()
        mx.clear_cache()
        mx.eval(models)
    except Exception as error:  # the tokenizer and MLX each raise their own kinds
        raise LoadError(key.name, first_line(error) or type(error).__name__) from error
    tracked = TrackedModel(model, MLXBackend(), tokenizer)
    runner = MLXRunner(tracked, Options(draft_model=draft, **settings.options))
    text_config = config | (config.get("text_config") or {})
    info = ModelInfo(
        *(key, tracked.name, tokenizer, processor, context_length(text_config)),
        *(runner.vocab_size, runner.needs_checkpoint),
    )
    return Loaded(info, runner, _whole(text_config, "num_attention_heads", "n_heads", "n_head"))


def context_length(config: Mapping[str, Any]) -> int | None:
    """How many tokens the model was made for, or None if its config does not say."""
    length = _whole(config, *_LENGTH_KEYS)
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if length is None or not isinstance(scaling, dict):
        return length
    kind, factor = scaling.get("rope_type") or scaling.get("type"), scaling.get("factor")
    # Gemma's length has its factor in it already, as has that of every other kind of scaling.
    is_scaled = str(config.get("model_type")).startswith("gemma")
    if kind not in ("linear", "dynamic", "yarn") or is_scaled or not factor:
        return length
    trained = _whole(scaling, "original_max_position_embeddings") or length
    return max(length, int(trained * factor))


def _whole(config: Mapping[str, Any], *names: str) -> int | None:
    return next((v for v in map(config.get, names) if isinstance(v, int) and v > 0), None)
