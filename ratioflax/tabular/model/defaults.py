"""The default model's ensemble size and training hyperparameters, by the number of rows."""

import math
from typing import NamedTuple

_SMALL_TABLE_ROWS = 1500


class TrainingDefaults(NamedTuple):
    """Hyperparameters for AdamW with warm-up and cosine decay. `learning_rate` is the peak."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    b2: float = 0.999


def choose_member_count(row_count: int) -> int:
    """Returns the ensemble size.

    With more members each holds out fewer rows, which a small table needs and can afford.
    """
    if row_count < _SMALL_TABLE_ROWS:
        return 10
    return 5 if row_count < 10_000 else 4


def get_training_defaults(row_count: int, batch_size: int | None = None) -> TrainingDefaults:
    """Returns the hyperparameters for a table. A smaller one gets more epochs and weight decay.

    Args:
        row_count: The number of training rows.
        batch_size: The user's batch size, from which `steps` and `learning_rate` are then derived.
    """
    batch_size = batch_size or min(row_count, _choose_batch_size(row_count))
    epochs = 64 if row_count < _SMALL_TABLE_ROWS else 25
    return TrainingDefaults(
        steps=min(max(round(epochs * row_count / batch_size), 1000), 3000),
        batch_size=batch_size,
        learning_rate=round(min(max(0.001 * math.sqrt(batch_size), 0.008), 0.02), 4),
        weight_decay=round(min(0.7, (1600 / row_count) ** 1.2), 5),
        b2=0.97,
    )


def _choose_batch_size(row_count: int) -> int:
    for row_limit, batch_size in ((400, 32), (_SMALL_TABLE_ROWS, 64), (5000, 256)):
        if row_count < row_limit:
            return batch_size
    return 512
