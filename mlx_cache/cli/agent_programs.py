"""What ``launch`` asks an agent's own program before it starts a session."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from mlx_cache import outfile
from mlx_cache.errors import InputError

_TIMEOUT_S = 30
_OF_THE_PROMPT = ("base_instructions", "model_messages", "apply_patch_tool_type")


def is_opencode_1() -> bool:
    return re.match(rb"\D*1\.", _output("opencode", "--version") or b"") is not None


def codex_catalog(model: str, context_length: int, modalities: list[str]) -> Path | None:
    """Write a catalog that describes the model to Codex, and return its path if Codex takes it.

    An entry replaces Codex's system prompt too, so it gets the shortest of those that Codex comes
    with. See ModelInfo in github.com/openai/codex.
    """
    try:
        bundled = json.loads(_output("codex", "debug", "models", "--bundled") or "")["models"]
        donor = min(filter(_instructions, bundled), key=lambda each: len(_instructions(each)))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    entry = {
        **{name: donor[name] for name in _OF_THE_PROMPT if name in donor},
        **dict.fromkeys(("slug", "display_name"), model),
        **dict.fromkeys(("context_window", "max_context_window"), context_length),
        **dict.fromkeys(("supported_in_api", "supports_parallel_tool_calls"), True),
        **dict.fromkeys(("supports_reasoning_summaries", "support_verbosity"), False),
        **dict.fromkeys(("supported_reasoning_levels", "experimental_supported_tools"), ()),
        "input_modalities": modalities,
        "shell_type": "default",
        "visibility": "list",
        "priority": 0,
        "truncation_policy": {"mode": "bytes", "limit": 10_000},  # as for a model it does not know
    }
    data = json.dumps({"models": [entry]}).encode()
    path = (
        platformdirs.user_state_path("mlx-cache") / f"codex-{xxhash.xxh3_64_hexdigest(data)}.json"
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with outfile.replacing(path) as unfinished:
            unfinished.write_bytes(data)
    except (OSError, InputError):
        return None
    setting = f"model_catalog_json={json.dumps(str(path), ensure_ascii=False)}"
    return None if _output("codex", "-c", setting, "debug", "models") is None else path


def _instructions(entry: Any) -> str:
    template = (entry.get("model_messages") or {}).get("instructions_template")
    return str(template or entry.get("base_instructions") or "")


def _output(*command: str) -> bytes | None:
    """Return what a command prints, or None if it fails."""
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return None
