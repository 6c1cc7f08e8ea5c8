"""The torch backend, on the CPU or on CUDA. The store's own memory is always the host's."""

import platform
from typing import Any

from mlx_cache.dependencies import require
from mlx_cache.errors import UnsupportedError
from mlx_cache.store.backends.base import Array, Arrays, Backend, Staging
from mlx_cache.store.backends.pages import prefer_huge_pages
from mlx_cache.store.backends.tensors import Bits, Spec, Specs

torch = require("torch", extra="torch", purpose="The torch backend")

# Signed, because torch has few operations on wide unsigned integers.
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TorchBackend(Backend):
    def __init__(self, device: Any = "cpu") -> None:
        kind = str(device).partition(":")[0]
        if kind not in ("cpu", "cuda"):
            raise UnsupportedError(f"the torch backend runs on 'cpu' or 'cuda', not on '{device}'")
        if kind == "cuda" and not torch.cuda.is_available():
            raise UnsupportedError(
                f"torch {torch.__version__} sees no CUDA device. Use 'cpu', or install a CUDA "
                "build of torch on a machine with an NVIDIA GPU and its driver"
            )
        self.device = torch.device(device)

    def spec(self, array: Array) -> Spec:
        return Spec(str(array.dtype).removeprefix("torch."), tuple(array.shape))

    def to_host(self, arrays: Arrays, rows: slice | None = None) -> dict[str, Bits]:
        return {
            name: _bits((array if rows is None else array[..., rows, :]).detach())
            for name, array in arrays.items()
        }

    def allocate(self, specs: Specs) -> Staging:
        pinned = self.device.type == "cuda"  # so that the upload is one DMA transfer a tensor
        raw = {
            name: torch.empty(spec.shape, dtype=_SIGNED[spec.itemsize], pin_memory=pinned)
            for name, spec in specs.items()
        }

        def finish() -> dict[str, Array]:
            return {
                name: raw.pop(name).to(self.device, non_blocking=True).view(getattr(torch, s.dtype))
                for name, s in specs.items()
            }

        return Staging({name: prefer_huge_pages(_bits(t)) for name, t in raw.items()}, finish)

    def describe_device(self) -> str:
        is_cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if is_cuda else platform.processor()
        return f"{torch.__version__} {name} {torch.get_float32_matmul_precision()}"

    def retain(self, arrays: Arrays) -> tuple[dict[str, Array], int]:
        with torch.inference_mode(False):  # a tensor made in that mode is read-only outside it
            handles = {name: torch.from_dlpack(array.detach()) for name, array in arrays.items()}
        return handles, sum(array.untyped_storage().nbytes() for array in arrays.values())


def _bits(tensor: Array) -> Bits:
    width = tensor.element_size()
    bits: Bits = tensor.view(_SIGNED[width]).cpu().numpy().view(f"u{width}")
    return bits
