"""Compares the train and eval steps on eight simulated devices with a single device."""

import contextlib

import jax
import numpy as np
import optax
import pytest
from flax import jax_utils, nnx
from flax import linen as nn
from jax import NamedSharding, P
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import (
    ADAM,
    CPU_DEVICES,
    LOSS,
    LinenMLP,
    NoisyLinen,
    NoisyNNX,
    assert_trees_close,
    make_cpu_mesh,
    make_data,
    make_state,
)

pytestmark = pytest.mark.slow

AUTO_MESH = make_cpu_mesh()
EXPLICIT_MESH = jax.make_mesh((8,), ("data",), devices=CPU_DEVICES)
ON_BOTH_MESHES = pytest.mark.parametrize(
    "mesh", [AUTO_MESH, EXPLICIT_MESH], ids=["auto", "explicit"]
)


def make_pmap_step(make_step, **options):
    """Returns a step under `pmap` that asserts that all devices return the same result."""
    step = make_step(LOSS, axis_name="batch", **options)
    mapped_step = jax.pmap(step, axis_name="batch", devices=CPU_DEVICES)

    def run_step(state, batch):
        shards = jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), batch)
        results = jax.device_get(mapped_step(jax_utils.replicate(state, CPU_DEVICES), shards))
        for leaf in jax.tree.leaves(results):
            np.testing.assert_array_equal(leaf, np.broadcast_to(leaf[0], leaf.shape))
        return jax.tree.map(lambda x: x[0], results)

    return run_step


def make_shard_map_step(make_step, check_vma=True, **options):
    step = make_step(LOSS, axis_name="data", **options)
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=AUTO_MESH, check_vma=check_vma, **specs))


def make_sharded_batch_step(make_step, mesh):
    """Returns a step that has no `mesh` option, and receives batches sharded over `mesh`."""
    step, sharding = make_step(LOSS), NamedSharding(mesh, P("data"))
    return lambda state, batch: step(state, jax.device_put(batch, sharding))


# Each value builds a step from `rf.make_train_step` or `rf.make_eval_step`.
STRATEGIES = {
    "mesh": lambda make: make(LOSS, mesh=AUTO_MESH),
    "mesh of 3": lambda make: make(LOSS, mesh=make_cpu_mesh(3)),
    "mesh under jit": lambda make: jax.jit(make(LOSS, mesh=AUTO_MESH)),
    "explicit mesh": lambda make: make(LOSS, mesh=EXPLICIT_MESH),
    "two axes": lambda make: make(
        LOSS, mesh=jax.make_mesh((2, 4), ("model", "data"), devices=CPU_DEVICES)
    ),
    "sharded batch": lambda make: make_sharded_batch_step(make, AUTO_MESH),
    "explicitly sharded batch": lambda make: make_sharded_batch_step(make, EXPLICIT_MESH),
    "pmap": make_pmap_step,
    "shard_map": make_shard_map_step,
    "unchecked shard_map": lambda make: make_shard_map_step(make, check_vma=False),
}
TRAINING_STRATEGIES = STRATEGIES | {
    "sharded parameters": lambda make: make(LOSS, mesh=AUTO_MESH, shard_parameters=True),
    "explicit parameters": lambda make: make(LOSS, mesh=EXPLICIT_MESH, shard_parameters=True),
    "microbatches": lambda make: make(LOSS, microbatches=5),
    "mesh microbatches": lambda make: make(LOSS, mesh=EXPLICIT_MESH, microbatches=4),
    "pmap microbatches": lambda make: make_pmap_step(make, microbatches=2),
    "shard_map microbatches": lambda make: make_shard_map_step(make, microbatches=2),
}


def make_unevenly_masked_batch():
    batch, rng = make_data(), np.random.default_rng(1)
    mask = (rng.random(64) < 0.6) & (np.arange(64) // 8 != 2)  # the third shard is fully masked
    batch["inputs"][~mask], batch["targets"][~mask] = np.nan, 0
    return batch | {"where": mask, "weights": rng.random(64).astype("float32")}


@pytest.mark.parametrize("model", ["linen", "nnx"])
@pytest.mark.parametrize("strategy", TRAINING_STRATEGIES)
def test_train_step_matches_single_device(strategy, model):
    def run_three_steps(step):
        state = make_state(model)
        for _ in range(3):
            state, metrics = step(state, make_unevenly_masked_batch())
        return state, metrics

    expected = run_three_steps(rf.make_train_step(LOSS))
    actual = run_three_steps(TRAINING_STRATEGIES[strategy](rf.make_train_step))
    assert expected[0].step == 3
    assert_trees_close(expected, actual, 1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_eval_step_matches_single_device(strategy):
    batch = make_unevenly_masked_batch()
    actual = STRATEGIES[strategy](rf.make_eval_step)(make_state(), batch).compute()
    assert actual == pytest.approx(rf.evaluate(make_state(), LOSS, batch), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": AUTO_MESH},
        {"mesh": make_cpu_mesh(3), "microbatches": 2},
        {"mesh": EXPLICIT_MESH, "shard_parameters": True},
    ],
    ids=["mesh", "microbatches", "sharded parameters"],
)
def test_fit_matches_single_device(options):
    common_options = {"batch_size": 16, "epochs": 2, "validation": make_data(13, seed=1)}
    expected = rf.fit(make_state(), LOSS, make_data(101), **common_options)
    actual = rf.fit(make_state(), LOSS, make_data(101), **common_options, **options)
    assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("strategy", ["mesh", "pmap", "shard_map", "sharded parameters"])
def test_nonfinite_example_skips_update_on_every_device(strategy):
    state, batch = make_state("noisy nnx", ADAM), make_data()
    batch["inputs"][-1] = np.nan
    new_state, metrics = TRAINING_STRATEGIES[strategy](rf.make_train_step)(state, batch)
    assert_trees_close(new_state, state)
    assert metrics["skipped"] == 1


@pytest.mark.parametrize(
    "model", [NoisyLinen(0), NoisyNNX(0, rngs=nnx.Rngs(0))], ids=["linen", "nnx"]
)
@pytest.mark.parametrize("strategy", ["mesh", "pmap", "shard_map"])
def test_batch_statistics_average_unmasked_examples_of_all_devices(strategy, model):
    batch = make_unevenly_masked_batch()
    state, _ = STRATEGIES[strategy](rf.make_train_step)(make_state(model), batch)
    running_mean = jax.tree.leaves(state.variables)[0]
    assert_allclose(running_mean, batch["inputs"][batch["where"]].mean(0) / 2, rtol=1e-5)


class DropoutMaskRecorder(nn.Module):
    """Has parameters for each one-hot example, which change only where its dropout mask is 1."""

    @nn.compact
    def __call__(self, x, train):
        table = self.param("table", nn.initializers.zeros, (8, 64))
        return nn.Dropout(0.5, deterministic=not train)(x @ table).sum(1)


@pytest.mark.parametrize("strategy", ["mesh", "pmap", "shard_map", "microbatches"])
def test_dropout_masks_differ_across_devices_and_microbatches(strategy):
    batch = {"inputs": np.eye(8, dtype="float32"), "targets": np.full(8, 2.0)}
    state = rf.create_state(DropoutMaskRecorder(), optax.sgd(0.1), batch["inputs"])
    state, _ = TRAINING_STRATEGIES[strategy](rf.make_train_step)(state, batch)
    assert len(np.unique(np.asarray(state.params["table"]) != 0, axis=0)) == 8


def test_line_search_under_pmap_matches_single_device():
    state, batch = make_state(optimizer=optax.lbfgs()), make_unevenly_masked_batch()
    expected, _ = rf.make_train_step(LOSS)(state, batch)
    actual, _ = make_pmap_step(rf.make_train_step)(state, batch)
    assert_trees_close(actual.params, expected.params, 1e-4)


@ON_BOTH_MESHES
@pytest.mark.parametrize("is_created_sharded", [False, True])
def test_shard_parameters_stores_one_eighth_per_device(mesh, is_created_sharded):
    options = {"mesh": mesh, "shard_parameters": True}
    state = make_state(LinenMLP(4096), ADAM, **(options if is_created_sharded else {}))
    with jax.set_mesh(mesh) if is_created_sharded else contextlib.nullcontext():
        state, _ = rf.make_train_step(LOSS, **options)(state, make_data())
    leaves = jax.tree.leaves(state)
    device_bytes = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    assert device_bytes / sum(leaf.nbytes for leaf in leaves) == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_training_preserves_user_sharding(axis_type):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (axis_type, axis_type), devices=CPU_DEVICES)
    state, sharding = make_state(), NamedSharding(mesh, P(None, "model"))
    state.params["Dense_1"]["kernel"] = jax.device_put(state.params["Dense_1"]["kernel"], sharding)
    stepped, _ = rf.make_train_step(LOSS, mesh=mesh, shard_parameters=True)(state, make_data())
    fitted, _ = rf.fit(state, LOSS, make_data(), epochs=20)
    assert stepped.params["Dense_1"]["kernel"].sharding.is_equivalent_to(sharding, 2)
    assert fitted.params["Dense_1"]["kernel"].sharding.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize("microbatches", [1, 2])
@ON_BOTH_MESHES
def test_train_step_hlo_has_no_gather_or_host_call(mesh, microbatches):
    # The HLO contains the calling function names, so this one must not contain "_callback".
    step = rf.make_train_step(LOSS, mesh=mesh, microbatches=microbatches)
    batch = jax.device_put(make_unevenly_masked_batch(), NamedSharding(mesh, P("data")))
    hlo = step.lower(make_state("noisy nnx", mesh=mesh), batch).compile().as_text()
    assert "all-reduce" in hlo
    assert not [op for op in ("all-gather", "all-to-all", "callback(", "_callback") if op in hlo]


@pytest.mark.parametrize("shard_parameters", [False, True])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_train_step_lowers_for_64_accelerators(axis_type, shard_parameters):
    mesh = jax.sharding.AbstractMesh((64,), ("data",), (axis_type,))

    def make_abstract_tree(tree, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    step = rf.make_train_step(LOSS, mesh=mesh, shard_parameters=shard_parameters)
    exported = jax.export.export(step, platforms=["tpu", "cuda"])(
        make_abstract_tree(make_state(LinenMLP(128), ADAM), P()),
        make_abstract_tree(make_unevenly_masked_batch(), P("data")),
    )
    assert (exported.nr_devices, exported.platforms) == (64, ("tpu", "cuda"))


def test_losses_and_metrics_accept_explicitly_sharded_arrays():
    y, loss = make_data()["targets"], rf.get_loss("hampel_lare", link="exp")
    sharded = jax.device_put(y, NamedSharding(EXPLICIT_MESH, P("data")))
    assert_allclose(loss.centered(sharded).output_scale, loss.centered(y).output_scale, 1e-5)
    assert_trees_close(rf.Metrics.of(loss, sharded, sharded), rf.Metrics.of(loss, y, y), 1e-5)
