"""Rendering a ``Turn`` with the model's template, into the same tokens on every turn."""
