"""The ways to run several sequences in one pass, and the trial that picks one."""
