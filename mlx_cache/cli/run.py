"""``mlx-cache run``."""

import argparse
import atexit
import contextlib
import importlib.util
import re
import runpy
import shutil
import sys
import types
from pathlib import Path

from mlx_cache.api.installing import Installation
from mlx_cache.api.signals import flushing_on_signals
from mlx_cache.cli import flags
from mlx_cache.cli.output import printable
from mlx_cache.errors import InputError
from mlx_cache.store.tiers.remote import RemoteTier

_HOOKED_PROGRAMS = ("mlx_lm.generate", "mlx_lm.evaluate")  # runpy would define their names anew
_SERVERS = ("mlx_lm.server", "mlx_vlm.server")


def run_run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.allow_abbrev = False  # or one of the program's flags could be taken for an ambiguous one
    parser.usage = "%(prog)s [cache flags] (SCRIPT | -m MODULE) [ARGS]"
    flags.add_tiers(parser)
    rest = argparse.REMAINDER
    parser.add_argument("-m", dest="module", nargs=rest, help="a module, and its arguments")
    parser.add_argument("script", nargs=rest, help="a Python file, and its arguments")
    args = parser.parse_args(argv)
    words = [*(args.module or ()), *args.script]
    words = words[1:] if words[:1] == ["--"] else words
    is_module = args.module is not None
    if words and not is_module and re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        is_module, words = _after_interpreter(*words)
    if not words:
        parser.error("give a script to run, or -m and a module")
    name = words[0]
    options = flags.cache_options(args)
    options["cache_dir"] = Path(args.cache_dir).expanduser().absolute()  # the program may chdir
    if not is_module and Path(name).is_dir():
        name = str(Path(name, "__main__.py"))
    if args.remote is not None:
        RemoteTier(args.remote)  # checks the URL, and does not connect

    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else Path(name).resolve().parent)
    if is_module and importlib.util.find_spec(name.partition(".")[0]) is None:
        raise InputError(f"there is no module named {name!r}")
    source = None if is_module else _read(name)
    # The first to be registered is the last to run: after the program's threads and handlers.
    at_exit = contextlib.ExitStack()
    at_exit.enter_context(flushing_on_signals())
    installation, was_cut_short = Installation(**options), False
    at_exit.callback(lambda: _finish(installation, name, was_cut_short=was_cut_short))
    atexit.register(at_exit.close)
    sys.argv = words
    try:
        if is_module and name in _HOOKED_PROGRAMS:
            importlib.import_module(name).main()
        elif source is None:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            _run_script(source, str(Path(name).absolute()))
    except SystemExit as error:
        was_cut_short = bool(error.code) or not {"-h", "--help"}.isdisjoint(words)
        raise
    except Exception as error:  # as Python reports it, with none of our frames
        was_cut_short = True
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _after_interpreter(python: str, *words: str) -> tuple[bool, list[str]]:
    """Read a command that begins with ``python``. Return whether it runs a module, and the program
    with its arguments. The program runs in this process, so another Python cannot be obeyed."""
    found = shutil.which(python)
    if found and Path(found).parent.resolve() != Path(sys.executable).parent.resolve():
        raise InputError(
            f"{python} is {found}, and run uses its own Python, {sys.executable}. Leave out "
            f"{python!r}, or install mlx-cache in that environment"
        )
    first = words[0] if words else ""
    if first.startswith("-") and first != "-m":
        raise InputError(f"run takes a script or -m and a module, and not Python's option {first}")
    return first == "-m", list(words[first == "-m" :])


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _run_script(source: bytes, path: str) -> None:
    """Run the script, and leave it as ``__main__`` for its threads, which ``runpy`` does not."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    exec(compile(source, path, "exec"), vars(main))


def _finish(installation: Installation, program: str, *, was_cut_short: bool) -> None:
    installation.uninstall()
    why, last = installation.why_bypassed, installation.last_reuse
    if not last or (why and not installation.stats()["prompt_tokens"]):
        line = f"nothing was cached: {printable(why or _why_idle(program, was_cut_short))}"
    else:
        counts = installation.stats()
        line = (
            "reused {cached_tokens:,} of {prompt_tokens:,} prompt tokens in {requests:,} request"
        ).format(**counts) + "s" * (counts["requests"] != 1)
        if last.reason and not counts["cached_tokens"]:
            line += f" ({printable(last.reason)})"
    print(f"mlx-cache: {line}", file=sys.__stderr__)


def _why_idle(program: str, was_cut_short: bool) -> str:
    """Return why no call reached the cache."""
    if server := next((name for name in _SERVERS if name in (program, *sys.modules)), None):
        return f"{server} runs batches of its own. Use mlx-cache serve in its place"
    if "mlx_cache.api.cache_engine" in sys.modules:
        return "no call went through run's cache. A CacheEngine of the program's own is not counted"
    if {"mlx_lm", "mlx_vlm"}.isdisjoint(sys.modules):
        return "this process imported neither mlx-lm nor mlx-vlm"
    if was_cut_short:
        return "the program ended before it called the model"
    if "mlx_lm.evaluate" in sys.modules:
        return "no task scored choices or generated. A perplexity task shares no prefix to reuse"
    if "mlx_vlm" in sys.modules:
        return (
            "this process did not call mlx-vlm's generate, stream_generate or generate_step. "
            "Its batch_generate, and a loop that calls the model itself, are not reached"
        )
    return (
        "this process did not call mlx-lm's generating functions, nor score choices with "
        "mlx_lm.evaluate. A loop that calls the model or BatchGenerator itself is not reached"
    )
