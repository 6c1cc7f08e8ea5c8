"""A model of which this process holds only a part: a share of each layer, or some of the layers."""

import functools
import io
import re
import sys
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_cache.errors import UnsupportedError
from mlx_cache.models.batching.shared_modules import rebuilt
from mlx_cache.models.segments import modules_by_path, shallow_copy

# An operation's label in a graph.
_COLLECTIVE = re.compile(r'"\w* ?(AllReduce|AllGather|ReduceScatter|Send|Recv)"')


def group_of(model: Any) -> Any:
    """Return the ``mx.distributed.Group`` that shares the model, or None if it is whole."""
    groups = [group for module in model.modules() for group in _groups(module).values()]
    sizes = {group.size() for group in groups} | _pipeline_sizes(model)
    if not sizes:
        return None
    group = groups[0] if groups else mx.distributed.init()  # a pipeline sends to the global one
    if sizes != {group.size()} or (groups and is_pipeline(model)):
        raise UnsupportedError(
            "the model is shared out among several processes, and not as one group"
        )
    return group


def is_pipeline(model: Any) -> bool:
    return bool(_pipeline_sizes(model))


def on_its_own(model: Any) -> Any:
    """Return a shallow copy of this rank's part that takes itself for the whole model.

    Its results mean nothing, but it has the same caches and kernels, and runs no collective. So a
    rank can make trials on it while the others do something else.
    """
    # MLX gives a group of one for a backend that it was built without.
    one = mx.distributed.init(backend="nccl" if sys.platform == "darwin" else "jaccl")

    def changed(fields: dict[str, Any], module: Any) -> Any:
        copy = shallow_copy(module)
        vars(copy).update(fields)
        return copy

    changes = {}
    for path, module in modules_by_path(model):
        fields: dict[str, Any] = dict.fromkeys(_groups(module), one)
        fields |= {"pipeline_size": 1, "pipeline_rank": 0} if _num_stages(module) > 1 else {}
        if fields:
            changes[path] = functools.partial(changed, fields)
    return rebuilt(model, changes)


def operations(graph: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each operation's quoted label, inputs and outputs from ``mx.export_to_dot``'s text. An
    operation comes after those that it needs."""
    for text in graph.split("[label =")[1:]:
        inputs = re.findall(r'^"(\w+)" ->', text, re.MULTILINE)
        yield text.partition(",")[0], inputs, re.findall(r'-> "(\w+)"$', text, re.MULTILINE)


def has_collectives(graph: str) -> bool:
    return bool(_COLLECTIVE.search(graph))


def has_ordered_collectives(logits: mx.array) -> bool:
    """Tell whether each collective behind these lazy logits needs the one before it.

    MLX orders any others by the shape of the whole graph. That shape differs between ranks, as
    when only one has to grow its cache, and they would then pair the wrong collectives.
    """
    graph, count = io.StringIO(), 0
    latest: dict[str, int] = {}  # by array: the number of the last collective that it needs
    mx.export_to_dot(graph, logits)
    for label, inputs, outputs in operations(graph.getvalue()):
        needed = max((latest.get(name, 0) for name in inputs), default=0)
        if _COLLECTIVE.match(label):
            if needed != count:
                return False
            needed = count = count + 1
        latest.update(dict.fromkeys(outputs, needed))
    return True


def _groups(module: Any) -> dict[str, Any]:
    fields = vars(module).items()
    return {k: v for k, v in fields if isinstance(v, mx.distributed.Group) and v.size() > 1}


def _num_stages(module: Any) -> int:
    size = vars(module).get("pipeline_size")
    return size if isinstance(size, int) else 1


def _pipeline_sizes(model: Any) -> set[int]:
    return set(map(_num_stages, model.modules())) - {1}
