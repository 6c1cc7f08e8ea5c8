"""The life of a request, whichever way it came in. Nothing here imports an array library."""
