"""Where a prefill is cut and where its state is kept. Pure functions of integers."""
