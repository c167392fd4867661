"""Forecasts hourly series 48 hours ahead: a data source of sliding windows, and a model.

The data file contains `history`, of shape `[series, hours]` and left-padded with NaN, and `future`,
of shape `[series, 48]`. All values are positive. `python forecaster.py FILE` generates such a file.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import ratioflax as rf

DAY, CONTEXT, HORIZON = 24, 192, 48


def windows(split, path, batch_size=256):
    """Yields random windows for training, the history's end for validation, `future` for test."""
    with np.load(path) as file:
        history, future = file["history"], file["future"]
    observed = history if split == "test" else history[:, :-HORIZON]
    references = np.asarray(rf.seasonal_error(observed, DAY))
    values = np.hstack([history, future]).astype(np.float32)

    def make_batch(series_indices, origins):
        """Returns a batch whose first target for each series is at the hour in `origins`."""
        window = values[series_indices[:, None], origins[:, None] + np.arange(-CONTEXT, HORIZON)]
        level = window[:, CONTEXT - DAY : CONTEXT].mean(axis=1)
        return {
            "inputs": window[:, :CONTEXT] / level[:, None],
            "targets": window[:, CONTEXT:],
            "scale": level,  # inputs and outputs are relative to the last day's mean
            "reference": references[series_indices],  # the seasonal naive forecast's error
        }

    if split != "train":
        yield make_batch(np.arange(len(observed)), np.full(len(observed), observed.shape[1]))
        return
    min_origins = np.isnan(observed).sum(axis=1) + CONTEXT
    rng = np.random.default_rng(0)
    while True:
        series_indices = rng.integers(len(observed), size=batch_size)
        origins = rng.integers(min_origins[series_indices], observed.shape[1] - HORIZON + 1)
        yield make_batch(series_indices, origins)


class Corrector(nn.Module):
    """A residual MLP whose output layer is initialised to 0."""

    width: int
    depth: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(self.width)(x)
        for _ in range(self.depth):
            hidden = nn.relu(nn.Dense(self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(nn.Dropout(0.25, deterministic=not train)(hidden))
        return nn.Dense(HORIZON, kernel_init=nn.initializers.zeros)(x)


class Forecaster(nn.Module):
    """An ensemble that corrects the seasonal naive forecast, which repeats the last day.

    It works in log space, in units of the mean absolute daily change. In training it returns the
    members' forecasts along a trailing axis, so that the loss applies to each. In evaluation it
    returns their mean.
    """

    width: int = 192
    depth: int = 3
    members: int = 3

    @nn.compact
    def __call__(self, window, train):
        days = jnp.log(window).reshape(-1, CONTEXT // DAY, DAY)
        last_day = days[:, -1]
        mean_change = jnp.abs(jnp.diff(days, axis=1)).mean((1, 2))[:, None] + 1e-4
        changes = (days[:, :-1] - last_day[:, None]).reshape(-1, CONTEXT - DAY) / mean_change
        daily_profile = last_day / (last_day.std(axis=1, keepdims=True) + 1e-3)
        features = jnp.hstack([jnp.arcsinh(changes), daily_profile, jnp.log(mean_change) / 2 + 1])
        linear = nn.Dense(HORIZON, kernel_init=nn.initializers.zeros)(changes)
        outputs = [Corrector(self.width, self.depth)(features, train) for _ in range(self.members)]
        naive = jnp.tile(last_day, HORIZON // DAY)
        forecasts = jnp.stack([naive + mean_change * (linear + y) for y in outputs], axis=-1)
        return forecasts if train else forecasts.mean(axis=-1)


def write_dataset(path, series_count=200, hour_count=720):
    """Writes noisy series of very different magnitudes, with daily and weekly cycles."""
    rng, hour = np.random.default_rng(0), np.arange(hour_count + HORIZON)
    log_y = rng.normal(5, 2, (series_count, 1)) + rng.normal(0, 0.05, (series_count, len(hour)))
    for period in (DAY, 7 * DAY):
        phase, amplitude = rng.uniform(size=(2, series_count, 1))
        log_y += 0.4 * amplitude * np.sin(2 * np.pi * (hour / period + phase))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, history=np.exp(log_y[:, :hour_count]), future=np.exp(log_y[:, hour_count:]))
    print(f"Wrote {series_count} series to {path}")


if __name__ == "__main__":
    write_dataset(sys.argv[1])
