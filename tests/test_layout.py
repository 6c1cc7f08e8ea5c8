"""Rules about the layout of the package and its tests that no linter checks."""

import ast
import subprocess
import sys
from collections import defaultdict

from tests.support import ROOT


def nodes(folder, kinds):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kinds):
                yield path.relative_to(ROOT), node


def test_no_module_imports_a_test_module():
    found = [
        f"{path}:{node.lineno}"
        for path, node in nodes("tests", (ast.Import, ast.ImportFrom))
        for name in (getattr(node, "module", None) or "", *(each.name for each in node.names))
        if any(part.startswith("test_") for part in name.split("."))
    ]
    assert not found, "Move what they share to a support.py."


def test_no_two_public_classes_share_a_name():
    places = defaultdict(list)
    for path, node in nodes("mlx_cache", ast.ClassDef):
        if node.col_offset == 0 and not node.name.startswith("_"):
            places[node.name].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_command_or_benchmark_imports_mlx_before_it_can_load_openblas():
    code = """
import contextlib, sys
sys.modules["mlx"] = None
from mlx_cache.cli import COMMANDS, bench, main
from mlx_cache.models.loading import models
models.load_openblas = sys.exit
for words in [*COMMANDS, *(f"bench {name}" for name in bench._BENCHMARKS)]:
    with contextlib.suppress(SystemExit):
        main([*words.split(), "--help"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
