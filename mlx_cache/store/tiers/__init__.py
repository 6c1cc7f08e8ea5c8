"""Where blocks and checkpoints outlive a process. This package knows keys and bytes."""
