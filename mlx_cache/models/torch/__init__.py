"""Running transformers' causal models. Nothing here imports MLX."""
