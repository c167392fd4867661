"""Upgrades of stored runs and checkpoints. No other package reads a format version."""
