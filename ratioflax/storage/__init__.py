"""The files of runs and checkpoints, on a local disk or in a bucket."""
