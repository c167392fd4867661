"""The schema of `run.json`: everything that a run needs besides its checkpoints."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field, JsonValue

from ratioflax.data.batches import normalize_batch, take_examples
from ratioflax.data.frames import ColumnNames
from ratioflax.errors import ConfigError
from ratioflax.experiment.config.base import StoredModel
from ratioflax.experiment.config.imports import TrustedModules, is_trusted
from ratioflax.experiment.config.schema import Config
from ratioflax.experiment.config.terms import AUTO_WEIGHT, SINGLE_TERM
from ratioflax.experiment.model.fitted_heads import FittedHead
from ratioflax.loss import Loss, get_loss
from ratioflax.migrations.runs import add_run_format, upgrade_run
from ratioflax.objective.conversion import convert_to_objective
from ratioflax.objective.core import Objective, attach_heads, get_output_heads
from ratioflax.objective.term import MissingFunction, Term, hide_choices
from ratioflax.tabular.features.encoder import Features
from ratioflax.tabular.model.ensemble import Gains
from ratioflax.utils.shapes import Shape

PyTree = Any
"""Arrays in nested dicts, lists and tuples, as a model takes and returns them."""

Standardization = tuple[list[float], list[float]]
"""The mean and the standard deviation of each input."""


class RunPolicy(StoredModel):
    """The algorithms that a run started with, which it keeps when those for new runs change.

    Attributes:
        architecture: The default model's architecture, or `None` for a custom model.
        gains: The gains of the `stacked_ensemble` architecture.
        equal_batches: Whether a table's training rows are divided into batches of equal size.
        split_method: How a table is split: as `data.split` says, or by one `permutation` of the
            rows that have a target.
        conformal_levels: Whether calibration widens the quantile levels for a small sample.
        recorded_defaults: The config keys whose default, on resuming, is the recorded value.
        ignored_keys: The config keys that resuming doesn't compare, besides the usual ones.
        compares_schedule: Whether resuming compares the learning rate as an expanded schedule.
    """

    architecture: Literal["stacked_ensemble", "averaged_mlps"] | None = None
    gains: Gains | None = None
    equal_batches: bool = False
    split_method: Literal["configured", "permutation"] = "configured"
    conformal_levels: bool = True
    recorded_defaults: tuple[str, ...] = ()
    ignored_keys: tuple[str, ...] = ()
    compares_schedule: bool = False


class RunMetadata(StoredModel):
    """A run's resolved config, what was fitted to its data, and its progress.

    Attributes:
        policy: The algorithms that the run uses.
        config: The config, with every default explicit.
        fingerprint: A checksum of the data. A source has none.
        steps: The planned number of steps.
        features: The encoding of a table's columns.
        input_spec: The dtype and shape of one example's inputs, from `describe_example`.
        column_names: The columns of any data frames in a source's batches.
        scale_spec: The same for the batch's `scale`, if it has one.
        standardization: The statistics of the inputs, for the default model on arrays.
        output_std: The default model's `output_std`.
        is_columnar: Whether each target is a scalar per example, and each output a few columns.
        heads: The head of each loss term, by name.
        is_refit: Whether this describes the model trained on all rows, after the evaluated one.
        last_step: The step of the final checkpoint, once the run has finished.
    """

    policy: RunPolicy = RunPolicy()
    config: Config
    fingerprint: str | None = None
    steps: int
    features: Features | None = None
    input_spec: Annotated[JsonValue, Field(alias="inputs")] = None
    column_names: ColumnNames | None = None
    scale_spec: Annotated[JsonValue, Field(alias="scale")] = None
    standardization: Standardization | None = None
    output_std: Annotated[float, Field(alias="spread")] = 1.0
    is_columnar: Annotated[bool, Field(alias="columnar")]
    heads: dict[str, FittedHead]
    is_refit: Annotated[bool, Field(alias="refitting")] = False
    last_step: int | None = None

    @classmethod
    def parse_json(
        cls, text: str | bytes, source_name: object, find_last_step: Callable[[], int] = lambda: 0
    ) -> Self:
        """Parses a `run.json` of any format. `upgrade_run` documents the other arguments."""
        return cls.model_validate(upgrade_run(json.loads(text), source_name, find_last_step))

    def format_json(self) -> str:
        """Returns the text of `run.json`."""
        return json.dumps(add_run_format(json.loads(self.model_dump_json())), indent=1)

    @property
    def is_finished(self) -> bool:
        """Whether training has ended and every file is written."""
        return self.last_step is not None

    @property
    def loss_magnitude(self) -> float:
        """The initial loss if it depends on the targets' unit, or else 1."""
        magnitudes = [
            1.0 if self.config.terms[name].weight == AUTO_WEIGHT else head.loss_magnitude
            for name, head in self.heads.items()
        ]
        return max(magnitudes, default=1.0)

    @property
    def output_owners(self) -> dict[str, str]:
        """For each loss term, the first term that has the same target and `output`."""
        first_terms: dict[object, str] = {}
        return {
            name: first_terms.setdefault((head.target, self.config.terms[name].output), name)
            for name, head in self.heads.items()
        }

    @property
    def distinct_heads(self) -> dict[str, FittedHead]:
        """One head for each distinct target and `output`, by the name of its first term."""
        return {name: self.heads[name] for name in self.output_owners.values()}

    @property
    def output_shapes(self) -> dict[str, Shape]:
        """The shape of one example's output, for each of `distinct_heads`."""
        return {name: head.get_output_shape() for name, head in self.distinct_heads.items()}

    def get_output_key(self, term_name: str) -> str:
        """Returns the key of a loss term's output, for a model that returns a mapping."""
        return self.config.terms[term_name].output or term_name

    def make_sample_inputs(self, inputs: PyTree = None) -> PyTree:
        """Returns the first example of `inputs`, or else an example that matches `input_spec`."""
        if inputs is not None:
            return take_examples(normalize_batch({"inputs": inputs}), slice(1))["inputs"]
        if self.input_spec is None:
            raise ConfigError(
                "This run didn't record the shapes of its batch source's inputs. Open it in "
                "Python, with open_run(path, sample_inputs=x)."
            )
        return make_example(self.input_spec)

    def make_prediction_loss(self, term_name: str) -> Loss:
        """Returns a term's loss on final predictions, without quantiles and at the last step."""
        unit = self.config.data.get_unit(self.heads[term_name].target)
        loss = self.config.terms[term_name].make_loss(unit).at_step(self.steps)
        return get_loss(loss, link="identity", output_scale=1)

    def make_objective(
        self, trusted_modules: TrustedModules = None, omits_untrusted: bool = False
    ) -> Objective:
        """Returns what the run minimises, with its heads.

        A function that isn't trusted is replaced by one that raises if it is evaluated. With
        `omits_untrusted`, a function of the context is replaced by 0.
        """
        if not self.config.objective:
            objective = convert_to_objective(self._make_fitted_loss(SINGLE_TERM, trusted_modules))
            return self.attach_heads(objective)
        terms = {}
        for name, term in self.config.objective.items():
            if not (path := term.function_path):
                loss = self._make_fitted_loss(name, trusted_modules)
                terms[name] = self.make_term(name, loss, term.output)
            else:
                is_allowed, key = is_trusted(path, trusted_modules), f"objective.{name}.function"
                substitute = _return_zero if omits_untrusted else MissingFunction(name, path)
                function = term.import_function(key) if is_allowed else substitute
                terms[name] = Term(function, weight=term.resolve_weight())
        return self.attach_heads(Objective(**terms))

    def attach_heads(self, objective: Objective) -> Objective:
        """Returns an objective of the run's loss terms, with the run's kinds and hidden choices."""
        terms = dict(objective.terms)
        for name in objective.losses:
            head = self.heads[name or SINGLE_TERM]
            terms[name] = hide_choices(terms[name], head.hides_link, head.hides_scale)
        objective = Objective(**terms)
        heads = get_output_heads(objective)
        completed = (self.heads[x.name or SINGLE_TERM].complete_head(x) for x in heads.heads)
        return attach_heads(objective, dataclasses.replace(heads, heads=tuple(completed)))

    def _make_fitted_loss(self, term_name: str, trusted_modules: TrustedModules) -> Loss:
        loss, term = get_loss(self.heads[term_name].loss), self.config.terms[term_name]
        if term.import_path and is_trusted(term.import_path, trusted_modules):
            return get_loss(term.loss_config, link=loss.link, output_scale=loss.output_scale)
        return loss

    def make_term(self, term_name: str, loss: Loss, output: str | None) -> Term:
        """Returns `loss` as a `Term` with the weight and the target of the term `term_name`."""
        head = self.heads[term_name]
        weight = self.config.objective[term_name].resolve_weight(head.loss_magnitude)
        return Term(loss, weight=weight, output=output, target=head.target)

    def make_optimizer(self) -> optax.GradientTransformation:
        """Returns the optimiser for the run's `steps` and `loss_magnitude`."""
        return self.config.optimizer.make_optimizer(self.steps, self.loss_magnitude)


def _return_zero(context: object) -> jax.Array:
    return jnp.zeros(())


def describe_example(tree: PyTree) -> JsonValue:
    """Replaces each array by its dtype and one example's shape, as in `"float32 16 16 1"`.

    Returns `None` for a tree with a custom container, which can't be stored.
    """
    if isinstance(tree, np.ndarray | jax.Array):
        return " ".join(map(str, [jax.dtypes.canonicalize_dtype(tree.dtype), *tree.shape[1:]]))
    if isinstance(tree, Mapping) and all(isinstance(key, str) for key in tree):
        specs = {key: describe_example(value) for key, value in tree.items()}
        return None if None in specs.values() else specs
    if type(tree) in (list, tuple):
        item_specs = [describe_example(item) for item in tree]
        return None if None in item_specs else item_specs
    return None


def make_example(spec: JsonValue) -> PyTree:
    """Returns one example, filled with ones, that matches a result of `describe_example`."""
    if isinstance(spec, str):
        dtype, *shape = spec.split()
        return np.ones((1, *map(int, shape)), jnp.dtype(dtype))
    if isinstance(spec, dict):
        return {key: make_example(value) for key, value in spec.items()}
    return tuple(map(make_example, spec)) if isinstance(spec, list) else None
