"""When a diffusion language model recomputes, and which rows (dLLM-Cache, arXiv 2506.06295)."""

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.decode.strategy import CacheStrategy

_CFG_WARMUP_STEPS = 5


class FeatureCache(CacheStrategy):
    """Reuse each layer's features across denoising steps. Lossy unless every interval is 1.

    The prompt is recomputed every ``prompt_interval`` steps, the response every ``gen_interval``
    and the guidance every ``cfg_interval``. In between, a layer recomputes only the
    ``transfer_ratio`` of the response whose values moved most.

    This object is the policy and the tally. The features belong to the request, and go with it.
    """

    def __init__(
        self,
        prompt_interval: int = 100,
        gen_interval: int = 7,
        cfg_interval: int = 1,
        transfer_ratio: float = 0.25,
    ) -> None:
        self.prompt_interval = checks.whole("prompt_interval", prompt_interval)
        self.gen_interval = checks.whole("gen_interval", gen_interval)
        self.cfg_interval = checks.whole("cfg_interval", cfg_interval)
        self.transfer_ratio = checks.non_negative("transfer_ratio", transfer_ratio, maximum=1)
        self.reset()

    def reset(self) -> None:
        self.rows_computed = 0  # through attention and the MLP, summed over layers and steps
        self.rows_total = 0  # rows that a run without a cache would compute

    def refresh_prompt(self, step: int) -> bool:
        return step % self.prompt_interval == 0

    def refresh_gen(self, step: int) -> bool:
        return step % self.gen_interval == 0

    def refresh_cfg(self, step: int) -> bool:
        return step < _CFG_WARMUP_STEPS or step % self.cfg_interval == 0

    def select(self, values: mx.array, cached: mx.array, count: int) -> mx.array:
        """The ``(B, count)`` rows whose ``(B, H, N, D)`` values are least like the cached ones."""

        def dot(a: mx.array, b: mx.array) -> mx.array:
            return (a.astype(mx.float32) * b.astype(mx.float32)).sum(axis=-1).sum(axis=1)

        cosine = dot(values, cached) * mx.rsqrt(dot(values, values) * dot(cached, cached) + 1e-30)
        return mx.argpartition(cosine, count - 1, axis=-1)[:, :count]
