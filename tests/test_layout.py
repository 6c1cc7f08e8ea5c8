"""Rules about the layout of the package and its tests that no linter checks."""

import ast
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
