"""The training loop behind `fit`: dispatch, validation, early stopping and logging."""
