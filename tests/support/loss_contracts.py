"""Helpers that the element-wise and the per-sample contract suites share."""

import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params


def parametrize_losses(losses):
    """Returns a decorator that parametrizes `loss`, with its name and hyperparameters as the ID."""
    ids = ["-".join([x.name, *map("{:g}".format, x.hyperparameters.values())]) for x in losses]
    return pytest.mark.parametrize("loss", losses, ids=ids)


def has_primitive(jaxpr, name):
    """Returns whether `jaxpr` or a nested one uses a primitive whose name starts with `name`."""
    return any(
        equation.primitive.name.startswith(name)
        or any(has_primitive(nested, name) for nested in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def is_stationary(gradient):
    """Returns whether the elements of `gradient` cancel, as they do at the best constant."""
    gradient = np.asarray(gradient, float)
    return bool(abs(gradient.sum()) <= 1e-4 * abs(gradient).sum())
