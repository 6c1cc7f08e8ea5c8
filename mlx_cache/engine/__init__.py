"""The engine. ``core``, ``reuse`` and ``tokens`` serve every backend, and import none."""
