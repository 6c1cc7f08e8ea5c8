"""mlx-vlm's options, sorted by what they mean for the cache. One that is not listed is bypassed."""

import inspect
from collections.abc import Collection
from typing import Any

from mlx_cache import checks
from mlx_cache.errors import UnsupportedError
from mlx_cache.models.options import Options
from mlx_cache.models.vision import compat

ONE_PASS = 1 << 30  # a prefill step that no prompt fills

OURS = frozenset({"salt", "store", "compiled", "compressor"})
# These act on the reply, or on the state in a way that ``Options`` records.
FOR_REPLY = frozenset(
    """max_tokens temperature top_p min_p top_k top_n_sigma p_less typical_p sampler seed
    logit_bias logits_processors repetition_penalty repetition_context_size presence_penalty
    presence_context_size frequency_penalty frequency_context_size eos_tokens stopping_criteria
    enable_thinking thinking_budget thinking_start_token thinking_end_token skip_special_tokens
    verbose kv_bits kv_group_size kv_quant_scheme quantized_kv_start""".split()  # noqa: SIM905
)
# These act only through the tokens and the pixels, or together with a bypassed option, or are
# checked with the request.
_FOR_INPUTS = frozenset(
    """input_ids pixel_values mask resize_shape min_pixels max_pixels resized_height resized_width
    pad_to_uniform_size padding padding_side truncation max_length prefill_step_size fps
    draft_kind draft_block_size apc_tenant prompt_cache""".split()  # noqa: SIM905
)
_OWN_CACHES = ("prompt_cache_state", "apc_manager", "vision_cache")
_STOCK = {
    name: parameter.default
    for name, parameter in inspect.signature(compat.generate_step).parameters.items()
}


def our_options(given: dict[str, Any]) -> Options:
    if getattr(given.get("compressor"), "enabled", given.get("compressor") is not None):
        raise UnsupportedError("a compressor works only with mlx-lm's models")
    return Options(**{name: given[name] for name in OURS - {"compressor"} if name in given})


def state_options(given: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of ``Options`` that mlx-vlm's options set, with mlx-vlm's defaults."""
    given = _STOCK | checks.plain_integers(given)
    return {
        "prefill_step_size": given["prefill_step_size"] or ONE_PASS,
        "kv_bits": None if given["kv_bits"] is None else int(given["kv_bits"]),
        "kv_group_size": given["kv_group_size"],
        "quantized_kv_start": given["quantized_kv_start"],
    }


def refusal(given: dict[str, Any], inputs: Collection[str]) -> str | None:
    """Return why these options keep a request from the cache. ``inputs`` are the model's own."""
    in_use = {name for name, value in given.items() if value is not None}
    if own := in_use.intersection(_OWN_CACHES):
        return f"the caller gave a cache of their own, as {min(own)}"
    if unknown := in_use.difference(FOR_REPLY, _FOR_INPUTS, inputs):
        return f"{min(unknown)} is not known to leave the state as it is"
    if "kv_bits" in in_use and (
        given["kv_bits"] % 1 or given.get("kv_quant_scheme", "uniform") != "uniform"
    ):
        return "of mlx-vlm's KV quantization, only the uniform scheme is cached"
    return None
