import mlx.core as mx
import pytest

from tests.diffusion import tiny


@pytest.fixture(autouse=True)
def without_compilation():
    """On a CPU, each of the models' compiled activations would wait for the C++ compiler."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(scope="session")
def llada2():
    return tiny.llada2()
