"""What a model puts in its cache, learnt from its structure and not from its name.

MLX is lazy, so running the model on a few tokens without evaluating anything gives every shape
and dtype, and the whole graph, for the cost of building it.
"""

import contextlib
import io
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.rope_utils import DynamicNTKScalingRoPE

from mlx_cache.errors import UnsupportedError
from mlx_cache.layers import state
from mlx_cache.layers.config import ModelCacheConfig
from mlx_cache.layers.handler import CacheType
from mlx_cache.layers.windows import WindowHandler
from mlx_cache.models import shards
from mlx_cache.models.libraries import is_vlm, require_text_model
from mlx_cache.models.segment_trial import segmented_modules
from mlx_cache.models.segments import ModulePath
from mlx_cache.models.widths import Widths
from mlx_cache.store.backends import Backend
from mlx_cache.store.backends.tensors import DTYPES, Misfit, Spec, Specs, difference, with_rows

DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_MEMOS = {"_qwen3_5_metadata_revision"}  # mlx-vlm's note about a batch's padding, and no state
# Operations by their labels in a graph. A compiled function's label joins those of its parts.
_ROUNDING = re.compile(r'Round|Floor(?!Divide)|Ceil|ToFP8|QQM|"Quantize"')


class SplitLimit(NamedTuple):
    """Past this many tokens, the state depends on where the prefill was split."""

    num_tokens: int
    cause: str


@dataclass(frozen=True)
class Layout:
    config: ModelCacheConfig
    needs_checkpoint: bool = False
    rows: Specs | None = None  # of one token; None if the model could not be run
    checkpoint: Specs = field(default_factory=dict)  # -1 for an axis that grows
    split_limit: SplitLimit | None = None
    refusal: str | None = None  # why the state cannot be stored at all
    has_adapter: bool = False
    vocab_size: int | None = None
    window: int = 0  # if set, all layers that are not sliceable are windows, stored as rows
    window_rows: Specs | None = None  # of one token
    checkpoint_nbytes: int = 0  # once every window is full
    # The modules to run in segments, or None if each checkpoint needs a cut of the prefill.
    segmented: Sequence[ModulePath] | None = None
    group: Any = None  # the ``mx.distributed.Group`` that shares the model, if one does
    needs_equal_graphs: bool = False  # on every rank, or MLX might order their collectives apart
    widths: Widths = field(default_factory=Widths)

    def misfit(self, cache: state.Cache, backend: Backend) -> Misfit | None:
        """Return how a caller's cache differs from this layout, if it does."""
        expected, found = self.config, ModelCacheConfig.from_cache_list(cache)
        if found.num_layers != expected.num_layers:
            return Misfit(f"it has {found.num_layers} layers, and the model {expected.num_layers}")
        for theirs, ours in zip(found.layer_configs, expected.layer_configs, strict=True):
            if theirs != ours:
                return Misfit(f"its layer {ours.layer_idx} is a {theirs}, and the model's a {ours}")
        rows = backend.specs(state.capture_rows(cache))
        others = backend.specs(state.capture_checkpoint(cache).arrays)
        if not rows and not others:
            return Misfit("it is empty")
        for name, spec in (rows | others).items():
            wanted = self.checkpoint.get(name, Spec("", (1,))).shape[:1]
            if spec.shape[:1] != (1,) and wanted == (1,):
                return Misfit(
                    f"it holds a batch of {spec.shape[0]}, and only one sequence can be stored"
                )
        if self.rows is None:
            return None
        blurred = {
            name: _blur(others[name], (size < 0 for size in spec.shape))
            for name, spec in self.checkpoint.items()
            if name in others
        }
        return difference(with_rows(rows, 1) | blurred, {**self.rows, **self.checkpoint})


def probe(model: Any, max_kv_size: int | None, backend: Backend) -> Layout:
    """Learn the model's layout. This runs no collective, so one rank may call it alone."""
    require_text_model(model)
    try:
        group = shards.group_of(model)
    except UnsupportedError as error:
        return Layout(ModelCacheConfig.from_model(model), refusal=str(error))
    if group is None:
        return _probe(model, max_kv_size, backend)
    layout = _probe(shards.on_its_own(model), max_kv_size, backend)
    refusal = layout.refusal
    if not refusal and layout.rows is None:
        refusal = "this rank's part of the model cannot be tried without the others"
    is_ordered = bool(refusal) or shards.has_ordered_collectives(
        model(mx.array([[1, 2]]), cache=make_prompt_cache(model))
    )
    if not is_ordered and layout.needs_checkpoint:  # whose captures make the graphs differ
        refusal = "the model has collectives that each rank could run in another order"
    return replace(layout, group=group, refusal=refusal, needs_equal_graphs=not is_ordered)


def _probe(model: Any, max_kv_size: int | None, backend: Backend) -> Layout:
    cache = make_prompt_cache(model, max_kv_size)
    config = ModelCacheConfig.from_cache_list(cache, ModelCacheConfig.from_model(model).model_name)
    modules = model.modules()
    try:
        leaves = list(state.leaves(cache))
    except UnsupportedError as error:
        return Layout(config, refusal=str(error))
    if any(isinstance(m, DROPOUTS) and m.training and m._p_1 < 1 for m in modules):
        return Layout(config, refusal="dropout makes the state random: call model.eval()")
    if any(type(m).__name__ == "SuScaledRoPE" and is_vlm(m) for m in modules):
        return Layout(config, refusal="mlx-vlm's LongRoPE rescales with the length of each pass")
    needs_checkpoint = state.needs_checkpoint(cache)
    has_adapter = any("lora_a" in m for m in modules)
    tokens = mx.array([[3, 4, 5]])
    try:
        with _watching_masks(leaves) as masks:
            model(mx.array([[1, 2]]), cache=cache)
            early = backend.specs(state.capture_checkpoint(cache).arrays)
            logits = model(tokens, cache=cache)
    except Exception:  # generation will show the user why; fetch and commit need no model
        return Layout(config, needs_checkpoint, has_adapter=has_adapter)

    graph = io.StringIO()
    held = [*state.capture_rows(cache).values(), *state.capture_checkpoint(cache).arrays.values()]
    mx.export_to_dot(graph, held, tokens=tokens, logits=logits)
    if shards.has_collectives(graph.getvalue()):
        return Layout(config, refusal="the model runs a collective, and holds no group for it")
    mx.eval(model)  # a lazy memo that the run left in it would be unusable on another thread
    rows = backend.specs(state.capture_rows(cache))
    late = backend.specs(state.capture_checkpoint(cache).arrays)
    limits = [
        SplitLimit(limit, f"its {type(layer).__name__} and its mask keep different tokens")
        for name, layer, handler in leaves
        if (limit := handler.split_limit(layer, masks.windows.get(name))) is not None
    ]
    limits += _model_limits(model, graph.getvalue(), masks.by_hand)
    refusal = None
    fresh = state.leaves(make_prompt_cache(model, max_kv_size))
    if any(
        used.handler.cache_type is not CacheType.CUSTOM
        and _fields(used.layer) - _MEMOS > _fields(new.layer)
        for used, new in zip(leaves, fresh, strict=True)
    ):
        refusal = "the model adds fields of its own to its cache objects"
    elif not state.token_counts(cache) <= {5}:
        refusal = "the model's cache does not advance by one for each token"
    elif odd := {spec.dtype for spec in (rows | late).values()} - DTYPES.keys():
        refusal = f"the model's cache holds {odd.pop()} arrays"
    checkpoint = {
        name: _blur(spec, map(operator.ne, spec.shape, late[name].shape))
        for name, spec in early.items()
        if name in late
    }
    # A model may embed more ids than it predicts. A smaller table is one of positions.
    tables = [m.weight.shape[0] for m in modules if isinstance(m, EMBEDDINGS)]
    vocab_size = min(
        (size for size in tables if size >= logits.shape[-1]), default=logits.shape[-1]
    )
    lowest = min(limits, default=None)
    layout = Layout(
        config,
        needs_checkpoint,
        with_rows(rows, 1),
        checkpoint,
        lowest,
        refusal,
        has_adapter,
        vocab_size,
        widths=Widths.of(model, vocab_size),
    )
    return _with_storage(model, layout, state.checkpointed(cache), late) if late else layout


def _with_storage(model: Any, layout: Layout, layers: list[state.Leaf], specs: Specs) -> Layout:
    """Decide how the layers that cannot be sliced are captured. ``specs`` are their arrays'."""
    windows = {
        n: h.window_size(layer) or 0 for n, layer, h in layers if isinstance(h, WindowHandler)
    }
    nbytes = 0
    for name, spec in specs.items():
        size = windows.get(name.rpartition(".")[0])
        nbytes += (spec.with_rows(size) if size else spec).nbytes
    layout = replace(layout, checkpoint_nbytes=nbytes)
    others = {handler.cache_type for name, _, handler in layers if name not in windows}
    if layout.split_limit or layout.refusal:
        return layout
    if not others:
        return replace(layout, window=max(windows.values()), window_rows=with_rows(specs, 1))
    if others == {CacheType.ARRAYS_CACHE}:
        return replace(layout, segmented=segmented_modules(model))
    return layout


def checkpoint_nbytes(model: Any, max_kv_size: int | None, layout: Layout) -> int:
    """Return the size of a checkpoint once every window is full, whatever the layers' classes."""
    if not layout.needs_checkpoint or layout.rows is None:
        return 0
    cache = make_prompt_cache(model, max_kv_size)
    model(mx.zeros((1, layout.config.get_max_window_size() + 8), mx.int32), cache=cache)
    return sum(array.nbytes for array in state.capture_checkpoint(cache).arrays.values())


def _model_limits(model: Any, graph: str, masks_by_hand: bool) -> Iterator[SplitLimit]:
    for module in model.modules():
        if isinstance(module, DynamicNTKScalingRoPE):
            cause = "dynamic RoPE rescales with the length of each prefill step"
            yield SplitLimit(module.max_position_embeddings, cause)
    if _rounds_activations(graph):
        yield SplitLimit(0, "it rounds its state coarsely, which magnifies the least difference")
    if masks_by_hand and _sees_ahead(model):
        yield SplitLimit(0, "its attention sees later tokens of the same prefill step")


def _rounds_activations(graph: str) -> bool:
    """Tell whether the graph rounds anything that depends on the tokens. Rounding a position or a
    weight gives the same result in every pass."""
    if not _ROUNDING.search(graph):
        return False
    dependent, roundings = {"tokens"}, []
    for label, inputs, outputs in shards.operations(graph):
        if is_dependent := not dependent.isdisjoint(inputs):
            dependent.update(outputs)
        # On a GPU, dequantizing has the label of quantizing, and only one output.
        if _ROUNDING.search(label) and (label != '"Quantize"' or len(outputs) > 1):
            roundings.append(is_dependent)
    # A model that evaluates in mid-pass cuts its graph, and then any rounding may be of state.
    return any(roundings) if "logits" in dependent else bool(roundings)


def _sees_ahead(model: Any) -> bool:
    """Tell whether a token's logits depend on the next. No other probe computes anything."""
    a, b = (
        model(mx.array([[1, second]]), cache=make_prompt_cache(model))[0, 0].astype(mx.float32)
        for second in (2, 3)
    )
    a, b = (mx.where(mx.isfinite(logits), logits, 0) for logits in (a, b))
    return bool(mx.abs(a - b).max() > 1e-3 * mx.abs(a).max())


@dataclass
class _Masks:
    windows: dict[str, int] = field(default_factory=dict)  # the widest asked of each layer
    by_hand: bool = False  # the model asked for a mask as an array, to apply it itself


@contextlib.contextmanager
def _watching_masks(leaves: list[state.Leaf]) -> Iterator[_Masks]:
    masks = _Masks()
    watched = [leaf for leaf in leaves if hasattr(leaf.layer, "make_mask") and _fields(leaf.layer)]

    def watch(name: str, make_mask: Any) -> Any:
        def spy(*args: Any, **kwargs: Any) -> Any:
            masks.windows[name] = max(masks.windows.get(name, 0), kwargs.get("window_size") or 0)
            masks.by_hand |= bool(kwargs.get("return_array"))
            return make_mask(*args, **kwargs)

        return spy

    for name, layer, _ in watched:
        layer.make_mask = watch(name, layer.make_mask)
    try:
        yield masks
    finally:
        for _, layer, _ in watched:
            del layer.make_mask


def _fields(layer: Any) -> set[str]:
    return set(getattr(layer, "__dict__", ()))


def _blur(spec: Spec, growing: Iterable[bool]) -> Spec:
    """Return the spec with -1 for each axis that grows."""
    flags = chain(growing, repeat(False))
    return Spec(spec.dtype, tuple(-1 if next(flags) else size for size in spec.shape))
