"""The manual's examples run, and its links lead somewhere."""

import re

import mlx_lm
import pytest

import mlx_cache
from tests.conftest import SMOLLM2
from tests.support import ROOT, save_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages' examples need models of their own, and run beside those packages' tests.
ELSEWHERE = ("diffusion.md", "vision.md")
WITH_EXAMPLES = [p for p in PAGES if "```python" in p.read_text() and p.name not in ELSEWHERE]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if page.name == "torch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    registry = mlx_cache.CacheTypeRegistry
    monkeypatch.setattr(registry, "_handlers", dict(registry._handlers))
    name = str(save_model("llama", tmp_path / "model"))
    model, tokenizer = mlx_lm.load(name)
    scope = {
        "name": name,
        "model": model,
        "tokenizer": tokenizer,
        "prompt": "A tale of two clocks.",
    }
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example.replace(SMOLLM2, name), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
