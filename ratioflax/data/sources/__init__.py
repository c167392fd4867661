"""Data sources, through which training, evaluation and prediction read batches."""
