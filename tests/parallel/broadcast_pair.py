"""The worker of test_batch_layout.py. Usage: python broadcast_pair.py DIRECTORY ADDRESS RANK

Pickles each result and its reference, or an error message, to DIRECTORY/RANK.pickle.
"""

# ruff: noqa: E402

import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import numpy as np
import pandas as pd
from jax import NamedSharding, P
from jax.sharding import Mesh

from support import processes

OUTPUT_DIRECTORY, RANK = Path(sys.argv[1]), int(sys.argv[3])
processes.join_process_pair(*sys.argv[2:])

import ratioflax as rf
from support import toy_models
from support.weighted_fields import (
    LATITUDE_WEIGHTS,
    OBJECTIVE,
    compute_reference_loss,
    concatenate_fields,
    make_constants,
    make_fields,
    make_state,
    slice_fields,
    split_fields,
    train_reference,
)

MESH = Mesh(np.array(jax.devices())[[0, 2]], ("data",))  # so that a local batch may have length 1


def fit_model(data, **options):
    state, _ = rf.fit(make_state(), OBJECTIVE, data, mesh=MESH, shuffle=False, **options)
    return jax.device_get(state.params)


def compare_interfaces(*shards):
    """Runs each interface on this process's shard, as one global batch."""
    state, local, combined = make_state(), shards[RANK], concatenate_fields(*shards)
    stepped, _ = rf.make_train_step(OBJECTIVE, mesh=MESH)(state, local)
    trained = [jax.device_get(stepped.params), fit_model(local), fit_model([local])]
    losses = [rf.evaluate(state, OBJECTIVE, local, mesh=MESH, batch_size=n)["loss"] for n in (1, 8)]
    expected_loss = compute_reference_loss(state.params, combined)
    return (trained, losses), ([train_reference([combined])] * 3, [expected_loss] * 2)


def resume_on_replicated_arrays():
    data, options = make_fields(5), {"batch_size": 2, "checkpoint_dir": OUTPUT_DIRECTORY / "arrays"}
    fit_model(data, steps=1, **options)
    return fit_model(data, steps=3, **options), train_reference(split_fields(data, 2))


def resume_on_unequal_iterables():
    """Process 0 runs out first, and so lacks the later batches' constants."""
    entries = [{"constants": make_constants(i), "weights": LATITUDE_WEIGHTS + i} for i in range(3)]
    first = [make_fields(2, 9, **entries[0])]
    second = [make_fields(2, i, **entries[i]) for i in range(3)]
    local, directory = second if RANK else first, OUTPUT_DIRECTORY / "iterables"
    fit_model(local, steps=2, checkpoint_dir=directory)
    expected = train_reference([concatenate_fields(first[0], second[0]), *second[1:]])
    return fit_model(local, steps=3, checkpoint_dir=directory), expected


def train_on_global_arrays():
    data = make_fields(4)
    arrays = {key: np.nan_to_num(data[key]) for key in ("inputs", "targets")}
    global_batch = data | jax.device_put(arrays, NamedSharding(MESH, P("data")))
    constants = jax.device_put(data["constants"], NamedSharding(MESH, P()))
    local_batch = slice_fields(data, slice(3, 4) if RANK else slice(3)) | {"constants": constants}
    step, results = rf.make_train_step(OBJECTIVE, mesh=MESH), []
    for batch in (global_batch, local_batch):
        results += [jax.device_get(step(make_state(), batch)[0].params), fit_model([batch])]
    return results, [train_reference([data])] * 4


def fit_on_permuted_frames():
    data = toy_models.make_data(4)
    frame = pd.DataFrame(data["inputs"])[[0, 2, 1] if RANK else [0, 1, 2]]
    rf.fit(toy_models.make_state(), toy_models.LOSS, [data | {"inputs": frame}], mesh=MESH)


CASES = {
    "shared_weights": lambda: compare_interfaces(make_fields(3), make_fields(1, 1)),
    "local_weights": lambda: compare_interfaces(
        make_fields(3), make_fields(2, 1, weights=LATITUDE_WEIGHTS + 1)
    ),
    "example_weights": lambda: compare_interfaces(
        make_fields(3, weights=np.float32([1, 2, 3])), make_fields(1, 1, weights=np.float32([9]))
    ),
    "one_example_each": lambda: compare_interfaces(
        make_fields(1, weights=np.float32([1])), make_fields(1, 1, weights=np.float32([9]))
    ),
    "replicated_arrays": resume_on_replicated_arrays,
    "unequal_iterables": resume_on_unequal_iterables,
    "global_arrays": train_on_global_arrays,
    "different_array_constants": lambda: fit_model(make_fields(2, constants=make_constants(RANK))),
    "different_batch_constants": lambda: fit_model(
        [make_fields(2, constants=make_constants(RANK))]
    ),
    "different_columns": fit_on_permuted_frames,
}

results = {}
for case_name, run_case in CASES.items():
    try:
        results[case_name] = jax.device_get(run_case())
    except Exception as error:
        results[case_name] = f"{type(error).__name__}: {error}"
(OUTPUT_DIRECTORY / f"{RANK}.pickle").write_bytes(pickle.dumps(results))
