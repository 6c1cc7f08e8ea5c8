"""The benchmarks run, and count rightly. No test looks at a time."""

import json

import pytest

from mlx_cache import InputError
from mlx_cache.bench.workloads import read_trace
from mlx_cache.cli import main

CHAT = [{"role": "user", "content": "Héllo"}]


def bench(tmp_path, *words):
    assert main(["bench", *map(str, words), "--json", str(tmp_path / "out.json")]) == 0
    return [table["rows"] for table in json.loads((tmp_path / "out.json").read_text())["tables"]]


@pytest.mark.parametrize("arch", ["llama", "gemma3_text"])
def test_every_contestant_gives_the_same_tokens_and_only_a_disk_survives_a_restart(tmp_path, arch):
    flags = ["--prompt-tokens", 100, "--misses", 1, "--plot", tmp_path / "plot.png"]
    repeated, _, workloads = bench(tmp_path, "--tiny", arch, *flags)
    assert all(row["same tokens"] for row in repeated + workloads)
    skipped = {(row["workload"], row["cache"]): row["skipped"] for row in workloads}
    assert (
        skipped["chat", "mlx-cache"] == skipped["chat", "live cache"] > skipped["chat", "no cache"]
    )
    assert skipped["restart", "mlx-cache"] > skipped["restart", "LRUPromptCache"] == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_of_ours_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_cache.bench.contestants.Ours.stream", lambda *_: iter([1, 1]))
    (tmp_path / "trace").write_text(json.dumps(CHAT))
    assert main(["bench", "--tiny", "llama", "--trace", str(tmp_path / "trace")]) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("store --remote notaurl", "must be a URL"),
        ("store --tokens 1", "at least 2"),
        ("--json trace/out.json", "cannot write"),
        ("--json same.png --plot same.png", "the same file"),
        ("--tiny llama --trace trace", "request 2"),
    ],
)
def test_a_mistake_is_named_before_any_work(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    refused = {"messages": CHAT, "tools": "x"}
    (tmp_path / "trace").write_text(f"{json.dumps(CHAT)}\n{json.dumps(refused)}")
    assert main(["bench", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_trace_is_replayed_however_it_was_saved(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]
    lines = [json.dumps({"messages": CHAT, "model": "x"}), "", json.dumps(parts)]
    (tmp_path / "trace").write_text("\n".join(lines), "utf-16", newline="\r\n")
    (rows,) = bench(tmp_path, "--tiny", "llama", "--trace", tmp_path / "trace")
    assert [row["skipped"] for row in rows[:2]] == [0, 23]


@pytest.mark.parametrize("line", ["{", '{"prompt": "x"}', "[]", "[1]", '[{"content": "x"}]'])
def test_a_bad_line_of_a_trace_is_named(tmp_path, line):
    (tmp_path / "trace").write_text(f"{json.dumps(CHAT)}\n{line}")
    with pytest.raises(InputError, match="line 2"):
        read_trace(str(tmp_path / "trace"))


def test_the_store_holds_a_shared_prefix_once(tmp_path, redis_server):
    flags = [
        "--layers",
        1,
        "--tokens",
        600,
        "--repeats",
        1,
        "--blocks",
        200,
        "--remote",
        redis_server.url,
    ]
    redis_server.client().set("mlx-cache:1:file:another's", "x")
    hits, memory, lookups = bench(tmp_path, "store", *flags)
    assert len({row["what"] for row in hits}) == 6
    assert [row["whole hits"] for row in memory] == [16, 16]
    assert memory[0]["× distinct"] < 1.1 < 8 < memory[1]["× distinct"]
    assert [row["blocks"] for row in lookups] == ["208"]
    assert redis_server.client().keys() == [b"mlx-cache:1:file:another's"]


def test_the_server_takes_load_within_its_limit(tmp_path):
    (rows,) = bench(tmp_path, "serve", "--only", "load", "--requests", 24)
    assert [row["errors"] for row in rows] == [0] * 4
    assert all(0 < row["held MB"] <= 4 for row in rows)


def test_the_torch_benchmark_times_a_takeover_and_a_copy_of_the_whole_cache(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from mlx_cache.backends.torch import TorchBackend

    copied_rows, allocate = [], TorchBackend.allocate
    monkeypatch.setattr(
        TorchBackend,
        "allocate",
        lambda self, specs: copied_rows.append(specs["0.keys"].shape[-2]) or allocate(self, specs),
    )
    (rows,) = bench(tmp_path, "torch", "--layers", 1, "--tokens", 300, "--repeats", 1)
    assert copied_rows == [299, 300]  # the untimed prefill and the branch, but not the next turn
    nbytes = 2 * 8 * 300 * 128 * 2
    rates = [row["GB/s"] * row["ms"]["median"] * 1e6 for row in rows]
    assert rates == pytest.approx([nbytes] * 4)
