"""Measures the properties of a loss function numerically, from its values in float64."""

import jax
import numpy as np

import ratioflax as rf


def is_convex(x, values):
    derivatives = np.diff(values) / np.diff(x)
    return bool((np.diff(derivatives) >= -1e-8 * (1 + np.abs(derivatives[1:]))).all())


def is_bounded(near_values, far_values):
    """Returns whether a function stops growing between moderate and extreme ratios."""
    near_max, far_max = np.max(np.abs(near_values)), np.max(np.abs(far_values))
    return bool(np.isfinite(far_max) and far_max <= 1.2 * near_max)


def is_close(a, b):
    return bool(np.allclose(a, b, rtol=1e-9, atol=1e-12))


def measure_properties(loss):
    """Returns the measured value of each property of the loss's graph, by name.

    A per-sample loss is measured on samples of two elements, of which the second has no error.
    """
    loss = rf.get_loss(loss, link="identity", offset=0, output_scale=1)
    options = {"reference": 1.0} if loss.needs_reference else {}
    z, wide_z, far_z = np.linspace(-4, 4, 8001), np.linspace(-20, 20, 8001), np.array([-60.0, 60.0])

    def compute_loss(predictions, target=1.0):
        # Every call has the same shape, so the loss is compiled once.
        padded, targets = np.resize(np.asarray(predictions, float), z.size), np.float64(target)
        if loss.per_sample:
            targets = np.array([target, 2.0 * target])
            padded = np.stack([padded, np.full(z.size, targets[1])], 1)
        with jax.enable_x64(True):
            return np.asarray(loss(padded, targets, **options))[: np.size(predictions)]

    def compute_log_derivative(z):
        return (compute_loss(np.exp(z + 1e-4)) - compute_loss(np.exp(z - 1e-4))) / 2e-4

    def has_kink(values):
        # Refine the grid where the second difference is largest. A jump in the derivative stays,
        # and the effect of curvature shrinks with the step.
        step = z[1] - z[0]
        curvature = np.abs(np.diff(values, 2)) / (step + np.abs(np.diff(values))[1:])
        for center in z[1:-1][np.argsort(curvature)[-3:]]:
            fine_z = np.linspace(center - 2 * step, center + 2 * step, 401)
            derivative = np.diff(compute_loss(np.exp(fine_z))) / np.diff(fine_z)
            if np.abs(np.diff(derivative)).max() > 0.01 * (1 + np.abs(derivative).min()):
                return True
        return False

    with np.errstate(all="ignore"):
        values, derivatives = compute_loss(np.exp(z)), compute_log_derivative(z)
        finite_z = wide_z if np.isfinite(compute_loss(np.exp(wide_z))).all() else z
        r, errors = np.exp(finite_z), np.linspace(0, 5, 50)
        is_ratio_based = is_close(compute_loss(3 * np.exp(z), 3), values)
        # A scale-invariant per-sample loss may still depend on each target's magnitude.
        is_ratio_based &= not loss.per_sample or loss.properties.ratio_based
        return {
            "differentiable": not has_kink(values),
            "symmetric": is_close(values, compute_loss(np.exp(-z))),
            "bounded": is_bounded(compute_loss(np.exp(far_z)), compute_loss(np.exp(10 * far_z))),
            "convex_in_ratio": is_convex(r[r > 1e-3], compute_loss(r[r > 1e-3])),
            "convex_in_log": is_convex(finite_z, compute_loss(r)),
            "lipschitz_in_ratio": is_bounded(
                derivatives / np.exp(z), compute_log_derivative(far_z / 4) / np.exp(far_z / 4)
            ),
            "lipschitz_in_log": is_bounded(derivatives, compute_log_derivative(far_z)),
            "even": not is_ratio_based
            and bool(np.allclose(compute_loss(9 + errors, 9), compute_loss(9 - errors, 9))),
        }
