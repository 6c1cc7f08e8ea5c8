"""Reading the sampling that a checkpoint's makers have chosen."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_cache.errors import first_line

logger = logging.getLogger("mlx_cache")

_MOST = {"temperature": 1e9, "top_p": 1, "top_k": 1 << 31, "min_p": 1, "repetition_penalty": 1e9}


def checkpoint_sampling(folder: Path, vocab_size: int | None) -> dict[str, float]:
    """Return the fields of ``Sampling`` that the folder's generation_config.json sets. A file or a
    value that cannot be used is logged and left out, since the model runs well enough without."""
    path = folder / "generation_config.json"
    try:
        config = {**json.loads(path.read_bytes())}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        logger.warning("ignoring %s, which is no JSON object: %s", path, first_line(error))
        return {}
    if config.get("top_k") == -1:  # vLLM's way to turn it off
        config["top_k"] = 0
    # transformers leaves a temperature of 1 out of the file. Only an explicit false means greedy.
    sampling: dict[str, float] = {"temperature": 1.0} if config.get("do_sample") is True else {}
    for name, most in _MOST.items():
        value: Any = config.get(name)
        if type(value) in (int, float) and 0 <= value <= most:
            sampling[name] = int(value) if name == "top_k" else float(value)
        elif value is not None:
            logger.warning("ignoring %s in %s, which must be from 0 to %g", name, path, most)
    if config.get("do_sample") is False:
        sampling["temperature"] = 0.0
    if vocab_size and sampling.get("top_k", 0) >= vocab_size:
        del sampling["top_k"]
    if sampling.get("repetition_penalty") == 1:  # it changes nothing, and would cost time
        del sampling["repetition_penalty"]
    return sampling


def left_to_checkpoint(own: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the checkpoint's ``own`` values that apply beside the ``stated`` ones of a
    request and the flags. A stated temperature of 0 means greedy decoding, with no penalty."""
    is_greedy = stated.get("temperature") == 0
    return {} if is_greedy else {name: own[name] for name in own if name not in stated}


def describe_sampling(own: Mapping[str, Any], flags: Mapping[str, Any]) -> str:
    """Say how a request that sets nothing is sampled, and where each value comes from."""
    said = {"temperature": "temperature 0 (the default)"}
    sources = {"generation_config.json": left_to_checkpoint(own, flags), "a flag": flags}
    for source, values in sources.items():
        said |= {name: f"{name} {values[name]:g} ({source})" for name in _MOST if name in values}
    return f"sampling with {', '.join(said.values())}, unless a request says otherwise"
