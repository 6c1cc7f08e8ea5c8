import gc
import os
import threading
from pathlib import Path

from mlx_cache.models.loading.openblas import load_openblas

os.environ["MLX_ENABLE_TF32"] = "0"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests run in parallel themselves
os.environ.pop("MLX_CACHE_DIR", None)
if hasattr(os, "SCHED_BATCH"):
    # Or Linux would switch to MLX's thread and back for every operation of a tiny model.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
load_openblas()

import pytest  # noqa: E402

from mlx_cache.store.writer import TierWriter  # noqa: E402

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


@pytest.fixture(autouse=True)
def _finish_the_writes():
    """An engine that is left open would go on writing during later tests. Its server or folder is
    gone by then, so its warning would land in their logs."""
    yield
    for thread in threading.enumerate():
        writer = getattr(getattr(thread, "_target", None), "__self__", None)
        if isinstance(writer, TierWriter):
            writer.flush()
            writer.flush()  # a write that fails is tried once more


@pytest.fixture
def children_without_torch(monkeypatch):
    """As on most Macs. Otherwise transformers would spend seconds importing it in each process."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "without_torch"), os.pathsep)


@pytest.fixture(scope="session")
def smollm2_folder():
    """Its files are fetched by name, since not every mirror of the Hub can list a repository."""
    from huggingface_hub import hf_hub_download

    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    paths = [hf_hub_download(SMOLLM2, name) for name in [*names, "model.safetensors"]]
    return os.path.dirname(paths[-1])


@pytest.fixture(scope="session")
def smollm2(smollm2_folder):
    """The real model and its tokenizer, in float32. Leave both as they are."""
    from mlx_cache.models.loading.models import load_model

    return load_model(smollm2_folder, "float32")


@pytest.fixture
def redis_server(tmp_path_factory):
    """A real server of this test's own, on loopback."""
    from tests.servers import RedisServer

    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server
