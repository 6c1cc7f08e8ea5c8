"""Caches across denoising steps, for diffusion language models and flow models. Both are lossy."""

from mlx_cache.diffusion.adapter import LayerAdapter, ModelAdapter
from mlx_cache.diffusion.cached_denoiser import CachedDenoiser
from mlx_cache.diffusion.checkpoints import load
from mlx_cache.diffusion.chunk_sampler import ChunkModel, sample_chunks
from mlx_cache.diffusion.feature_cache import FeatureCache
from mlx_cache.diffusion.masked_denoiser import MaskedDenoiser
from mlx_cache.diffusion.output_cache import ChunkOutputCache, OutputCache
from mlx_cache.diffusion.unmasking import generate

__all__ = [
    "CachedDenoiser",
    "ChunkModel",
    "ChunkOutputCache",
    "FeatureCache",
    "LayerAdapter",
    "MaskedDenoiser",
    "ModelAdapter",
    "OutputCache",
    "generate",
    "load",
    "sample_chunks",
]
