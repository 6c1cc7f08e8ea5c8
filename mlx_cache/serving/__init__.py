"""``mlx-cache serve``: mlx-lm's server on the cache, with more protocols and the /cache routes."""
