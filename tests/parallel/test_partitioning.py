"""Sharding of a state by Flax's partitioning annotations and logical axis rules."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import NamedSharding, P

import ratioflax as rf
from ratioflax.parallel.mesh import make_mesh
from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training.state_transfer import shard_state
from support.toy_models import ADAM, LOSS, SGD, assert_trees_close, make_data
from support.transformer import RULES, Transformer, make_partitioned_initializer, make_sequences

INPUTS = np.zeros((1, 3), "float32")
AUTO_MESH = make_mesh({"data": -1, "model": 2})
EXPLICIT_MESH = jax.make_mesh(AUTO_MESH.axis_sizes, AUTO_MESH.axis_names)


def make_linen_layer(axis_name, width=8):
    annotate = nn.with_partitioning if axis_name == "model" else nn.with_logical_partitioning
    return nn.Dense(width, kernel_init=annotate(nn.initializers.lecun_normal(), (None, axis_name)))


def make_nnx_factory(axis_name):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, axis_name))
    return lambda: nnx.Linear(3, 8, kernel_init=init, rngs=nnx.Rngs(0))


def make_nnx_layer(axis_name):
    with nnx.use_eager_sharding(False):
        return make_nnx_factory(axis_name)()


def get_kernels(state):
    adam = state.opt_state[0]
    return [tree["kernel"] for tree in (state.params, adam.mu, adam.nu, state.average)]


def are_sharded(arrays, spec, mesh=AUTO_MESH):
    return all(x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim) for x in arrays)


@pytest.mark.parametrize("make_model", [make_linen_layer, make_nnx_factory, make_nnx_layer])
@pytest.mark.parametrize(("axis_name", "mesh"), [("model", AUTO_MESH), ("embed", EXPLICIT_MESH)])
def test_annotations_shard_parameters_moments_and_average(make_model, axis_name, mesh):
    options = {"ema": 0.9, "rules": {"embed": "model"}}
    state = rf.create_state(make_model(axis_name), ADAM, INPUTS, mesh=mesh, **options)
    assert are_sharded(get_kernels(state), P(None, "model"), mesh)
    assert are_sharded([state.params["bias"]], P(), mesh)
    unsharded = rf.create_state(make_model(axis_name), ADAM, INPUTS, **options)
    assert_trees_close(state, unsharded, 1e-6)
    assert are_sharded(
        get_kernels(shard_state(unsharded, ShardingStrategy(mesh))), P(None, "model"), mesh
    )


def test_model_factory_is_traced_without_allocating_unsharded_arrays():
    def build_model():
        model = make_nnx_factory("model")()
        assert isinstance(model.kernel[...], jax.core.Tracer)
        return model

    state = rf.create_state(build_model, ADAM, mesh=AUTO_MESH, shard_parameters=True)
    assert are_sharded([state.params["kernel"]], P(None, "model"))
    assert are_sharded([state.params["bias"], state.opt_state[0].mu["bias"]], P("data"))
    assert state.model(INPUTS).shape == (1, 8)


def test_enclosing_axis_rules_combine_with_fsdp_axis():
    mesh = make_mesh({"data": 2, "fsdp": -1})
    with nn.logical_axis_rules([("embed", "data")]):
        state = rf.create_state(
            make_linen_layer("embed"), ADAM, INPUTS, mesh=mesh, shard_parameters=True
        )
    assert are_sharded([state.params["kernel"]], P(None, "data"), mesh)
    assert are_sharded([state.params["bias"]], P("fsdp"), mesh)
    assert are_sharded([ShardingStrategy(mesh).shard_batch(np.zeros(8))], P(("data", "fsdp")), mesh)


def test_axis_rules_reject_unknown_mesh_axis():
    with pytest.raises(rf.ConfigError, match=r"'modle'. Did you mean 'model'"):
        rf.create_state(
            make_linen_layer("embed"), SGD, INPUTS, mesh=AUTO_MESH, rules={"embed": "modle"}
        )


def test_annotation_rejects_indivisible_axis():
    with pytest.raises(rf.ConfigError, match=r"kernel has the shape \(3, 5\), and 5 is not divis"):
        rf.create_state(make_linen_layer("model", 5), SGD, INPUTS, mesh=AUTO_MESH)


def test_model_factory_must_return_nnx_module():
    with pytest.raises(rf.ConfigError, match="function that returns an NNX module"):
        rf.create_state(lambda: nn.Dense(1), SGD, INPUTS)


def test_axis_rules_apply_to_logical_constraints():
    class Constrained(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.Dense(8, kernel_init=make_partitioned_initializer(None, None))(x)
            return nn.with_logical_constraint(hidden, ("batch", "mlp")).sum(1)

    state = rf.create_state(Constrained(), SGD, INPUTS, mesh=AUTO_MESH, rules=RULES)
    text = rf.make_train_step(LOSS, mesh=AUTO_MESH).lower(state, make_data()).as_text()
    assert '[{"data"}, {"model"}]' in text


def test_annotations_apply_in_restore_and_load_params(tmp_path):
    def create_state(**options):
        return rf.create_state(make_linen_layer("model"), ADAM, INPUTS, ema=0.9, **options)

    trained, _ = rf.fit(create_state(), LOSS, make_data(8), checkpoint_dir=tmp_path)
    restored, _ = rf.restore(tmp_path, create_state(), mesh=AUTO_MESH)
    loaded = rf.load_params(tmp_path, create_state(mesh=AUTO_MESH, seed=1))
    assert are_sharded([*get_kernels(restored), *get_kernels(loaded)], P(None, "model"))
    assert_trees_close((restored, loaded.params), (trained, trained.average))


@pytest.mark.slow
def test_transformer_state_per_device_shrinks_from_16_to_256_tpus():
    model, batch = Transformer(width=256, head_count=16), make_sequences(256)
    rules = RULES | {"embed": "data"}
    state = jax.eval_shape(
        lambda: rf.create_state(model, optax.adamw(1e-3), batch["inputs"], rules=rules)
    )

    def attach_sharding(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def export_and_count_local_elements(mesh_shape):
        mesh = jax.sharding.AbstractMesh(mesh_shape, ("data", "model"))
        shardings = ShardingStrategy(mesh).get_shardings(state, state.partitioning)
        sharded_state = jax.tree.map(attach_sharding, state, shardings)
        batch_sharding = NamedSharding(mesh, P("data"))
        sharded_batch = {key: attach_sharding(x, batch_sharding) for key, x in batch.items()}
        exported = jax.export.export(rf.make_train_step(LOSS, mesh=mesh), platforms=["tpu"])
        assert exported(sharded_state, sharded_batch).nr_devices == mesh.size
        return sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(sharded_state))

    assert export_and_count_local_elements((16, 16)) < export_and_count_local_elements((4, 4)) / 10
