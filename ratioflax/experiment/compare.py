"""`compare`: several losses, or several values of any config key, on the same data."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import yaml
from etils import epath

from ratioflax.errors import ConfigError
from ratioflax.experiment import run_directory
from ratioflax.experiment.config.base import JsonObject
from ratioflax.experiment.config.schema import Config, ConfigLike, load_config, parse_config
from ratioflax.experiment.config.terms import TermConfig
from ratioflax.experiment.datasets.interface import Dataset
from ratioflax.experiment.reporting.plots import plot_comparison
from ratioflax.experiment.run import Run, get_predictor
from ratioflax.experiment.train import check_config, initialize_mesh, prepare_job
from ratioflax.loss import Loss, LossLike
from ratioflax.loss.config import normalize_config
from ratioflax.parallel.multiprocess import propagate_errors
from ratioflax.storage.paths import resolve_path

_SHARED_LOSS_KEYS = ("link", "offset", "output_scale")
_RATIO_METRICS = ("mape", "smape", "mean_abs_log_ratio", "p95_q_error", "total_ratio")
_SIGNED_METRICS = ("wape", "mae", "rmse", "total_ratio")


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`, whose docstring has an example.

    Attributes:
        path: The directory with `compare.json`, `compare.png` and each run.
        runs: The runs, by the name of their loss, or by their overrides as `KEY=VALUE`.
        table: Each run's test metrics, and with `losses` the statistic that its loss `estimates`.
    """

    path: Path | epath.Path
    runs: dict[str, Run]
    table: dict[str, JsonObject]

    @property
    def headline(self) -> list[str]:
        """Up to six metrics to compare by: the config's, then those that suit the targets."""
        scores = {k: v for k, v in next(iter(self.table.values())).items() if isinstance(v, float)}
        has_ratios = any(key.endswith("log_bias") for key in scores)
        config = get_predictor(next(iter(self.runs.values()))).metadata.config
        built_in_names = _RATIO_METRICS if has_ratios else _SIGNED_METRICS
        names = [*config.metrics, "relative_l2", *built_in_names]
        keys = [key for name in names for key in scores if key.rpartition("/")[2] == name]
        return list(dict.fromkeys(keys))[:6] or ["loss"]


def compare(
    config: ConfigLike = None,
    *overrides: str,
    losses: Sequence[LossLike] = (),
    vary: Mapping[str, Sequence[object]] | None = None,
) -> Comparison:
    """Trains a run for each loss or config value, as `ratioflax compare` does.

    Every run's config and targets are checked before the first is trained, and data that the runs
    share are read once.

    Args:
        config: As for `train`. Its `output` is the parent directory of the runs.
        *overrides: As for `train`.
        losses: The losses to compare. The config's `link`, `offset` and `output_scale` apply to
            each, and its hyperparameters to the loss that it names.
        vary: The values to try for each config key, such as `{"model.width": [16, 32]}`. Every
            combination of them, and of `losses`, is a run.

    Returns:
        The runs and their test metrics.

    Raises:
        ConfigError: If both `losses` and `vary` are empty, or any run's config is invalid.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> x = np.linspace(-1, 1, 100)[:, None]
        >>> config = {
        ...     "model": {"name": "flax.linen:Dense", "features": 1},
        ...     "optimizer": {"learning_rate": 0.1},
        ...     "train": {"steps": 50, "reports": 1},
        ...     "parallel": {"devices": 1},
        ... }
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     np.savez(f"{directory}/data.npz", inputs=x, targets=np.exp(x))
        ...     paths = f"data.path={directory}/data.npz", f"output={directory}/run"
        ...     comparison = rf.compare(config, *paths, losses=["lpre", "mape"])
        >>> list(comparison.table)
        ['lpre', 'mape']
    """
    if isinstance(losses, str) or not (losses or vary):
        raise ConfigError("compare needs a list of losses (--losses), or --vary KEY=A,B,C.")
    override_grid = itertools.starmap(_format_overrides, (vary or {}).items())
    configs = {
        ", ".join(varied_overrides): load_config(config, [*overrides, *varied_overrides])
        for varied_overrides in itertools.product(*override_grid)
    }
    first_config = next(iter(configs.values()))
    output = first_config.output or run_directory.choose_default_output(first_config, "compare")
    configs = _assign_outputs(_expand_losses(configs, losses) if losses else configs, output)
    for run_config in configs.values():
        check_config(run_config)
    meshes = {label: initialize_mesh(run_config.parallel) for label, run_config in configs.items()}
    with propagate_errors():
        dataset_cache: dict[str, Dataset] = {}
        jobs = {
            label: prepare_job(configs[label], meshes[label], dataset_cache) for label in configs
        }
        runs = {label: job.complete_run() for label, job in jobs.items()}
        table = {label: run.metrics["test"] for label, run in runs.items()}
        for label, run in runs.items() if losses else ():
            metadata = get_predictor(run).metadata
            loss = metadata.make_prediction_loss(next(iter(metadata.heads)))
            table[label] = {"estimates": loss.properties.estimates, **table[label]}
        directory = resolve_path(output)
        comparison = Comparison(run_directory.convert_to_public_path(directory), runs, table)
        if jax.process_index() == 0:
            run_directory.write_file(
                directory / "compare.json", run_directory.serialize_json(table)
            )
            image = plot_comparison(table, comparison.headline)
            run_directory.write_file(directory / "compare.png", image)
    return comparison


def _format_overrides(key: str, values: Sequence[object]) -> list[str]:
    """Returns a `KEY=VALUE` override for each value."""
    if isinstance(values, str) or not values or key == "output":
        raise ConfigError(f"Can't vary {key}: pass a list of values, for a key other than output.")

    def format_value(value: object) -> str:
        text = yaml.safe_dump(value, default_flow_style=True, width=2**30)
        return value if isinstance(value, str) else text.removesuffix("...\n").strip()

    return [f"{key}={format_value(value)}" for value in values]


def _expand_losses(configs: dict[str, Config], losses: Sequence[LossLike]) -> dict[str, Config]:
    """Returns each config with each of `losses`, by a label that names both."""
    expanded: dict[str, Config] = {}
    for (config_label, config), loss in itertools.product(configs.items(), losses):
        if config.objective:
            raise ConfigError("An objective has several terms: use --vary objective.TERM.name=A,B.")
        values = loss.to_config() if isinstance(loss, Loss) else normalize_config(loss, "A loss")
        inherited = config.loss.to_dict()
        if values["name"] != (config.loss.import_path or config.loss.loss_config["name"]):
            inherited = {key: value for key, value in inherited.items() if key in _SHARED_LOSS_KEYS}
        label = ", ".join(filter(None, [values["name"], config_label]))
        label = f"{label}-{len(expanded) + 1}" if label in expanded else label
        expanded[label] = config.replace(loss=parse_config(TermConfig, inherited | values, "loss."))
    return expanded


def _assign_outputs(configs: dict[str, Config], parent_output: str) -> dict[str, Config]:
    """Returns the configs, each with a distinct output directory that is named after its label."""
    assigned: dict[str, Config] = {}
    for label, config in configs.items():
        output = f"{parent_output}/" + re.sub(r"[^\w.=+-]+", "_", label)[:200]
        if any(other.output == output for other in assigned.values()):
            output = f"{output}-{len(assigned) + 1}"
        assigned[label] = config.replace(output=output)
    return assigned
