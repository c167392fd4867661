"""The schema of a run's config, and its parsing from YAML and overrides."""
