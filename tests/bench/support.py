"""A benchmark of the server at its smallest."""

import json

from mlx_cache.cli import main


def bench(tmp_path, *words):
    path = tmp_path / "out.json"
    small = ["--tiny", "llama", "--shrink", "20", "--json", str(path)]
    assert main(["bench", "serve", *words, *small]) == 0
    (table,) = json.loads(path.read_text())["tables"]
    return table["rows"]
