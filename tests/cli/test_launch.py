"""``mlx-cache launch``, with stand-ins as the only programs on PATH."""

import argparse
import http.server
import json
import os
import plistlib
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from mlx_cache.cli import main, serve_flags
from mlx_cache.cli.agents import AGENTS, Endpoint, rooms
from tests.server.support import running, user
from tests.servers import free_port
from tests.support import ROOT, entry_files, save_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("children_without_torch")]

KEY = "a key's $(text)"
ODD_WORDS = ["run", "--model-of-its-own", "it's `odd` $HOME !", "--", "--print"]
ENDPOINT = Endpoint("http://127.0.0.1:1", "org/model", 40_000, None)


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    folder, source = tmp_path / "bin", Path(__file__).with_name("stand_in_agent.py").read_text()
    folder.mkdir()
    for name in AGENTS:
        (folder / name).write_text(f"#!{sys.executable} -IS\n{source}")
        (folder / name).chmod(0o755)
    for name in ("HOME", "XDG_STATE_HOME", "MLX_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("MLX_CACHE_API_KEY", "OPENCODE_CONFIG_CONTENT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models").resolve() / 'a "møde1" $HOME'
    return str(save_model("llama", folder, max_position_embeddings=4096))


@pytest.fixture(scope="module")
def server(model):
    with running(model, "--api-key", KEY, "--context-length", 900) as clients:
        yield clients


@pytest.fixture
def launch(capfd):
    def run(*words, status):
        assert main(["launch", *map(str, words)]) == status
        return capfd.readouterr()

    return run


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_gets_the_running_server_which_is_left_alone(
    agent, server, model, launch, tmp_path
):
    flags = "--port", server.port, "--api-key", KEY, "--no-disk"
    out, err = launch(agent, "--model", model, *flags, "--", *ODD_WORDS, status=7)
    report = json.loads(out)
    context = {"claude": 900 + 225, "codex": 900, "opencode": 810 + 225}[agent]
    expected = {"status": 200, "model": model, "context": context, "timeout_ms": 3_600_000}
    assert report.items() >= (expected | {"rest": ODD_WORDS}).items()
    assert KEY not in "".join(report["words"])
    assert "these do nothing: --no-disk\n" in err
    assert f"a context of 900 tokens leaves {agent} about 0 " in err
    assert server.call("GET", "/health")["ready"]
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize("agent", AGENTS)
def test_what_print_shows_runs_in_a_shell_and_keeps_the_key_out(agent, server, launch, monkeypatch):
    monkeypatch.setenv("MLX_CACHE_API_KEY", KEY)
    words = agent, "--port", server.port
    direct = json.loads(launch(*words, "--", *ODD_WORDS, status=7).out)
    printed = launch(*words, "--print", "--", *ODD_WORDS, status=0).out
    assert "$(text)" not in printed
    pasted = subprocess.run(["/bin/sh", "-c", printed], capture_output=True, check=False)
    assert (json.loads(pasted.stdout), pasted.stderr, direct["status"]) == (direct, b"", 200)


def test_print_needs_no_server_and_no_agent(model, launch, programs, tmp_path):
    shutil.rmtree(programs)
    words = "codex", "--print", "--model", model, "--port", (port := free_port())
    out, err = launch(*words, status=0)
    assert "model_context_window=4096" in out
    flags = f"--model '{model}' --port {port} --keep-thinking --prefill-ahead"
    assert f"Start it with: mlx-cache serve {flags}\n" in err
    assert "model_context_window=64" in launch(*words, "--context-length", 64, status=0).out
    assert "give --context-length" in launch(*words, "--context-length", 0, status=2).err
    assert list(tmp_path.iterdir()) == []


def test_each_mistake_is_named_and_starts_nothing(server, model, launch, programs, tmp_path):
    (programs / "codex").unlink()
    ours, free = ["--port", server.port], ["--port", free_port()]
    for words, cause in [
        (["codex", "--model", model, *free], "no program named codex on PATH"),
        (["claude", *free], "so give --model"),
        (["claude", "--port", 70_000], "--port must be from 0 to 65535"),
        (["claude", *ours], "needs an API key"),
        (["claude", *ours, "--api-key", "another"], "refuses that API key"),
        (["claude", *ours, "--api-key", KEY, "--model", "a/b"], f"serves {model!r}, not 'a/b'"),
    ]:
        out, err = launch(*words, status=2)
        assert (out, cause in err) == ("", True), err
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize("reply", [b"<html>", b'{"status": "ok"}', b"[1]"])
def test_another_program_on_the_port_is_refused_and_gets_no_key(reply, model, launch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers["Authorization"])
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + reply)

    keys = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        flags = "--model", model, "--port", other.server_port, "--api-key", KEY
        assert "is not this version of mlx-cache" in launch("claude", *flags, status=2).err
    assert keys == [None]


def test_a_server_that_was_switched_to_another_model_loads_its_own_again(model, launch, tmp_path):
    with running(model) as server:
        server.chat([user("Hi")], model=str(save_model("llama", tmp_path)), max_tokens=1)
        report = json.loads(launch("claude", "--port", server.port, status=7).out)
        assert (report["model"], report["context"], report["status"]) == (model, 5120, 200)


def test_a_server_that_it_starts_outlives_ctrl_c_and_is_flushed_at_the_end(model, tmp_path):
    (tmp_path / "starlette.py").write_text("raise SystemExit('a file of the project was run')")
    flags = ["--model", model, "--port", "0", "--context-length", "700", "--api-key", KEY]
    launcher = subprocess.Popen(
        [sys.executable, "-P", "-m", "mlx_cache", "launch", "codex", *flags],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path},
        env=os.environ | {"STAND_IN": "asks again after Ctrl-C"},
        start_new_session=True,  # as a terminal's foreground job
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        first = json.loads(launcher.stdout.readline())
        children = psutil.Process(launcher.pid).children()
        os.killpg(launcher.pid, signal.SIGINT)
        assert json.loads(launcher.stdout.readline()) == first
    finally:
        launcher.terminate()
        out, err = launcher.communicate(timeout=120)
    assert (first["status"], first["context"]) == (200, 700)
    assert (launcher.returncode, out) == (128 + signal.SIGTERM, "")
    assert [child.is_running() for child in children] == [False, False]
    assert entry_files(tmp_path / "MLX_CACHE_DIR")
    log = Path(re.search(r"its log in (.*)", err)[1])
    assert ("writing chats to" in err, "/v1/responses mostly cached" in err) == (True, False)
    assert ("/v1/responses mostly cached" in log.read_text(), log.stat().st_mode & 0o777) == (
        True,
        0o600,
    )


@pytest.mark.full
def test_a_server_that_cannot_start_says_why_and_no_agent_runs(model, launch):
    port = free_port()
    out, err = launch("claude", "--model", model, "--port", port, "--temp", -1, status=2)
    assert (out, "--temp must be from 0" in err, "did not start" in err) == ("", True, True)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_claude_is_given_no_name_for_which_it_would_assume_a_context_length():
    distilled = Endpoint(ENDPOINT.url, "org/Qwen-Claude-Distilled", 40_000, None)
    for endpoint, name in ((ENDPOINT, "org/model"), (distilled, "default_model")):
        variables = AGENTS["claude"](endpoint, []).variables
        assert {value for key, value in variables.items() if key.endswith("_MODEL")} == {name}
        assert variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "10000"


@pytest.mark.parametrize("length", [32_768, 40_960, 262_144])
def test_the_room_is_what_each_agent_will_work_out_from_its_settings(length):
    endpoint = Endpoint(ENDPOINT.url, "m", length, None)
    claude, opencode = (AGENTS[name](endpoint, []).variables for name in ("claude", "opencode"))
    context, output = (int(claude[f"CLAUDE_CODE_MAX_{n}_TOKENS"]) for n in ("CONTEXT", "OUTPUT"))
    assert rooms(endpoint)["claude"] + 12_700 == context - min(output, 20_000) - 13_000
    assert context - min(output, 20_000) == length  # near which it stops sending
    config = json.loads(opencode["OPENCODE_CONFIG_CONTENT"])
    limit = config["provider"]["mlx-cache"]["models"]["m"]["limit"]
    assert rooms(endpoint)["opencode"] + 7_800 == limit["context"] - limit["output"] < length


def test_too_little_room_is_said_with_what_would_help(model, launch):
    words = "claude", "--print", "--model", model, "--port", free_port(), "--context-length"
    err = launch(*words, 40_960, status=0).err
    for said in ("claude about 15,260 ", "a context of 48,000", "enough for codex or opencode"):
        assert said in err
    assert "leaves" not in launch(*words, 48_000, status=0).err


@pytest.mark.parametrize("modalities", [["text"], ["text", "image"]])
def test_opencode_is_told_whether_the_model_sees(modalities):
    endpoint = Endpoint(ENDPOINT.url, "m", 40_000, None, "image" in modalities)
    config = json.loads(AGENTS["opencode"](endpoint, []).variables["OPENCODE_CONFIG_CONTENT"])
    assert config["provider"]["mlx-cache"]["models"]["m"]["modalities"]["input"] == modalities


def test_all_of_codexs_overrides_come_before_its_subcommand():
    ours = AGENTS["codex"](ENDPOINT, []).arguments
    given = ["exec", "-c", "a=1", "--json", "--config=b=2", "--", "-c"]
    expected = [*ours, "-c", "a=1", "--config=b=2", "exec", "--json", "--", "-c"]
    assert AGENTS["codex"](ENDPOINT, given).arguments == expected


@pytest.mark.parametrize(("version", "added"), [("1.14.30", []), ("v2.1.0", ["--standalone"])])
def test_opencode_keeps_its_inline_config_and_from_version_2_runs_alone(
    version, added, monkeypatch
):
    monkeypatch.setenv("STAND_IN_VERSION", version)
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"share": "disabled", "model": "a/b"}')
    variables, arguments = AGENTS["opencode"](ENDPOINT, ["run", "--", "Hi"])
    config = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
    assert (config["share"], config["model"]) == ("disabled", "mlx-cache/org/model")
    assert arguments == ["run", *added, "--", "Hi"]


def test_the_server_is_exempted_from_a_proxy(server, launch, monkeypatch):
    words = "claude", "--print", "--port", server.port, "--api-key", KEY
    assert "PROXY" not in launch(*words, status=0).out
    monkeypatch.setenv("HTTP_PROXY", server.url)
    monkeypatch.setenv("NO_PROXY", "localhost")
    assert "\nNO_PROXY=localhost,127.0.0.1 " in launch(*words, status=0).out


def test_the_manuals_launchd_recipe_writes_a_valid_job(programs, tmp_path):
    page = (ROOT / "docs/agents.md").read_text()
    (recipe,) = [code for code in re.findall(r"```sh\n(.*?)```", page, re.S) if "<plist" in code]
    for name in ("mlx-cache", "launchctl"):
        (programs / name).write_text("#!/bin/sh\n")
        (programs / name).chmod(0o755)
    subprocess.run(
        ["/bin/sh", "-ec", recipe],
        env=os.environ | {"PATH": f"{programs}:{os.defpath}"},
        check=True,
    )
    (path,) = (tmp_path / "HOME/Library/LaunchAgents").iterdir()
    job = plistlib.loads(path.read_bytes())
    program, command, *flags = job["ProgramArguments"]
    assert (program, command, job["Label"]) == (str(programs / "mlx-cache"), "serve", path.stem)
    assert serve_flags.parse(argparse.ArgumentParser(), flags).model
    assert job["RunAtLoad"]
    assert Path(job["StandardErrorPath"]).parent.is_dir()
