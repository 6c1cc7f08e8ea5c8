"""What mlx-cache assumes of mlx-lm's private names."""

import ast
import inspect
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import base, llama
from mlx_lm.models.cache import BatchRotatingKVCache, RotatingKVCache

from mlx_cache import UnsupportedError
from mlx_cache.layers.windows import RotatingKVCacheHandler
from mlx_cache.models import compat
from tests.support import ROOT, shared

NAMES = [(purpose, *pair) for purpose, pairs in compat.PRIVATE_NAMES.items() for pair in pairs]


def rows(*values):
    return mx.array(values, mx.float32).reshape(1, 1, -1, 1)


@pytest.mark.parametrize(("purpose", "owner", "name"), NAMES, ids=[name for *_, name in NAMES])
def test_a_missing_name_is_named_with_what_to_install(purpose, owner, name, monkeypatch):
    compat.require_names(purpose)
    if hasattr(owner, name):
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, "__init__", lambda self: None)
    with pytest.raises(UnsupportedError, match=rf"needs .*\.{name}, .* pip install mlx-lm=="):
        compat.require_names(purpose)


def test_no_other_package_uses_a_private_name_of_mlx_lms():
    """The names come from mlx-lm's source, so one that ``PRIVATE_NAMES`` lacks is found too."""

    def nodes(path):
        return ast.walk(ast.parse(path.read_text()))

    def defined(paths):
        for node in (node for path in paths for node in nodes(path)):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                ):
                    yield name
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    yield name

    def used(node):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in ours:
                return []
            case ast.Attribute(attr=name):  # both projects have a `_model`, for example
                return [name] if name in listed or name not in ours else []
            case ast.ImportFrom(module=str(module)) if module.startswith("mlx_lm"):
                return [alias.name for alias in node.names]
            case ast.Call(args=[_, ast.Constant(value=name), *_]):  # getattr and its kin
                return [name]
        return []

    sources = list((ROOT / "mlx_cache").rglob("*.py"))
    others = [path for path in sources if path != Path(compat.__file__)]
    ours, listed = set(defined(others)), {name for *_, name in NAMES}
    theirs = defined(Path(inspect.getfile(base)).parents[1].rglob("*.py"))
    private = {name for name in theirs if name.startswith("_") and not name.endswith("__")}
    users = {p for p in sources for node in nodes(p) if private.intersection(used(node))}
    assert users - set(others), "the search finds nothing, even in models/compat.py"
    assert users & set(others) == set()


def test_the_next_slot_is_where_a_ring_writes():
    ring = RotatingKVCache(3)
    ring.update_and_fetch(rows(1, 2, 3), rows(1, 2, 3))
    assert RotatingKVCacheHandler().next_slot(ring) == 3
    RotatingKVCacheHandler().set_next_slot(ring, 1)
    assert ring.update_and_fetch(rows(4), rows(4))[0].flatten().tolist() == [1, 4, 3]


def test_unwinding_puts_a_batchs_ring_in_the_order_of_time():
    ring = BatchRotatingKVCache(3, [0])
    for step in (rows(1, 2, 3), rows(4)):
        ring.update_and_fetch(step, step)
    assert ring.keys.flatten().tolist() == [4, 2, 3]
    compat.unwind_rings([ring])
    assert ring.keys.flatten().tolist() == [2, 3, 4]


def test_the_prefill_batch_has_the_uids_and_the_cache_that_the_model_is_given():
    seen = []
    generator = BatchGenerator(lambda tokens, cache: seen.append(cache))
    uids = generator.insert([[5, 6, 7], [8, 9, 10]], caches=[[], []])
    generator.next()
    batch = compat.prefill_batch(generator)
    assert batch.uids == uids
    assert seen[0] is batch.prompt_cache


def test_a_models_attention_is_looked_up_in_its_module_and_put_back():
    model, calls = shared("llama"), []

    def wrap(attend):
        hook = lambda *a, **k: calls.append(1) or attend(*a, **k)  # noqa: E731
        hook.__wrapped__ = attend
        return hook

    with compat.wrapping_attention(compat.attention_modules(model), wrap):
        model(mx.array([[1]]))
    assert len(calls) == len(model.layers)
    assert llama.scaled_dot_product_attention is base.scaled_dot_product_attention
