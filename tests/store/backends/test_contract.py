"""What the store may expect of every backend."""

import numpy as np
import pytest

from mlx_cache import UnsupportedError
from mlx_cache.store.backends.tensors import Spec
from mlx_cache.store.copying import pack
from tests.store.backends.support import TORCH_DEVICES, random_bits, side, torch_on
from tests.support import python

each_backend = pytest.mark.parametrize("name", ["mlx", "mlx-plain", *TORCH_DEVICES])


@each_backend
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint32", "int64"])
@pytest.mark.parametrize("shape", [(1, 2, 9, 6), (1, 2, 9, 0), (1, 4, 2100, 256)])
def test_rows_survive_packing_and_allocation_bit_for_bit(name, dtype, shape):
    ours, bits = side(name), random_bits(0, shape, dtype)
    array = ours.array(bits, dtype)
    assert ours.backend.spec(array) == Spec(dtype, shape)
    payload = pack(
        ours.backend, {"a": array, "strided": array[..., ::2]}, {}, slice(2, shape[2] - 1)
    )
    assert payload.nbytes >= len(payload.buffer)
    staging = ours.backend.allocate(payload.specs)
    for key, view in payload.views().items():
        staging.views[key][...] = view
    restored = staging.finish()
    assert ours.backend.specs(restored) == payload.specs
    assert np.array_equal(ours.bits(restored["a"]), bits[:, :, 2:-1])
    assert np.array_equal(ours.bits(restored["strided"]), bits[:, :, 2:-1, ::2])


def test_retained_mlx_arrays_do_not_follow_their_owners_writes():
    ours, bits = side("mlx"), random_bits(0, (1, 1, 8, 4), "int32")
    array = ours.array(bits, "int32")
    retained, nbytes = ours.backend.retain({"a": array})
    array[..., 0, :] = 0
    assert not ours.bits(array)[..., 0, :].any()
    assert np.array_equal(ours.bits(retained["a"]), bits)
    assert nbytes >= bits.nbytes


@each_backend
def test_a_retained_slice_is_charged_for_its_whole_parent(name):
    ours, bits = side(name), random_bits(0, (1, 2, 4096, 4), "bfloat16")
    retained, nbytes = ours.backend.retain({"a": ours.array(bits, "bfloat16")[..., :2, :]})
    assert np.array_equal(ours.bits(retained["a"]), bits[..., :2, :])
    assert nbytes >= bits.nbytes


def test_cuda_without_one_says_what_to_do():
    if torch_on("cpu").cuda.is_available():
        pytest.skip("there is a CUDA device")
    from mlx_cache.store.backends.torch import TorchBackend

    with pytest.raises(UnsupportedError, match="Use 'cpu', or install a CUDA build"):
        TorchBackend("cuda")


def test_torch_that_is_not_installed_says_what_to_do():
    done = python(
        "import sys, mlx_cache; sys.modules['torch'] = None; mlx_cache.TorchEngine", check=False
    )
    assert "pip install '.[torch]'" in done.stderr
