"""A torch model's identity: a digest of its content, checked again at every request."""

import threading
from typing import Any

import numpy as np
import xxhash

from mlx_cache.backends.torch import TorchBackend, torch
from mlx_cache.runners.weights import sample, without_paths

_PLAIN = (int, float, bool, str)
_ADAPTER_FIELDS = ("_active_adapter", "_disable_adapters")  # PEFT keeps these private


class TorchIdentity:
    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._glance: Any = None
        self._digest = ""

    def digest(self, model: Any) -> str:
        weights = {
            name: t.detach() for name, t in (*model.named_parameters(), *model.named_buffers())
        }
        settings = repr([without_paths(model.config.to_dict()), _settings(model)])
        # torch counts writes to a tensor, but not those through `.data`, so read a column too.
        places = [(t.data_ptr(), t.is_inference() or t._version) for t in weights.values()]
        columns = torch.cat(
            [(t[..., 0] if t.ndim > 1 else t).flatten() for t in weights.values() if t.numel()]
        )
        glance = settings, places, xxhash.xxh3_128_digest(columns.float().cpu().numpy().data)
        with self._lock:
            if glance != self._glance:
                digest = xxhash.xxh3_128(settings.encode())
                for name, weight in weights.items():
                    digest.update(f"{name}{self._backend.spec(weight)}".encode())
                    for part in sample(weight):
                        bits = self._backend.to_host({name: part})[name]
                        digest.update(np.ascontiguousarray(bits).reshape(-1).data)
                self._glance, self._digest = glance, digest.hexdigest()
            return self._digest


def unkeyed(model: Any) -> str | None:
    """What may change the state and is in no digest, if anything is."""
    everywhere = torch.nn.modules.module
    hooks = [*everywhere._global_forward_hooks.values()]
    hooks += everywhere._global_forward_pre_hooks.values()
    for module in model.modules():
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
