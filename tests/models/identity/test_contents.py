"""Each value in a model counts by its content, or the model is bypassed with the field's name."""

import collections
import dataclasses
import enum
import functools
import hashlib
import threading
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_cache
from mlx_cache import CacheEngine
from mlx_cache.models.identity.digests import Identity
from mlx_cache.models.identity.outline import Outline
from mlx_cache.store.backends.mlx import MLXBackend
from tests.store.backends.support import torch_on
from tests.support import ask, build, cold, python, shared, tokens

PROMPT = tokens(30)


class Scaled(nn.Module):
    def __init__(self, inner, setting, read):
        super().__init__()
        self.inner, self.setting, self.read = inner, setting, read

    def __call__(self, x):
        return self.inner(x) * self.read(self.setting)


@dataclasses.dataclass
class Setting:
    value: object


class Strength(enum.Enum):
    LOW, HIGH = 1.0, 3.0


class Plain:
    def __init__(self, value):
        self.value = value

    def __call__(self):
        return self.value


class Slotted:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value

    @property
    def value(self):
        return self.__value


class Secretive(Plain):
    def __getstate__(self):
        return {}


class Tagged(dict):
    def __init__(self, value):
        self.value = value


def value(setting):
    return setting.value


def call(setting):
    return setting()


def first(setting):
    return float(next(iter(setting)))


def with_attribute(number):
    def function():
        return function.value

    function.value = number
    return function


def in_the_middle(number):
    array = np.zeros(5000)  # too long for its repr to show that
    array[2500] = number
    return array


# How to make a setting of a number, and how to read the number back.
def as_module(number):
    module = types.ModuleType("settings")
    module.value, module.unused = number, threading.Lock()
    return module


def with_constructor(number):
    return type("Preset", (), {"__init__": lambda self: setattr(self, "value", number)})


KINDS = {
    "a dataclass": (Setting, value),
    "an Enum": (Strength, value),
    "a plain object": (Plain, value),
    "slots": (Slotted, value),
    "a field that pickle leaves out": (Secretive, value),
    "a namespace": (lambda n: types.SimpleNamespace(value=n), value),
    "a class attribute": (lambda n: type("Preset", (), {"value": n})(), value),
    "a class": (lambda n: type("Preset", (), {"value": n}), value),
    "a class of no module": (
        lambda n: eval(f"type('P', (), dict(value={n}))", {"__name__": "builtins"}),
        value,
    ),
    "a dict's attribute": (Tagged, value),
    "a dict's key": (lambda n: {Plain(n): 0}, lambda s: next(iter(s)).value),
    "a dict's default": (
        lambda n: collections.defaultdict(Plain(n)),
        lambda s: s.default_factory(),
    ),
    "a NumPy array": (in_the_middle, lambda s: float(s[2500])),
    "bytes": (lambda n: bytes([int(n)]), first),
    "a bytearray": (lambda n: bytearray([int(n)]), first),
    "a deque": (lambda n: collections.deque([n]), first),
    "a range": (lambda n: range(int(n), 9), first),
    "a set of objects": (lambda n: {Plain(n)}, lambda s: next(iter(s)).value),
    "a callable object": (Plain, call),
    "a bound method": (lambda n: Plain(n).__call__, call),
    "a builtin's bound method": (lambda n: n.conjugate, call),
    "a partial": (lambda n: functools.partial(value, Plain(n)), call),
    "a function's attribute": (with_attribute, call),
    "a cached function": (lambda n: functools.cache(lambda: n), call),
    "a global": (lambda n: eval("lambda: [GAIN for _ in 'a'][0]", {"GAIN": n}), call),
    "a global of another module": (lambda n: eval("lambda: m.value", {"m": as_module(n)}), call),
    "a class's constructor": (with_constructor, lambda kind: kind().value),
    "a class's dunder field": (lambda n: type("Preset", (), {"__gain__": n}), lambda s: s.__gain__),
}
MLX_KINDS = {
    "a dataclass with an array": (lambda n: Setting(mx.array(n)), value),
    "an array's method": (lambda n: mx.array([n]).sum, call),
    "a compiled function": (lambda n: mx.compile(eval(f"lambda: mx.array({n})")), call),
    "mlx-lm's arguments": (
        lambda n: dataclasses.replace(shared("llama").args, rope_theta=mx.array(n)),
        lambda s: s.rope_theta,
    ),
    "a stock module's private field": (
        lambda n: nn.GELU("none" if n == 1 else "tanh"),
        lambda s: 1.0 if s._approx == "none" else 3.0,
    ),
}


def steered(setting, read=value):
    model = build("llama")
    model.layers[0].mlp = Scaled(model.layers[0].mlp, setting, read)
    return model


def digest(model):
    return Identity(MLXBackend()).digest(model)


def cached_twice(engine, model):
    return [ask(engine, model, PROMPT)[1].cached_tokens for _ in range(2)]


@pytest.mark.parametrize("kind", KINDS | MLX_KINDS)
def test_another_setting_is_a_miss_and_an_equal_one_a_hit(kind, tmp_path):
    make, read = (KINDS | MLX_KINDS)[kind]
    models, cached = [steered(make(number), read) for number in (1.0, 3.0, 1.0)], []
    assert cold(models[0], PROMPT)[0] != cold(models[1], PROMPT)[0]
    for model in models:
        with CacheEngine(model, cache_dir=tmp_path) as engine:
            cached.append(ask(engine, model, PROMPT)[1].cached_tokens)
    assert cached == [0, 0, 29]


def set_first(array):
    array[0] = 3


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: Plain(1.0), value, lambda s: setattr(s, "value", 3.0)),
        (lambda: Slotted(1.0), value, lambda s: s.__init__(3.0)),
        (lambda: Setting(mx.ones(1)), value, lambda s: set_first(s.value)),
        (lambda: np.ones(1), first, set_first),
        (lambda: bytearray([1]), first, set_first),
        (lambda: {1}, first, lambda s: s.symmetric_difference_update({1, 3})),
        (type("Preset", (), {"value": 1.0}), value, lambda s: setattr(type(s), "value", 3.0)),
    ],
)
def test_a_change_in_place_is_noticed_between_requests_and_during_one(make, read, change):
    model = steered(make(), read)
    engine = CacheEngine(model)
    assert cached_twice(engine, model) == [0, 29]
    snapshot = engine._tracked.snapshot()
    assert snapshot.is_current()
    change(model.layers[0].mlp.setting)
    assert not snapshot.is_current()
    assert cached_twice(engine, model) == [0, 29]


def test_equal_numbers_of_other_types_are_other_settings():
    module, identity = Scaled(None, 1, None), Identity(MLXBackend())
    assert len({identity.digest(module) for module.setting in (1, 1.0, True)}) == 3


def test_a_modules_own_code_and_class_attributes_count():
    def module(**attributes):
        return type("Steering", (nn.Module,), attributes)()

    variants = [
        {"gain": 1},
        {"gain": 3},
        {"__call__": lambda _, x: x},
        {"__call__": lambda _, x: -x},
    ]
    assert len({digest(module(**each)) for each in variants * 2}) == 4


def test_a_weak_reference_counts_as_its_target():
    targets = [Plain(number) for number in (1, 3, 1)]
    assert len({digest(Scaled(None, weakref.ref(target), None)) for target in targets}) == 2


@pytest.mark.parametrize(
    ("name", "field", "change"),
    [("gpt_oss", "_limit", lambda n: n / 70), ("bailing_moe_linear", "_slope", lambda a: a * 3)],
)
def test_a_private_field_counts_once_it_is_not_what_the_constructor_made(name, field, change):
    model = build(name)
    engine = CacheEngine(model)
    ask(engine, model, PROMPT)
    for module in (each for each in model.modules() if hasattr(each, field)):
        setattr(module, field, change(getattr(module, field)))
    assert cached_twice(engine, model) == [0, 29]


def test_objects_have_the_same_digest_in_another_process():
    code = """
from tests.models.identity.test_contents import *
print(digest(Scaled(None, [{*Strength}, *(make(1.0) for make, _ in KINDS.values())], value)))
"""
    held = [{*Strength}, *(make(1.0) for make, _ in KINDS.values())]
    assert python(code).stdout.strip() == digest(Scaled(None, held, value))


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (threading.Lock, "field model.layers.0.mlp.setting.extra holds a lock"),
        (lambda: (n for n in [1]), "setting.extra holds a generator"),
        (lambda: {"sum": hashlib.sha256()}, "setting.extra.sum holds a HASH"),
        (lambda: types.ModuleType("my_settings"), "setting.extra holds a module"),
        (lambda: mx.compile(with_attribute(1)), "setting.extra holds a"),
        (lambda: nested(2000), "be identified"),
    ],
)
def test_what_cannot_be_read_is_bypassed_by_name(make, reason):
    model = steered(Plain(1.0))
    engine = CacheEngine(model)
    ask(engine, model, PROMPT)
    model.layers[0].mlp.setting.extra = make()
    with pytest.warns(UserWarning, match=reason):
        assert cached_twice(engine, model) == [0, 0]
    assert engine.last_reuse.reason.startswith("bypassed")
    assert reason in engine.last_reuse.reason


def test_a_model_id_vouches_for_what_cannot_be_read_but_not_in_a_draft_model():
    model = steered(Plain(1.0))
    model.layers[0].mlp.setting.extra = threading.Lock()
    engine = CacheEngine(model, model_id="m")
    assert cached_twice(engine, model) == [0, 29]
    with pytest.warns(UserWarning, match="holds a lock"):
        assert engine.prefill(PROMPT, draft_model=model).reason.startswith("bypassed")


def test_a_stock_model_is_flattened_as_version_0_2_0_did():
    module = nn.Sequential(nn.Linear(1, 1))
    module.layers[0].weight, module.layers[0].bias = mx.ones((1, 1)), mx.ones(1)
    module.args = dataclasses.replace(shared("llama").args, rope_scaling={"factor": 2})
    module.again, module.kinds, module.dtype, module.act = module.args, {2, 1}, mx.float16, nn.silu
    sampled = Identity(MLXBackend()).digests(Outline(module)).sampled
    assert sampled == ("930dd2dede0d83d3bc8881894e8a1bda",)
    assert not Outline(shared("llama"))._last.has_objects  # which would cost a second walk


def steered_on_torch(setting, read=value):
    from tests.api.torch_support import tiny

    class TorchScaled(torch_on("cpu").nn.Module):
        def forward(self, x):
            return self.inner(x) * self._read(self._setting)

    model, scaled = tiny(), TorchScaled()
    scaled.inner, scaled._setting, scaled._read = model.model.layers[0].mlp, setting, read
    model.model.layers[0].mlp = scaled
    return model


def cached_on_torch(model, folder):
    from tests.api.torch_support import check

    with mlx_cache.TorchEngine(model, cache_dir=folder) as engine:
        return check(engine, model, PROMPT)[1]


@pytest.mark.parametrize("kind", ["a tensor", "a dataclass", "an Enum", "slots", "a bound method"])
def test_on_torch_too_another_setting_is_a_miss(kind, tmp_path):
    make, read = KINDS.get(kind, (lambda n: Setting(torch_on("cpu").tensor(n)), value))
    models = [steered_on_torch(make(number), read) for number in (1.0, 3.0, 1.0)]
    assert [cached_on_torch(model, tmp_path).cached_tokens for model in models] == [0, 0, 29]


def test_on_torch_a_change_in_place_is_a_miss_and_a_lock_is_named(tmp_path):
    setting = Setting(torch_on("cpu").ones(1))
    model = steered_on_torch(setting)
    cached_on_torch(model, tmp_path)
    setting.value.data[0] = 3
    assert cached_on_torch(model, tmp_path).cached_tokens == 0
    setting.extra = threading.Lock()
    assert "mlp._setting.extra holds a lock" in cached_on_torch(model, tmp_path).reason


def test_on_torch_a_stock_function_counts_and_what_was_stored_before_hits(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from mlx_cache.models.torch.identity import TorchIdentity
    from tests.api.torch_support import tiny

    model, functions = tiny(hidden_act="gelu"), torch_on("cpu").nn.functional
    with monkeypatch.context() as patch:
        digests = TorchIdentity.digests
        patch.setattr(TorchIdentity, "digests", lambda *given: digests(*given)[2:])
        cached_on_torch(model, tmp_path / "earlier")
    assert cached_on_torch(model, tmp_path / "earlier").cached_tokens == 29
    cached_on_torch(model, tmp_path / "now")
    model.model.layers[0].mlp.act_fn.act = functions.relu
    assert cached_on_torch(model, tmp_path / "now").cached_tokens == 0
    assert cached_on_torch(model, tmp_path / "earlier").cached_tokens == 0
