"""The training state, step and loop, inference, and checkpointing."""
