"""Loading what mlx-cache runs on: other packages, OpenBLAS and models."""
