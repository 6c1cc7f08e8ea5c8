"""``mlx-cache serve`` as a process."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx_lm
import openai
import pytest
from mlx.utils import tree_flatten
from mlx_lm.sample_utils import make_logits_processors
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_cache import CacheEngine
from mlx_cache.bench.traces import read_trace
from mlx_cache.cli import main
from tests.server.support import Clients, running
from tests.servers import await_port, free_port
from tests.support import build, entry_files, save_model, shared, tokens

pytestmark = pytest.mark.usefixtures("children_without_torch")

SYSTEM = {"role": "system", "content": "You are terse, and you never guess."}


class Server(Clients):
    def create(self, messages, model="default_model", stream=False, max_tokens=4, **body):
        return self.openai.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, stream=stream, extra_body=body
        )

    def chat(self, messages, **body):
        """The reply, and how many prompt tokens were not cached."""
        response = self.create(messages, **body)
        usage = response.usage
        return response.choices[
            0
        ].message.content, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


@contextlib.contextmanager
def serving(model, folder, *flags, stop=signal.SIGTERM):
    port = free_port()
    command = [sys.executable, "-m", "mlx_cache", "serve", model, "--port", str(port)]
    command += ["--cache-dir", folder, "--dtype", "float32", "--log-level", "ERROR", *flags]
    process = subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    try:
        await_port(port, process)
        yield Server(port)
        process.send_signal(stop)
        assert process.wait(120) == (-stop if stop == signal.SIGHUP else 0)
    finally:
        process.kill()


def asking(question):
    return [SYSTEM, {"role": "user", "content": question}]


def expected(loaded, messages, **options):
    prompt = loaded[1].apply_chat_template(messages, add_generation_prompt=True)
    steps = mlx_lm.stream_generate(*loaded, prompt, max_tokens=4, **options)
    return "".join(step.text for step in steps), len(prompt)


@pytest.mark.full
def test_smollm2_through_a_disconnect_two_salts_a_restart_and_each_protocol(
    smollm2, smollm2_folder, tmp_path
):
    first = asking("Name a colour.")
    reply, length = expected(smollm2, first)
    second = [
        *first,
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "Another?"},
    ]
    with serving(smollm2_folder, tmp_path) as server:
        assert server.chat(first) == (reply, length)
        next_reply, next_length = expected(smollm2, second)
        assert server.chat(second) == (next_reply, next_length - length - 4)
        with server.create(asking("Count to fifty."), stream=True, max_tokens=200) as stream:
            next(iter(stream))
        questions = [asking(q) for q in ("Name a fruit.", "Name a city.", "Count to fifty.")]
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(server.chat, questions))
        assert [text for text, _ in answers] == [expected(smollm2, q)[0] for q in questions]
        assert answers[2][1] == 1
        assert [server.chat(first, cache_salt=salt)[1] for salt in "aba"] == [length, length, 1]
    with serving(smollm2_folder, tmp_path) as server:
        assert server.chat(second) == (next_reply, 1)
        chunks = server.create(first, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply
        metrics = server.http("GET", "/metrics").text
        assert f"mlx_cache_cached_tokens_total {next_length + length - 2}.0" in metrics
        message = server.anthropic.messages.create(
            model="claude", system=SYSTEM["content"], messages=second[1:], max_tokens=4
        )
        response = server.openai.responses.create(model="gpt", input=second, max_output_tokens=4)
        assert message.content[0].text == response.output_text == next_reply
        assert message.usage.cache_read_input_tokens == next_length - 1
        assert response.cache["seconds_saved"] > 0


@pytest.mark.slow
def test_a_hybrid_in_batches_and_alone_and_switching_weights_at_one_path(tmp_path):
    folder, adapter = save_model("qwen3_next", tmp_path / "model"), tmp_path / "adapter"
    other = save_model("llama", tmp_path / "other")
    tuned, lora = build("llama"), {"rank": 4, "scale": 9.0, "dropout": 0.0}
    linear_to_lora_layers(tuned, 2, lora)
    adapter.mkdir()
    weights = {
        k: mx.random.normal(v.shape) / 9 for k, v in tree_flatten(tuned.parameters()) if "lora" in k
    }
    mx.save_safetensors(str(adapter / "adapters.safetensors"), weights)
    (adapter / "adapter_config.json").write_text(
        json.dumps({"num_layers": 2, "lora_parameters": lora})
    )

    loaded, question = mlx_lm.load(folder), asking("What is the tallest mountain on Earth?")
    with serving(folder, tmp_path / "cache", stop=signal.SIGINT) as server:
        for salt, alone in [("batched", {}), ("alone", {"seed": 1})]:
            body = {
                "cache_salt": salt,
                "repetition_penalty": 5.0,
                "repetition_context_size": 99,
                **alone,
            }
            penalty = {"logits_processors": make_logits_processors(None, 5.0, 99)}
            reply, length = expected(loaded, question, **penalty)
            assert [server.chat(question, **body) for _ in range(2)] == [
                (reply, length),
                (reply, 1),
            ]
            text, uncached = server.chat(asking("How deep is the sea?"), **body)
            assert (text, uncached) == (
                expected(loaded, asking("How deep is the sea?"), **penalty)[0],
                38,
            )

        assert server.chat(question, model=str(other)) == expected(mlx_lm.load(other), question)
        adapted = expected(mlx_lm.load(other, adapter_path=adapter), question)
        assert server.chat(question, model=str(other), adapters=str(adapter)) == adapted
        assert server.chat(question, model=str(other))[1] == 1
        server.chat(question)
        save_model("llama", other, rope_theta=7)
        assert server.chat(question, model=str(other)) == expected(mlx_lm.load(other), question)

        with pytest.raises(openai.BadRequestError):
            server.chat(question, cache_salt=5)
        with pytest.raises(urllib.error.HTTPError) as raised:
            urllib.request.urlopen(f"{server.url}/v1/completions", b'{"prompt": ""}')
        assert b"prompt is empty" in raised.value.read()
        assert server.chat(question)[1] == 1


@pytest.mark.slow
def test_a_bad_request_gets_400_and_sigterm_ends_a_long_generation(tmp_path, capfd):
    folder, question = save_model("llama", tmp_path / "model"), asking("Why?")
    with serving(folder, tmp_path / "cache") as server:
        for alone in ({}, {"seed": 1}):
            for bad in ({"top_k": 9999, "temperature": 1.0}, {"logit_bias": {"9999": 1}}):
                body = json.dumps({"messages": question, **bad, **alone}).encode()
                with pytest.raises(urllib.error.HTTPError, match="400") as raised:
                    urllib.request.urlopen(f"{server.url}/v1/chat/completions", body)
                assert next(iter(bad)) in raised.value.read().decode()
        assert server.chat(question) == expected(mlx_lm.load(folder), question)
        with urllib.request.urlopen(f"{server.url}/metrics") as response:
            names = {line.split()[0] for line in response.read().decode().splitlines()}
        assert {"mlx_cache_disk_limit", "mlx_cache_disk_bytes_written_total"} < names
        endless = {"max_tokens": 10**9, "seed": 1, "logit_bias": {"2": -99}, "stream": True}
        stream = server.create(asking("Go on for ever."), **endless)
        next(iter(stream))
    with serving(folder, tmp_path / "cache") as server:
        assert server.chat(asking("Go on for ever."))[1] == 1
    assert f"writing chats to {tmp_path / 'cache'}, up to " in capfd.readouterr().err


@pytest.mark.slow
def test_the_flags_for_a_system_prompt_a_recording_a_key_and_no_disk(scripted, tmp_path, capfd):
    text, record = tmp_path / "system.txt", tmp_path / "record.jsonl"
    text.write_text(f"{SYSTEM['content']}\r\nNever.", "utf-16")
    messages = [SYSTEM | {"content": f"{SYSTEM['content']}\nNever."}, asking("Why?")[1]]
    flags = ["--system-prompt-file", text, "--record", record, "--admin-key", "k", "--no-disk"]
    with serving(scripted, tmp_path / "cache", *flags) as server:
        assert server.chat(messages)[1] == len("Why?") + 2
        server.chat(asking("Secret?"), cache_salt="a")
        server.chat(asking("Secret?"), cache_store=False)
        assert server.http("GET", "/cache/stats").status == 401
        stats = server.http("GET", "/cache/stats", headers={"Authorization": "Bearer k"})
        assert len(json.loads(stats.text)["pins"]) == 1
    assert "nothing on disk" in capfd.readouterr().err
    assert not (tmp_path / "cache").exists()
    assert [turn.messages for turn in read_trace(str(record))] == [messages]
    assert record.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_closed_terminal_loses_nothing(scripted, tmp_path):
    with serving(scripted, tmp_path, stop=signal.SIGHUP) as server:
        server.chat(asking("Why?"))
    with running(scripted, cache_dir=tmp_path) as server:
        reuse = server.chat(asking("Why?"))
    assert reuse["cached_tokens"] == reuse["prompt_tokens"] - 1


_SIGNAL_TO_THE_MODELS_THREAD = """
import signal, sys, threading, time
from mlx_cache.cli import main

def is_awaiting_the_end():
    frame = sys._current_frames()[threading.main_thread().ident]
    while frame and frame.f_code.co_name != "await_end":
        frame = frame.f_back
    return frame is not None

def send():
    while not is_awaiting_the_end():
        time.sleep(0.05)
    time.sleep(0.5)
    [thread] = [each for each in threading.enumerate() if each.name == "mlx-cache-model"]
    signal.pthread_kill(thread.ident, signal.SIGTERM)

threading.Thread(target=send, daemon=True).start()
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.full
def test_a_signal_stops_the_server_whichever_thread_receives_it(scripted):
    command = [sys.executable, "-c", _SIGNAL_TO_THE_MODELS_THREAD, "serve", "--model", scripted]
    stopped = subprocess.run([*command, "--port", "0", "--no-disk"], timeout=60, check=False)
    assert stopped.returncode == 0


@pytest.mark.parametrize("slip", ["model", "port", "system prompt", "pin"])
def test_a_start_that_fails_evicts_nothing(slip, scripted, tmp_path, capsys):
    with CacheEngine(shared("llama"), cache_dir=tmp_path / "cache") as engine:
        engine.prefill(tokens(600))
    files, text = entry_files(tmp_path / "cache"), tmp_path / "system.txt"
    text.write_text("A long one. " * 9)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        argv = ["serve", "--cache-dir", tmp_path / "cache", "--disk-limit", "100kB"]
        argv += ["--model", tmp_path if slip == "model" else scripted]
        argv += ["--memory-limit", 0] if slip == "pin" else ["--context-length", 50]
        argv += ["--port", taken.getsockname()[1] if slip == "port" else 0]
        assert main(list(map(str, [*argv, "--system-prompt-file", text]))) != 0
    cause = {"model": "config.json", "port": "cannot listen", "system prompt": "may have 50"}
    cause["pin"] = "cannot pin"
    assert cause[slip] in capsys.readouterr().err
    assert entry_files(tmp_path / "cache") == files


def test_a_small_disk_limit_is_announced_in_time_for_ctrl_c(tmp_path, monkeypatch, capsys):
    def press_ctrl_c(seconds):
        raise KeyboardInterrupt

    with CacheEngine(shared("llama"), cache_dir=tmp_path) as engine:
        engine.prefill(tokens(600))
    files = entry_files(tmp_path)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(time, "sleep", press_ctrl_c)
    assert main(["serve", "--cache-dir", str(tmp_path), "--disk-limit", "100kB"]) == 130
    assert "of 'llama'" in capsys.readouterr().err
    assert entry_files(tmp_path) == files
