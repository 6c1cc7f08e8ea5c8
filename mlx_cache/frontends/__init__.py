"""The ways in. Each adapts one kind of caller to a ``CachedRequest``, and holds no policy."""
