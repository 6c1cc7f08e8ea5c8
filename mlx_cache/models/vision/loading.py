"""Loading an mlx-vlm model, alone or beside the one that mlx-lm has made of the same folder."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import load_tokenizer

from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.models.batching.batches import batching_verdict
from mlx_cache.models.loading.models import LoadSettings, cast_lazily
from mlx_cache.models.options import Options
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.models.vision import compat
from mlx_cache.models.vision.families import FAMILIES, family_of
from mlx_cache.models.vision.reader import PictureReader
from mlx_cache.models.vision.runner import VLMRunner
from mlx_cache.models.vision.tower import Tower
from mlx_cache.models.vision.tracked import TrackedVLM
from mlx_cache.store.backends.mlx import MLXBackend


class VisionProcessor(NamedTuple):
    """What it takes to make a prompt of a chat with pictures. It keeps no weight alive."""

    tokenizer: Any  # mlx-lm's, with the template that has a place for pictures
    reader: PictureReader


class VisionModel:
    """mlx-vlm's model, unread until ``start``. ``text`` is mlx-lm's model and tokenizer."""

    def __init__(
        self,
        folder: Path,
        adapter: Path | None,
        settings: LoadSettings,
        text: tuple[Any, Any] | None,
    ) -> None:
        dtype, trust = settings.dtype, {"trust_remote_code": settings.trust_remote_code}
        model, processor = compat.load(str(folder), adapter and str(adapter), lazy=True, **trust)
        if model.get("vision_tower", model.get("vision_model")) is None:
            raise UnsupportedError("it has no vision tower of a known kind")
        cast_lazily(model, dtype)
        if (family := family_of(model)) is None:
            known = ", ".join(FAMILIES)
            raise UnsupportedError(f"of mlx-vlm's models, only these are served: {known}")
        template = _template_of(processor, settings.chat_template)
        self._model, self._text_model = model, text[0] if text else None
        # An adapter may have changed the tower, which then stays as it is.
        self._reopen = None if adapter else functools.partial(_reopened, folder, dtype, trust)
        tokenizer = text[1] if text else None
        if tokenizer is not None and tokenizer.chat_template == template:
            own = tokenizer
        else:
            own = _own_tokenizer(folder, processor, template, **trust)
        self.tokenizer = own if tokenizer is None else tokenizer  # for text
        self.vision_processor = VisionProcessor(own, PictureReader(family, processor))

    def added_nbytes(self) -> int:
        """Return the bytes of the weights that mlx-lm's model is not expected to share."""
        own, theirs = _weights(self._model), _weights(self._text_model)
        return sum(
            {id(w): w.nbytes for p, w in own.items() if not _counterparts(p, w, theirs)}.values()
        )

    def start(self, options: Options) -> VLMRunner:
        """Read the weights, once mlx-lm's model has read its own. The tower's are read only for
        the model's identity, and then released until a picture comes."""
        _share_weights(self._model, self._text_model)
        mx.eval(self._model)
        tracked = TrackedVLM(self._model, MLXBackend(), self.vision_processor.tokenizer)
        runner = _runner_of(tracked, options, self.vision_processor.tokenizer)
        if self._reopen:
            runner.tower = Tower(self._model, self._reopen)
        return runner


def _reopened(folder: Path, dtype: str, options: dict[str, Any]) -> Any:
    cast_lazily(model := compat.load_model(folder, lazy=True, **options), dtype)
    return model


def as_given(tracked: TrackedModel) -> tuple[VLMRunner, VisionProcessor]:
    """Return what it takes to run chats on a model that the caller has from ``mlx_vlm.load``."""
    assert isinstance(tracked, TrackedVLM)
    model, processor = tracked.original(), tracked.processor
    if (family := family_of(model)) is None:
        raise UnsupportedError(tracked.refusal())
    if not hasattr(processor, "tokenizer"):
        raise InputError("a chat with one of mlx-vlm's models needs its processor")
    template = _template_of(processor, "")
    folder = Path(getattr(model, "model_path", None) or processor.tokenizer.name_or_path)
    tokenizer = _own_tokenizer(folder, processor, template, trust_remote_code=False)
    runner = _runner_of(tracked, Options(), tokenizer)
    return runner, VisionProcessor(tokenizer, PictureReader(family, processor))


def _runner_of(tracked: TrackedVLM, options: Options, tokenizer: Any) -> VLMRunner:
    if why := tracked.refusal():
        raise UnsupportedError(why)
    runner = VLMRunner(tracked, options, tokenizer)
    batching_verdict(runner)  # now, so that no request waits for the trial
    return runner


def _template_of(processor: Any, given: str) -> str:
    template = given or processor.chat_template or processor.tokenizer.chat_template
    if not isinstance(template, str):
        raise UnsupportedError("it has no chat template: give one with --chat-template")
    return template


def _own_tokenizer(folder: Path, processor: Any, template: str, trust_remote_code: bool) -> Any:
    """Load mlx-lm's form of the processor's tokenizer, which knows thinking and tool calls."""
    settings = {"trust_remote_code": trust_remote_code, "chat_template": template}
    ends = processor.tokenizer.stopping_criteria.eos_token_ids
    return load_tokenizer(folder, settings, eos_token_ids=ends)


def _share_weights(model: Any, text_model: Any) -> None:
    """Give the model the buffers of mlx-lm's wherever both hold the same values. The two libraries
    each convert a checkpoint in their own way, so every weight is read and compared, one by one."""
    own, theirs = _weights(model), _weights(text_model)
    for path in list(own):
        weight = own.pop(path)  # so that it is freed as soon as it has been replaced
        counterparts = _counterparts(path, weight, theirs)
        if (
            fresh := next((t for t in counterparts if mx.array_equal(t, weight)), None)
        ) is not None:
            model.update(tree_unflatten([(path, fresh)]))
    mx.clear_cache()


def _weights(model: Any) -> dict[str, mx.array]:
    return {} if model is None else dict(tree_flatten(model.parameters()))


def _counterparts(path: str, weight: mx.array, theirs: dict[str, mx.array]) -> list[mx.array]:
    """Return the weights that may equal this one. A library may tie the head to the embedding."""
    paths = dict.fromkeys([path, path.replace(".lm_head.", ".model.embed_tokens.")])
    found = (theirs[each] for each in paths if each in theirs)
    return [each for each in found if (each.shape, each.dtype) == (weight.shape, weight.dtype)]
