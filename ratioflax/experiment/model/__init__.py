"""A run's model: its construction, fitted heads, predictions and scores."""
