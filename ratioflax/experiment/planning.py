"""From a config and its data to a run's metadata, with every default chosen and scale fitted."""

import math
from collections.abc import Mapping

from ratioflax.data.batches import Batch
from ratioflax.errors import ConfigError
from ratioflax.experiment.config.schema import Config
from ratioflax.experiment.config.terms import (
    AUTO,
    AUTO_WEIGHT,
    TermConfig,
    choose_link,
    get_hyperparameter_length,
)
from ratioflax.experiment.datasets.interface import Dataset
from ratioflax.experiment.model.fitted_heads import FittedHead, select_labels
from ratioflax.experiment.model.specs import make_model_spec
from ratioflax.experiment.run_metadata import RunMetadata, describe_example
from ratioflax.loss import get_loss
from ratioflax.tabular.model.defaults import TrainingDefaults, get_training_defaults

_NOMINAL_BATCH_SIZE = 64  # what the defaults assume for batched data, whose batch size may vary


def plan_run(config: Config, dataset: Dataset, parent: RunMetadata | None = None) -> RunMetadata:
    """Returns the metadata of a new run.

    Args:
        config: A config that has passed `check_config`.
        dataset: Its data.
        parent: The run whose whole model this one starts from. Its outputs keep their meaning.
    """
    config = _resolve_terms(config.replace(data=dataset.config), dataset)
    dataset.check_targets(config)
    if len({"scale" in batch for batch in dataset.checked_batches}) > 1:
        raise ConfigError("Only some of the three splits have `scale`. Add it to all of them.")
    local_labels = {key: value for key, value in dataset.sample.items() if key != "inputs"}
    labels = dataset.train.concatenate_shards(local_labels)
    spec, heads = make_model_spec(config.model), _fit_heads(config, labels)
    prefers_columns = spec.prefers_columns or dataset.prefers_columns(config)
    is_columnar = bool(config.quantiles) or (prefers_columns and _are_scalar(heads))
    if is_columnar:
        for name, head in heads.items():
            heads[name] = head.replace(target_shape=dataset.get_prediction_shape(head.target_shape))

    example_count = dataset.count_fitted_examples()
    defaults = TrainingDefaults(2000, min(example_count, 32), learning_rate=3e-3, weight_decay=1e-4)
    if is_columnar or spec.has_tuned_defaults:
        batch_size = _NOMINAL_BATCH_SIZE if dataset.is_batched else config.train.batch_size
        defaults = get_training_defaults(example_count, batch_size)
    config, steps = _resolve_training(config, dataset, defaults)
    metadata = RunMetadata(
        config=config,
        fingerprint=dataset.fingerprint,
        steps=steps,
        features=dataset.features,
        input_spec=describe_example(dataset.sample["inputs"]),
        column_names=dataset.column_names,
        scale_spec=describe_example(labels.get("scale")),
        is_columnar=is_columnar,
        heads=heads,
    )
    metadata = spec.complete_metadata(metadata, dataset, labels, parent)
    return _inherit_scales(metadata, parent) if parent else metadata


def plan_refit(evaluated: RunMetadata, refit_dataset: Dataset, steps: int) -> RunMetadata:
    """Returns the metadata of the model for all rows, with the evaluated model's corrections."""
    heads = _fit_heads(evaluated.config, refit_dataset.sample)
    heads = {k: v.replace(corrections=evaluated.heads[k].corrections) for k, v in heads.items()}
    features, input_spec = refit_dataset.features, describe_example(refit_dataset.sample["inputs"])
    return evaluated.replace(
        heads=heads, features=features, steps=steps, input_spec=input_spec, is_refit=True
    )


def _resolve_terms(config: Config, dataset: Dataset) -> Config:
    """Returns the config with a loss for every target, and each loss's defaults explicit."""
    if not config.objective and isinstance(targets := dataset.sample.get("targets"), Mapping):
        objective = dict.fromkeys(targets, config.loss.with_values({"weight": AUTO_WEIGHT}))
        config = config.replace(loss=TermConfig(), objective=objective)

    def select_default_loss(name: str, term: TermConfig) -> TermConfig:
        if term.function_path or not term.is_unspecified:
            return term
        target = term.find_target(name, dataset.sample)
        return term.with_defaults(dataset.choose_default_loss(target))

    config = config.map_terms(select_default_loss)
    sharing, has_call = _group_by_output(config, dataset.sample), config.model.call is not None
    return config.map_terms(
        lambda name, term: (
            term.resolve_defaults(sharing[name], has_call) if name in sharing else term
        )
    )


def _group_by_output(config: Config, sample: Batch) -> dict[str, list[TermConfig]]:
    """Returns for each loss term all those with the same target and `output`."""
    terms = config.loss_terms
    keys = {name: (term.find_target(name, sample), term.output) for name, term in terms.items()}
    return {name: [terms[other] for other in keys if keys[other] == keys[name]] for name in keys}


def _fit_heads(config: Config, sample: Batch) -> dict[str, FittedHead]:
    """Returns a head for each loss term. Terms on the same output share the first one's scale."""
    heads: dict[str, FittedHead] = {}
    first_heads: dict[object, FittedHead] = {}
    sharing = _group_by_output(config, sample)
    for name, term in config.loss_terms.items():
        target = term.find_target(name, sample)
        labels = select_labels(sample, target)
        if config.quantiles and math.prod(labels["targets"].shape[1:]) > 1:
            raise ConfigError(
                "`quantiles` is for targets with one value per example. For others, give the loss "
                "a list: {name: scaled_quantile, q: [0.1, 0.5, 0.9]}, or quantile, or log_quantile."
            )
        loss = term.make_loss(config.data.get_unit(target))
        if hides_link := term.link == AUTO:
            loss = get_loss(loss, link=choose_link(sharing[name]))
        head = FittedHead.from_labels(loss, labels, config.quantiles, fit_scale=term.fits_scale)
        length = get_hyperparameter_length(loss)
        key = target, term.output, loss.link, str(term.output_scale), length
        head = head.with_scale_from(first_heads.setdefault(key, head))
        hides_scale = term.output_scale == AUTO
        heads[name] = head.replace(target=target, hides_link=hides_link, hides_scale=hides_scale)
    return heads


def _are_scalar(heads: dict[str, FittedHead]) -> bool:
    """Returns whether each target is one value, and no loss has a list hyperparameter."""
    has_lists = any(get_hyperparameter_length(get_loss(head.loss)) for head in heads.values())
    return not has_lists and all(math.prod(head.target_shape) == 1 for head in heads.values())


def _resolve_training(
    config: Config, dataset: Dataset, defaults: TrainingDefaults
) -> tuple[Config, int]:
    """Returns the config with `train` and `optimizer` completed, and the number of steps."""
    train = config.train
    batch_size = train.batch_size or defaults.batch_size
    steps, report_count = train.steps or defaults.steps, train.reports or 20
    if train.epochs:
        steps_per_epoch = dataset.count_batches(batch_size)
        steps = min(train.epochs * steps_per_epoch, train.steps or 2**31)
        report_count = train.reports or math.ceil(steps / steps_per_epoch)
    train = train.replace(
        steps=train.steps if train.epochs else steps,
        batch_size=None if dataset.is_batched else batch_size,
        reports=report_count,
        patience=train.patience or max(15, 3 * report_count // 4),
    )
    optimizer = config.optimizer.resolve_defaults(
        defaults.learning_rate, weight_decay=defaults.weight_decay, b2=defaults.b2
    )
    return config.replace(train=train, optimizer=optimizer), steps


def _inherit_scales(metadata: RunMetadata, parent: RunMetadata) -> RunMetadata:
    """Returns the metadata with the parent's scales, which the loaded parameters assume."""
    heads = dict(metadata.heads)
    for name, head in heads.items():
        same_target = (other for other in parent.heads.values() if other.target == head.target)
        parent_head = parent.heads.get(name) or next(same_target, None)
        if parent_head is None or not metadata.config.terms[name].fits_scale:
            continue
        has_same_link = parent_head.loss["link"] == head.loss["link"]
        if has_same_link and len(parent_head.shift) == len(head.shift):
            heads[name] = head.with_scale_from(parent_head)
    return metadata.replace(
        heads=heads, output_std=parent.output_std, standardization=parent.standardization
    )
