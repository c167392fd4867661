"""Adapters that give Linen and NNX models one interface."""
