"""Each protocol as a translation to and from mlx-lm's chat completions. Nothing here does I/O."""
