"""mlx-lm's own server, which a distributed launch runs, since every rank must skip alike."""

import argparse
from collections.abc import Callable
from typing import Any

from mlx_lm import server
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlx_cache.mlx_lm_compat import replaced


def run_stock_server(args: argparse.Namespace, on_load: Callable[[Any], None]) -> None:
    """``args`` has all of its flags. ``on_load`` is given each model that it loads."""
    load, validate = server.sharded_load, server.APIHandler.validate_model_parameters

    def load_and_tell(*paths: Any, **keywords: Any) -> Any:
        loaded = load(*paths, **keywords)
        on_load(loaded[0])
        return loaded

    def validate_too(handler: Any) -> None:
        validate(handler)
        for name, default in (("cache_salt", None), ("cache_store", True)):
            if handler.body.get(name) not in (None, default):
                raise ValueError(f"a distributed server shares one cache, and cannot honour {name}")

    maybe_set_recommended_wired_limit()
    with (
        replaced(server, "sharded_load", load_and_tell),
        replaced(server.APIHandler, "validate_model_parameters", validate_too),
    ):
        server.run(args.host, args.port, server.ModelProvider(args))
