"""Config-driven runs on tables, arrays and batch sources."""
