"""The training step: forward pass, gradient accumulation and the non-finite guard."""
