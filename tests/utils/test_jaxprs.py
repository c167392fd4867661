import jax
import jax.numpy as jnp
import pytest

from ratioflax.utils.jaxprs import has_low_precision


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("bfloat16", True), ("float16", True), ("float32", False), ("int8", False)],
)
def test_has_low_precision_finds_narrow_floats_inside_calls(dtype, expected):
    def compute_sum(x, key):
        rounded = jax.jit(lambda x: x.astype(dtype).astype(jnp.float32))(x)
        return rounded + jax.random.normal(jax.random.fold_in(key, 1))

    jaxpr = jax.make_jaxpr(compute_sum)(1.0, jax.random.key(0))
    assert has_low_precision(jaxpr.jaxpr) == expected
