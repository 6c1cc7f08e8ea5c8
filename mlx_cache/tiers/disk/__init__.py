"""The disk tier: a folder of files, which are the truth, and an index that can be rebuilt."""

from mlx_cache.tiers.disk.tier import DiskTier

__all__ = ["DiskTier"]
