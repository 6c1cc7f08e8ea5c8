"""What decides a step's scratch, read off the modules of a model that is not measured."""

from typing import Any, NamedTuple, Self

_DEFAULT_HEADS = 64
_HEAD_FIELDS = ("n_heads", "num_heads", "num_attention_heads", "n_head")
_LATENT_FIELDS = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


class Widths(NamedTuple):
    activations: int = 0  # the most values that any layer but the head gives for one token
    num_heads: int = _DEFAULT_HEADS
    expanded: int = 0  # the values that latent attention makes of each cached token

    @classmethod
    def of(cls, model: Any, vocab_size: int) -> Self:
        modules = model.modules()
        weights = (module.get("weight") for module in modules)
        outputs = (each.shape[-2] for each in weights if getattr(each, "ndim", 0) > 1)
        attentions = [vars(each) for each in modules if "Att" in type(each).__name__]
        counts = (fields.get(name) for fields in attentions for name in _HEAD_FIELDS)
        num_heads = max((each for each in counts if isinstance(each, int)), default=_DEFAULT_HEADS)
        latent = (sum(fields.get(name) or 0 for name in _LATENT_FIELDS) for fields in attentions)
        return cls(
            max((size for size in outputs if size < vocab_size), default=0),
            num_heads,
            num_heads * max(latent, default=0) * any("kv_lora_rank" in f for f in attentions),
        )
