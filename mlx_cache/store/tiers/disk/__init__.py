"""The disk tier: a folder of files, which are the truth, and an index that can be rebuilt."""

from mlx_cache.store.tiers.disk.tier import DiskTier, limit_warning

__all__ = ["DiskTier", "limit_warning"]
