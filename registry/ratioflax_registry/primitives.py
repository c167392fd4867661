"""Element-wise functions with numerically stable values and derivatives.

Automatic differentiation of a stable formula often introduces catastrophic cancellation, so most of
these functions define a custom derivative.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

type ArrayFunction = Callable[..., Array]
type Arrays = Sequence[Array]


def define_derivative[F: ArrayFunction](derivative: ArrayFunction) -> Callable[[F], F]:
    """Returns a decorator that sets ∂f/∂x of `f(x, *parameters)` to `derivative(x, *parameters)`.

    Derivatives with respect to the parameters still come from `f`. Forward mode, reverse mode and
    higher orders are supported.
    """

    def decorate_function(f: F) -> F:
        custom_f = jax.custom_jvp(f)

        def compute_jvp(primals: Arrays, tangents: Sequence[Any]) -> tuple[Array, Array]:
            def compute_term(i: int) -> Any:
                if i == 0:
                    return derivative(*primals) * tangents[0]
                left, right = primals[:i], primals[i + 1 :]
                return jax.jvp(lambda p: f(*left, p, *right), [primals[i]], [tangents[i]])[1]

            indices = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            terms = [compute_term(i) for i in indices]
            value = custom_f(*primals)
            return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)

        custom_f.defjvp(compute_jvp, symbolic_zeros=True)
        return cast(F, custom_f)

    return decorate_function


def exp(x: Array) -> Array:
    """Returns eˣ at the highest accuracy. A TPU's default has errors of up to 100 ulp."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def log(x: Array) -> Array:
    """Returns log x at the highest accuracy. A TPU's default has errors of up to 4,000 ulp."""
    return lax.log(x, accuracy=lax.AccuracyMode.HIGHEST)


def sqrt(x: Array) -> Array:
    """Returns √x, with the derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def compute_subtraction_error(a: Array, b: Array) -> Array:
    """Returns the exact a − b minus the rounded a − b, by Knuth's two-sum algorithm."""
    difference = a - b
    minus_b = difference - a
    return (a - (difference - minus_b)) - (b + minus_b)


def get_binary_exponent(x: Array) -> Array:
    """Returns k = floor(log₂ x) for x ≥ 0, clipped so that 2ᵏ and 2⁻ᵏ are normal floats."""
    info = jnp.finfo(x.dtype)
    biased = lax.stop_gradient(x).view(f"int{info.bits}") >> int(info.nmant)
    return jnp.clip(biased - (info.maxexp - 1), info.minexp, -info.minexp).astype(jnp.int32)


def make_power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """Returns 2ᵏ for k = `exponent`, built from its bits. Multiplication by it is exact."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + info.maxexp - 1, 0, 2 * info.maxexp - 1)
    return (biased.astype(f"int{info.bits}") << int(info.nmant)).view(dtype)


def power(x: Array, exponent: ArrayLike) -> Array:
    """Returns xᵃ for x > 0. Powers of two are factored out, so no large logarithm is rounded."""
    k = get_binary_exponent(x)
    scaled_k = exponent * k.astype(x.dtype)
    rounded_k = lax.stop_gradient(jnp.round(scaled_k))
    log_mantissa = log(x * make_power_of_two(-k, x.dtype))
    remainder = exponent * log_mantissa + (scaled_k - rounded_k) * math.log(2)
    return exp(remainder) * make_power_of_two(rounded_k.astype(jnp.int32), x.dtype)


def _evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Returns Σ coefficients[n] xⁿ, by Horner's method."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _evaluate_interpolant(
    x: Array, function: Callable[[Any], Any], upper_bound: float, degree: int
) -> Array:
    """Evaluates the Chebyshev interpolant of a NumPy `function` on [0, `upper_bound`] at `x`."""
    interpolant = np.polynomial.Chebyshev.interpolate(function, degree, (0, upper_bound))
    return _evaluate_polynomial(x, interpolant.convert(kind=np.polynomial.Polynomial).coef.tolist())


@jax.custom_jvp
def compute_log_ratio(a: Array, b: Array, difference: Array | None = None) -> Array:
    """Returns log(a/b) for positive `a` and `b` of one dtype.

    The nearest power of two, 2ᵏ, is read from the floats' bits, so a/b is never computed and can't
    overflow. The remainder is 2 atanh((a − 2ᵏb)/(a + 2ᵏb)), in which the subtraction is exact.
    `difference` is an optional value of a − b that is more accurate than the subtraction.
    """
    int_dtype, shift = jnp.dtype(f"int{8 * a.dtype.itemsize}"), int(jnp.finfo(a.dtype).nmant)
    a_bits, b_bits, one_bits, exponent_mask = (
        jnp.asarray(x, a.dtype).view(int_dtype) for x in (a, b, 1, jnp.inf)
    )
    k = (a_bits - b_bits + (1 << shift - 1)) >> shift
    # Multiply by powers of two instead of editing the bits: inside a scan JAX may drop the custom
    # JVP, and take a second derivative of this code.
    a_scale, b_scale = ~a_bits & exponent_mask, ~b_bits & exponent_mask
    u = a * a_scale.view(a.dtype)
    v = b * b_scale.view(a.dtype) * (one_bits + (k << shift) + a_scale - b_scale).view(a.dtype)
    if difference is None:
        d = u - v
    else:
        d = jnp.where(k == 0, difference * a_scale.view(a.dtype), u - v)
    numerator, denominator = _compute_atanh_fraction(d, u + v)
    # With the only division last, XLA computes all this once for the value and the gradient.
    return (k.astype(a.dtype) * math.log(2) * denominator + 2 * numerator) / denominator


def _compute_atanh_fraction(d: Array, t: Array) -> tuple[Array, Array]:
    """Returns the numerator and the denominator of atanh(d/t), for |d/t| ≤ 1/5.

    It uses the continued fraction d/(t − d²/(3t − 4d²/(5t − 9d²/(7t − …)))).
    """
    term_count = 9 if d.dtype == jnp.float64 else 4
    p, q = (2 * term_count - 1) * t, jnp.ones_like(t)
    for n in range(term_count - 1, 0, -1):
        p, q = (2 * n - 1) * t * p - n * n * (d * d) * q, p
    return d * q, p


@compute_log_ratio.defjvp
def _differentiate_log_ratio(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (a, b, *_), (da, db, *_) = primals, tangents
    return compute_log_ratio(*primals), da / a - db / b


@jax.custom_jvp
def divide(a: Array, b: Array) -> Array:
    """Returns a/b. JAX's derivative squares `b`, which overflows long before the result does."""
    return a / b


@divide.defjvp
def _differentiate_divide(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    value = divide(a, b)
    return value, (da - _clip_to_finite(value) * db) / b


@jax.custom_jvp
def compute_ratio_minus_one(a: Array, b: Array, difference: Array) -> Array:
    """Returns a/b − 1, where `difference` is a − b."""
    return difference / b


@compute_ratio_minus_one.defjvp
def _differentiate_ratio_minus_one(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (a, b, _), (da, db, _) = primals, tangents
    return compute_ratio_minus_one(*primals), (da - _clip_to_finite(divide(a, b)) * db) / b


def _clip_to_finite(x: Array) -> Array:
    """Clips infinities, so that a loss that is constant there has the gradient 0, not 0 · ∞."""
    max_value = jnp.finfo(x.dtype).max
    return jnp.clip(x, -max_value, max_value)


@define_derivative(lambda x: 1 / (1 + x))
def log1p(x: Array) -> Array:
    """Returns log(1 + x) for x ≥ 0. Unlike `jnp.log1p`, it is vectorised on a CPU."""
    return jnp.where(x < jnp.inf, compute_log_ratio(1 + x, jnp.ones_like(x), x), x)


def _sigmoid(x: Array) -> Array:
    exp_minus_abs = exp(jnp.where(x < 0, x, -x))
    return jnp.where(x < 0, exp_minus_abs, 1) / (1 + exp_minus_abs)


@define_derivative(_sigmoid)
def softplus(x: Array) -> Array:
    """Returns log(1 + eˣ)."""
    return jnp.where(x < 0, 0, x) + log1p(exp(jnp.where(x < 0, x, -x)))


def _compute_exp_remainder(x: Array) -> Array:
    """Returns (eˣ − 1 − x)/x² for |x| ≤ 1/2, from its Taylor series."""
    term_count = 14 if x.dtype == jnp.float64 else 7
    return _evaluate_polynomial(x, [1 / math.factorial(n + 2) for n in range(term_count)])


@define_derivative(lambda x: _clip_to_finite(exp(x)))
def expm1(x: Array) -> Array:
    """Returns eˣ − 1."""
    return jnp.where(jnp.abs(x) < 0.5, x + x * x * _compute_exp_remainder(x), exp(x) - 1)


@define_derivative(expm1)
def compute_expm1_minus_x(x: Array) -> Array:
    """Returns eˣ − 1 − x."""
    return jnp.where(jnp.abs(x) < 0.5, x * x * _compute_exp_remainder(x), exp(x) - 1 - x)


def compute_exprel_minus_one(x: Array) -> Array:
    """Returns (eˣ − 1)/x − 1, which is 0 at 0."""
    is_small = jnp.abs(x) < 0.5
    small_x, large_x = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    series = small_x * _compute_exp_remainder(small_x)
    return jnp.where(is_small, series, (exp(large_x) - 1 - large_x) / large_x)


@define_derivative(jnp.sign)
def absolute(x: Array) -> Array:
    """Returns |x|, with the derivative 0 at 0."""
    return jnp.abs(x)


@define_derivative(lambda x, delta: jnp.clip(x, -delta, delta))
def huber(x: Array, delta: Array) -> Array:
    """Returns x²/2 for |x| ≤ δ, and δ(|x| − δ/2) otherwise."""
    clipped = jnp.clip(x, -delta, delta)
    return clipped * (x - clipped / 2)


@define_derivative(lambda x: 4 * _sigmoid(2 * x) * _sigmoid(-2 * x))
def _tanh(x: Array) -> Array:
    return lax.tanh(x, accuracy=lax.AccuracyMode.HIGHEST)


@define_derivative(_tanh)
def log_cosh(x: Array) -> Array:
    """Returns log cosh x."""
    magnitude = jnp.abs(x)
    if x.dtype == jnp.float64:
        e = expm1(clipped := jnp.minimum(magnitude, 20))  # Beyond 20 the function is linear.
        return log1p(e * e / (2 * e + 2)) + (magnitude - clipped)
    # For |x| ≥ 1 this is |x| − log(1 + |tanh x|), which reuses the derivative's tanh.
    residual = 1 - jnp.abs(_tanh(x))
    tail = magnitude - _evaluate_interpolant(residual, lambda u: np.log(2 - u), 1 - math.tanh(1), 4)
    is_small = magnitude < 1
    series = x * x * _evaluate_interpolant(x * x, lambda s: np.log(np.cosh(np.sqrt(s))) / s, 1, 6)
    return jnp.where(is_small, series, tail)


@define_derivative(lambda x: (1 / (1 + x)) ** 2)
def _saturate_finite(x: Array) -> Array:
    return x / (1 + x)


def saturate_at_one(x: Array) -> Array:
    """Returns x/(1 + x), which is 1 at infinity."""
    return jnp.where(x == jnp.inf, 1, _saturate_finite(jnp.where(x == jnp.inf, 0, x)))


def _compute_hampel_derivative(x: Array, a: Array, b: Array, c: Array) -> Array:
    bound = a * jnp.clip((c - jnp.abs(x)) / (c - b), 0, 1)
    return jnp.clip(x, -bound, bound)


@define_derivative(_compute_hampel_derivative)
def hampel(x: Array, a: Array, b: Array, c: Array) -> Array:
    """Returns Hampel's loss: quadratic up to `a`, linear to `b`, concave to `c`, then constant."""
    u = jnp.clip(jnp.abs(x), b, c) - b
    return huber(jnp.clip(x, -b, b), a) + a * u * (1 - u / (2 * (c - b)))
