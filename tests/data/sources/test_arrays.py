"""Training on arrays: the shuffle order, memory maps and subsets."""

import tracemalloc

import jax
import numpy as np
import pytest
from flax import linen as nn

import ratioflax as rf
from ratioflax.data.sources.arrays import ArraySubset
from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training import hardware
from support.toy_models import ADAM, LOSS, assert_trees_close, make_data, make_state, slice_batch

SHORT_RUN = pytest.mark.filterwarnings("ignore:The model is no better")


def test_shuffle_order_depends_only_on_seed():
    first, repeated, reseeded = (
        rf.fit(make_state(), LOSS, make_data(), batch_size=16, seed=seed)[1]["loss"]
        for seed in (0, 0, 1)
    )
    assert first == repeated != reseeded


@SHORT_RUN
def test_shuffle_order_continues_from_state_step():
    visited_indices = []

    def collect_indices(context):
        jax.debug.callback(lambda x: visited_indices.extend(x.tolist()), context.batch["extras"])
        return 0.0

    state, objective = make_state(), rf.Objective(indices=collect_indices)
    data = {"inputs": make_data(8)["inputs"], "extras": np.arange(8)}
    for options in [{"steps": 1}] * 5 + [{"epochs": 1}]:
        state, _ = rf.fit(state, objective, data, batch_size=2, **options)
    if hardware.detect_hardware(state, ShardingStrategy()).needs_static_loops:
        pytest.skip("On an accelerator, the callback also records a warm-up step.")
    first, second = (np.random.default_rng([0, epoch]).permutation(8).tolist() for epoch in (0, 1))
    assert visited_indices == first + second[:2] + second[2:] + second[:2]


@pytest.mark.slow
@SHORT_RUN
def test_memory_maps_are_read_one_batch_at_a_time(tmp_path):
    data = {"inputs": np.arange(12_000_000).reshape(-1, 300) % 5, "targets": np.arange(40_000) + 1}
    for key, array in data.items():
        np.save(tmp_path / key, array)
    memory_maps = {key: np.load(tmp_path / f"{key}.npy", mmap_mode="r") for key in data}
    state, loss = rf.create_state(nn.Dense(1), ADAM, memory_maps["inputs"]), LOSS.centered([2e4])

    def fit_and_evaluate(data):
        return rf.fit(state, loss, data, steps=30), rf.evaluate(state, loss, data, batch_size=512)

    expected = fit_and_evaluate(data)
    tracemalloc.start()
    actual = fit_and_evaluate(memory_maps)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_trees_close(actual, expected, 1e-6)
    assert peak_bytes < memory_maps["inputs"].nbytes / 2


@pytest.mark.slow
@SHORT_RUN
@pytest.mark.parametrize("view_type", ["subset", "strided"])
def test_array_view_trains_like_copy(view_type):
    def fit_and_validate(data):
        return rf.fit(make_state(), LOSS, data, batch_size=16, validation=data)

    data, indices = make_data(200), np.arange(200)[::-2]
    view = ArraySubset(data, indices) if view_type == "subset" else slice_batch(data, np.s_[::-2])
    assert_trees_close(fit_and_validate(view), fit_and_validate(slice_batch(data, indices)))
