"""The benchmarks run, and count rightly. No test looks at a time."""

import json

import pytest

from mlx_cache import InputError
from mlx_cache.bench.long_chat import long_chat
from mlx_cache.bench.tiny import tiny_model
from mlx_cache.bench.traces import read_trace
from mlx_cache.chat.requests import anthropic
from mlx_cache.chat.requests.chat import tool_call
from mlx_cache.cli import main
from mlx_cache.textfile import MAX_TEXT_NBYTES
from tests import zoo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("children_without_torch")]

CHAT = [{"role": "user", "content": "Héllo"}]


def bench(tmp_path, *words):
    assert main(["bench", *map(str, words), "--json", str(tmp_path / "out.json")]) == 0
    return [table["rows"] for table in json.loads((tmp_path / "out.json").read_text())["tables"]]


@pytest.mark.parametrize("arch", ["llama", zoo.full("gemma3_text")])
def test_every_contestant_gives_the_same_tokens_and_only_a_disk_survives_a_restart(
    tmp_path, arch, monkeypatch
):
    monkeypatch.setattr("mlx_cache.bench.chats._REPEATS", 1)  # each is a new process
    flags = ["--prompt-tokens", 100, "--misses", 1, "--plot", tmp_path / "plot.png"]
    repeated, _, workloads = bench(tmp_path, "--tiny", arch, *flags)
    assert all(row["same tokens"] for row in repeated + workloads)
    skipped = {(row["workload"], row["cache"]): row["skipped"] for row in workloads}
    assert (
        skipped["chat", "mlx-cache"] == skipped["chat", "live cache"] > skipped["chat", "no cache"]
    )
    assert skipped["restart", "mlx-cache"] > skipped["restart", "LRUPromptCache"] == 0
    assert skipped["interleaved", "mlx-cache"] > skipped["interleaved", "LRUPromptCache"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_line_may_mix_the_protocols_or_list_a_hosted_tool(tmp_path):
    calling = {"role": "assistant", "content": "", "tool_calls": [tool_call("1", "f", {"x": 1})]}
    history = [*CHAT, calling, {"role": "tool", "content": "2"}]
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"name": "f", "input_schema": {}},
    ]
    lines = [{"system": "s", "messages": history}, {"messages": CHAT, "tools": tools}]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    mixed, hosted = read_trace(str(tmp_path / "trace"))
    assert mixed.messages == [{"role": "system", "content": "s"}, *history]
    assert [tool["function"]["name"] for tool in hosted.tools] == ["f"]
    with pytest.raises(InputError, match="tool_use"):
        anthropic.read_chat({"messages": [*CHAT, calling]})


def test_a_tool_call_that_was_cut_short_stays_text(tmp_path):
    calling = {"role": "assistant", "tool_calls": [tool_call("1", "f", '{"x": ')]}
    (tmp_path / "trace").write_text(json.dumps([*CHAT, calling]))
    [turn] = read_trace(str(tmp_path / "trace"))
    [call] = turn.messages[1]["tool_calls"]
    assert call["function"]["arguments"] == {"input": '{"x": '}  # as the server renders it


def test_a_trace_may_be_larger_than_a_prompt(tmp_path):
    (tmp_path / "trace").write_text(f"{json.dumps(CHAT)}\n{' ' * MAX_TEXT_NBYTES}\n" * 2)
    assert [turn.messages for turn in read_trace(str(tmp_path / "trace"))] == [CHAT, CHAT]


def test_a_wrong_answer_of_ours_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_cache.bench.contestants.Ours.stream", lambda *_: iter([1, 1]))
    (tmp_path / "trace").write_text(json.dumps(CHAT))
    assert main(["bench", "--tiny", "llama", "--trace", str(tmp_path / "trace")]) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("store --remote notaurl", "must be a URL"),
        ("--json trace/out.json", "cannot write"),
        ("--json same.png --plot same.png", "the same file"),
        ("--tiny llama --trace trace", "line 2, is no request: tools must be a valid list"),
        ("--tiny llama --trace indented", "one whole request on each line"),
        ("--tiny llama --trace chats --chat-template refusing", "request 2"),
    ],
)
def test_a_mistake_is_named_before_any_work(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    refused = {"messages": CHAT, "tools": "x"}
    (tmp_path / "trace").write_text(f"{json.dumps(CHAT)}\n{json.dumps(refused)}")
    (tmp_path / "chats").write_text(f"{json.dumps(CHAT)}\n{json.dumps(CHAT * 2)}")
    (tmp_path / "indented").write_text(json.dumps([CHAT], indent=1))
    (tmp_path / "refusing").write_text("{{ raise_exception('two') if messages[1:] else 'one' }}")
    assert main(["bench", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("benchmark", "flag", "bound"),
    [
        ("store", "--tokens", 2),
        ("decode", "--repeats", 1),
        ("compress", "--prompt-tokens", 210),
        ("diffusion", "--seeds", 1),
    ],
)
def test_a_count_that_is_too_small_is_named(benchmark, flag, bound, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", benchmark, flag, str(bound - 1)])
    assert f"{flag}: must be at least {bound}" in capsys.readouterr().err


def test_a_trace_is_replayed_however_it_was_saved(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]
    lines = [json.dumps({"messages": CHAT, "model": "x"}), "", json.dumps(parts)]
    (tmp_path / "trace").write_text("\n".join(lines), "utf-16", newline="\r\n")
    (rows,) = bench(tmp_path, "--tiny", "llama", "--trace", tmp_path / "trace")
    assert [row["skipped"] for row in rows[:2]] == [0, 23]


def test_requests_as_agents_send_them_read_alike_in_either_protocol(tmp_path):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    asked = {"role": "user", "content": [{"type": "text", "text": "Look: "}, picture]}
    schema, function = {"type": "object"}, {"name": "f", "arguments": '{"x": 1}'}
    openai = {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            asked,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "1", "name": "f", "content": "2"},
        ],
        "tools": [
            {"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}
        ],
    }
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "2"}]}
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    }
    anthropic = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            asked | {"content": [asked["content"][0], image]},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "f", "input_schema": schema}],
    }
    other = json.dumps(anthropic).replace("AAAA", "BBBB")
    (tmp_path / "trace").write_text(f"{json.dumps(openai)}\n{json.dumps(anthropic)}\n{other}")
    first, second, third = read_trace(str(tmp_path / "trace"))
    assert first == second
    assert first.messages[2]["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    assert first.messages[1]["content"].startswith("Look: [picture ")
    assert third.messages[1] != first.messages[1]


def test_block_hashes_are_replayed_beside_an_unlimited_cache(tmp_path):
    chats = [list(range(1000 * n, 1000 * n + 100)) for n in range(4)]
    lines = [{"hash_ids": chat[:length]} for length in (90, 100) for chat in chats]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--tiny", "llama", "--trace", tmp_path / "trace", "--block-tokens", 3, "--sample", 2]
    (ample,), (tight,) = bench(tmp_path, *flags), bench(tmp_path, *flags, "--room", 2)
    assert (ample[1]["skipped"], ample[1]["% of unlimited"]) == (4 * 270, 100)
    assert tight[1]["% of unlimited"] == 100 * tight[1]["skipped"] / (4 * 270) < 100
    assert all(row["same tokens"] for row in ample + tight)


@pytest.mark.full
def test_a_life_size_layout_shows_the_bytes_written():
    rows = long_chat(tiny_model("gpt_oss+life"), None).rows
    lru, ours, flushed = rows
    new_mb = 8 * 130 * 2 * 2 * 8 * 64 * 4 / 1e6
    assert lru["written MB"] == 0 < new_mb < ours["written MB"] < flushed["written MB"]
    assert all(row["same tokens"] for row in rows)


@pytest.mark.parametrize(
    "line",
    [
        '{"hash_ids": [1.5]}',
        '{"hash_ids": []}',
        "{",
        '{"prompt": "x"}',
        "[]",
        "[1]",
        '[{"content": "x"}]',
    ],
)
def test_a_bad_line_of_a_trace_is_named(tmp_path, line):
    (tmp_path / "trace").write_text(f"{json.dumps(CHAT)}\n{line}")
    with pytest.raises(InputError, match="line 2"):
        read_trace(str(tmp_path / "trace"))


def test_the_store_holds_a_shared_prefix_once(tmp_path, redis_server):
    flags = ["--layers", 1, "--tokens", 600, "--repeats", 1, "--remote", redis_server.url]
    redis_server.client().set("mlx-cache:1:file:another's", "x")
    hits, memory = bench(tmp_path, "store", *flags)
    assert len({row["what"] for row in hits}) == 5
    assert [row["whole hits"] for row in memory] == [16, 16]
    assert 1 <= memory[0]["× distinct"] < 1.1 < 8 < memory[1]["× distinct"]
    assert redis_server.client().keys() == [b"mlx-cache:1:file:another's"]


def test_the_torch_benchmark_times_a_takeover_and_a_copy_of_the_whole_cache(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from mlx_cache.store.backends.torch import TorchBackend

    copied_rows, allocate = [], TorchBackend.allocate
    monkeypatch.setattr(
        TorchBackend,
        "allocate",
        lambda self, specs: copied_rows.append(specs["0.keys"].shape[-2]) or allocate(self, specs),
    )
    (rows,) = bench(tmp_path, "torch", "--layers", 1, "--tokens", 300, "--repeats", 1)
    assert copied_rows == [299, 300]  # the untimed prefill and the branch, but not the next turn
    assert len(rows) == 3


def test_hashing_is_timed_beside_loading(tmp_path):
    flags = ["--only", "identity", "--weights", "40MB", "--repeats", "1"]
    (table,) = bench(tmp_path, "store", *flags)
    assert list(table[0]) == ["load s", "hash s"]
