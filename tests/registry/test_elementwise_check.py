"""The check that a user-defined element-wise loss doesn't mix elements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ratioflax as rf


@pytest.mark.parametrize(
    "function",
    [
        lambda r: (r.log - r.log.mean()) ** 2,
        lambda r: (r.log**2).mean(-1),
        lambda r: r.log**2 / jax.lax.stop_gradient(r.target.max(0, keepdims=True)),
        lambda r: (r.log - jnp.roll(r.log, 1, -1)) ** 2,
        lambda r: jnp.cumsum(r.log**2, 1),
        lambda r: jnp.sort(r.log**2),
        lambda r: r.log * r.log[::-1],
        lambda r: abs(jnp.fft.fft(r.log)),
        lambda r: jax.nn.softmax(r.log) * r.log**2,
    ],
)
def test_function_that_mixes_elements_is_rejected(function):
    rf.register_loss("mixer")(function)
    with pytest.raises(rf.ConfigError, match="per_sample"):
        rf.transforms.scale(2)("mixer")(np.ones((2, 3)), 1)


def test_function_may_reduce_over_its_added_axes():
    @rf.register_loss
    def stacked_powers(r):
        powers = jnp.stack([r.log**2, r.log**4], -1).cumsum(-1).sum(-1)
        return powers + jnp.interp(r.log, jnp.arange(3.0), jnp.arange(3.0))

    assert stacked_powers.__name__ in rf.list_losses(per_sample=False)
    np.testing.assert_allclose(
        rf.get_loss("stacked_powers")(np.full((2, 3), np.e), 1), 4, rtol=1e-6
    )
