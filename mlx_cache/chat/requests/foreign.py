"""The request fields of vLLM, llama.cpp and SGLang. None that would change the answer is ignored.

A field that only tunes another, such as ``mirostat_tau``, needs no entry here.
"""

from typing import Any

from mlx_cache.chat.errors import FieldError, refusal
from mlx_cache.chat.requests.fields import Json

_UNLIMITED = (1 << 31) - 1
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OWN_NAMES = {
    **dict.fromkeys(("n_predict", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens"), "thinking_budget"),
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
    "n_probs": "top_logprobs",
    "n_cmpl": "n",
    "sampling_seed": "seed",
}
_MEANING_OF_MINUS_ONE = {
    **dict.fromkeys(_LIMITS, _UNLIMITED),
    **dict.fromkeys(("top_k", "repetition_context_size"), 0),
    "thinking_budget": _UNLIMITED,
    "seed": None,
}
_REFUSED_IF_SET = (
    # Sampling
    *("use_beam_search", "min_tokens", "min_new_tokens", "allowed_token_ids", "bad_words"),
    *("dynatemp_range", "dry_multiplier", "mirostat", "watermarking", "repetition_detection"),
    *("logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs"),
    # The prompt
    *("chat_template", "prompt_embeds", "mm_processor_kwargs", "media_io_kwargs"),
    *("input_prefix", "input_suffix", "input_extra", "input_ids", "session_params", "extra_key"),
    *("lora", "lora_path"),
    # The reply
    *("include_stop_str_in_output", "no_stop_trim", "stop_regex", "n_indent", "response_fields"),
    *("logprob_token_ids", "post_sampling_probs", "return_tokens_as_token_ids"),
    *("return_token_ids", "return_tokens", "return_prompt_text", "return_hidden_states"),
)
# Each of these is refused unless it has one of the values with which it does nothing.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("separate_reasoning", "parse_tool_calls"), (True,)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "reasoning_format": ("auto", "deepseek", "parsed"),
}
# Those of llama.cpp's samplers that mlx-lm has, in the order that asks for nothing special.
_USUAL_SAMPLERS = ["penalties", "top_k", "top_p", "min_p", "xtc", "temperature"]


def in_own_terms(body: Json, *, is_chat: bool) -> Json:
    """Return the body with our own names and values, or refuse a field that cannot be obeyed."""
    given = {name: value for name, value in body.items() if value is not None}
    # A chat's template adds the special tokens, and its reply shows none.
    idle = _IDLE_VALUES | {"add_special_tokens": (not is_chat,)}
    for name in filter(given.get, _REFUSED_IF_SET):
        raise refusal(name)
    for name in (name for name in idle if name in given and given[name] not in idle[name]):
        raise refusal(name)
    order = given.get("samplers", _USUAL_SAMPLERS)
    if not isinstance(order, list) or [s for s in order if s in _USUAL_SAMPLERS] != _USUAL_SAMPLERS:
        raise refusal("samplers", "cannot be reordered or left out")
    if given.get("repeat_last_n") == 0:  # which turns the penalty off, while our 0 means all
        given |= {"repeat_last_n": -1, "repeat_penalty": 0, "repetition_penalty": 0}
    given |= {ours: given[theirs] for theirs, ours in _OWN_NAMES.items() if theirs in given}
    return given | {
        name: meaning for name, meaning in _MEANING_OF_MINUS_ONE.items() if given.get(name) == -1
    }


def under_given_name(error: FieldError, body: Json) -> FieldError:
    """Return the error with the field's name as the client has spelt it."""
    given = (n for n, ours in _OWN_NAMES.items() if ours == error.path and body.get(n) is not None)
    return FieldError(name, error.rest) if (name := next(given, None)) else error
