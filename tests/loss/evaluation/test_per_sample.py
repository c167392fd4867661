"""Per-sample losses: numerical stability, axes, references, batching and user-defined entries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf
from support.reference_losses import compute_exact_sample_loss

T = rf.transforms
L2, MASE = rf.get_loss("relative_l2"), rf.get_loss("mase")
P, Y = np.float32(np.random.default_rng(0).lognormal(size=(2, 8, 4, 5, 3)))  # predictions, targets
MASK = np.random.default_rng(1).random(Y.shape) < 0.8


def compute_expected_l2(axes, weights=1):
    return np.sqrt((weights * (P - Y) ** 2).sum(axes) / (weights * Y**2).sum(axes))


@pytest.mark.parametrize("magnitude", [1e-25, 1e25])
def test_relative_l2_neither_underflows_nor_overflows(magnitude):
    assert_allclose(L2(1.5 * magnitude * Y, magnitude * Y), 0.5, rtol=1e-6)
    with jax.enable_x64(True):
        y = magnitude**10 * np.float64(Y)
        assert_allclose(L2(1.5 * y, y), 0.5, rtol=1e-14)


@pytest.mark.usefixtures("accelerator_kernels")
def test_relative_l2_accelerator_kernel_neither_underflows_nor_overflows():
    y = np.float32([[1e-30], [1e-12], [1], [1e18], [1e30]] * np.arange(1.0, 8))
    assert_allclose(L2(1.5 * y, y), 0.5, rtol=1e-6)


def test_rmsse_is_accurate_for_long_series_of_tiny_values():
    y = np.full((1, 1_000_000), 1.1e-25, np.float32)
    assert_allclose(rf.get_loss("rmsse")(y, 0, reference=1.1e-25), 1, rtol=1e-5)


def test_relative_h1_gradient_is_accurate_on_fine_grid():
    loss, x = rf.get_loss("relative_h1"), np.linspace(0, 2 * np.pi, 256, endpoint=False)
    p, y = np.float32([0.3 * np.cos(x), np.sin(x) + 2])
    _, expected = compute_exact_sample_loss(loss, p, y, np.ones(256, bool), np.ones(256), 1)
    assert_allclose(jax.jit(jax.grad(loss))(p, y), expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(("name", "value"), [("relative_l2", 0), ("vrmse", 0.1), ("mase", 0)])
def test_zero_divisor_is_rejected_unless_offset_or_masked(name, value):
    loss, y, mask = rf.get_loss(name), Y.copy(), MASK.copy()
    y[2] = np.where(MASK[2], value, 7)
    options = {"reference": np.arange(8.0) != 2} if loss.needs_reference else {}
    message = r"1 of 8 samples.*sample at index 2.*`offset`.*`where`"
    with pytest.raises(rf.DomainError, match=message):
        loss(P, y, where=mask, **options)
    with pytest.raises(rf.DomainError, match=message):
        loss.check_targets(y, where=mask, **options)
    rf.get_loss(loss, offset=1).check_targets(y, where=mask, **options)
    mask[2] = False
    loss.check_targets(y, where=mask, **options)
    loss.check(P, y, where=mask, **options)


def test_fully_masked_sample_has_no_weight():
    loss, mask = rf.get_loss("silog", root=True), MASK[:2] & (np.arange(2) == 0).reshape(2, 1, 1, 1)
    actual = loss(P[:2], Y[:2] * mask, where=mask, reduction="mean")
    assert_allclose(actual, loss(P[:1], Y[:1], where=mask[:1])[0], rtol=1e-6)


@pytest.mark.parametrize("root", [False, True])
def test_silog_is_invariant_to_per_sample_scale(root):
    loss, p = rf.get_loss("silog", lam=1, root=root), Y[:2] * np.float32([2, 8]).reshape(2, 1, 1, 1)
    value, gradient = jax.value_and_grad(loss)(p, Y[:2], where=MASK[:2], reduction="sum")
    assert value == 0
    assert abs(gradient).max() < 1e-6


def test_vrmse_is_accurate_for_large_mean():
    p, y = 1e5 + P, 1e5 + Y
    expected = np.sqrt(np.mean(np.float64(p - y) ** 2, (1, 2, 3)) / np.float64(y).var((1, 2, 3)))
    assert_allclose(rf.get_loss("vrmse")(p, y), expected, rtol=1e-5)


def test_relative_l2_squared_has_nonzero_hessian_at_exact_prediction():
    y = jnp.array([3.0, -4.0])
    assert_allclose(jax.hessian(rf.get_loss("relative_l2_squared"))(y, y), np.eye(2) * 2 / 25, 1e-6)


def test_rmsse_is_differentiable_in_targets_and_weights():
    def compute_expected(y, w):
        return jnp.sqrt((w * (P - y) ** 2).sum((1, 2, 3))) @ w.mean((1, 2, 3)) / 60**0.5

    def compute_actual(y, w):
        norms = jnp.sqrt(w.mean((1, 2, 3)))
        return rf.get_loss("rmsse")(P, y, weights=w, reference=1 / norms, reduction="sum")

    actual = jax.jit(jax.grad(compute_actual, (0, 1)))(Y, P)
    expected = jax.jit(jax.grad(compute_expected, (0, 1)))(Y, P)
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_axes_define_one_sample():
    assert_allclose(rf.get_loss(L2, axes=(1, -2))(P, Y), compute_expected_l2((1, 2)), rtol=1e-6)
    assert_allclose(rf.get_loss(L2, axes=(0, 1, 2, 3))(P, Y), compute_expected_l2(None), rtol=1e-6)
    assert_allclose(L2(P.ravel(), Y.ravel()), compute_expected_l2(None), rtol=1e-6)
    by_channel = rf.get_loss(L2, axes=(1, 2))(P, Y, reduction="mean", axis=0, weights=3)
    assert_allclose(by_channel, compute_expected_l2((1, 2)).mean(0), rtol=1e-6)


@pytest.mark.parametrize("axes", [4, (1, -3)])
def test_axes_must_be_distinct_and_in_range(axes):
    with pytest.raises(rf.ShapeError, match="axes"):
        rf.get_loss(L2, axes=axes)(P, Y)


def test_relative_h1_takes_no_differences_across_channels():
    loss = rf.get_loss("relative_h1")
    by_channel = [loss(P[..., i : i + 1], Y[..., i : i + 1]) for i in range(3)]
    assert_allclose(rf.get_loss(loss, axes=(1, 2))(P, Y), np.transpose(by_channel), rtol=1e-6)


@pytest.mark.parametrize("point_count", [64, 256, 1024])
def test_relative_h1_default_converges_on_field_that_is_not_periodic(point_count):
    x = (np.arange(point_count) + 0.5) / point_count
    actual = rf.get_loss("relative_h1")(x + 0.05 * np.sin(np.pi * x), x)
    assert_allclose(actual, np.sqrt(0.05**2 * (1 + np.pi**2) / 2 / (1 / 3 + 1)), rtol=2e-3)


@pytest.mark.parametrize("shape", [(8, 4, 5, 3), (8, 20, 3)])
@pytest.mark.parametrize("loss", ["relative_h1", T.combine([(1, L2), (1, "relative_h1")])])
def test_relative_h1_requires_axes_if_last_axis_may_be_channels(loss, shape):
    loss, p, y = rf.get_loss(loss), P.reshape(shape), Y.reshape(shape)
    for call_loss in loss, loss.totals, lambda p, y: loss.check_targets(y):
        with pytest.raises(rf.ShapeError, match=r"Set axes=\(1,"):
            call_loss(p, y)
    explicit = rf.get_loss(loss, axes=range(1, len(shape)))
    assert_array_equal(rf.get_loss(loss, axes="all")(p, y), explicit(p, y))


def test_relative_h1_needs_one_length_for_each_axis():
    loss = rf.get_loss("relative_h1", length=np.array([2, 3]))
    expected = rf.get_loss(loss, axes=(1, 2))(P, Y)[:, 0]
    assert_allclose(loss(P[..., :1], Y[..., :1]), expected, rtol=1e-6)
    with pytest.raises(rf.ConfigError, match=r"length has 2 values.*axes=\(1, 2, 3\)"):
        rf.get_loss(loss, axes="all")(P, Y)


def test_relative_h1_is_differentiable_in_length_of_each_axis():
    def compute_sum(length):
        return rf.get_loss("relative_h1", length=length, axes=(1, 2))(P, Y, reduction="sum")

    length, steps = np.float32([20, 30]), 0.1 * np.eye(2)
    expected = [(compute_sum(length + x) - compute_sum(length - x)) / 0.2 for x in steps]
    assert_allclose(jax.jit(jax.grad(compute_sum))(length), expected, rtol=1e-2)


def test_weights_factor_into_example_and_quadrature_weights():
    example_weights, grid_weights = np.arange(8.0).reshape(8, 1, 1, 1), np.arange(5.0)[:, None]
    losses = compute_expected_l2((1, 2, 3), grid_weights)
    actual = L2(P, Y, weights=example_weights * grid_weights, reduction="mean")
    assert_allclose(actual, np.average(losses, weights=example_weights.ravel()), rtol=1e-6)


def test_unreduced_value_is_not_multiplied_by_cell_areas():
    cell_areas = np.float32(np.random.default_rng(2).uniform(1e-3, 1e-2, (1, 4, 5, 1)))
    assert_allclose(L2(1.1 * Y, Y, weights=cell_areas), np.full(8, 0.1), rtol=1e-5)


def test_reference_is_scalar_or_per_sample():
    assert_array_equal(MASE([1, 5], [0, 1], reference=[1, 2]), [1, 2])
    assert MASE([1, 5], [0, 1], reference=2) == 1.25
    assert_array_equal(MASE(np.ones((2, 2)), 0, reference=[1, 2]), [1, 0.5])
    assert MASE.totals([1, 5], [0, 1], reference=2) == (2.5, 2)
    by_channel = rf.get_loss(MASE, axes=1)(np.ones((1, 4, 2)), 0, reference=[[1, 2]])
    assert_array_equal(by_channel, [[1, 0.5]])
    with pytest.raises(rf.ShapeError, match="reference"):
        MASE(np.ones((2, 3)), 0, reference=np.ones((2, 3)))


def test_missing_or_unexpected_reference_is_rejected_by_call():
    with pytest.raises(rf.ConfigError, match=r"`reference`.*seasonal_error"):
        MASE(P, Y)
    with pytest.raises(rf.ConfigError, match="takes no `reference`"):
        L2(P, Y, reference=1)


def test_totals_ignores_unexpected_reference():
    assert L2.totals(P, Y, reference=np.zeros(8)) == L2.totals(P, Y)


@pytest.mark.slow
def test_totals_are_invariant_to_batching_and_sharding():
    loss, weights = rf.get_loss("relative_h1", axes=(1, 2)), P[:, :1, :1, :1]

    @jax.jit
    def compute_totals(p, y, mask, w):
        return loss.totals(p, y, where=mask, weights=w)

    expected = loss(P, Y, where=MASK, weights=weights, reduction="mean")
    halves = [compute_totals(*(x[i::2] for x in (P, Y, MASK, weights))) for i in (0, 1)]
    assert_allclose(jax.tree.map(np.add, *halves).mean, expected, rtol=1e-6)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))
    sharded = jax.device_put((P, Y, MASK, weights), jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        assert_allclose(compute_totals(*sharded).mean, expected, rtol=1e-6)
        unmasked = L2(*sharded[:2], reduction="mean")
        assert_allclose(unmasked, compute_expected_l2((1, 2, 3)).mean(), rtol=1e-6)
        with pytest.raises(rf.DomainError, match="all 0"):
            L2(sharded[0], 0 * sharded[1])
        sum_totals = jax.shard_map(
            lambda *x: jax.lax.psum(compute_totals(*x), "data"), out_specs=jax.P()
        )
        assert_allclose(jax.jit(sum_totals)(*sharded).mean, expected, rtol=1e-6)


@pytest.fixture(scope="module")
def reference_step():
    """A loss, a state, a batch, and the kernel after one SGD step on the loss's direct call."""
    loss = rf.get_loss("relative_h1", axes=(1, 2))
    examples = {
        "inputs": P,
        "targets": Y,
        "where": MASK & (np.arange(8) != 2).reshape(8, 1, 1, 1),
        "weights": P[:, 0, 0, 0],
        "scale": Y[:, 0, 0, 0],
    }
    batch = {key: x[:7] for key, x in examples.items()}

    def compute_mean(kernel):
        arguments = {key: batch[key] for key in ("targets", "where", "scale")}
        weights = batch["weights"].reshape(7, 1, 1, 1)
        return loss(batch["inputs"] @ kernel, **arguments, weights=weights, reduction="mean")

    with jax.numpy_rank_promotion("raise"):  # the autouse fixture has function scope
        state = rf.create_state(nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)), optax.sgd(1.0))
        kernel = state.model.kernel[...]
        return loss, state, batch, kernel - jax.jit(jax.grad(compute_mean))(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "microbatches", "mesh"])
def test_train_step_is_invariant_to_microbatches_and_mesh(reference_step, mode):
    loss, state, batch, expected_kernel = reference_step
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("data",))
    options = {"default": {}, "microbatches": {"microbatches": 3}, "mesh": {"mesh": mesh}}[mode]
    state, _ = rf.make_train_step(loss, **options)(jax.tree.map(jnp.copy, state), batch)
    assert_allclose(state.model.kernel[...], expected_kernel, rtol=1e-5, atol=1e-6)


def test_totals_rejects_batch_axis_in_axes():
    with pytest.raises(rf.ConfigError, match="axis 0"):
        rf.get_loss(L2, axes=(-4, 1)).totals(P, Y)


@pytest.mark.parametrize(
    ("output_shape", "target_shape"), [((8,), (8,)), ((8, 1), (8, 1)), ((8, 3), (8, 1))]
)
def test_totals_rejects_single_value_samples(output_shape, target_shape):
    with pytest.raises(rf.ConfigError, match="one value per example"):
        L2.totals(np.ones(output_shape), np.ones(target_shape))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"weights": [[2, 2], [2, -1]]}, "weight"), ({"scale": [1, -1]}, "scale")],
)
def test_negative_weight_or_scale_is_rejected(arguments, message):
    with pytest.raises(rf.DomainError, match=message):
        MASE(np.ones((2, 2)), 3, reference=1, **arguments)


def test_transforms_apply_to_per_sample_values():
    l2 = compute_expected_l2((1, 2, 3))
    chained = T.chain(T.scale(2), T.insensitive(2), T.flatten())(L2)
    assert_allclose(chained(P, Y), 1 - 1 / (1 + np.maximum(0, 2 * l2 - 2)), rtol=1e-5)
    combined = T.combine([(1, L2), (2, MASE)])
    assert_allclose(combined(P, Y, reference=2), l2 + abs(P - Y).mean((1, 2, 3)), rtol=1e-6)
    assert rf.get_loss(combined.to_config()) == combined


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.clip(2), "clip"),
        (T.asymmetric(0.3), "asymmetric"),
        (T.invert(), "invert"),
        (T.symmetrize(), "symmetrize"),
        (T.on_log_ratio, "on_log_ratio"),
        (lambda loss: T.combine([(1, loss), (1, "lpre")]), "element-wise"),
        (lambda loss: T.combine([(1, loss), (1, rf.get_loss(loss, axes=1))]), "axes"),
    ],
)
def test_elementwise_transforms_reject_per_sample_loss(transform, message):
    with pytest.raises(rf.ConfigError, match=message):
        transform("silog")


def test_user_defined_loss_is_nan_outside_domain_and_zero_without_weight():
    @rf.register_loss(per_sample=True)
    def nan_suppressing(r, mean):
        value = mean(r.log**2) / mean(r.target)
        return jnp.where(value > 0, value, 0)  # maps NaN to 0

    loss = rf.get_loss("nan_suppressing")
    y, weights = np.where(MASK, Y, np.nan), np.ones((8, 1, 1, 1))
    y[1], weights[0] = -1, 0
    value, pullback = jax.vjp(jax.jit(lambda p: loss(p, y, where=MASK, weights=weights)), P)
    expected = np.nanmean(np.log(P / abs(y)) ** 2, (1, 2, 3)) / np.nanmean(y, (1, 2, 3))
    assert_allclose(value, [0, np.nan, *expected[2:]], rtol=1e-5)
    gradient = pullback(np.ones(8, np.float32))[0]
    assert not gradient[0].any()
    assert np.isnan(gradient[1][MASK[1]]).all()
    assert np.isfinite(gradient[2:]).all()


def test_user_defined_loss_must_return_one_value_per_sample():
    rf.register_loss("unreduced", per_sample=True)(lambda r, mean: r.log**2)
    with pytest.raises(rf.ShapeError, match="one value for each sample"):
        rf.get_loss("unreduced")(P, Y)


def test_user_defined_loss_must_take_mean():
    with pytest.raises(rf.ConfigError, match=r"\(r, mean\)"):
        rf.register_loss("short", per_sample=True)(lambda r: r.log**2)


@pytest.mark.usefixtures("single_cpu")
@pytest.mark.parametrize("name", ["relative_l2", "silog"])
def test_rematerialized_large_samples_match_small_ones(name):
    loss = rf.get_loss(name)
    compute_mean = jax.jit(jax.value_and_grad(lambda p, y: loss(p, y, reduction="mean")))
    value, gradient = compute_mean(*(np.tile(x, (1, 1, 1, 4400)) for x in (P, Y)))
    expected_value, expected_gradient = compute_mean(P, Y)
    assert_allclose(value, expected_value, rtol=1e-5)
    tolerance = 1e-5 * abs(expected_gradient).max()
    assert_allclose(gradient[..., :3] * 4400, expected_gradient, atol=tolerance)
