"""A chat's way from a request to its prompt, and from the model's tokens to its reply."""
