"""`constants`, and masks and weights whose axis 0 has length 1, against a hand-written step."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, Mesh
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax.data import batches, masks
from ratioflax.data.sources.chunking import ChunkConfig, DataPosition, RunLength
from ratioflax.data.sources.factory import make_source
from ratioflax.objective.selectors import Selector
from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training import hardware
from support.toy_models import CPU_DEVICES, SGD, assert_trees_close, make_cpu_mesh
from support.weighted_fields import (
    LATITUDE_WEIGHTS,
    OBJECTIVE,
    OCEAN_MASK,
    compute_reference_loss,
    concatenate_fields,
    make_constants,
    make_fields,
    make_state,
    split_fields,
    train_reference,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")  # the runs are short

MESH = make_cpu_mesh(4)
EXPLICIT_MESH = Mesh(CPU_DEVICES[:4], ("data",), axis_types=(AxisType.Explicit,))
parametrize_layouts = pytest.mark.parametrize(
    "options",
    [{}, {"microbatches": 3}, {"mesh": MESH}, {"mesh": EXPLICIT_MESH, "microbatches": 2}],
    ids=["one device", "microbatches", "mesh", "explicit mesh"],
)


def fit_in_order(data, **options):
    return rf.fit(make_state(), OBJECTIVE, data, **{"batch_size": 4, "shuffle": False} | options)


def make_varying_batches():
    """Returns batches with their own weights and constants. The third has one example."""
    return [
        make_fields(count, i, weights=LATITUDE_WEIGHTS + i, constants=make_constants(i))
        for i, count in enumerate([4, 4, 1, 4])
    ]


@pytest.mark.slow
@parametrize_layouts
@pytest.mark.parametrize("example_count", [1, 6])
def test_train_step_matches_reference(example_count, options):
    batch = make_fields(example_count)
    state, metrics = rf.make_train_step(OBJECTIVE, **options)(make_state(), batch)
    assert_trees_close(state.params, train_reference([batch]), 1e-5)
    assert_allclose(metrics["loss"], compute_reference_loss(make_state().params, batch), 1e-5)


@pytest.mark.slow
@parametrize_layouts
def test_fit_and_validation_match_reference_with_last_batch_of_one(options):
    data, validation = make_fields(9), make_fields(6, 1, constants=make_constants(1))
    state, history = fit_in_order(data, epochs=2, validation=validation, **options)
    expected = train_reference(split_fields(data, 4) * 2)
    assert_trees_close(state.params, expected, 1e-5)
    assert_allclose(history["val_loss"][-1], compute_reference_loss(expected, validation), 1e-5)


@pytest.mark.slow
@parametrize_layouts
def test_iterable_may_vary_broadcast_entries(options):
    data = make_varying_batches()
    assert_trees_close(fit_in_order(data, **options)[0].params, train_reference(data), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, MESH], ids=["one device", "mesh"])
@pytest.mark.parametrize("is_iterable", [False, True])
def test_batches_of_one_example_keep_their_own_weights(is_iterable, mesh):
    weights = np.random.default_rng(0).uniform(size=(3, 5)).astype(np.float32)
    data = make_fields(3, weights=weights)
    single_batches = split_fields(data, 1)
    source = single_batches if is_iterable else data
    state, _ = fit_in_order(source, batch_size=1, mesh=mesh)
    assert_trees_close(state.params, train_reference(single_batches), 1e-5)
    actual = rf.evaluate(state, OBJECTIVE, source, batch_size=1)["loss"]
    assert_allclose(actual, compute_reference_loss(jax.device_get(state.params), data), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, EXPLICIT_MESH], ids=["one device", "explicit mesh"])
@pytest.mark.parametrize("profile_name", ["preloaded", "guarded"])
def test_nonfinite_step_is_diagnosed_and_skipped(profile_name, mesh, monkeypatch):
    device = mock.Mock(memory_stats=lambda: {"bytes_limit": 1 << 30})
    profiles = {
        "preloaded": hardware.make_accelerator_profile(1 << 30, device),
        "guarded": dataclasses.replace(hardware.CPU_PROFILE, max_small_state_bytes=0),
    }
    monkeypatch.setattr(hardware, "detect_hardware", lambda *_: profiles[profile_name])
    data = make_fields(13)
    data["inputs"][9, 1, 1] = np.nan
    with pytest.warns(rf.TrainingWarning, match="1 of 4 steps.*inputs contain NaN"):
        state, _ = fit_in_order(data, mesh=mesh, microbatches=2)
    finite_batches = [batch for i, batch in enumerate(split_fields(data, 4)) if i != 2]
    assert_trees_close(state.params, train_reference(finite_batches), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, EXPLICIT_MESH], ids=["one device", "explicit mesh"])
def test_metrics_match_expanded_arrays(mesh):
    state, data = make_state(), make_fields(9)
    options = {"mesh": mesh, "metrics": {"peak": lambda c: c.predictions.max((1, 2, 3))}}
    expected = rf.evaluate(state, OBJECTIVE, concatenate_fields(data), **options)
    for actual in (
        rf.evaluate(state, OBJECTIVE, data, batch_size=4, **options),
        rf.evaluate(state, OBJECTIVE, split_fields(data, 4), **options),
        rf.make_eval_step(OBJECTIVE, **options)(state, data).compute(),
    ):
        assert actual == pytest.approx(expected, 1e-5, nan_ok=True)


@pytest.mark.slow
def test_mapping_may_mix_broadcast_and_per_example_entries():
    data, weights = make_fields(6), np.arange(1.0, 7)
    data |= {"targets": dict.fromkeys("ab", data["targets"]), "where": np.arange(6) != 2}
    data["targets"] = jax.tree.map(np.nan_to_num, data["targets"])
    objective = rf.Objective(a="squared_error", b="relative_l2", c=lambda c: c.outputs.mean((1, 2)))
    expanded = np.repeat(LATITUDE_WEIGHTS, 6, 0)
    actual, expected = (
        rf.fit(make_state(), objective, data | {"weights": {"a": weights, "b": x}}, **options)
        for x, options in [(LATITUDE_WEIGHTS, {"mesh": MESH, "microbatches": 2}), (expanded, {})]
    )
    assert_trees_close(actual, expected, 1e-5)


@pytest.mark.slow
def test_memory_mapped_entries_match_reference(tmp_path):
    def map_array(path, array):
        file = tmp_path / f"{jax.tree_util.keystr(path, simple=True)}.npy"
        np.save(file, array)
        return np.load(file, mmap_mode="r")

    data = make_fields(9)
    state, _ = fit_in_order(jax.tree.map_with_path(map_array, data))
    assert_trees_close(state.params, train_reference(split_fields(data, 4)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_iterable", [False, True])
def test_resume_continues_and_detects_changed_entries(is_iterable, tmp_path):
    def resume_run(steps, **entries):
        data = make_fields(12, **entries)
        source = split_fields(data, 4) if is_iterable else data
        return fit_in_order(source, steps=steps, checkpoint_dir=tmp_path)[0].params

    resume_run(2)
    for entries in (
        {"constants": make_constants() | {"value": 0.501}},
        {"constants": make_constants(1) | {"value": 0.5}},
        {"weights": LATITUDE_WEIGHTS[:, ::-1]},
    ):
        with pytest.raises(rf.ConfigError, match="data" if is_iterable else next(iter(entries))):
            resume_run(3, **entries)
    assert_trees_close(resume_run(3), train_reference(split_fields(make_fields(12), 4)), 1e-5)


@pytest.mark.slow
def test_sanity_check_ignores_elements_outside_broadcast_mask():
    data = make_fields(16)
    data["targets"] = np.where(OCEAN_MASK[..., None], np.full_like(data["targets"], 1000), 1e-9)
    with pytest.warns(rf.TrainingWarning, match=r"the targets about 1e\+03"):
        fit_in_order(data, microbatches=2)


@pytest.mark.parametrize("mesh", [None, MESH], ids=["one device", "mesh"])
def test_array_source_transfers_broadcast_entries_once(mesh):
    strategy = ShardingStrategy(mesh)
    source = make_source(make_fields(17), strategy, lambda _: None, batch_size=4, seed=0)
    config = ChunkConfig(strategy, RunLength(2, None), 4, max_steps=2, max_bytes=1 << 20)
    chunks = [chunk.batches for chunk in source.iterate_chunks(DataPosition(), config)]
    evaluated = list(source.iterate_batches(lambda *_: 4))
    for (first, *others), leading in [(chunks, (1,)), (evaluated, ())]:
        assert first["weights"].shape == leading + LATITUDE_WEIGHTS.shape
        assert first["constants"]["points"].shape == (*leading, 7, 2)
        assert first["weights"].is_fully_replicated
        assert len(others) > 3
        assert all(batch["weights"] is first["weights"] for batch in others)
        assert all(x["constants"]["points"] is first["constants"]["points"] for x in others)


def test_batch_functions_leave_broadcast_entries_unchanged():
    constants = {"numbers": [1, 2.5], "same_length": np.arange(6.0)}
    batch = batches.normalize_batch(make_fields(6, constants=constants))
    assert batches.count_examples(batch) == 6
    assert jax.tree.structure(batch["constants"]) == jax.tree.structure(constants)
    for result in (
        batches.take_examples(batch, np.array([3])),
        batches.pad_batch(batch, 8),
        masks.replace_masked_examples(batch | {"where": np.arange(6) > 0}),
    ):
        assert result["weights"] is LATITUDE_WEIGHTS
        assert_trees_close(result["constants"], constants)
    microbatches = batches.split_microbatches(batch, 2)
    assert_trees_close(jax.tree.map(lambda x: x[1], microbatches)["constants"], constants)
    _, arguments = Selector("", "").get_loss_arguments(batch["targets"], batch)
    assert len(arguments["where"]) == len(arguments["weights"]) == 1
    assert masks.get_example_mask(batch).tolist() == [True] * 6
    mean_weight = np.broadcast_to(LATITUDE_WEIGHTS[..., 0], OCEAN_MASK.shape)[OCEAN_MASK].mean()
    assert_allclose(masks.compute_example_weights(batch), [mean_weight] * 6, 1e-6)


@pytest.mark.slow
def test_microbatches_share_one_copy_of_constants():
    batch = make_fields(16, constants={"table": np.ones(1 << 18, np.float32)})
    objective = rf.Objective(f=lambda c: (c.params["bias"] * c.batch["constants"]["table"]).std())
    step = rf.make_train_step(objective, microbatches=16)
    memory = step.lower(make_state(), batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * batch["constants"]["table"].nbytes


@pytest.mark.slow
def test_large_constants_do_not_shrink_evaluation_batches():
    batch_sizes = []

    def compute_penalty(context):
        batch_sizes.append(len(context.rows))
        return context.model(context.batch["constants"]).mean()

    data = {"inputs": np.ones((64, 1)), "constants": np.ones((1 << 16, 1))}
    state = rf.create_state(nn.Dense(64), SGD, data["inputs"])
    rf.evaluate(state, rf.Objective(penalty=compute_penalty), data)
    assert set(batch_sizes) == {1, 64}  # 1 is only traced


@pytest.mark.parametrize("key", ["inputs", "targets", "scale", "extras"])
def test_other_entries_are_not_broadcast(key):
    with pytest.raises(rf.ShapeError, match=r"Only `where` and `weights`.*`constants`"):
        rf.fit(make_state(), OBJECTIVE, make_fields(4) | {key: np.ones((1, 5, 3, 1))})
