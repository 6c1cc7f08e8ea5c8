"""Real ranks on loopback, and tiny models that can be shared out among up to four."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile

from tests.support import ROOT, ZOO, build, save_model

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 4}
_LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
# Each name's architecture, whether it is a pipeline, and what else it changes in the config.
SHARDS = {
    "full attention": ("llama", False, {}),
    "windows": ("gpt_oss", False, {}),
    "recurrent": ("qwen3_5", False, _LINEAR),
    "latent attention": ("deepseek_v3", False, {}),
    "collectives side by side": ("minimax", False, {}),
    "a pipeline": ("deepseek_v3", True, {}),
    "a pipeline whose first stage is recurrent": ("qwen3_5", True, {"full_attention_interval": 4}),
    "a pipeline whose first stage has windows": (
        *("ministral3", True),
        {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2},
    ),
}


def _changes(name):
    architecture, _, own = SHARDS[name]
    text = ZOO[architecture]["config"].get("text_config")
    return {"text_config": text | _HEADS | own} if text else _HEADS | own


def build_shard(name, group):
    architecture, is_pipeline, _ = SHARDS[name]
    model = build(architecture, **_changes(name))
    (model.model.pipeline if is_pipeline else model.shard)(group)
    return model


def save_whole(name, folder):
    """With the index that a pipeline needs, and the flags that share it out."""
    architecture, is_pipeline, _ = SHARDS[name]
    save_model(architecture, folder, **_changes(name))
    weights = {f"model.layers.{layer}.weight": "model.safetensors" for layer in range(4)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weights}))
    return ["--model", folder, *["--pipeline"] * is_pipeline]


@contextlib.contextmanager
def launched(arguments, size=2):
    """``arguments`` gives Python's for each rank. The processes are killed when the block ends."""
    with contextlib.ExitStack() as stack:
        probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
        hosts = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        json.dump([[f"127.0.0.1:{probe.getsockname()[1]}"] for probe in probes], hosts)
        hosts.flush()
        for probe in probes:
            probe.close()
        ranks = []
        for rank in range(size):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments(rank))],
                env=os.environ | {"MLX_HOSTFILE": hosts.name, "MLX_RANK": str(rank)},
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=(out := stack.enter_context(tempfile.TemporaryFile())),
                stderr=(err := stack.enter_context(tempfile.TemporaryFile())),
                preexec_fn=_as_a_users_process,
            )
            process.out, process.err = out, err
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append(process)
        yield ranks


def _as_a_users_process():
    """Ranks wake each other all the time, which the tests' own scheduling policy would delay."""
    if hasattr(os, "SCHED_OTHER"):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def text_of(file):
    return os.pread(file.fileno(), 1 << 24, 0).decode()


def run_ranks(arguments, size=2, typed="", timeout_s=300):
    """What each rank printed."""
    with launched(arguments, size) as ranks:
        for rank in ranks:
            rank.stdin.write(typed.encode())
            rank.stdin.close()
        statuses = [rank.wait(timeout_s) for rank in ranks]
        assert statuses == [0] * size, "\n".join(text_of(rank.err) for rank in ranks)
        return [text_of(rank.out) for rank in ranks]
