"""The paged prefix store. It knows tokens and opaque arrays, and no array library."""

from mlx_cache.store.chain import Chain
from mlx_cache.store.committing import Commit
from mlx_cache.store.conversations import Predecessor, StoredTurn
from mlx_cache.store.lookup import Match, Query
from mlx_cache.store.reasons import Cause, Reason
from mlx_cache.store.residents import Checkpoint
from mlx_cache.store.restoring import Restored
from mlx_cache.store.store import PrefixStore
from mlx_cache.store.windows import WindowRows

__all__ = [
    "Cause",
    "Chain",
    "Checkpoint",
    "Commit",
    "Match",
    "Predecessor",
    "PrefixStore",
    "Query",
    "Reason",
    "Restored",
    "StoredTurn",
    "WindowRows",
]
