"""Tabular data: file readers, cell parsers, feature encoding and the default model."""
