"""All that differs between MLX and torch: one ``ModelRunner`` for each."""
