"""Detection and encoding of features from table columns."""
