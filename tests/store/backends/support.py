"""Every backend behind the same two conversions, so that one test serves them all."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.backends.tensors import DTYPES

TORCH_DEVICES = ["cpu", "cuda"]


def torch_on(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")
    return torch


class MLXSide:
    def __init__(self, in_place=True):
        self.backend = MLXBackend()
        self.backend._in_place &= in_place

    def array(self, bits, dtype):
        return mx.array(bits).view(getattr(mx, dtype))

    def bits(self, array):
        return np.array(array.view(getattr(mx, f"uint{8 * array.itemsize}")))


class TorchSide:
    def __init__(self, device):
        self.torch = torch_on(device)
        from mlx_cache.store.backends.torch import TorchBackend

        self.backend, self.device = TorchBackend(device), device

    def array(self, bits, dtype):
        signed = self.torch.tensor(bits.view(f"i{bits.itemsize}"), device=self.device)
        return signed.view(getattr(self.torch, dtype))

    def bits(self, array):
        assert array.device.type == self.device
        width = array.element_size()
        return array.view(getattr(self.torch, f"int{8 * width}")).cpu().numpy().view(f"u{width}")


def side(name):
    return TorchSide(name) if name in TORCH_DEVICES else MLXSide(in_place=name == "mlx")


def random_bits(seed, shape, dtype, finite=False):
    """Any pattern at all, NaNs included unless ``finite``: a backend must not care."""
    width = DTYPES[dtype][1]
    bits = np.random.default_rng(seed).integers(0, 1 << 8 * width, shape, f"u{width}")
    return bits & ~bits.dtype.type(1 << 8 * width - 2) if finite else bits
