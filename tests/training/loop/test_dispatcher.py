"""How `fit` chunks, transfers and dispatches steps under each hardware profile."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import ratioflax as rf
from ratioflax.data.sources import gather
from ratioflax.data.sources.chunking import ChunkConfig, RunLength
from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training import hardware
from ratioflax.training.loop import compiled_steps
from support.compilation import record_compilations
from support.toy_models import (
    ADAM,
    CPU_DEVICES,
    LOSS,
    assert_trees_close,
    make_cpu_mesh,
    make_data,
    make_state,
    split_into_batches,
    train_reference_loop,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")  # the runs are short


def make_accelerator_profile(free_bytes):
    memory_stats = {"bytes_limit": 1 << 30, "bytes_in_use": (1 << 30) - free_bytes}
    device = mock.Mock(spec=["memory_stats"], memory_stats=lambda: memory_stats)
    return hardware.make_accelerator_profile(1 << 30, device)


PROFILES = {
    "resident": make_accelerator_profile(free_bytes=1 << 30),  # the dataset fits on the device
    "streamed": make_accelerator_profile(free_bytes=2000),
    "in-place": dataclasses.replace(hardware.CPU_PROFILE, max_small_state_bytes=0),
    "cpu": hardware.CPU_PROFILE,
}


@pytest.fixture
def profile_name(request, monkeypatch):
    """Makes `fit` detect the profile that the test's parameter names."""
    monkeypatch.setattr(hardware, "detect_hardware", lambda *_: PROFILES[request.param])
    return request.param


def use_profiles(*names):
    return pytest.mark.parametrize("profile_name", names, indirect=True)


def patch_with_spy(monkeypatch, module, name):
    """Returns the list that receives the keyword arguments of each call of `module.name`."""
    function, calls = getattr(module, name), []

    def call_function(*arguments, **options):
        calls.append(options)
        return function(*arguments, **options)

    call_function.lower = getattr(function, "lower", None)
    monkeypatch.setattr(module, name, call_function)
    return calls


@pytest.mark.slow
@use_profiles("resident", "streamed", "in-place")
def test_dispatcher_matches_reference_and_skips_only_nonfinite_steps(profile_name, monkeypatch):
    gather_calls = patch_with_spy(monkeypatch, gather, "gather_on_device")
    state, data = make_state("noisy nnx", ADAM), make_data(150)
    data["inputs"][77, 1] = np.nan
    with pytest.warns(rf.TrainingWarning, match="3 of 30 steps.*inputs contain NaN"):
        actual, history = rf.fit(state, LOSS, data, batch_size=16, epochs=3)
    assert_trees_close(actual, train_reference_loop(state, data, epochs=3), 1e-4)
    assert history["skipped"].tolist() == [1, 1, 1]
    assert bool(gather_calls) == (profile_name == "resident")


@pytest.mark.slow
@use_profiles("resident", "streamed", "in-place")
def test_dispatcher_names_batch_and_index_of_domain_error(profile_name):
    data = make_data(160)
    data["targets"][100] = 0
    with pytest.raises(rf.DomainError, match=r"batch 7 of epoch 1.*index \(4, 0\)"):
        rf.fit(make_state(), LOSS, split_into_batches(data))


@use_profiles("in-place")
def test_in_place_step_detects_nonfinite_update(profile_name):
    with pytest.raises(rf.TrainingError, match=r"4 of 4 steps.*the update isn't finite"):
        rf.fit(make_state(optimizer=optax.sgd(np.inf)), LOSS, make_data(), batch_size=16)


@pytest.mark.slow
@use_profiles("resident")
@pytest.mark.parametrize(
    "mesh",
    [make_cpu_mesh(), jax.make_mesh((8,), ("data",), devices=CPU_DEVICES)],
    ids=["auto", "explicit"],
)
def test_resident_data_resumes_on_mesh(profile_name, mesh, tmp_path):
    options = {"batch_size": 16, "mesh": mesh, "checkpoint_dir": tmp_path}
    rf.fit(make_state(), LOSS, make_data(70), steps=3, **options)
    actual, _ = rf.fit(make_state(), LOSS, make_data(70), epochs=2, **options)
    assert_trees_close(actual, train_reference_loop(make_state(), make_data(70), epochs=2), 1e-5)


@use_profiles("resident")
def test_accelerator_loops_have_static_length_and_do_not_recompile(profile_name, monkeypatch):
    calls = patch_with_spy(monkeypatch, compiled_steps, "run_steps")
    state = make_state()
    rf.fit(state, LOSS, make_data(160), batch_size=16)
    assert {options["length"] for options in calls} == {1, 10}
    with record_compilations() as compilations:
        rf.fit(state, rf.get_loss(LOSS, alpha=2), make_data(160), batch_size=16, epochs=7)
    assert not compilations


@pytest.mark.slow
@use_profiles("in-place", "streamed")
def test_fit_deletes_donated_state_with_same_result(profile_name):
    state = make_state(optimizer=optax.contrib.schedule_free_adamw(0.01))
    expected, _ = rf.fit(state, LOSS, make_data(), batch_size=16)
    actual, _ = rf.fit(state, LOSS, make_data(), batch_size=16, donate=True)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))
    assert_trees_close(actual, expected)


@use_profiles("cpu")
def test_cpu_dispatches_convolutions_one_step_at_a_time(profile_name, monkeypatch):
    model = nn.Sequential([lambda x: x[..., None], nn.Conv(1, (2,)), lambda x: x.sum((1, 2))])
    state = make_state(model)
    single_step_calls = patch_with_spy(monkeypatch, compiled_steps, "run_guarded_step")
    actual, _ = rf.fit(state, LOSS, make_data(), batch_size=16, epochs=2)
    assert len(single_step_calls) == 8
    assert_trees_close(actual, train_reference_loop(state, make_data(), epochs=2), 1e-5)


@pytest.mark.parametrize("steps_per_epoch", [7, 1953, 1999])
def test_fixed_chunk_capacity_limits_dispatch_count(steps_per_epoch):
    config = ChunkConfig(
        ShardingStrategy(), RunLength(1, None), 1, 128, 1 << 20, needs_full_chunks=True
    )
    capacity = config.choose_capacity(100, steps_per_epoch)
    assert capacity <= 128
    full_chunk_count, single_step_count = divmod(steps_per_epoch, capacity)
    assert full_chunk_count + single_step_count <= steps_per_epoch // 128 + 7


@use_profiles("streamed")
def test_partial_chunk_transfers_no_padding(profile_name, monkeypatch):
    chunk_lengths, upload = [], ChunkConfig.transfer_batches

    def upload_chunk(self, stacked_batches):
        chunk_lengths.append(len(stacked_batches["inputs"]))
        return upload(self, stacked_batches)

    monkeypatch.setattr(ChunkConfig, "transfer_batches", upload_chunk)
    actual, history = rf.fit(make_state(), LOSS, split_into_batches(make_data()), epochs=2)
    assert (chunk_lengths, history["step"].tolist()) == ([1] * 8, [4, 8])
    expected, _ = rf.fit(make_state(), LOSS, make_data(), batch_size=16, epochs=2, shuffle=False)
    assert_trees_close(actual, expected, 1e-5)
