import os

import mlx.core as mx
import pytest


@pytest.fixture
def uncompiled():
    """For sweeps, since on a CPU each new kernel is a run of the C++ compiler.

    ``MLX_CACHE_TEST_COMPILE_ALL=1`` compiles them too, which takes several minutes.
    """
    if not os.environ.get("MLX_CACHE_TEST_COMPILE_ALL"):
        mx.disable_compile()
    yield
    mx.enable_compile()
