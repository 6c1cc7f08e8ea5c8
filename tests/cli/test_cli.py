import io
import json
import os
import subprocess
import sys

import mlx_lm
import pytest

from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.cli import COMMANDS, main
from mlx_cache.store.tiers.disk.files import Files
from tests.support import entry_files, flip_bit, folder_nbytes, save_model

TEXT = "Today is [red]Monday[/]. The time is 09:41.\nBe brief.\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("models") / "tiny-llama")


def stock(capsys, monkeypatch, command, *words):
    monkeypatch.setattr(sys, "argv", [command, *map(str, words)])
    __import__(f"mlx_lm.{command}", fromlist=["main"]).main()
    return capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("children_without_torch")
@pytest.mark.full
def test_smollm2_in_two_processes_gives_mlx_lms_text_and_prefills_once(
    smollm2, smollm2_folder, tmp_path
):
    question = "What is the capital of France?"
    prompt = smollm2[1].apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    command = [
        sys.executable,
        "-m",
        "mlx_cache",
        "generate",
        "--model",
        smollm2_folder,
        "-p",
        question,
    ]
    command += ["-m", "8", "--dtype", "float32", "--cache-dir", tmp_path, "--json"]
    first, second = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first["text"] == second["text"] == mlx_lm.generate(*smollm2, prompt, max_tokens=8)
    assert (first["cached_tokens"], first["tier"]) == (0, None)
    assert second.pop("ttft_s") > 0
    counts = {
        "prompt_tokens": len(prompt),
        "matched_tokens": len(prompt),
        "cached_tokens": len(prompt) - 1,
        "drafted_tokens": 0,
    }
    assert second == {"text": first["text"], **counts, "tier": "disk", "reason": None}


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--temp", 1, "--seed", 4, "--top-k", 9],
        ["--ignore-chat-template"],
        ["--system-prompt", "Be kind", "--prefill-response", "So"],
        ["--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0],
    ],
)
def test_flags_mean_what_they_do_in_mlx_lm(cli, model, flags, capsys, monkeypatch):
    words = ["--model", model, "-p", "Hello\\nthere", "-m", 6, "--verbose", "F", *flags]
    expected = stock(capsys, monkeypatch, "generate", *words)
    assert [cli("generate", *words).partition("mlx-cache:")[0] for _ in range(2)] == [expected] * 2


def test_generate_ends_with_what_was_reused(cli, model):
    cli("generate", "--model", model, "-p", "Hello")
    assert cli("generate", "--model", model, "-p", "Hello", "--no-drafts").endswith(
        "reused 23 of 24 prompt tokens from disk\n"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["generate", "-p", ""], "the prompt is empty"),
        (["generate", "--memory-limit", "lots"], "--memory-limit is no size"),
        (["generate", "--cache-dir", __file__], "is a file"),
        (["generate", "--model", "./no/such"], "cannot load the model './no/such'"),
        (["generate", "--kv-budget", 2], "budget"),
        (["generate", "--compiled", "--kv-bits", 4], "cannot be combined"),
        (["generate", "--chat-template-config", "{"], "no JSON object"),
        (["generate", "--remote", "localhost"], "must be a URL"),
        (["warm"], "give the prompt"),
        (["warm", "--system-prompt-file", os.devnull], f"{os.devnull} is empty"),
        (["warm", "absent.txt"], "cannot read absent.txt"),
        (["warm", "-p", "Hello", "--disk-limit", "10"], "as in '10GB'"),
        (["warm", "-p", "Hello", "--memory-limit", "junk"], "no size"),
        (["unpin", "-p", "Hello"], "not pinned"),
        (["prune", "--max-size", "10"], "as in '10GB'"),
        (["serve", "--model", "./no/such"], "cannot load the model"),
        (["warm", "-p", "Hello", "--kv-bits", 4, "--quantized-kv-start", 0], "group size"),
        (["prune", "--older-than", "6M"], "is no age"),
        (["prune", "--model", "m", "--max-size", "1GB"], "cannot be combined"),
        (["prune"], "say what to prune"),
        (["prune", "--older-than", "soon"], "is no age"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(cli, model, words, cause, tmp_path):
    flags = [] if words[0] == "prune" else ["--model", model]
    last = cli(words[0], *flags, *words[1:], status=2).splitlines()[-1]
    assert last.startswith("mlx-cache: error: ")
    assert cause in last
    assert entry_files(tmp_path) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: mlx-cache {command}" in capsys.readouterr().out


def test_explain_shows_both_sides_of_the_parting(cli, model, tmp_path):
    (tmp_path / "prompt.txt").write_text(TEXT, "utf-16", newline="\r\n")
    cli("warm", "--model", model, tmp_path / "prompt.txt")
    assert cli("explain", "--model", model, "-p", TEXT, "--json")["reason"] is None
    shown = cli("explain", "--model", model, "-p", TEXT.replace("09:41", "09:57"))
    assert "parted at token 46" in shown
    assert [line[18:31] for line in shown.splitlines()[-2:]] == [
        "57.\\nBe brief",
        "41.\\nBe brief",
    ]


def test_inspect_gives_layers_that_are_alike_one_line(cli, model):
    assert cli("inspect", "--model", model).splitlines()[1].split() == [
        *("layers", "0", "to", "1", "KVCache")
    ]


def test_inspect_gives_layers_and_costs(cli, tmp_path):
    found = cli("inspect", "--model", save_model("gemma3_text", tmp_path / "m"), "--json")
    assert [layer["sliceable"] for layer in found["layers"]] == [False, True, False, True]
    row = 2 * 32 * 4  # keys and values of one head, in float32
    assert (found["bytes_per_token"], found["bytes_per_checkpoint"]) == (2 * row, 2 * 20 * row)
    assert (found["batching"]["way"], found["batching"]["padding_refusal"]) == ("unpadded", None)


@pytest.mark.parametrize("prompt", [("-p", "Hello"), ("--system-prompt", " ")])
def test_unpin_undoes_warms_pin(cli, model, prompt):
    cli("warm", "--model", model, *prompt, "--pin")
    assert cli("unpin", "--model", model, *prompt).startswith("Unpinned")
    assert [prompt["pinned"] for prompt in cli("ls", "--json")["prompts"]] == [False]


def test_the_folder_commands_touch_only_what_we_wrote(cli, model, tmp_path):
    assert cli("ls", "--json") == {"models": [], "prompts": []}
    folder = tmp_path / "cache"
    assert not folder.exists()
    cli("warm", "--model", model, "-p", "[bold]pinned[/x]", "--pin")
    for text in ("a" * 300, "b" * 300, "b" * 300):
        cli("warm", "--model", model, "-p", text, "--ignore-chat-template")
    outside, root = tmp_path / "outside.safetensors", Files(folder).root
    mine = [
        outside,
        folder / "model.safetensors",
        root / "notes.txt",
        folder / "blocks-v2",
    ]
    for path in mine:
        path.write_text("mine")
    link = root / f"{'0' * 64}.safetensors"
    link.symlink_to(outside)

    def prompts():
        return [(p["tokens"], p["hits"], p["pinned"]) for p in cli("ls", "--json")["prompts"]]

    assert prompts() == [(300, 1, False), (300, 0, False), (35, 0, True)]
    assert "[bold]pinned[/x]" in cli("ls")
    assert cli("stats", "--json")["tokens"] == 635
    cli("prune", "--older-than", "1 day")
    cli("prune", "--max-size", "300kB")
    assert folder_nbytes(folder) <= 300_000
    assert prompts() == [(300, 1, False), (35, 0, True)]
    assert "tiny-llama" in cli("prune", "--model", "other/tiny-llama", status=2)
    assert cli("prune", "--model", model, "--json")["removed_files"] == 2
    assert prompts() == [(35, 0, True)]

    (stored,) = [path for path in entry_files(root) if path != link]
    assert cli("verify", "--json")["ok"]
    flip_bit(stored, -1)
    assert "checksum" in cli("verify", status=1)
    assert cli("verify", "--repair", "--json")["repaired"]
    cli("warm", "--model", model, "-p", "secret", "--pin")
    assert cli("clear", "--json")["removed_files"] == 1
    assert prompts() == []
    assert b"secret" not in (root / "index.sqlite").read_bytes()
    assert [path.read_text() for path in [*mine, link]] == ["mine"] * 5


def test_mlx_lm_reads_our_export_and_we_import_its_file(cli, model, tmp_path, capsys, monkeypatch):
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    prefix = ["--model", model, "--prompt", "A long story.", "--prompt-cache-file"]
    stock(capsys, monkeypatch, "cache_prompt", *prefix, theirs)
    cli("export", *prefix, ours, "--cache-dir", tmp_path / "elsewhere")
    question = ["-p", " Who?", "-m", 6, "--verbose", "F", "--prompt-cache-file"]
    answers = [stock(capsys, monkeypatch, "generate", *question, path) for path in (ours, theirs)]
    imported = cli("import", *prefix, theirs, "--json")["prompt_tokens"]
    resumed = cli("generate", "--model", model, "-p", "A long story. Who?", "-m", 6, "--json")
    assert answers == [resumed["text"] + "\n"] * 2
    assert resumed["cached_tokens"] == imported == 19


@pytest.mark.parametrize("words", [["ls", "--remote"], ["serve", "--remot"], []])
def test_a_misplaced_url_is_not_repeated_with_its_password(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*words, "redis://:s3cret@127.0.0.1:1"])
    assert "s3cret" not in capsys.readouterr().err


def test_a_system_prompt_goes_by_bundle_to_a_folder_that_serves_its_chats(cli, tmp_path):
    model, bundle = ["--model", save_model("falcon_h1", tmp_path / "model")], tmp_path / "bundle"
    there, chat = ["--cache-dir", tmp_path / "there", "--json"], tmp_path / "chat.json"
    exported = cli("export", *model, "--system-prompt", TEXT, "--bundle", bundle, "--json")
    assert cli("import", "--bundle", bundle, "--pin", *there) == exported
    messages = [{"role": "system", "content": TEXT}, {"role": "user", "content": "Why?"}]
    chat.write_text(json.dumps(messages))
    found = cli("explain", *model, "--messages", chat, *there)
    assert found["cached_tokens"] == exported["prompt_tokens"] > len(TEXT)
    reply = cli("generate", *model, "--messages", chat, "-m", 4, *there)
    assert (
        reply["text"]
        == cli("generate", *model, "--system-prompt", TEXT, "-p", "Why?", "-m", 4, "--json")["text"]
    )
    listed = cli("ls", *there)["prompts"]
    assert ["Why?" in each["preview"] for each in listed] == [not each["pinned"] for each in listed]
    (tmp_path / "system.txt").write_text(TEXT)
    cli("unpin", *model, "--system-prompt-file", tmp_path / "system.txt", *there)
    assert "whole chat" in cli("warm", *model, "--messages", chat, "-p", "Hi", status=2)
    assert "is not JSON" in cli("warm", *model, "--messages", tmp_path / "system.txt", status=2)
    assert "is no bundle" in cli("import", "--bundle", chat, status=2)


def test_explain_shows_a_no_break_space_and_a_changed_line_end(cli, tmp_path):
    folder, tokenizer = save_model("llama", tmp_path / "model", vocab_size=258), tiny_tokenizer()
    tokenizer.add_tokens(["\u00a0", "\r"])
    tokenizer.save_pretrained(folder)
    cli("warm", "--model", folder, "--system-prompt", "Be brief.\nNow.")
    shown = cli("explain", "--model", folder, "--system-prompt", "Be\u00a0brief.\r\nNow.")
    assert "then this prompt  \\xa0brief.\\r\\nNow." in shown
    assert "then the stored    brief.\\nNow." in shown


def test_serve_prints_one_usage(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    text = capsys.readouterr().out
    assert (text.count("usage:"), "--no-disk" in text, "--port" in text) == (1, True, True)


def test_a_reply_that_the_terminal_cannot_encode_is_still_printed(model, monkeypatch, tmp_path):
    words = ["generate", f"--model={model}", f"--cache-dir={tmp_path}", "--prompt=Hi", "-m", "40"]
    printed = {}
    for encoding in ("utf-8", "ascii"):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
        assert main(words) == 0
        sys.stdout.flush()
        printed[encoding] = sys.stdout.buffer.getvalue().decode()
    assert (
        printed["ascii"] == printed["utf-8"].encode("ascii", "replace").decode() != printed["utf-8"]
    )


def test_a_template_with_no_place_for_a_system_prompt_or_tools_loses_neither(cli, tmp_path):
    model = save_model("llama", tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}:{{ m.content }}]{% endfor %}>"
    )
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    (tmp_path / "chat.json").write_text(json.dumps(chat))
    shared = ["--model", model, "--tools", tmp_path / "tools.json", "--json"]
    cli("warm", *shared, "--system-prompt", "Be brief.", "-p", "Hi")
    found = cli("explain", *shared, "--messages", tmp_path / "chat.json")
    assert found["cached_tokens"] == found["prompt_tokens"] - 1 > len("Be brief. weather") + 20
