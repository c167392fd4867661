"""Byte orders, narrow weights, and other dtypes that JAX would misread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax.data.batches import normalize_batch
from support.toy_models import LOSS, assert_trees_close, make_data, make_state

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")  # the runs are short


def save_memory_map(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def compute_penalty(context):
    return context.outputs[:, 0] * context.batch["extras"] * context.batch["constants"].sum()


@pytest.mark.slow
@pytest.mark.parametrize("is_memory_mapped", [False, True])
def test_big_endian_arrays_match_native_arrays(is_memory_mapped, tmp_path):
    def convert_array(key, array):
        array = array.astype(array.dtype.newbyteorder(">"))
        return save_memory_map(tmp_path / f"{key}.npy", array) if is_memory_mapped else array

    def run_interfaces(data, directory):
        return (
            rf.fit(state, objective, data, validation=data, checkpoint_dir=directory),
            rf.fit(state, objective, [data]),
            rf.make_train_step(objective)(state, data),
            rf.make_eval_step(objective)(state, data).compute(),
            rf.predict(state, objective, data["inputs"], scale=data["scale"]),
        )

    state, objective = make_state(), rf.Objective(y=LOSS, penalty=compute_penalty)
    counts = np.arange(8)
    data = make_data(8) | {"where": counts.astype(np.int16), "weights": counts + 0.5}
    data |= {"scale": counts + 1, "reference": counts + 1.0, "extras": counts, "constants": counts}
    swapped = {key: convert_array(key, array) for key, array in data.items()}
    actual, expected = run_interfaces(swapped, tmp_path / "a"), run_interfaces(data, tmp_path / "b")
    assert_trees_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("convert_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.uint8, np.int32, bool])
def test_narrow_weights_give_exact_mean_of_function(dtype, convert_array):
    data = make_data(1024)
    largest = {np.int32: 2**31 - 1, np.uint8: 255}.get(dtype, 60_000)
    weights = np.random.default_rng(0).uniform(0, largest, (1024, 3)).astype(dtype)
    objective = rf.Objective(f=lambda context: context.batch["targets"])
    batch = data | {"weights": convert_array(weights)}
    expected = np.average(data["targets"], weights=weights.astype(float).mean(1))
    assert_allclose(rf.make_train_step(objective)(make_state(), batch)[1]["loss"], expected, 1e-5)
    assert_allclose(rf.evaluate(make_state(), objective, batch)["loss"], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make_step", [rf.make_train_step, rf.make_eval_step])
def test_steps_do_not_wrap_memory_mapped_integers(make_step, tmp_path):
    large = save_memory_map(tmp_path / "large.npy", np.full((4, 3), 2**32 + 1))
    step, state, data = make_step(LOSS), make_state(), make_data(4)
    with pytest.raises(rf.DomainError, match="4294967297"):
        step(state, data | {"inputs": large})
    actual, expected = (step(state, data | {"targets": y}) for y in (large[:, 0], [2.0**32] * 4))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]"])
def test_times_are_rejected(dtype):
    with pytest.raises(TypeError, match=r"inputs must be numbers.*timedelta64\(1, 'D'\)"):
        normalize_batch({"inputs": np.arange(4).astype(dtype)})
