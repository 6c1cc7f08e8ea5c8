"""Grammars that hold a reply to a JSON schema, or to calls in the model's own format."""
