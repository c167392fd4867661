"""A config's `optimizer` section, and the Optax optimiser that it describes."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import GradientTransformation

from ratioflax.errors import ConfigError, make_unknown_name_error
from ratioflax.experiment.config.base import NamedConfig
from ratioflax.experiment.config.imports import ImportedFunction, import_function, is_import_path
from ratioflax.loss.hyperparameters import validate_hyperparameter
from ratioflax.loss.schedules import make_named_schedule
from ratioflax.utils.validation import call_with_config_arguments
from ratioflax_registry.hyperparameters import Range
from ratioflax_registry.signatures import get_signature

# For these, a scalar learning rate is the peak of a warm-up and a cosine decay.
_SCHEDULED_OPTIMIZERS = """
    acprop adabelief adafactor adagrad adam adamax adamaxw adamw adan ademamix adopt amsgrad fromage
    galore lamb lars lion madgrad muon noisy_sgd novograd optimistic_adam_v2
    optimistic_gradient_descent radam rmsprop sgd sign_sgd signum simplified_ademamix yogi
""".split()  # noqa: SIM905
# These take no schedule, or estimate a step size from their earlier steps, which a warm-up from 0
# would distort. A scalar learning rate stays constant, and the values here are its defaults.
_UNSCHEDULED_OPTIMIZERS = {
    **dict.fromkeys(("adadelta", "cocob", "dadapt_adamw", "dog", "dowg", "momo", "prodigy"), 1.0),
    **dict.fromkeys(("schedule_free_sgd", "sm3"), 0.1),
    **dict.fromkeys(("lbfgs", "polyak_sgd"), None),
    "momo_adam": 0.01,
    "rprop": 0.001,
    "schedule_free_adamw": 0.0025,
}
# These compare the gradient with the loss value, so it must be neither clipped nor rescaled.
_LOSS_DEPENDENT_OPTIMIZERS = ("lbfgs", "momo", "momo_adam", "polyak_sgd")
_UNSUPPORTED_REASONS = {
    "dpsgd": "it needs per-example gradients, and a step computes only their mean",
    "lookahead": "it needs parameters of type LookaheadParams",
    "optimistic_adam": "Optax has deprecated it in favour of optimistic_adam_v2",
    "sophia": "it needs Hessian-vector products, which a step doesn't supply",
}


class OptimizerConfig(NamedConfig):
    """An optimiser. Undeclared keys are its arguments, each of which may be a named schedule.

    Attributes:
        name: An Optax optimiser, or the import path of a function that returns one.
        learning_rate: A number or a named schedule.
        clip_norm: The global norm to which gradients are clipped, or `None` for no clipping.
    """

    name: str = "adamw"
    learning_rate: Any = None
    clip_norm: Any = 1.0

    @property
    def is_custom(self) -> bool:
        """Whether `name` is the import path of the user's function."""
        return is_import_path(self.name)

    def resolve_defaults(self, learning_rate: float, **adamw_defaults: float) -> Self:
        """Returns the section with its defaults explicit, given the run's defaults for AdamW."""
        name = self.name
        defaults = {"name": name, "clip_norm": None if name in _LOSS_DEPENDENT_OPTIMIZERS else 1.0}
        if name in _SCHEDULED_OPTIMIZERS:
            defaults["learning_rate"] = learning_rate
        elif _UNSCHEDULED_OPTIMIZERS.get(name) is not None:
            defaults["learning_rate"] = _UNSCHEDULED_OPTIMIZERS[name]
        return self.with_defaults(defaults | (adamw_defaults if name == "adamw" else {}))

    def expand_schedule(self, steps: int) -> Self:
        """Returns the section with everything that depends on the run's `steps` explicit.

        A scalar learning rate becomes its schedule. A custom optimiser's arguments are unchanged,
        apart from `steps` if it has a parameter of that name.
        """
        if self.is_custom:
            takes_steps = "steps" in get_signature(self._find_factory()).parameters
            return self.with_defaults({"steps": steps}) if takes_steps else self
        if isinstance(self.learning_rate, Mapping | None):
            return self
        peak = validate_hyperparameter(self.learning_rate, Range(gt=0), "optimizer.learning_rate")
        if self.name not in _SCHEDULED_OPTIMIZERS:
            return self
        schedule = {
            "name": "warmup_cosine_decay_schedule",
            "init_value": 0.0,
            "peak_value": peak,
            "warmup_steps": steps // 20,
            "decay_steps": steps,
        }
        return self.with_values({"learning_rate": schedule})

    def can_extend(self, steps: int, new_steps: int) -> bool:
        """Returns whether a run of `steps` is a prefix of one of `new_steps` that still learns."""
        expanded = self.expand_schedule(steps)
        if new_steps < steps or expanded != self.expand_schedule(new_steps):
            return False
        rate = expanded.learning_rate
        return not _is_schedule(rate) or float(_parse_argument(rate)(steps)) > 0

    def make_optimizer(self, steps: int, loss_magnitude: float = 1.0) -> GradientTransformation:
        """Returns the optimiser of a section from `resolve_defaults`, after an abstract update.

        Args:
            steps: The run's length.
            loss_magnitude: The gradient is divided by this first. Clipping and Adam's epsilon are
                absolute, so a loss in the targets' unit would otherwise depend on that unit.
        """
        for key, value in self.to_dict().items():
            if isinstance(value, float):
                validate_hyperparameter(value, Range(), f"optimizer.{key}")
        expanded = self.expand_schedule(steps).to_dict()
        arguments = {key: _parse_argument(value) for key, value in expanded.items()}
        name, clip_norm = arguments.pop("name"), arguments.pop("clip_norm")
        optimizer = call_with_config_arguments(self._find_factory(), name, arguments)
        if not isinstance(optimizer, GradientTransformation):
            raise ConfigError(f"optimizer.name: {name} must return an Optax optimiser.")
        if clip_norm is not None:
            max_norm = validate_hyperparameter(clip_norm, Range(gt=0), "optimizer.clip_norm")
            optimizer = optax.chain(optax.clip_by_global_norm(max_norm), optimizer)
        if loss_magnitude != 1 and name not in _LOSS_DEPENDENT_OPTIMIZERS:
            optimizer = optax.chain(optax.scale(1 / loss_magnitude), optimizer)
        if not self.is_custom:  # a custom optimiser may need the model's parameter tree
            self._check_update(optimizer)
        return optimizer

    def _find_factory(self) -> ImportedFunction:
        name = self.name
        if self.is_custom:
            return import_function(name, "optimizer.name")
        if name in _UNSUPPORTED_REASONS:
            raise ConfigError(f"The optimizer {name} can't be used: {_UNSUPPORTED_REASONS[name]}.")
        supported_names = [*_SCHEDULED_OPTIMIZERS, *_UNSCHEDULED_OPTIMIZERS]
        if name in supported_names:
            factory: ImportedFunction = getattr(optax, name, None) or getattr(optax.contrib, name)
            return factory
        if name in vars(optax) or name in vars(optax.contrib):
            raise ConfigError(
                f"optimizer.name: Optax's {name} is not a complete optimiser. Build one from it in "
                "a function, and set optimizer.name=module:function."
            )
        raise make_unknown_name_error("optimizer", name, supported_names)

    def _check_update(self, optimizer: GradientTransformation) -> None:
        def compute_update(x: jax.Array) -> object:
            extra_args = {"value": x.sum(), "grad": x, "value_fn": jnp.sum}
            update = optax.with_extra_args_support(optimizer).update
            return update(x, optimizer.init(x), x, **extra_args)

        try:
            jax.eval_shape(compute_update, jax.ShapeDtypeStruct((2, 2), np.float32))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The optimizer {self.to_dict()} fails to update: {error}") from None


def _is_schedule(value: object) -> bool:
    return isinstance(value, Mapping) and "name" in value


def _parse_argument(value: Any) -> Any:
    return make_named_schedule(value).function if _is_schedule(value) else value
