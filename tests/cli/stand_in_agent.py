"""Takes an agent's place. It reads its settings as that agent's docs say, sends one request by that
agent's protocol, and prints a JSON report. STAND_IN says what it does then."""

import http.client
import json
import os
import signal
import sys
import tomllib
from urllib.parse import urlsplit

name, words, env = os.path.basename(sys.argv[0]), sys.argv[1:], dict(os.environ)
if words == ["--version"]:
    print(env.get("STAND_IN_VERSION", "opencode v2.2.5"))
    sys.exit()
chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
if name == "claude":
    env |= json.loads(words[1])["env"]
    url, body, rest = f"{env['ANTHROPIC_BASE_URL']}/v1/messages", chat, words[2:]
    model, key = env["ANTHROPIC_MODEL"], env["ANTHROPIC_AUTH_TOKEN"]
    context = int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
    timeout_ms = min(int(env[f"{each}_TIMEOUT_MS"]) for each in ("API", "CLAUDE_STREAM_IDLE"))
elif name == "codex":
    lines, rest = [], words
    while rest[:1] == ["-c"]:
        lines, rest = [*lines, rest[1]], rest[2:]
    config = tomllib.loads("\n".join(lines))
    provider = config["model_providers"][config["model_provider"]]
    url = f"{provider['base_url']}/{provider['wire_api']}"
    body = {"input": "Hi", "max_output_tokens": 2}
    model, key = config["model"], env[provider["env_key"]] if "env_key" in provider else None
    context, timeout_ms = config["model_context_window"], provider["stream_idle_timeout_ms"]
else:
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    provider_id, _, model = config["model"].partition("/")
    provider, rest = config["provider"][provider_id], [w for w in words if w != "--standalone"]
    url, body = f"{provider['options']['baseURL']}/chat/completions", chat
    key = env[provider["env"][0]] if "env" in provider else None
    context = provider["models"][model]["limit"]["context"]
    timeout_ms = provider["options"]["timeout"]


def ask():
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connection.request("POST", urlsplit(url).path, json.dumps(body | {"model": model}), headers)
    report = {"status": connection.getresponse().status, "url": url, "model": model}
    report |= {"context": context, "timeout_ms": timeout_ms, "rest": rest, "words": words}
    print(json.dumps(report), flush=True)


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
ask()
if env.get("STAND_IN") == "asks again after Ctrl-C":
    signal.sigwait([signal.SIGINT])
    ask()
    signal.pause()
sys.exit(7)
