"""What mlx-cache assumes of mlx-lm's private names."""

import ast
import inspect
from pathlib import Path

import mlx.core as mx
from mlx_lm.models import base, llama
from mlx_lm.models.cache import RotatingKVCache

from mlx_cache.layers.windows import RotatingKVCacheHandler
from mlx_cache.models import compat
from tests.support import ROOT, shared


def rows(*values):
    return mx.array(values, mx.float32).reshape(1, 1, -1, 1)


def test_no_other_package_uses_a_private_name_of_mlx_lms():
    """The names come from mlx-lm's source, so a new use is found too."""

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
    ours, listed = set(defined(others)), {"_idx", "_process_prompt"}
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
