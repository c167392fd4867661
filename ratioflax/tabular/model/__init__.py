"""The default model, and its training hyperparameters."""
