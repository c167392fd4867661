import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ratioflax.tabular.columns import TableFormat
from ratioflax.tabular.features.encoder import fit_features
from ratioflax.tabular.io.read_table import read_table
from ratioflax.tabular.model.averaged_mlps import AveragedMLPs
from ratioflax.tabular.model.defaults import get_training_defaults
from ratioflax.tabular.model.ensemble import Gains
from ratioflax.tabular.model.network import TabularModel, compute_output_std

ROW_COUNT = 500
TRENDS = ((0, -1, 1, 1, -1),)


def make_inputs(row_count, numeric_width, category_counts):
    rng = np.random.default_rng(0)
    codes_shape = row_count, len(category_counts)
    return {
        "numbers": rng.uniform(-2, 2, (row_count, numeric_width)).astype(np.float32),
        "categories": rng.integers(0, category_counts or 1, codes_shape, np.int32),
        "folds": np.arange(row_count, dtype=np.int32),
    }


def make_random_variables(model, inputs):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    return jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(np.float32), shapes)


def make_table(area, kind):
    """`rooms` is proportional to `area`, so the two leave the training range together."""
    columns = {"area": area, "rooms": area / 20, "kind": np.array(["a", "b"])[kind]}
    return read_table(columns, TableFormat())


@pytest.fixture(scope="module")
def trained_model():
    """Returns the predict function and the mixing logits of a model of three log targets.

    They are a power law, a sharp effect, and a line under noise.
    """
    rng = np.random.default_rng(0)
    area = np.exp(rng.uniform(np.log(30), np.log(300), ROW_COUNT))
    kind = rng.integers(2, size=ROW_COUNT)
    logs = [1.2 * np.log(area / 100) + 0.4 * kind, np.sign(np.sin(area / 15)) / 4, 0.3 * kind]
    noise = rng.normal(0, [0.01, 0.01, 0.5], (ROW_COUNT, 3)).astype(np.float32)
    targets = np.float32(logs).T + noise

    features = fit_features(make_table(area, kind), np.arange(ROW_COUNT))
    inputs = features.encode_table(make_table(area, kind)).inputs
    model = TabularModel(features.category_counts, 3, members=3, width=24, trends=features.trends)
    defaults = get_training_defaults(ROW_COUNT)
    schedule = optax.warmup_cosine_decay_schedule(0, defaults.learning_rate, 50, defaults.steps)
    optimizer = optax.adamw(schedule, b2=defaults.b2, weight_decay=defaults.weight_decay)

    @jax.jit
    def train_variables(inputs, targets, batch_indices):
        def compute_loss(variables, indices):
            outputs = model.apply(variables, {k: v[indices] for k, v in inputs.items()}, train=True)
            return optax.huber_loss(outputs - targets[indices, None], delta=0.1).mean()

        def take_step(carry, indices):
            variables, state = carry
            gradient = jax.grad(compute_loss)(variables, indices)
            updates, state = optimizer.update(gradient, state, variables)
            return (optax.apply_updates(variables, updates), state), None

        variables = model.init(jax.random.key(0), inputs)
        return jax.lax.scan(take_step, (variables, optimizer.init(variables)), batch_indices)[0][0]

    batch_indices = rng.integers(0, ROW_COUNT, (defaults.steps, defaults.batch_size))
    variables = train_variables(inputs, targets, batch_indices)
    apply_model = jax.jit(model.apply)

    def predict_logs(area, kind):
        table = make_table(np.asarray(area, float), np.full(len(area), kind))
        return np.asarray(apply_model(variables, features.encode_table(table).inputs))

    return predict_logs, variables["params"]["stack"]["mixing"][0, :, :, 0]


@pytest.mark.slow
def test_model_fits_sharp_effects_and_smooths_noise(trained_model):
    predict_logs, mixing = trained_model
    area = np.linspace(35, 290, 200)
    power, sharp, noisy = predict_logs(area, 1).T
    assert np.abs(power - 1.2 * np.log(area / 100) - 0.4).mean() < 0.015
    assert np.abs(sharp - np.sign(np.sin(area / 15)) / 4).mean() < 0.07  # a constant scores 0.25
    assert np.abs(noisy - 0.3).mean() < 0.08
    assert mixing[2, 1] > mixing[0, 1]
    assert mixing[2, 2] < mixing[0, 2]


@pytest.mark.parametrize("kind", [0, 1])
def test_model_extrapolates_power_law_for_three_range_widths(trained_model, kind):
    predict_logs, _ = trained_model
    area = np.array([100, 550, 5, 1e6, 1e9])
    power = predict_logs(area, kind)[:, 0] - 0.4 * kind
    np.testing.assert_allclose(power[:3], 1.2 * np.log(area[:3] / 100), atol=0.1)
    assert power[3] == power[4] == pytest.approx(1.2 * np.log(3000), rel=0.05)


def test_prediction_is_independent_of_extrapolated_rows_in_batch(trained_model):
    predict_logs, _ = trained_model
    actual = predict_logs([100, 550, 5, 1e6, 1e9], 0)[0]
    np.testing.assert_allclose(actual, predict_logs([100] * 5, 0)[0], atol=1e-6)


def test_member_gets_no_gradient_from_held_out_fold():
    model = TabularModel((3,), members=2, width=4, depth=1)
    inputs = make_inputs(4, 2, (3,)) | {"folds": np.array([1, 3, 5, 7])}
    compute_gradient = jax.jit(jax.grad(lambda v: model.apply(v, inputs, train=True).sum()))
    gradient = compute_gradient(make_random_variables(model, inputs))["params"]["stack"]
    for leaf in jax.tree.leaves(gradient["members"]):
        assert np.any(leaf[0])
        assert not np.any(leaf[1])
    assert np.all(gradient["mixing"])


@pytest.mark.parametrize(("numeric_width", "category_counts"), [(0, (3, 4)), (2, ())])
def test_model_outputs_start_at_zero(numeric_width, category_counts):
    model = TabularModel(category_counts, output_count=3, members=2, width=4, depth=1)
    inputs = make_inputs(5, numeric_width, category_counts)

    @jax.jit
    def compute_outputs():
        variables = model.init(jax.random.key(0), inputs)
        return model.apply(variables, inputs), model.apply(variables, inputs, train=True)

    with jax.numpy_rank_promotion("raise"):
        mean_outputs, member_outputs = compute_outputs()
    np.testing.assert_array_equal(mean_outputs, np.zeros((5, 3), np.float32), strict=True)
    assert member_outputs.shape == (5, 6, 3)


@pytest.mark.parametrize(
    "model",
    [
        AveragedMLPs((3,)),
        TabularModel((3,), trends=TRENDS, gains=Gains(categorical=(1, 1, 1), frequency_std=0.6)),
        TabularModel((3,), trends=TRENDS),
    ],
    ids=["averaged_mlps", "other_gains", "default"],
)
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_every_matrix_product_uses_highest_precision(model, platform):
    inputs = make_inputs(4, 2, (3,))
    traced = jax.jit(model.apply).trace(make_random_variables(model, inputs), inputs)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


def test_output_std_ignores_outliers():
    targets = np.random.default_rng(0).lognormal(0, 0.5, 2000)
    targets[:50], targets[50:100], targets[100:110] = 1e9, 1e-9, 0
    assert compute_output_std(targets) == pytest.approx(0.5, abs=0.07)
    assert compute_output_std(jnp.ones(3)) == compute_output_std([0, -1]) == 1


def test_training_defaults_follow_row_count_up_to_limit():
    small, medium, large = map(get_training_defaults, (5, 30_000, 10**6))
    assert small.batch_size == 5
    assert small.steps < medium.steps < large.steps == get_training_defaults(10**8).steps
    assert small.weight_decay > medium.weight_decay > large.weight_decay
