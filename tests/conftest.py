import gc
import os

from mlx_cache.loading.openblas import load_openblas

os.environ["MLX_ENABLE_TF32"] = "0"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests run in parallel themselves
os.environ.pop("MLX_CACHE_DIR", None)
HAS_OPENBLAS = load_openblas()

import pytest  # noqa: E402

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """Or each full collection would walk all that torch and transformers have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def smollm2():
    """The real model and its tokenizer, in float32. Leave both as they are."""
    from mlx_cache.loading.models import load_model

    return load_model(SMOLLM2, "float32")


@pytest.fixture
def redis_server(tmp_path_factory):
    """A real server of this test's own, on loopback."""
    from tests.servers import RedisServer

    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server
