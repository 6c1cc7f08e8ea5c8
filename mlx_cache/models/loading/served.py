"""Loading the model that the scheduler runs."""

import contextlib
import gc
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from mlx_lm.processors import load_processor
from mlx_lm.utils import load_config, load_tokenizer

from mlx_cache.errors import InputError, first_line
from mlx_cache.models import measuring
from mlx_cache.models.batching.shared_modules import arrays_in
from mlx_cache.models.identity.digests import Identity
from mlx_cache.models.loading.adapters import open_adapted
from mlx_cache.models.loading.drafts import open_draft
from mlx_cache.models.loading.generation_config import checkpoint_sampling
from mlx_cache.models.loading.models import LoadSettings, naming_failures
from mlx_cache.models.loading.shards import load_shard
from mlx_cache.models.options import Options
from mlx_cache.models.ranks import MLXRanks
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.store.backends.mlx import MLXBackend

if TYPE_CHECKING:
    from mlx_cache.models.vision.loading import VisionModel, VisionProcessor
    from mlx_cache.models.vision.runner import VLMRunner

logger = logging.getLogger("mlx_cache")

_MAX_KNOWN_ADAPTERS = 64
_LOADED_FILES = re.compile(
    r"(model.*|adapters)\.safetensors|.*config\.json|tokenizer.*|chat_template.*|[^.].*\.py"
)
_LENGTH_KEYS = (
    *("max_position_embeddings", "max_sequence_length", "max_seq_len", "n_positions"),
    *("seq_length", "context_length", "max_context_length", "model_max_length"),
)


@dataclass(frozen=True)
class ModelKey:
    """Names a model's folders. Keys with the same folders are equal, however those were named."""

    name: str = field(compare=False)  # for people
    folder: Path
    adapter: Path | None = None
    draft: Path | None = None

    def file_stamps(self) -> frozenset[tuple[Any, ...]]:
        """Return a value that changes when a file that a load reads is written or replaced."""
        stamps = set()
        for folder in filter(None, [self.folder, self.adapter, self.draft]):
            with contextlib.suppress(OSError):  # it is being replaced, or has gone
                for name in filter(_LOADED_FILES.fullmatch, os.listdir(folder)):
                    found = os.stat(path := os.path.join(folder, name))
                    stamps.add((path, found.st_ino, found.st_size, found.st_ctime_ns))
        return frozenset(stamps)


@dataclass(frozen=True)
class ModelInfo:
    """What other threads may know of the loaded model. It does not keep the weights alive."""

    key: ModelKey
    name: str  # as the store lists it
    tokenizer: Any
    processor: Any  # mlx-lm's own for pictures, or None
    context_length: int | None  # by its config
    vocab_size: int | None
    needs_checkpoint: bool
    sampling: Mapping[str, Any]  # the fields of ``Sampling`` that its generation_config.json sets
    vision_processor: "VisionProcessor | None" = None  # if mlx-vlm's model sees the pictures
    file_stamps: frozenset[Any] = frozenset()  # the key's, from just before the load
    can_quantize: bool = False  # ``--kv-bits`` would shrink the cache; only a first load finds out


@dataclass(frozen=True)
class Base:
    """What a load leaves for the next one that differs only in its adapter. It keeps no weight
    alive, so it saves reading only those that a loaded model still has."""

    key: ModelKey  # without an adapter
    file_stamps: frozenset[Any]
    weights: Mapping[str, mx.array] = field(default_factory=dict)
    tokenizer: Any = None
    draft: Callable[[], Any] = lambda: None
    identity: Identity = field(default_factory=lambda: Identity(MLXBackend()))
    by_adapter: dict[Path | None, TrackedModel] = field(default_factory=dict)  # the oldest first

    def tracked(self, model: Any, adapter: Path | None) -> TrackedModel:
        """Track the model as it was when it last had that adapter, so that no trial is repeated."""
        tracked = self.by_adapter.pop(adapter, None) or TrackedModel(
            model, MLXBackend(), self.tokenizer, identity=self.identity
        )
        tracked.follow(model)
        self.by_adapter[adapter], tracked.tokenizer = tracked, self.tokenizer
        if len(self.by_adapter) > _MAX_KNOWN_ADAPTERS:
            del self.by_adapter[next(iter(self.by_adapter))]
        return tracked


@dataclass(frozen=True)
class Loaded:
    info: ModelInfo
    runner: MLXRunner
    vision: "VLMRunner | None" = None  # for those prompts; without mlx-lm's model, also ``runner``
    base: Base | None = None


def load_replacing(
    key: ModelKey,
    settings: LoadSettings,
    make_room: Callable[[int], None],
    ranks: Ranks,
    base: Base | None = None,
) -> Loaded:
    """Load a model in place of another. ``make_room`` is given the bytes of the weights, once all
    has been checked that can be without reading one. ``base`` is that of the previous load."""
    if isinstance(ranks, MLXRanks):
        model, tokenizer, config = load_shard(key.name, settings, ranks, make_room)
        tracked = TrackedModel(model, MLXBackend(), _with_template(tokenizer, settings))
        runner = MLXRunner(tracked, _options(settings))
        info = described(key, runner, config, load_processor(model, config))
        return Loaded(replace(info, can_quantize=_would_quantize(runner)), runner)
    is_first = base is None
    with naming_failures(key.name):
        model, base, config, vision = _open(key, settings, _current_base(key, base))
        tokenizer, draft = _with_template(base.tokenizer, settings), base.draft()
        if key.draft and draft is None:
            draft = open_draft(key.draft, model, settings.dtype)[0]
            base = replace(base, draft=weakref.ref(draft))
        processor = load_processor(model, config)
        models = [each for each in (model, draft) if each is not None]
        if model is not None and processor is None and config.get("vision_config"):
            with _optional_vision(key):
                vision = _open_vision(key, settings, (model, tokenizer))
        weights_nbytes = sum(weight.nbytes for weight in arrays_in(models))
        vision = _make_room_for(vision, weights_nbytes, key, make_room)
        gc.collect()
        mx.clear_cache()
        mx.eval(models)
        options = _options(settings, draft)
        seeing = None
        if vision:
            with _optional_vision(key, is_optional=model is not None):
                seeing = vision.start(options)
    if model is None and seeing:
        runner = seeing
    else:
        runner = MLXRunner(base.tracked(model, key.adapter), options)
    if seeing:
        both = arrays_in([*models, seeing.original])
        runner.weights_nbytes = seeing.weights_nbytes = mx.get_array_buffer_size(both)
    info = replace(
        described(key, runner, config, processor),
        vision_processor=vision.vision_processor if vision and seeing else None,
        can_quantize=is_first and _would_quantize(runner),
    )
    return Loaded(info, runner, seeing, base)


def _options(settings: LoadSettings, draft: Any = None) -> Options:
    options, _ = Options.split({"draft_model": draft, **settings.options})
    return replace(options, rounds_kv_start=True)


def _with_template(tokenizer: Any, settings: LoadSettings) -> Any:
    if settings.use_default_chat_template and tokenizer.chat_template is None:
        tokenizer.chat_template = tokenizer.default_chat_template
    return tokenizer


def _require_quantizable(runner: MLXRunner) -> None:
    """Raise now what the first long request would. The pass is never evaluated."""
    try:
        runner.cache_of_zeros(2, quantized=True)
    except Exception as error:  # from the model's own code
        raise InputError(
            f"--kv-bits cannot be applied to its cache: {first_line(error)}"
        ) from error


def _would_quantize(runner: MLXRunner) -> bool:
    """Tell whether ``--kv-bits 8`` would be accepted, and would save memory."""
    if runner.options.kv_bits is not None:
        return False
    trial = type(runner)(runner.tracked, replace(runner.options, kv_bits=8))
    try:
        _require_quantizable(trial)
    except InputError:
        return False
    return measuring.can_quantize(runner.layouts)


def described(key: ModelKey, runner: MLXRunner, config: Any, processor: Any) -> ModelInfo:
    if runner.options.kv_bits is not None:
        with naming_failures(key.name), runner.ranks.together():
            _require_quantizable(runner)
    text_config = config | (config.get("text_config") or {})
    return ModelInfo(
        *(key, runner.name, runner.tokenizer, processor, context_length(text_config)),
        *(runner.vocab_size, any(runner.ranks.gather(runner.needs_checkpoint))),
        {} if key.folder == Path() else checkpoint_sampling(key.folder, runner.vocab_size),
    )


def _current_base(key: ModelKey, previous: Base | None) -> Base:
    """Return the previous base if it came from the files that the key names, as they are now."""
    key = replace(key, adapter=None)
    stamps = key.file_stamps()
    is_current = previous and (previous.key, previous.file_stamps) == (key, stamps)
    return previous if previous and is_current else Base(key, stamps)


def _open(
    key: ModelKey, settings: LoadSettings, base: Base
) -> tuple[Any, Base, Any, "VisionModel | None"]:
    """Return mlx-lm's model, its base and its config, and None. For a vision model that mlx-lm
    cannot load, the first is None and the last is mlx-vlm's model."""
    config, tokenizer = load_config(key.folder), base.tokenizer
    try:
        model, config, weights = open_adapted(key.folder, key.adapter, settings, base.weights)
        if tokenizer is None:
            how, ends = settings.keywords["tokenizer_config"], config.get("eos_token_id")
            tokenizer = load_tokenizer(key.folder, how, eos_token_ids=ends)
        return model, replace(base, weights=weights, tokenizer=tokenizer), config, None
    except Exception as refusal:
        if not config.get("vision_config"):
            raise
        try:
            vision = _open_vision(key, settings)
        except Exception as error:
            raise InputError(f"{first_line(error)} (mlx-lm says: {first_line(refusal)})") from error
        return None, replace(base, tokenizer=vision.tokenizer), config, vision


def _open_vision(
    key: ModelKey, settings: LoadSettings, text: tuple[Any, Any] | None = None
) -> "VisionModel":
    """Open mlx-vlm's model. ``text`` is mlx-lm's model and tokenizer, if it has them."""
    if key.draft:
        raise InputError("a draft model cannot see pictures")
    if key.adapter and text:
        raise InputError("the adapter is for mlx-lm's model, which cannot see pictures")
    from mlx_cache.models.vision.loading import VisionModel  # without the extra, this names it

    return VisionModel(key.folder, key.adapter, settings, text)


def _make_room_for(
    vision: "VisionModel | None", text_nbytes: int, key: ModelKey, make_room: Callable[[int], None]
) -> "VisionModel | None":
    """Make room for both models and return ``vision``, or None if only mlx-lm's fits."""
    if vision:
        with _optional_vision(key, is_optional=text_nbytes > 0):
            make_room(text_nbytes + vision.added_nbytes())
            return vision
    make_room(text_nbytes)
    return None


@contextlib.contextmanager
def _optional_vision(key: ModelKey, *, is_optional: bool = True) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # mlx-vlm, its processors and MLX each raise their own kinds
        if not is_optional:
            raise
        logger.warning("serving %s for text only: %s", key.name, first_line(error))


def context_length(config: Mapping[str, Any]) -> int | None:
    """Return how many tokens the model was made for, or None if its config does not say."""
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
