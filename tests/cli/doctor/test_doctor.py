"""The doctor passes what is sound, and fails on each planted fault."""

import json
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_cache.cli import main
from mlx_cache.cli.doctor import device
from mlx_cache.cli.doctor.decode_ways import advice
from mlx_cache.cli.doctor.examination import examine
from mlx_cache.cli.doctor.finding import attempt
from mlx_cache.cli.doctor.long_context import check_memory
from mlx_cache.layers.rows import KVCacheHandler
from mlx_cache.models import measuring
from mlx_cache.models.batching import one_pass
from mlx_cache.models.batching.batches import Batching
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.segments import Segmenter
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.store import PrefixStore
from mlx_cache.store.backends.mlx import MLXBackend
from tests import zoo
from tests.support import build, save_model, shared, tokenizer, tokens

pytestmark = pytest.mark.slow

BATCH = {"a batch", "a branch from that batch"}
BITS = "state comes back bit for bit"


@pytest.fixture
def only_reuse(monkeypatch):
    monkeypatch.setattr(device, "CHECKS", {})


def scale_restored_values(monkeypatch, factor):
    restore = KVCacheHandler.restore

    def faulty(self, layer, state, num_tokens):
        restore(self, layer, state, num_tokens)
        layer.values *= factor

    monkeypatch.setattr(KVCacheHandler, "restore", faulty)


def test_the_command_passes_then_fails_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    model = save_model("qwen3_5", tmp_path / "model")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("MLX_CACHE_DIR", str(tmp_path / "temporary" / "the user's"))
    words = ["doctor", "--model", str(model), "--prompt-tokens", "64"]
    assert main(words) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("mlx-lm 0.32", "2 × KVCache", "63 of 64", "\nPASS"))
    assert all(part in text for part in ("unpadded: ", "192, 16, 16, 16", "serve --batching "))
    assert str(tmp_path) not in text

    scale_restored_values(monkeypatch, float("nan"))
    assert main([*words, "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    results = {check["check"]: check["result"] for check in report["checks"]}
    assert not report["passed"]
    assert (results["a first request"], results["a repeat"]) == ("pass", "FAIL")
    assert [list(each["step_ms"]) for each in report["decode_steps"]] == [list(Batching)] * 2
    assert not list((tmp_path / "temporary").glob("mlx-cache*"))
    assert not (tmp_path / "temporary" / "the user's").exists()


@pytest.mark.parametrize(
    ("name", "skipped"),
    [
        ("gemma3_text", set()),
        zoo.full("llama4", set()),
        ("plamo3", {*BATCH, "a branch", "a next turn", BITS}),
    ],
)
def test_a_sound_model_passes_all_that_applies_to_it(name, skipped, only_reuse):
    findings = examine(shared(name), tokenizer(), 64).findings
    others = {check: found.result for check, found in findings.items() if found.result != "pass"}
    assert others == dict.fromkeys(skipped, "skipped")


@pytest.mark.full
def test_16_bit_rounding_passes_but_a_fault_of_its_size_does_not(only_reuse, monkeypatch):
    model = build("llama")
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=32)
    assert examine(model, tokenizer(), 64).failures == []
    scale_restored_values(monkeypatch, 1.01)
    assert examine(model, tokenizer(), 64).failures == [BITS]


def test_a_step_that_takes_more_than_was_predicted_fails(monkeypatch):
    runner = MLXRunner(TrackedModel(shared("deepseek_v3"), MLXBackend()), Options())
    assert (found := check_memory(runner, tokens(64))).result == "pass"
    assert found.note.startswith("at 4,096 tokens: ")
    monkeypatch.setattr(
        measuring, "_with_attention", lambda _, f, *rest: replace(f, score_nbytes=0, key_nbytes=0)
    )
    assert check_memory(runner, tokens(64)).result == "FAIL"


def test_wrong_rows_fail_every_kind_of_reuse(only_reuse, monkeypatch):
    scale_restored_values(monkeypatch, 1.01)
    kinds = {"a repeat", "a restore from disk", "a branch", "a next turn", *BATCH, BITS}
    assert set(examine(shared("llama"), tokenizer(), 64).failures) == kinds


def test_a_wrong_capture_inside_a_batchs_pass_fails(only_reuse, monkeypatch):
    collect = Segmenter._collect

    def faulty(self, state, layer, before):
        collect(self, state, layer, before)
        if max(self.states) > 9 and layer.batch_size > 1:  # too long for the engine's own trial
            state.arrays.update({name: array * 0.9 for name, array in state.arrays.items()})

    monkeypatch.setattr(Segmenter, "_collect", faulty)
    assert examine(shared("qwen3_5"), tokenizer(), 64).failures == ["a branch from that batch"]


def test_a_way_of_decoding_that_is_wrong_on_this_device_fails_and_is_not_advised(
    only_reuse, monkeypatch
):
    offsets = one_pass._Offsets.__init__
    monkeypatch.setattr(  # past the lengths of the engine's own trial
        one_pass._Offsets, "__init__", lambda self, at: offsets(self, [min(n, 180) for n in at])
    )
    report = examine(shared("llama"), tokenizer(), 64)
    assert report.failures == ["unpadded decoding"]
    assert report.advice in ("padded", "separate")


@pytest.mark.parametrize(
    ("padded_ms", "advised"),
    [((9, 30), "auto"), ((9.8, 9.8), "auto"), ((7, 11), "padded"), ((5, 5), "padded")],
)
def test_padding_is_advised_only_if_it_is_clearly_faster(padded_ms, advised):
    timings = [{Batching.UNPADDED: 10, Batching.PADDED: ms} for ms in padded_ms]
    assert advice(timings, Batching.UNPADDED) == advised


def test_a_cache_that_never_hits_fails(only_reuse, monkeypatch):
    monkeypatch.setattr(PrefixStore, "commit", lambda *_: None)
    report = examine(shared("llama"), tokenizer(), 64)
    assert "a repeat" in report.failures
    assert "too little was reused" in report.findings["a repeat"].note


def lose_host_writes(monkeypatch):
    allocate = MLXBackend.allocate

    def faulty(self, specs):
        staging = allocate(self, specs)
        staging.views = {name: view.copy() for name, view in staging.views.items()}
        return staging

    monkeypatch.setattr(MLXBackend, "allocate", faulty)


def read_stale_bits(monkeypatch):
    read = MLXBackend.to_host
    monkeypatch.setattr(MLXBackend, "to_host", lambda *a: {k: v * 0 for k, v in read(*a).items()})


def retain_without_a_handle(monkeypatch):
    def faulty(self, arrays):
        return dict(arrays), sum(array.nbytes for array in arrays.values())

    monkeypatch.setattr(MLXBackend, "retain", faulty)


@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (lose_host_writes, "host writes reach the device"),
        (read_stale_bits, "device writes reach the host"),
        (read_stale_bits, "changed weights are noticed"),
        (retain_without_a_handle, "shared buffers are copied on write"),
        (retain_without_a_handle, "buffer sizes are true"),
        (retain_without_a_handle, "arrays cross threads"),
        (lose_host_writes, "restored arrays are never copied"),
    ],
)
def test_a_broken_assumption_about_the_device_shows(plant, check, monkeypatch):
    plant(monkeypatch)
    assert attempt(device.CHECKS[check]).result == ("slow" if "never copied" in check else "FAIL")
