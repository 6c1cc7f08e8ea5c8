"""The manual's examples run, its links lead somewhere, and the public names stay."""

import argparse
import importlib
import inspect
import re

import mlx_lm
import pytest

import mlx_cache
from mlx_cache.cli import COMMANDS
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


def words(text):
    return sorted(text.split())


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            "mlx_cache",
            """CacheEngine CacheError CacheType CacheTypeHandler CacheTypeRegistry Explanation
            Hit InputError LayerCacheConfig LayerState ModelCacheConfig Reuse UnsupportedError
            batch_generate create_default_kvcache_config generate generate_step import_bundle
            install
            stream_generate""",
        ),
        ("mlx_cache.integrations", "PromptCache"),
        (
            "mlx_cache.decode",
            """AttentionScorer CacheStrategy DecodeStep
            CachedDecodeRuntime CapacityPolicy Compressed GrowingCapacity
            ImportanceCompressor KVCompressor OutlierScorer RandomScorer RecencyScorer
            RedundancyScorer Scorer compress_prompt""",
        ),
        (
            "mlx_cache.diffusion",
            """CachedDenoiser ChunkModel ChunkOutputCache FeatureCache LayerAdapter MaskedDenoiser
            ModelAdapter OutputCache generate load sample_chunks""",
        ),
    ],
)
def test_the_exported_names(module, names):
    exporter = importlib.import_module(module)
    assert sorted(exporter.__all__) == words(names)
    assert all(getattr(exporter, name) for name in exporter.__all__)


def test_the_engines_members_and_arguments():
    both = "check close commit fetch flush generate last_reuse prefill stats unpin"
    assert public(mlx_cache.CacheEngine) == words(
        f"""{both} batch_generate config explain export_bundle export_prompt_cache generate_step
        import_prompt_cache stream_generate"""
    )
    arguments = "model tokenizer cache_dir memory_limit disk_limit remote block_size model_id"
    assert " ".join(inspect.signature(mlx_cache.CacheEngine).parameters) == arguments
    pytest.importorskip("torch")
    assert public(mlx_cache.TorchEngine) == words(both)
    assert " ".join(inspect.signature(mlx_cache.TorchEngine).parameters) == arguments


FOLDER = "--cache-dir --json"
CACHE = "--cache-dir --disk-limit --dtype --memory-limit --remote"
MODEL = "--adapter-path --json --max-kv-size --model --quantize-activations --trust-remote-code"
PROMPT = f"""{CACHE} {MODEL} --chat-template-config --ignore-chat-template --model-id --prompt
    --messages --prefill-response --prompt-file --salt --system-prompt --system-prompt-file --tools
    --use-default-chat-template"""
STATE = f"{PROMPT} --kv-bits --kv-group-size --prefill-step-size --quantized-kv-start"
FLAGS = {
    "generate": f"""{STATE} --compiled --draft-model --extra-eos-token --kv-budget --max-tokens
        --min-p --min-tokens-to-keep --num-draft-tokens --seed --temp --top-k --top-p --verbose
        --xtc-probability --xtc-threshold --block-length --cfg-interval --cfg-scale --feature-cache
        --gen-interval --prompt-interval --threshold --tokens-per-step --transfer-ratio""",
    "chat": f"""{CACHE} --adapter-path --conversation --max-kv-size --max-tokens --model --pipeline
        --prefill-step-size --resume --seed --system-prompt --temp --top-p --trust-remote-code
        --xtc-probability --xtc-threshold""",
    "run": "--cache-dir --disk-limit --memory-limit --remote",
    "doctor": """--adapter-path --dtype --json --model --prompt-tokens --quantize-activations
        --trust-remote-code""",
    "serve": f"""{CACHE} --adapter-path --admin-key --allowed-origins --chat-template
        --chat-template-args --decode-concurrency --draft-model --host --kv-bits --kv-group-size
        --log-level --max-tokens --min-p --model --no-disk --num-draft-tokens --pipeline --port
        --prefill-ahead --prefill-step-size --prompt-cache-bytes --prompt-cache-size
        --prompt-concurrency --quantized-kv-start --record --system-prompt-file --temp --top-k
        --top-p --trust-remote-code --use-default-chat-template""",
    "warm": f"{STATE} --draft-model --num-draft-tokens --pin",
    "unpin": f"{STATE} --draft-model --id --num-draft-tokens",
    "explain": f"{STATE} --draft-model --num-draft-tokens",
    "inspect": f"{MODEL} --cache-dir --dtype",
    "export": f"{STATE} --bundle --prompt-cache-file",
    "import": f"{PROMPT} --bundle --pin --prompt-cache-file",
    "ls": FOLDER,
    "stats": FOLDER,
    "verify": f"{FOLDER} --repair",
    "prune": f"{FOLDER} --dry-run --dtype --id --max-size --model --older-than --pinned --stale",
    "clear": FOLDER,
    "bench": """--dtype --json --misses --model --plot --prompt-tokens --scale --tiny --trace
        --block-tokens --chat-template --room --sample --tokenizer""",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags(command):
    module = importlib.import_module(f"mlx_cache.cli.{COMMANDS[command][0]}")
    parser = argparse.ArgumentParser(add_help=True)
    with pytest.raises(SystemExit):
        getattr(module, f"run_{command}")(parser, ["--help"])
    flags = [flag for action in parser._actions for flag in action.option_strings]
    assert sorted(flag for flag in flags if flag[1] == "-") == words(f"--help {FLAGS[command]}")
