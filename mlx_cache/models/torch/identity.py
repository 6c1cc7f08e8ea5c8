"""A torch model's identity: a digest of its content, checked again at every request."""

import copy
import threading
from typing import Any

import numpy as np
import xxhash

from mlx_cache.dependencies import require
from mlx_cache.models.identity.contents import Flattener, Items, Place, fields_of
from mlx_cache.models.identity.patches import patches
from mlx_cache.models.identity.weights import hash_whole, sample, sampled_among, without_paths
from mlx_cache.reuse.runner import Sampled
from mlx_cache.store.backends.torch import TorchBackend, torch

_CONFIG = require("transformers", extra="torch", purpose="TorchEngine").PretrainedConfig
_PLAIN = (int, float, bool, str)
_ADAPTER_FIELDS = ("_active_adapter", "_disable_adapters")  # PEFT keeps these private
# Every module's own bookkeeping, and what tells where a model came from or how tokens are chosen.
_NOT_SETTINGS = {*vars(torch.nn.Module())} - {"training"} | {
    *("name_or_path", "_commit_hash", "transformers_version", "hf_quantizer", "hf_device_map"),
    "generation_config",
    "forward",  # ``unkeyed`` refuses any but the class's own
}


class TorchOutline(Flattener):
    """Flattens a model's patches and all that its modules hold, except parameters and buffers."""

    libraries = Flattener.libraries | {"torch", "transformers", "kernels", "peft"}

    def __init__(self, model: Any, backend: TorchBackend) -> None:
        super().__init__()
        self._backend, self._registered = backend, set(map(id, model.modules()))
        self._private: list[tuple[str, Any]] = []
        self.modules: list[Any] = []
        self.has_loose_tensors = False
        self.flatten(model)
        if found := patches(map(type, self.modules), "torch"):
            self.add_extras(found)
        self.is_patched = bool(found)
        if self.has_foreign_code:  # which may read any module's private fields
            self.add_extras([*self._private])

    def add_new(self, value: Any) -> Place | None:
        if not isinstance(value, torch.nn.Module):
            return super().add_new(value)
        self.modules.append(value)
        is_stock, items = self.is_known(type(value).__module__), [*value._modules.items()]
        for name, field in (vars(value) if is_stock else fields_of(value)).items():
            if name not in _NOT_SETTINGS:
                is_private = is_stock and name[0] == "_" and name not in _ADAPTER_FIELDS
                (self._private if is_private else items).append((name, field))
        if id(value) not in self._registered:
            items += (*value._parameters.items(), *value._buffers.items())
        return self.add_items([*items, ("__class__", type(value))])

    def parts(self, value: Any) -> Items:
        if isinstance(value, torch.Tensor):  # neither a parameter nor a buffer: read it whole
            self.has_loose_tensors = True
            bits = self._backend.to_host({"": value})[""]
            return [(str(self._backend.spec(value)), bits.tobytes())]
        if isinstance(value, torch.dtype | torch.device):
            return [("name", str(value))]
        if isinstance(value, _CONFIG):
            known = {k: v for k, v in vars(value).items() if k not in _NOT_SETTINGS}
            return [*sorted(known.items()), ("__class__", type(value))]
        return super().parts(value)


class TorchIdentity:
    """Hashes each weight once, and again only when it has changed."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._glance: Any = None
        self._digests: list[str] = []
        self._hashes: dict[str, tuple[Any, bytes]] = {}  # by name: a glance at it, and its hash

    def digests(self, model: Any, outline: TorchOutline) -> list[str]:
        """Return the digest, and then those that earlier releases had in its place."""
        named = (*model.named_parameters(), *model.named_buffers())
        weights = {name: tensor.detach() for name, tensor in named}
        settings = repr([without_paths(model.config.to_dict()), _settings(model)])
        glances = {name: self._glance_at(weight) for name, weight in weights.items()}
        rest = [settings, outline.settings]
        with self._lock:
            if (glance := (repr(rest), glances)) != self._glance:
                self._hashes = {n: self._hashed(n, weights[n], glances[n]) for n in weights}
                whole = [(n, glances[n][0], self._hashes[n][1]) for n in weights]
                first = self._sampled(weights, settings)
                self._digests = [_digest_of([rest, whole]), _digest_of([first, outline.settings])]
                # Version 0.1 read only plain public fields, which is enough for a stock model.
                self._digests += [first] if self._is_stock(model, outline) else []
                self._glance = glance
            return self._digests[: 1 if outline.is_patched else None]  # they saw no patch

    def _glance_at(self, weight: Any) -> tuple[Any, ...]:
        """Return a cheap summary that changes when the weight does.

        torch counts writes to a tensor, but not those through ``.data``. So each row's bits are
        summed too, on the device. Two changed signs cancel there, so a column is read as well.
        """
        rows = torch.atleast_2d(weight).contiguous().view(torch.uint8)
        words = rows.view(torch.int32) if rows.shape[-1] % 4 == 0 and rows.numel() else rows
        summary = {"sums": words.sum(-1, dtype=torch.int32), "column": words[..., :1].contiguous()}
        digest = xxhash.xxh3_128(
            b"".join(b.tobytes() for b in self._backend.to_host(summary).values())
        )
        version = weight.is_inference() or weight._version
        return str(self._backend.spec(weight)), weight.data_ptr(), version, digest.digest()

    def _hashed(self, name: str, weight: Any, glance: Any) -> tuple[Any, bytes]:
        known = self._hashes.get(name)
        if known and known[0] == glance:
            return known
        return glance, hash_whole([self._backend.to_host({name: weight})[name]])[0]

    def _is_stock(self, model: Any, outline: TorchOutline) -> bool:
        if outline.has_foreign_code or outline.has_loose_tensors:
            return False
        try:
            with torch.device("meta"):
                fresh = type(model)(copy.deepcopy(model.config)).train(model.training)
            return TorchOutline(fresh, self._backend).settings == outline.settings
        except Exception:  # a wrapper, such as PEFT's, is not made from a config
            return False

    def _sampled(self, weights: dict[str, Any], settings: str) -> str:
        digest = xxhash.xxh3_128(settings.encode())
        for name, weight in weights.items():
            digest.update(f"{name}{self._backend.spec(weight)}".encode())
            for part in sample(weight):
                bits = self._backend.to_host({name: part})[name]
                digest.update(np.ascontiguousarray(bits).reshape(-1).data)
        return digest.hexdigest()


def sampled(model: Any) -> Sampled:
    """Tell which weights earlier releases hashed only in part."""
    return sampled_among(
        (path, weight, isinstance(module, torch.nn.Embedding))
        for path, module in model.named_modules()
        for weight in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )


def _digest_of(parts: list[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def unkeyed(modules: list[Any]) -> str | None:
    """Return what may change the state without entering a digest, such as a hook, or None."""
    everywhere = torch.nn.modules.module
    hooks = [*everywhere._global_forward_hooks.values()]
    hooks += everywhere._global_forward_pre_hooks.values()
    for module in modules:
        hooks += (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        fields = vars(module)
        if "forward" in fields and fields["forward"] != type(module).forward.__get__(module):
            return f"the forward method of a {type(module).__name__} has been replaced"
        is_dropout = isinstance(module, torch.nn.Dropout)
        if module.training and fields.get("p" if is_dropout else "attention_dropout"):
            return "dropout makes the state random: call model.eval()"
    if not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
        return "a forward hook may change the state, and has no key"
    return None


def _settings(model: Any) -> list[Any]:
    return [
        (name, value)
        for module in model.modules()
        for name, value in (("class", type(module).__name__), *vars(module).items())
        if (name[0] != "_" or name in _ADAPTER_FIELDS)
        and name != "name_or_path"
        and _is_plain(value)
    ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(
            isinstance(v, _PLAIN) for v in (value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, _PLAIN)
