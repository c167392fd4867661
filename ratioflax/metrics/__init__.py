"""Metrics, as totals that merge by addition across batches and devices."""
