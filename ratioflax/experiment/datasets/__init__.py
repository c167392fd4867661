"""One dataset interface, and its implementations for tables, arrays and batch sources."""
