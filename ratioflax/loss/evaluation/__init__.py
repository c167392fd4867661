"""Evaluation of a loss on arrays: operands, domain checks and blocked reductions."""
