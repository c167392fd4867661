"""Saving, restoring and resuming training states."""
