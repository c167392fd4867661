"""`get_loss` and `wrap_loss`, which create a `Loss`."""

from collections.abc import Mapping

from ratioflax.loss import config
from ratioflax.loss.core import Loss
from ratioflax.loss.functions import ElementwiseFunction, wrap_function
from ratioflax.loss.links import LinkName
from ratioflax.utils.arrays import Values
from ratioflax.utils.validation import convert_config_containers

type LossLike = str | Mapping[str, object] | Loss | ElementwiseFunction


def get_loss(loss: LossLike, /, **options: object) -> Loss:
    """Creates a loss from a name, a config mapping, an element-wise function or another `Loss`.

    Args:
        loss: A name from `list_losses`, a mapping with a `name` and options, a `Loss`, or a
            function of `(predictions, targets)` as for `wrap_loss`. A `ConfigDict` or a
            `DictConfig` counts as a mapping.
        **options: Overrides of the entry's hyperparameters, `link`, `offset`, `output_scale`,
            `transforms` and, for a per-sample loss, `axes`. A numeric value may be an array that
            broadcasts to the predictions, a traced value, a Quantity or an Optax schedule.

    Returns:
        The validated loss.

    Raises:
        ConfigError: For an unknown name or key, or a value outside its range.

    Examples:
        >>> rf.get_loss("huber_log", alpha=3)
        Loss('huber_log', alpha=3.0, link='identity', offset=0.0, output_scale=1.0)
        >>> rf.get_loss({"name": "lpre", "link": "exp"}).link
        'exp'
    """
    options = convert_config_containers(options)
    if not isinstance(loss, Loss):
        return config.parse_loss_config(Loss, config.normalize_config(loss, "A loss") | options)
    if not options:
        return loss
    return config.parse_loss_config(Loss, config.build_loss_config(loss, serialize=False) | options)


def wrap_loss(
    function: ElementwiseFunction, link: LinkName = "identity", output_scale: Values = 1.0
) -> Loss:
    """Creates a loss from an element-wise function, such as one of Optax's.

    The loss adds masks, weights, reductions and training. Its config stores the function's name,
    and a loss that is restored from that config can only predict.

    Args:
        function: Maps `(predictions, targets)`, unitless arrays of one shape and any sign, to
            losses of that shape. The predictions are `scale · output_scale · link(outputs)`.
        link: `"identity"`, `"exp"` or `"softplus"`.
        output_scale: The positive factor on the link.

    Returns:
        The loss, which equals any other that wraps the same function with the same options.

    Raises:
        ConfigError: If `function` mixes elements, or can't be traced on arrays of any shape.
        ShapeError: If it returns another shape, such as a scalar.

    Examples:
        >>> loss = rf.wrap_loss(lambda p, y: abs(p - y) ** 3, link="exp", output_scale=3)
        >>> loss([0.0, 0.0], [1.0, jnp.nan], where=[True, False])
        Array([8., 0.], dtype=float32)
    """
    return get_loss({"name": wrap_function(function)}, link=link, output_scale=output_scale)
