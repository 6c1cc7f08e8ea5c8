"""Under ``run``, a signal does what it does under plain Python, once the writes are finished."""

import signal
import subprocess
import sys

import pytest

from mlx_cache import CacheEngine
from tests.support import ROOT, ask, shared, tokens

pytestmark = pytest.mark.usefixtures("children_without_torch")

# A store with no MLX in it, whose flush says so. Importing mlx-lm for each case would take seconds.
PRELUDE = """
import asyncio, os, signal, subprocess, sys, threading, time
from signal import SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGTERM
from mlx_cache.store.backends.base import NoArrays
from mlx_cache.reuse.manager import StoreManager

def say(*words): print(*words, flush=True)
def kill(number): os.kill(os.getpid(), number)
def own(number, frame): say("own", number)
manager = StoreManager(NoArrays())
manager.store.flush = lambda: say("flushed")
"""
# Each program, what it prints under ``run``, and its exit status.
CASES = {
    "SIGTERM": ("kill(SIGTERM); say('alive')", "flushed", -15),
    "SIGHUP": ("kill(SIGHUP); say('alive')", "flushed", -1),
    "Ctrl-C set to kill": ("signal.signal(SIGINT, SIG_DFL); kill(SIGINT)", "flushed", -2),
    "a handler that returns": (
        "say(signal.signal(SIGTERM, own) == SIG_DFL, signal.getsignal(SIGTERM) is own)\n"
        "kill(SIGTERM); kill(SIGTERM)",
        "True True flushed own 15 flushed own 15",
        0,
    ),
    "a handler that exits at once": (
        "signal.signal(SIGHUP, lambda *_: os._exit(7)); kill(SIGHUP)",
        "flushed",
        7,
    ),
    "a handler that raises": (
        "signal.signal(SIGTERM, lambda *_: sys.exit(9))\ntry: kill(SIGTERM)\nfinally: say('tidy')",
        "flushed tidy",
        9,
    ),
    "a handler that puts the old one back": (
        "old = signal.signal(SIGTERM, lambda *_: (signal.signal(SIGTERM, old), kill(SIGTERM)))\n"
        "kill(SIGTERM); say('alive')",
        "flushed flushed",
        -15,
    ),
    "ignored": ("signal.signal(SIGTERM, SIG_IGN); kill(SIGTERM); say('alive')", "alive", 0),
    "asyncio": (
        "async def main():\n"
        "    stop = asyncio.Event()\n"
        "    asyncio.get_running_loop().add_signal_handler(SIGTERM, stop.set)\n"
        "    kill(SIGTERM); await stop.wait(); say('stopped')\n"
        "asyncio.run(main())",
        "flushed stopped",
        0,
    ),
    "while the exit waits for a thread": (
        "def late(): threading.main_thread().join(); kill(SIGTERM); time.sleep(60)\n"
        "threading.Thread(target=late).start()",
        "flushed",
        -15,
    ),
    "inside the store": (
        "manager.store.memory._shrink = lambda _: (kill(SIGTERM), time.sleep(.1), say('free'))\n"
        "manager.store.shrink(0); time.sleep(60); say('alive')",
        "free flushed",
        -15,
    ),
    "a handler inside the store": (
        "handled = threading.Event()\n"
        "signal.signal(SIGTERM, lambda *_: (say('own'), handled.set()))\n"
        "manager.store.memory._shrink = lambda _: (kill(SIGTERM), say('unlocked'))\n"
        "manager.store.shrink(0); handled.wait(60)",
        "unlocked flushed own",
        0,
    ),
    "in a forked child": (
        "say(os.waitpid(child, 0)[1]) if (child := os.fork()) else kill(SIGTERM)",
        "15",
        0,
    ),
}


def run(folder, source, *before):
    (folder / "program.py").write_text(source)
    command = [
        sys.executable,
        "-m",
        "mlx_cache",
        "run",
        "--cache-dir",
        folder,
        folder / "program.py",
    ]
    return subprocess.run(
        [*before, *command], capture_output=True, text=True, cwd=ROOT, timeout=300
    )


@pytest.mark.parametrize("case", CASES)
def test_the_flush_comes_first_and_then_the_signals_own_effect(case, tmp_path):
    source, said, status = CASES[case]
    done = run(tmp_path, PRELUDE + source)
    assert (" ".join(done.stdout.split()), done.returncode) == (said, status), done.stderr


def test_under_nohup_the_program_and_its_children_ignore_sighup(tmp_path):
    source = "kill(SIGHUP); subprocess.run('kill -HUP $$; echo child', shell=True); say('alive')"
    assert run(tmp_path, PRELUDE + source, "nohup").stdout.split() == ["child", "alive"]


@pytest.mark.slow
def test_a_hybrids_prompt_is_reused_after_sigterm(tmp_path):
    source = f"""
import os, sys, time
sys.path.append({str(ROOT)!r})
import mlx_lm
from tests.support import shared, tokenizer, tokens
mlx_lm.generate(shared("qwen3_next"), tokenizer(), tokens(300), max_tokens=2)
os.kill(os.getpid(), 15)
time.sleep(60)
"""
    assert run(tmp_path, source).returncode == -signal.SIGTERM
    with CacheEngine(model := shared("qwen3_next"), cache_dir=tmp_path) as engine:
        assert ask(engine, model, tokens(300))[1].cached_tokens == 299
