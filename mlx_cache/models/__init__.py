"""Loading, identifying and running models. Only this package uses mlx-lm's private names."""
