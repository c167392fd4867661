"""Helpers for pytrees, arrays, shapes, units and validation, shared by all packages."""
