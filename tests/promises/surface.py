"""All that users can name: each public function's parameters, and each command's flags.

`python -m tests.promises.surface > tests/promises/VERSION.json` records it for a release.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import io
import json

import mlx_cache
from mlx_cache.cli import COMMANDS
from mlx_cache.cli.bench import _BENCHMARKS

MODULES = ["", ".integrations", ".decode", ".diffusion", ".vlm"]
_INTERNAL = ("mlx_cache.Reuse.of", "mlx_cache.Reuse.because")  # their arguments are not public
_PREFIXES = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def parameters(function):
    """Such as "a b= * c= **": `=` marks a default, and those after `*` are keywords only."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(_PREFIXES.get(each.kind, each.name + "=" * (each.default is not each.empty)))
    return " ".join(words)


def _described(name, thing):
    if inspect.isclass(thing):
        is_ours = getattr(thing.__init__, "__module__", "").startswith("mlx_cache")
        yield name, parameters(thing) if is_ours else None
        own = [base for base in thing.__mro__ if base.__module__.startswith("mlx_cache")]
        members = {member for base in own for member in vars(base)}
        if dataclasses.is_dataclass(thing):
            members |= {field.name for field in dataclasses.fields(thing)}
        for member in sorted(member for member in members if not member.startswith("_")):
            value = getattr(thing, member, None)
            yield f"{name}.{member}", parameters(value) if inspect.isroutine(value) else None
    else:
        yield name, parameters(thing) if inspect.isroutine(thing) else None


def names():
    found = dict(_described("mlx_cache.TorchEngine", mlx_cache.TorchEngine))
    for module in filter(importlib.util.find_spec, (f"mlx_cache{each}" for each in MODULES)):
        exporter = importlib.import_module(module)
        for name in exporter.__all__:
            found.update(_described(f"{module}.{name}", getattr(exporter, name)))
    return {name: words for name, words in found.items() if name not in _INTERNAL}


def flags():
    found = {}
    for command, *rest in [*([c] for c in COMMANDS), *(["bench", name] for name in _BENCHMARKS)]:
        module = importlib.import_module(f"mlx_cache.cli.{COMMANDS[command][0]}")
        parser = argparse.ArgumentParser()
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            getattr(module, f"run_{command}")(parser, [*rest, "--help"])
        given = (flag for action in parser._actions for flag in action.option_strings)
        found[" ".join([command, *rest])] = " ".join(sorted(given))
    return found


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": flags()}, indent=0))
