"""Parsing and constraining what the model writes."""
