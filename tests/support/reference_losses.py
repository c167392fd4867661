"""Reference implementations of the losses: textbook formulas, independent of the registry."""

import functools
from types import SimpleNamespace

import mpmath
import numpy as np

MPMATH = SimpleNamespace(
    log=mpmath.log,
    exp=mpmath.exp,
    cosh=mpmath.cosh,
    sqrt=mpmath.sqrt,
    arctan=mpmath.atan,
    maximum=max,
    minimum=min,
    where=lambda condition, a, b: a if condition else b,
)
MPMATH_LINKS = {
    "identity": lambda x: x,
    "exp": mpmath.exp,
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
}


def get_formulas(xp):
    """Returns each element-wise loss as `f(prediction, target, **hyperparameters)`, using `xp`."""
    log, exp, cosh, where = xp.log, xp.exp, xp.cosh, xp.where
    maximum, minimum = xp.maximum, xp.minimum

    def compute_huber(x, delta):
        return where(abs(x) <= delta, x * x / 2, delta * (abs(x) - delta / 2))

    def clip_ratio(r, alpha):
        return minimum(maximum(r, 1 / alpha), alpha)

    def compute_hampel(r, *knots):
        a, b, c = (k - 1 / k for k in knots)
        u = minimum(compute_lare(r), c) - b
        tail = a * (b - a / 2) + a * u * (1 - u / (2 * (c - b)))
        return where(compute_lare(r) <= b, compute_huber(compute_lare(r), a), tail)

    def compute_huber_relative(r, alpha):
        k = clip_ratio(r, alpha) - 1
        return k * (r - 1 - k / 2)

    def compute_barron(r, shape, scale):
        x, m = log(r) / scale, abs(shape - 2)
        if shape in (0, 2):
            return x * x / 2 if shape else log(1 + x * x / 2)
        return m / shape * ((x * x / m + 1) ** (shape / 2) - 1)

    def compute_tweedie(p, y, power):
        if power in (1, 2):
            return 2 * (y * log(y / p) - y + p) if power == 1 else 2 * (log(p / y) + y / p - 1)
        a, b = 2 - power, 1 - power
        return 2 * (y**a / (a * b) - y * p**b / b + p**a / a)

    def compute_max_relative(r):
        return maximum(r, 1 / r) - 1

    def compute_lare(r):
        return abs(r - 1 / r)

    def compute_lpre(r):
        return r + 1 / r - 2

    def get_side_weight(r, tau):
        return where(r >= 1, tau, 1 - tau)

    ratio_formulas = {
        "squared_log": lambda r: log(r) ** 2,
        "absolute_log": lambda r: abs(log(r)),
        "huber_log": lambda r, alpha: compute_huber(log(r), log(alpha)),
        "log_cosh_relative": lambda r: log(cosh(r - 1)),
        "cosh_log": lambda r: cosh(log(r)) - 1,
        "log_cosh_log": lambda r: log(cosh(log(r))),
        "max_relative": compute_max_relative,
        "log_pinball": lambda r, tau: maximum(tau * log(r), (tau - 1) * log(r)),
        "absolute_relative": lambda r: abs(r - 1),
        "mape": lambda r: abs(r - 1),
        "squared_relative": lambda r: (r - 1) ** 2,
        "huber_relative": compute_huber_relative,
        "inverse_absolute_relative": lambda r: abs(1 / r - 1),
        "inverse_squared_relative": lambda r: (1 / r - 1) ** 2,
        "huber_inverse_relative": lambda r, alpha: compute_huber_relative(1 / r, alpha),
        "lare": compute_lare,
        "smooth_lare": lambda r: (r - 1 / r) ** 2,
        "huber_lare": lambda r, alpha: compute_huber(r - 1 / r, alpha - 1 / alpha),
        "lpre": compute_lpre,
        "gre_squared": lambda r: (1 - r) ** 2 + (1 - 1 / r) ** 2,
        "gre_norm": lambda r: xp.sqrt((1 - r) ** 2 + (1 - 1 / r) ** 2),
        "gre_exp": lambda r: abs(1 - r) + exp(abs(1 - 1 / r)) - 1,
        "insensitive_max": lambda r, epsilon: maximum(0, compute_max_relative(r) - epsilon),
        "insensitive_lpre": lambda r, epsilon: maximum(0, compute_lpre(r) - epsilon),
        "robust_max": lambda r, alpha, epsilon: maximum(
            0, compute_max_relative(clip_ratio(r, alpha)) - epsilon
        ),
        "robust_lpre": lambda r, alpha, epsilon: maximum(
            0, compute_lpre(clip_ratio(r, alpha)) - epsilon
        ),
        "flat_log_cosh_log": lambda r, lam, b: (1 - 1 / (1 + b * log(cosh(log(r))))) / lam,
        "hampel_lare": lambda r, alpha, beta, gamma: compute_hampel(r, alpha, beta, gamma),
        "redescending_lare": lambda r, alpha, beta: compute_hampel(r, alpha, alpha, beta),
        "weighted_max": lambda r, tau: get_side_weight(r, tau) * compute_max_relative(r),
        "weighted_lare": lambda r, tau: get_side_weight(r, tau) * compute_lare(r),
        "weighted_lpre": lambda r, tau: get_side_weight(r, tau) * compute_lpre(r),
        "log_quantile": lambda r, q: maximum((1 - q) * log(r), -q * log(r)),
        "gamma_deviance": lambda r: 2 * (log(r) + 1 / r - 1),
        "logistic_log": lambda r: log((1 + r) ** 2 / (4 * r)),
        "linex_log": lambda r, a: r**a - a * log(r) - 1,
        "barron_log": compute_barron,
        "smape": lambda r: 2 * abs(r - 1) / (r + 1),
        "maape": lambda r: xp.arctan(abs(r - 1)),
    }
    return {
        **{
            name: lambda p, y, f=f, **kwargs: f(p / y, **kwargs)
            for name, f in ratio_formulas.items()
        },
        "msle": lambda p, y: log((p + 1) / (y + 1)) ** 2,
        "detached_squared_relative": lambda p, y, detached=None: (
            ((p - y) / (p if detached is None else detached)) ** 2
        ),
        "huber": lambda p, y, delta: compute_huber(p - y, delta),
        "squared_error": lambda p, y: (p - y) ** 2,
        "absolute_error": lambda p, y: abs(p - y),
        "log_cosh": lambda p, y: log(cosh(p - y)),
        "quantile": lambda p, y, q: maximum(-q * (p - y), (1 - q) * (p - y)),
        "poisson_deviance": lambda p, y: compute_tweedie(p, y, 1),
        "tweedie_deviance": compute_tweedie,
    }


@functools.cache
def _compute_stencil(link, output):
    """Returns a step, and the predictions at `output` - step, `output` and `output` + step."""
    x = mpmath.mpf(output)
    step = (abs(x) or 1) * mpmath.mpf(10) ** -30
    return step, [MPMATH_LINKS[link](x + k * step) for k in (-1, 0, 1)]


def compute_exact_derivatives(loss, outputs, targets):
    """Returns the loss and its first and second derivatives in the outputs, with shape `[3, N]`.

    The derivatives are central differences with 120 decimal places.
    """
    formula = get_formulas(MPMATH)[loss.name]
    with mpmath.workdps(120):
        options = {key: mpmath.mpf(value) for key, value in loss.hyperparameters.items()}
        noise_level = mpmath.mpf(10) ** -110

        def differentiate_element(output, target):
            step, predictions = _compute_stencil(loss.link, output)
            if loss.name.startswith("detached"):
                options["detached"] = predictions[1]
            left, value, right = (formula(p, mpmath.mpf(target), **options) for p in predictions)
            second = mpmath.chop(right - 2 * value + left, (1 + abs(value)) * noise_level)
            return float(value), float((right - left) / (2 * step)), float(second / step**2)

        pairs = zip(outputs.tolist(), targets.tolist(), strict=True)
        return np.transpose([differentiate_element(*pair) for pair in pairs])


def compute_exact_loss(loss, outputs, targets, order=0):
    """Returns the loss, or its derivative of `order` in the outputs, with shape `[N]`."""
    return compute_exact_derivatives(loss, outputs, targets)[order]


def get_sample_formulas(mask, weights, reference, offset):
    """Returns each per-sample loss for one sample in NumPy. Indexing drops masked elements."""

    def compute_mean(x):
        return np.average(x[mask], weights=weights[mask])

    def differentiate_along(x, axis, step, periodic):
        x = np.where(mask, x, np.nan)
        if periodic:
            return np.nan_to_num(np.roll(x, -1, axis) - np.roll(x, 1, axis)) / (2 * step)
        return np.nan_to_num(np.gradient(x, step, axis=axis))

    def compute_h1_norm(x, length, periodic):
        length, periodic = np.broadcast_to(length, x.ndim), np.broadcast_to(periodic, x.ndim)
        derivatives = [
            differentiate_along(x, i, length[i] / n, periodic[i])
            for i, n in enumerate(x.shape)
            if n > 1
        ]
        return np.sqrt(compute_mean(x**2 + sum(derivative**2 for derivative in derivatives)))

    def compute_relative_h1(p, y, **kwargs):
        return compute_h1_norm(p - y, **kwargs) / (compute_h1_norm(y, **kwargs) + offset)

    def compute_silog(p, y, lam, root):
        z = np.log((p + offset) / (y + offset))
        return (compute_mean(z**2) - lam * compute_mean(z) ** 2) ** (0.5 if root else 1)

    def compute_relative_l2(p, y):
        return np.sqrt(compute_mean((p - y) ** 2)) / (np.sqrt(compute_mean(y**2)) + offset)

    def compute_relative_l1(p, y):
        return compute_mean(abs(p - y)) / (compute_mean(abs(y)) + offset)

    def compute_pinball(e, q):
        return np.maximum(-q * e, (1 - q) * e)

    return {
        "relative_l2": compute_relative_l2,
        "relative_l2_squared": lambda p, y: compute_relative_l2(p, y) ** 2,
        "relative_l1": compute_relative_l1,
        "wape": compute_relative_l1,
        "relative_h1": compute_relative_h1,
        "vrmse": lambda p, y: (
            compute_mean((p - y) ** 2) ** 0.5
            / (compute_mean((y - compute_mean(y)) ** 2) ** 0.5 + offset)
        ),
        "silog": compute_silog,
        "mase": lambda p, y: compute_mean(abs(p - y)) / (reference + offset),
        "rmsse": lambda p, y: np.sqrt(compute_mean((p - y) ** 2)) / (reference + offset),
        "scaled_quantile": lambda p, y, q: (
            compute_mean(compute_pinball(p - y, q)) / (reference + offset)
        ),
    }


def compute_exact_sample_loss(loss, p, y, mask, weights, reference):
    """Returns one sample's loss as a function of its predictions, and its gradient at `p`.

    Both use float64, and the gradient is a central difference.
    """
    p, y, weights, reference = map(np.float64, (p, y, weights, reference))
    formula = get_sample_formulas(mask, weights, reference, loss.offset)[loss.name]
    loss_fn = functools.partial(formula, y=y, **loss.hyperparameters)
    step = 1e-6 * np.abs(p - y)[mask].max()
    perturbations = step * np.eye(p.size).reshape(-1, *p.shape)
    gradient = [(loss_fn(p + dp) - loss_fn(p - dp)) / (2 * step) for dp in perturbations]
    return loss_fn, np.reshape(gradient, p.shape)
