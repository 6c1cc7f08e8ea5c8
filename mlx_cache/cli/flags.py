"""Flags that several commands share, and what is made of them."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import platformdirs

from mlx_cache.cli import prompt_forms
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import (
    DTYPE_CHOICES,
    LoadSettings,
    hide_unwatched_progress,
    load_model,
)
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.sizes import parse_disk_size, parse_size
from mlx_cache.store.tiers.disk.files import Files
from mlx_cache.tokens import spared_by_xtc

if TYPE_CHECKING:
    from mlx_cache.models.tracked import TrackedModel

# The flags of mlx_lm.generate that decide the weights, the prefill, and a prompt's tokens or state.
MODEL_FLAGS = {"model", "adapter_path", "trust_remote_code", "quantize_activations"}
PREFILL_FLAGS = ("prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start")
STATE_FLAGS = {
    *MODEL_FLAGS,
    *("prompt", "system_prompt", "prefill_response"),
    *("ignore_chat_template", "use_default_chat_template", "chat_template_config"),
    *("max_kv_size", *PREFILL_FLAGS),
}


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-dir",
        default=os.environ.get("MLX_CACHE_DIR") or platformdirs.user_cache_dir("mlx-cache"),
        help="the cache folder (default: MLX_CACHE_DIR, else your user cache folder)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and no more")


def add_cache(parser: argparse.ArgumentParser) -> None:
    add_tiers(parser)
    add_dtype(parser)


def add_tiers(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    add = parser.add_argument
    add("--memory-limit", metavar="SIZE", help="e.g. 4GB or 512MiB (default: a quarter of memory)")
    add(
        "--disk-limit",
        metavar="SIZE",
        help="for the whole folder (default: a quarter of free space)",
    )
    add("--remote", metavar="URL", help="a Redis or Valkey server that machines share: redis://…")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=DTYPE_CHOICES,
        default="auto",
        help="auto: float32 on OpenBLAS, else as saved",
    )


def borrow(
    parser: argparse.ArgumentParser, stock: argparse.ArgumentParser, wanted: set[str] | None = None
) -> None:
    """Add the flags of one of mlx-lm's commands: those ``wanted``, or all that are for text."""
    for action in stock._actions:  # noqa: SLF001 (argparse has no public way)
        if action.dest == "model":
            action.help = "a folder or a Hugging Face repository (default: mlx-lm's, if downloaded)"
        is_for_text = action.dest not in ("help", "image", "prompt_cache_file")
        if action.dest in wanted if wanted else is_for_text:
            parser._add_action(action)  # noqa: SLF001


def add_model(parser: argparse.ArgumentParser, wanted: set[str] | None = None) -> None:
    """Add mlx_lm.generate's flags (those ``wanted``, or all for text), and the cache's."""
    from mlx_lm.generate import setup_arg_parser

    borrow(parser, setup_arg_parser(), wanted)
    if wanted is None or "prompt" in wanted:
        prompt_forms.add_flags(parser)
        parser.add_argument("--salt", help="share state only with requests that have the same salt")
        parser.add_argument("--model-id", help="a name that stands for the model's content")
        add_cache(parser)
    parser.add_argument(
        "--pipeline", action="store_true", help="under mlx.launch, divide the model by layers"
    )
    add_json(parser)


def parse_with_model(parser: argparse.ArgumentParser, argv: list[str], wanted: set[str]) -> Any:
    """Parse the flags of a command that loads a model and has no default prompt."""
    add_model(parser, wanted)
    parser.set_defaults(prompt=None)
    return parser.parse_args(argv)


def cache_options(args: argparse.Namespace) -> dict[str, Any]:
    """Check the cache's flags, and return them as options. Call it before a model loads."""
    Files(args.cache_dir)
    memory, disk = args.memory_limit, args.disk_limit
    if disk is not None:
        parse_disk_size(disk, "--disk-limit")  # passed on as text, which shows that it has a unit
    memory = None if memory is None else parse_size(memory, "--memory-limit")
    return {
        "cache_dir": args.cache_dir,
        "remote": args.remote,
        "memory_limit": memory,
        "disk_limit": disk,
    }


def state_options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("max_kv_size", *PREFILL_FLAGS, "salt")
    return {name: getattr(args, name) for name in names if name in args}


@contextlib.contextmanager
def naming_refusals() -> Iterator[None]:
    """Turn the errors with which mlx-lm refuses an option into an ``InputError``."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise InputError(str(error)) from error


def sampler(args: argparse.Namespace, tokenizer: Any) -> Any:
    """Make a sampler from the sampling flags that the command has."""
    from mlx_lm.sample_utils import make_sampler

    names = "temp top_p top_k min_p min_tokens_to_keep xtc_probability xtc_threshold"
    given = {name: getattr(args, name) for name in names.split() if name in args}
    return make_sampler(**given, xtc_special_tokens=spared_by_xtc(tokenizer))


def require_usable_sampler(sampler: Any, tracked: "TrackedModel") -> None:
    """Try the sampler now, since mlx-lm would refuse it only once the prefill is stored."""
    import mlx.core as mx

    if vocab_size := tracked.snapshot().layout.vocab_size:
        random_state: Any = mx.random.state
        key = mx.array(random_state[0])
        sampler(mx.zeros((1, vocab_size)))
        random_state[0][:] = key  # the trial must not change what a seed gives


def draft_options(args: argparse.Namespace, model: Any, tokenizer: Any) -> dict[str, Any]:
    if args.draft_model is None:
        return {}
    from mlx_cache.models.loading.drafts import load_draft

    draft_model = load_draft(args.draft_model, model, tokenizer, args.dtype)
    return {"draft_model": draft_model, "num_draft_tokens": args.num_draft_tokens}


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    """Load the model and its tokenizer. Under ``mlx.launch`` this is a rank's part of the model.
    Afterwards only rank 0 prints, and every rank draws its random numbers."""
    import mlx.core as mx

    from mlx_cache.models.loading.shards import load_shard
    from mlx_cache.models.ranks import MLXRanks, launched_ranks

    args.model = args.model or _downloaded_default()
    settings = LoadSettings(args.dtype, args.trust_remote_code, is_pipeline=args.pipeline)
    if not isinstance(ranks := launched_ranks(), MLXRanks):
        config = {"quantize_activations": getattr(args, "quantize_activations", False)}
        options = {"adapter_path": args.adapter_path, "model_config": config}
        return load_model(args.model, args.dtype, **options, **settings.keywords)
    for name in ("adapter_path", "draft_model", "quantize_activations"):
        if getattr(args, name, None):
            raise InputError(f"{flag(name)} does not work on several ranks")
    hide_unwatched_progress()
    model, tokenizer, _ = load_shard(args.model, settings, ranks)
    high, low = ranks.gather(mx.random.state[0].tolist())[0]  # type: ignore[index]
    mx.random.seed(high << 32 | low)
    if ranks.rank:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (for the rest of the process)
    return model, tokenizer


def _downloaded_default() -> str:
    """Return mlx-lm's default model. One that the user has not named is never downloaded."""
    from huggingface_hub import try_to_load_from_cache
    from mlx_lm.generate import DEFAULT_MODEL

    if not isinstance(try_to_load_from_cache(DEFAULT_MODEL, "config.json"), str):
        raise InputError(f"give --model: a folder, or a repository such as {DEFAULT_MODEL}")
    return str(DEFAULT_MODEL)


def load_with_prompt(
    args: argparse.Namespace, *, open_ended: bool = False
) -> tuple[Any, Any, list[int]]:
    """Load the model and its tokenizer, and return them with the prompt's tokens."""
    cache_options(args)
    tokenize = prompt_forms.read_prompt(args, open_ended=open_ended)
    model, tokenizer = load(args)
    return model, tokenizer, tokenize(tokenizer)


@contextlib.contextmanager
def open_cache(
    args: argparse.Namespace, model: Any, tokenizer: Any, **overrides: Any
) -> Iterator[tuple[StoreManager, "TrackedModel"]]:
    """Open the store for that model. The folder comes down to ``--disk-limit`` at the first write,
    or when the block has ended well, so a command that is refused has evicted nothing."""
    from mlx_cache.models.tracked import TrackedModel
    from mlx_cache.store.backends.mlx import MLXBackend

    options = cache_options(args) | overrides
    disk_limit = options.pop("disk_limit")
    tracked = TrackedModel(model, MLXBackend(), tokenizer, getattr(args, "model_id", None))
    with contextlib.closing(StoreManager(tracked.backend, **options)) as manager, naming_refusals():
        if disk_limit is not None:
            manager.store.set_disk_limit(parse_disk_size(disk_limit, "--disk-limit"))
        yield manager, tracked
        manager.store.enforce_disk_limit()


def flag(name: str) -> str:
    """Return the flag whose value argparse keeps under that name."""
    return "--" + name.replace("_", "-")
