"""Running mlx-vlm's models, and making their prompts. It needs the ``vlm`` extra."""
