"""A plugin. After `pip install examples/plugin`, try `ratioflax describe welsch_log`."""

from typing import Annotated

import jax.numpy as jnp

import ratioflax as rf


@rf.register_loss(formula="1 − exp(−(z/scale)²)", differentiable=True, symmetric=True, bounded=True)
def welsch_log(r: rf.Ratio, scale: Annotated[float, rf.Range(gt=0)] = 1.0):
    """Welsch's loss on the log ratio, whose gradient vanishes for large outliers."""
    return -jnp.expm1(-((r.log / scale) ** 2))


if __name__ == "__main__":
    print(constant := rf.get_loss("welsch_log", scale=0.5).best_constant([9, 10, 11, 1000]))
    assert 9.9 < constant < 10.1
