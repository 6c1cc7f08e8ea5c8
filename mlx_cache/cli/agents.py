"""How each coding agent is pointed at a server, by its environment and its flags alone."""

import json
import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_cache.errors import InputError

KEY_VARIABLE = "MLX_CACHE_API_KEY"  # the key goes by the environment: flags show in process lists
DEFAULT_MODEL = "default_model"  # every server takes it as the name of its --model
_PROVIDER = "mlx-cache"
_TIMEOUT_MS = 3_600_000  # a long prompt's prefill outlasts the agents' own five or ten minutes
_MAX_REPLY_TOKENS = 32_000
_VERSION_TIMEOUT_S = 30
# Claude Code compacts at the context, less its output limit up to the first, less the second.
_CLAUDE_MAX_RESERVE, _CLAUDE_MARGIN = 20_000, 13_000


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    context_length: int
    api_key: str | None
    sees_pictures: bool = False

    @property
    def compaction_tokens(self) -> int:
        """Return where Codex compacts, and opencode is told to. The rest is for the summary."""
        return self.context_length * 9 // 10

    @property
    def reply_tokens(self) -> int:
        """Return the limit on a reply. Claude Code and opencode would keep that much of the context
        free. The server ends a reply where the context does, so they are told of a longer one."""
        return min(_MAX_REPLY_TOKENS, self.context_length // 4)


class Invocation(NamedTuple):
    variables: dict[str, str]
    arguments: list[str]


def _claude(endpoint: Endpoint, arguments: list[str]) -> Invocation:
    """Configure Claude Code. See code.claude.com/docs/en/env-vars and /model-config."""
    # Claude Code ignores the context length for a name that it takes for one of its vendor's.
    is_mistaken = re.search(r"claude|\[1m]", endpoint.model, re.IGNORECASE)
    roles = [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU")]
    roles = ["ANTHROPIC_MODEL", *roles, "CLAUDE_CODE_SUBAGENT_MODEL"]
    clouds = [f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")]
    reserve = min(endpoint.reply_tokens, _CLAUDE_MAX_RESERVE)
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        **dict.fromkeys(["ANTHROPIC_API_KEY", *clouds], ""),
        **dict.fromkeys(roles, DEFAULT_MODEL if is_mistaken else endpoint.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context_length + reserve),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_TIMEOUT_MS),
    }
    secret = {"ANTHROPIC_AUTH_TOKEN": endpoint.api_key} if endpoint.api_key else {}
    # The user's settings files outrank the environment, and only this flag outranks them.
    settings = {"env": {name: value for name, value in variables.items() if name not in secret}}
    return Invocation(variables | secret, ["--settings", _json(settings), *arguments])


def _codex(endpoint: Endpoint, arguments: list[str]) -> Invocation:
    """Configure Codex. See ModelProviderInfo, CliConfigOverrides in github.com/openai/codex."""
    provider = {
        "name": _PROVIDER,
        "base_url": f"{endpoint.url}/v1",
        "wire_api": "responses",
        "stream_idle_timeout_ms": _TIMEOUT_MS,
        **({"env_key": KEY_VARIABLE} if endpoint.api_key else {}),
    }
    # A catalog (model_catalog_json) would say more of the model, but replaces the system prompt.
    config = {
        "model": endpoint.model,
        "model_provider": _PROVIDER,
        "model_context_window": endpoint.context_length,
        "web_search": "disabled",  # a hosted tool, which the server would refuse
        **{f"model_providers.{_PROVIDER}.{name}": value for name, value in provider.items()},
    }
    overrides = [
        word for name, value in config.items() for word in ("-c", f"{name}={_json(value)}")
    ]
    # A -c after a subcommand would discard all of those before it, so the user's move up too.
    options, operands = _split_operands(arguments)
    words, others = iter(options), []
    for word in words:
        if word in ("-c", "--config"):
            overrides += [word, next(words, "")]
        elif word.startswith(("-c", "--config=")):
            overrides.append(word)
        else:
            others.append(word)
    return Invocation(_key_variable(endpoint), [*overrides, *others, *operands])


def _opencode(endpoint: Endpoint, arguments: list[str]) -> Invocation:
    """Configure opencode 1 or 2. See opencode.ai/docs/config and /providers."""
    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), _TIMEOUT_MS)
    reply_tokens = endpoint.reply_tokens
    inputs = ["text", "image"] if endpoint.sees_pictures else ["text"]
    model = {
        "limit": {"context": endpoint.compaction_tokens + reply_tokens, "output": reply_tokens},
        "modalities": {"input": inputs, "output": ["text"]},
        "attachment": endpoint.sees_pictures,
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": _PROVIDER,
        **({"env": [KEY_VARIABLE]} if endpoint.api_key else {}),
        "options": {"baseURL": f"{endpoint.url}/v1", **timeouts},
        "models": {endpoint.model: model},
    }
    config = _inline_opencode_config() | {
        **dict.fromkeys(("model", "small_model"), f"{_PROVIDER}/{endpoint.model}"),
        "enabled_providers": [_PROVIDER],  # or it may fall back on a hosted model
        "provider": {_PROVIDER: provider},
    }
    options, operands = _split_operands(arguments)
    # Version 2 otherwise joins a background service, which does not see this environment.
    if "--standalone" not in options and not _is_opencode_1():
        options.append("--standalone")
    variables = {"OPENCODE_CONFIG_CONTENT": _json(config)} | _key_variable(endpoint)
    return Invocation(variables, [*options, *operands])


AGENTS: dict[str, Callable[[Endpoint, list[str]], Invocation]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
}


def rooms(endpoint: Endpoint) -> dict[str, int]:
    """Return, for each agent, the tokens between its first prompt and its compaction. The prompts'
    sizes are those of the versions in docs/agents.md."""
    return {
        "claude": endpoint.context_length - _CLAUDE_MARGIN - 12_700,
        "codex": endpoint.compaction_tokens - 9_300,
        "opencode": endpoint.compaction_tokens - 7_800,
    }


def _inline_opencode_config() -> dict[str, Any]:
    try:
        return {**json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")}
    except (ValueError, TypeError) as error:
        raise InputError("OPENCODE_CONFIG_CONTENT is set, but not to a JSON object") from error


def _is_opencode_1() -> bool:
    try:
        said = subprocess.check_output(
            ["opencode", "--version"], stdin=subprocess.DEVNULL, timeout=_VERSION_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return re.match(rb"\D*1\.", said) is not None


def _split_operands(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split the arguments at ``--``, after which there are no flags."""
    at = [*arguments, "--"].index("--")
    return arguments[:at], arguments[at:]


def _key_variable(endpoint: Endpoint) -> dict[str, str]:
    return {KEY_VARIABLE: endpoint.api_key} if endpoint.api_key else {}


def _json(value: object) -> str:
    """Write compact JSON, which for a string or a number is TOML too."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
