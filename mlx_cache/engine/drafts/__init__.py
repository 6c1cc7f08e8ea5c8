"""Drafts: guesses at the next tokens of a reply, which one pass of the model checks together."""
