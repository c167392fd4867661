"""A run's report, and the plots of losses and comparisons."""
