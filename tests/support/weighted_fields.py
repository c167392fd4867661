"""Fields with latitude weights and constants, and a hand-written SGD step as their oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf

HEIGHT, WIDTH, LEARNING_RATE = 5, 3, 0.1
MODEL, OPTIMIZER = nn.Dense(1), optax.sgd(LEARNING_RATE)
LATITUDE_WEIGHTS = np.float32([0.2, 1, 3, 0.5, 0]).reshape(1, HEIGHT, 1, 1)
OCEAN_MASK = (np.arange(HEIGHT * WIDTH) % 4 != 0).reshape(1, HEIGHT, WIDTH)


def compute_boundary_error(context):
    constants = context.batch["constants"]
    return ((context.model(constants["points"]) - constants["value"]) ** 2).mean()


OBJECTIVE = rf.Objective(field="squared_error", boundary=compute_boundary_error)


def make_state():
    return rf.create_state(MODEL, OPTIMIZER, np.zeros((1, HEIGHT, WIDTH, 2), np.float32))


def make_constants(seed=0):
    points = np.random.default_rng(seed).normal(size=(7, 2)).astype(np.float32)
    return {"points": points, "value": 0.5 + seed}


def make_fields(example_count, seed=0, **entries):
    """Returns a batch with broadcast `weights` and `where`, and NaN in the masked targets."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(example_count, HEIGHT, WIDTH, 2)).astype(np.float32)
    y = x[..., :1] * np.arange(HEIGHT, dtype=np.float32)[:, None, None] + 1
    targets = np.where(OCEAN_MASK[..., None], y, np.nan)
    shared = {"weights": LATITUDE_WEIGHTS, "where": OCEAN_MASK, "constants": make_constants()}
    return {"inputs": x, "targets": targets} | shared | entries


def slice_fields(data, index):
    """Indexes the arrays whose axis 0 is as long as the inputs'."""
    keys = [k for k in data if k != "constants" and len(data[k]) == len(data["inputs"])]
    return data | {key: data[key][index] for key in keys}


def split_fields(data, batch_size):
    starts = range(0, len(data["inputs"]), batch_size)
    return [slice_fields(data, slice(start, start + batch_size)) for start in starts]


def expand_weights(batch):
    """Returns the weight of every target element, which is 0 where it is masked."""
    factors = [np.asarray(batch[key], np.float32) for key in ("where", "weights")]
    where, weights = (x.reshape(x.shape + (1,) * (4 - x.ndim)) for x in factors)
    return np.broadcast_to(where * weights, batch["targets"].shape)


def concatenate_fields(*batches):
    """Returns one batch with expanded weights, and the first batch's constants."""
    arrays = {key: np.concatenate([x[key] for x in batches]) for key in ("inputs", "targets")}
    weights = np.concatenate(list(map(expand_weights, batches)))
    return batches[0] | arrays | {"weights": weights, "where": weights > 0}


def compute_reference_loss(params, batch):
    def apply_model(x):
        return x @ params["kernel"] + params["bias"]

    weights, constants = expand_weights(batch), batch["constants"]
    errors = apply_model(batch["inputs"]) - np.nan_to_num(batch["targets"])
    boundary_errors = apply_model(constants["points"]) - constants["value"]
    return (weights * errors**2).sum() / weights.sum() + jnp.mean(boundary_errors**2)


def train_reference(batches):
    """Returns the parameters after one SGD step on each batch."""
    params = make_state().params
    for batch in batches:
        grads = jax.grad(compute_reference_loss)(params, batch)
        params = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads)
    return params
