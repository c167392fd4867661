"""Exact relative-error losses, training steps and config-driven runs for Flax and Optax."""

import importlib
from typing import TYPE_CHECKING

from ratioflax import losses as losses
from ratioflax import transforms as transforms
from ratioflax.errors import ConfigError as ConfigError
from ratioflax.errors import DataError as DataError
from ratioflax.errors import DomainError as DomainError
from ratioflax.errors import ShapeError as ShapeError
from ratioflax.errors import TrainingError as TrainingError
from ratioflax.errors import TrainingWarning as TrainingWarning
from ratioflax.loss import Loss as Loss
from ratioflax.loss import get_loss as get_loss
from ratioflax.loss import wrap_loss as wrap_loss
from ratioflax.loss.reduction import Totals as Totals
from ratioflax.loss.seasonal import seasonal_error as seasonal_error
from ratioflax_registry.hyperparameters import Range as Range
from ratioflax_registry.lookup import list_losses as list_losses
from ratioflax_registry.lookup import register_loss as register_loss
from ratioflax_registry.properties import Domain as Domain
from ratioflax_registry.properties import Properties as Properties
from ratioflax_registry.properties import Sign as Sign
from ratioflax_registry.ratio import Ratio as Ratio
from ratioflax_registry.sample import Mean as Mean

__version__ = "0.2.0"

# These need Flax, Optax or more, so they are imported on first use.
_LAZY = {
    "Metrics": "metrics.totals",
    "MetricSpec": "metrics.spec",
    "TrainState": "training.state",
    "record_heads": "training.head_recording",
    "Objective": "objective.core",
    "Term": "objective.term",
    "Context": "objective.context",
    "AuxiliaryLoss": "models.nnx",
    "make_mesh": "parallel.mesh",
    "export": "training.inference.export",
    "create_state": "training.create_state",
    "make_train_step": "training.step.train_step",
    "make_eval_step": "training.inference.evaluate",
    "evaluate": "training.inference.evaluate",
    "predict": "training.inference.predict",
    "fit": "training.loop.fit",
    "restore": "training.checkpointing.restore",
    "Run": "experiment.run",
    "open_run": "experiment.open_run",
    "train": "experiment.train",
    "compare": "experiment.compare",
    "Comparison": "experiment.compare",
    "Regressor": "experiment.regressor",
    "load_params": "training.checkpointing.restore",
}

if TYPE_CHECKING:
    from ratioflax.experiment.compare import Comparison as Comparison
    from ratioflax.experiment.compare import compare as compare
    from ratioflax.experiment.open_run import open_run as open_run
    from ratioflax.experiment.regressor import Regressor as Regressor
    from ratioflax.experiment.run import Run as Run
    from ratioflax.experiment.train import train as train
    from ratioflax.metrics.spec import MetricSpec as MetricSpec
    from ratioflax.metrics.totals import Metrics as Metrics
    from ratioflax.models.nnx import AuxiliaryLoss as AuxiliaryLoss
    from ratioflax.objective.context import Context as Context
    from ratioflax.objective.core import Objective as Objective
    from ratioflax.objective.term import Term as Term
    from ratioflax.parallel.mesh import make_mesh as make_mesh
    from ratioflax.training.checkpointing.restore import load_params as load_params
    from ratioflax.training.checkpointing.restore import restore as restore
    from ratioflax.training.create_state import create_state as create_state
    from ratioflax.training.head_recording import record_heads as record_heads
    from ratioflax.training.inference.evaluate import evaluate as evaluate
    from ratioflax.training.inference.evaluate import make_eval_step as make_eval_step
    from ratioflax.training.inference.export import export as export
    from ratioflax.training.inference.predict import predict as predict
    from ratioflax.training.loop.fit import fit as fit
    from ratioflax.training.state import TrainState as TrainState
    from ratioflax.training.step.train_step import make_train_step as make_train_step
else:
    # `Regressor` is excluded, since `import *` must work without scikit-learn.
    _HIDDEN = {"Regressor", "TYPE_CHECKING", "errors", "importlib", "loss", "utils"}
    __all__ = sorted(name for name in {*globals(), *_LAZY} - _HIDDEN if not name.startswith("_"))

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'ratioflax' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"ratioflax.{_LAZY[name]}"), name)
        return value

    def __dir__():
        return __all__
