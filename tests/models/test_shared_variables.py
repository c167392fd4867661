"""Patterns match a shared NNX variable under any of its paths."""

import pytest
from flax import nnx

import ratioflax as rf
from support.toy_models import LOSS, NoisyNNX, assert_trees_close, make_data, make_state

pytestmark = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")  # the runs are short


class Tower(nnx.Module):
    def __init__(self, trunk, rngs):
        self.trunk, self.head = trunk, nnx.Linear(1, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.trunk(x))


class Towers(nnx.Module):
    def __init__(self, names=("adapter", "pretrained"), seed=0):
        rngs = nnx.Rngs(seed)
        self.names, trunk = names, NoisyNNX(rngs=rngs)
        for name in names:
            setattr(self, name, Tower(trunk, rngs))

    def __call__(self, x):
        return sum(getattr(self, name)(x) for name in self.names)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["pretrained/*", "pretrained/trunk/*", "adapter/trunk/*"])
def test_frozen_matches_any_path_of_shared_module(pattern):
    initial = make_state(Towers(), frozen=pattern)
    state, _ = rf.make_train_step(LOSS)(initial, make_data())
    assert_trees_close(state.params["adapter"]["trunk"], initial.params["adapter"]["trunk"])
    assert_trees_close(state.variables, initial.variables)
    assert state.params["adapter"]["head"]["bias"] != 0


def test_frozen_matches_tied_parameter_despite_reference_cycle():
    model = Towers()
    model.pretrained.head.kernel = model.adapter.head.kernel
    model.adapter.parent = model
    assert make_state(model, frozen="pretrained/head/kernel").frozen == {"adapter/head/kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("names", [("pretrained",), ("adapter", "pretrained")])
def test_load_params_matches_any_path_of_shared_module(names, tmp_path):
    source = make_state(Towers(names, seed=1))
    source, _ = rf.fit(source, LOSS, make_data(), checkpoint_dir=tmp_path)
    initial = make_state(Towers())
    loaded = rf.load_params(tmp_path, initial, only="pretrained/*")
    assert_trees_close(loaded.params["adapter"]["trunk"], source.params[names[0]]["trunk"])
    assert_trees_close(loaded.variables, source.variables)
    assert_trees_close(loaded.params["adapter"]["head"], initial.params["adapter"]["head"])
