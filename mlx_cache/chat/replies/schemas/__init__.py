"""The JSON schemas of tools and answers: walking them, checking values, and rewriting them."""
