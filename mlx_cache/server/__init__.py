"""The HTTP server: routes, access, each protocol's way of writing events, and monitoring."""
