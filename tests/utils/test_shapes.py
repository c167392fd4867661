import chex
import jax.numpy as jnp
import numpy as np
import pytest

from ratioflax.errors import ShapeError
from ratioflax.utils.shapes import align_with_batch_axis, broadcast_to_rank, convert_chex_errors


def test_convert_chex_errors_raises_shape_error():
    with (
        pytest.raises(ShapeError, match=r"^wrong rank$"),
        convert_chex_errors(lambda: "wrong rank"),
    ):
        chex.assert_rank(np.ones(2), 2)


def test_convert_chex_errors_builds_no_message_on_success():
    with convert_chex_errors(lambda: pytest.fail("The message was built.")):
        chex.assert_rank(np.ones(2), 1)


@pytest.mark.parametrize(
    ("shape", "expected"), [((), ()), ((1,), (1, 1, 1)), ((2,), (2, 1, 1)), ((1, 3), (1, 3, 1))]
)
def test_align_with_batch_axis_appends_axes(shape, expected):
    assert align_with_batch_axis(np.ones(shape), (2, 3, 4), "scale").shape == expected


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4, 1)])
def test_align_with_batch_axis_rejects_mismatched_leading_axes(shape):
    with pytest.raises(ShapeError, match=r"scale of shape .* predictions of shape \(2, 3, 4\)"):
        align_with_batch_axis(np.ones(shape), (2, 3, 4), "scale")


@pytest.mark.parametrize(("shape", "expected"), [((), ()), ((4,), (1, 1, 4)), ((3, 1), (1, 3, 1))])
def test_broadcast_to_rank_prepends_axes(shape, expected):
    assert broadcast_to_rank(jnp.ones(shape), (2, 3, 4), "weights").shape == expected


def test_broadcast_to_rank_appends_hint_to_error():
    with pytest.raises(ShapeError, match=r"weights of shape \(2,\).*\(2, 3\)\. Transpose\.$"):
        broadcast_to_rank(jnp.ones(2), (2, 3), "weights", "Transpose.")
