"""All that users can name: each public function's parameters and defaults, each command's flags
and defaults, and the keys that each command gives with ``--json``.

At a release, record the part of it that the docs show:

    python -m tests.promises.surface > tests/promises/released.json
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import mlx_cache
from mlx_cache.bench.report import Table
from mlx_cache.cli import COMMANDS, main
from mlx_cache.cli.bench import _BENCHMARKS

MODULES = ["", ".integrations", ".decode", ".diffusion", ".vlm"]
_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__len__")
_PLAIN = (type(None), bool, int, float, str, tuple)
_PREFIXES = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def parameters(function):
    """Such as "a b= * c= **": `=` marks a default, and those after `*` are keywords only."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(_PREFIXES.get(each.kind, each.name + "=" * (each.default is not each.empty)))
    return " ".join(words)


def _default(value):
    """An object counts by its name or its class, since its text may hold an address or a device."""
    if isinstance(value, _PLAIN):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__name__)


def _members(name, owner):
    own = [base for base in owner.__mro__ if base.__module__.startswith("mlx_cache")]
    members = {member for base in own for member in vars(base)}
    if dataclasses.is_dataclass(owner):
        members |= {field.name for field in dataclasses.fields(owner)}
    for member in sorted(m for m in members if not m.startswith("_") or m in _SPECIAL_METHODS):
        value = getattr(owner, member, None)
        yield f"{name}.{member}", value if inspect.isroutine(value) and callable(value) else None


def _public():
    """By name, each thing if it has parameters of ours, and otherwise None."""
    things, found = {"mlx_cache.TorchEngine": mlx_cache.TorchEngine}, {}
    for module in filter(importlib.util.find_spec, (f"mlx_cache{each}" for each in MODULES)):
        exporter = importlib.import_module(module)
        things |= {f"{module}.{name}": getattr(exporter, name) for name in exporter.__all__}
    for name, thing in things.items():
        if inspect.isclass(thing):
            is_ours = getattr(thing.__init__, "__module__", "").startswith("mlx_cache")
            found[name] = thing if is_ours or hasattr(thing, "_fields") else None
            found.update(_members(name, thing))
        else:
            found[name] = thing if inspect.isroutine(thing) else None
    if "mlx_cache.install" in things:
        with mlx_cache.install() as installation:
            found.update(_members("mlx_cache.install()", type(installation)))
    return found


def names():
    return {name: thing and parameters(thing) for name, thing in _public().items()}


def defaults():
    return {
        f"{name} {each.name}": _default(each.default)
        for name, thing in _public().items()
        for each in (inspect.signature(thing).parameters.values() if thing else ())
        if each.default is not each.empty
    }


def _flags_by_command():
    for command, *rest in [*([c] for c in COMMANDS), *(["bench", name] for name in _BENCHMARKS)]:
        module = importlib.import_module(f"mlx_cache.cli.{COMMANDS[command][0]}")
        parser = argparse.ArgumentParser()
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            getattr(module, f"run_{command}")(parser, [*rest, "--help"])
        yield " ".join([command, *rest]), [each for each in parser._actions if each.option_strings]


def flags():
    return {
        command: " ".join(sorted(flag for action in actions for flag in action.option_strings))
        for command, actions in _flags_by_command()
    }


def flag_defaults():
    """Flags that are simply off are left out, and so is the folder, which is each user's own."""
    return {
        f"{command} {max(action.option_strings, key=len)}": json.dumps(action.default, default=str)
        for command, actions in _flags_by_command()
        for action in actions
        if action.dest not in ("help", "cache_dir")
        and action.default is not None
        and action.default is not False
    }


def _key_paths(value, prefix=""):
    """Such as "models" and "models.bytes", for a list of objects too."""
    for each in value if isinstance(value, list) else [value]:
        for key, inner in each.items() if isinstance(each, dict) else ():
            yield prefix + key
            yield from _key_paths(inner, f"{prefix}{key}.")


def _json_lines(work):
    """Each command that prints JSON, in an order in which each has something to print."""
    from tests.support import save_model

    model = ["--model", save_model("llama", work / "model")]
    folder = ["--cache-dir", work / "cache"]
    prompt = [*model, *folder, "-p", "Hello"]
    file = ["--prompt-cache-file", work / "prompt.safetensors"]
    yield "generate", [*prompt, "-m", 1]
    yield "warm", [*prompt, "--pin"]
    yield "explain", prompt
    yield "inspect", model
    yield from (("export", [*prompt, *file]), ("import", [*prompt, *file]))
    yield from ((command, folder) for command in ("ls", "stats", "verify"))
    yield "unpin", prompt
    yield "prune", [*folder, "--older-than", "1d"]
    known = flags()
    if "--bundle" in known["export"]:
        yield "export --bundle", [work / "bundle", *prompt]
        yield "import --bundle", [work / "bundle", *folder]
    if "--repin" in known["warm"]:
        yield "warm --repin", [*model, *folder]
    yield "clear", folder
    if "doctor" in known:
        yield "doctor", [*model, "--prompt-tokens", 64]
    if "--feature-cache" in known["generate"]:
        from tests.diffusion.checkpoints import LLADA, save

        save(work / "llada", LLADA)
        yield "generate --feature-cache", ["--model", work / "llada", *folder, "-p", "Hi", "-m", 2]


def _printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([str(word) for word in words]) == 0, words
    return out.getvalue()


def json_keys():
    """No benchmark runs, so of ``bench`` this has the keys around the tables' rows."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        outputs = {
            command: json.loads(_printed(*command.split(), *words, "--json"))
            for command, words in _json_lines(work)
        }
        with mock.patch("mlx_cache.bench.requests.run", return_value=[Table("", [])]):
            _printed("bench", "--json", work / "figures.json")
        outputs["bench"] = json.loads((work / "figures.json").read_text())
    return {command: " ".join(sorted({*_key_paths(each)})) for command, each in outputs.items()}


PARTS = {each.__name__: each for each in (names, defaults, flags, flag_defaults, json_keys)}


def documented(found):
    """The part whose names the docs have. mlx-lm's own flags count too."""
    pages = [Path("README.md"), *Path("docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages)
    words = set(re.findall(r"--?[\w-]+|\w+", text)) - {"of", "because"}  # as prose, not as methods
    for name in ("generate", "chat", "server"):
        source = inspect.getsource(importlib.import_module(f"mlx_lm.{name}"))
        words.update(re.findall(r'"(--?[\w-]+)"', source))
    words.update(_SPECIAL_METHODS)

    def is_shown(name):
        return {each.split(".")[-1] for each in name.split()} <= words

    def shown(listed):
        return " ".join(filter(is_shown, listed.split()))

    return {
        part: {
            name: shown(value) if part in ("flags", "json_keys") else value
            for name, value in items.items()
            if is_shown(name)
        }
        for part, items in found.items()
    }


if __name__ == "__main__":
    print(json.dumps(documented({part: read() for part, read in PARTS.items()}), indent=0))
