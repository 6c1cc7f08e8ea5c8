"""One request's way through the store. It knows no array library."""
