"""A command's model under ``mlx.launch``."""

import argparse
import os
import sys
from typing import Any

import mlx.core as mx

from mlx_cache.errors import CacheError, InputError, first_line
from mlx_cache.models.loading.models import hide_unwatched_progress, set_dtype
from mlx_cache.models.loading.shards import load_shard, shard_nbytes


def load_on_all_ranks(args: argparse.Namespace, ranks: Any) -> tuple[Any, Any]:
    """Afterwards only rank 0 prints, and every rank draws its random numbers."""
    for name in ("adapter_path", "draft_model", "quantize_activations"):
        if getattr(args, name, None):
            raise InputError(f"--{name.replace('_', '-')} does not work on several ranks")
    hide_unwatched_progress()
    trust = {"trust_remote_code": args.trust_remote_code}
    try:
        with ranks.together():
            shard_nbytes(args.model, ranks.group, args.pipeline, args.dtype, **trust)
        model, tokenizer, _ = load_shard(
            args.model, ranks.group, args.pipeline, tokenizer_config=trust, **trust
        )
    except (CacheError, OSError, ValueError) as error:
        raise InputError(f"cannot load the model {args.model!r}: {first_line(error)}") from error
    set_dtype(model, args.dtype)
    high, low = ranks.gather(mx.random.state[0].tolist())[0]  # type: ignore[index]
    mx.random.seed(high << 32 | low)
    if ranks.rank:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (for the rest of the process)
    return model, tokenizer
