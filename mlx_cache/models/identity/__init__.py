"""Telling one model from another, by its content and by its behaviour."""
