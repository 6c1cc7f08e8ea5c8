"""The HTTP server: protocols, rendering and reply parsing, in front of the scheduler."""
