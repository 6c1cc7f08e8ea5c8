"""``mlx-cache doctor``: hold the cache to stock mlx-lm, on the user's own model and device."""
