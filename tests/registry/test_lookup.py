"""Registration, lookup and validation of losses."""

import subprocess
import sys
from collections import UserDict, UserList
from types import MappingProxyType, SimpleNamespace
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import ratioflax as rf
from support.reference_losses import get_formulas, get_sample_formulas


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hubr_log", {}, "Did you mean 'huber_log'"),
        ("zzz", {}, "Choose from: .*lpre"),
        ("huber_log", {"alpah": 2}, "'alpah'. Did you mean 'alpha'"),
        ("huber_log", {"alpha": 0.5}, "alpha must be a finite number > 1, but got 0.5"),
        *[
            ("huber_log", {"alpha": x}, "alpha")
            for x in (True, np.inf, np.nan, None, "3", [], [2, 1])
        ],
        *[("huber", {"delta": x}, "delta must be a finite number > 0") for x in (0, -1, True)],
        ("log_quantile", {"q": 1}, "> 0 and < 1"),
        *[
            ("huber_log", {"alpha": x}, "float32 can't represent")
            for x in (1 + 1e-9, 1e300, [2, 1e39])
        ],
        ("log_quantile", {"q": 1 - 1e-9}, "float32 can't represent"),
        ("lpre", {"output_scale": 1e-40}, "float32 can't represent"),
        ("hampel_lare", {"beta": 2 + 1e-9}, "alpha < beta < gamma.*float32"),
        ("silog", {"root": 1}, "true or false"),
        ("silog", {"lam": 1.1}, "≤ 1"),
        ("silog", {"axis": 1}, "Did you mean 'axes'"),
        *[("silog", {"axes": x}, "distinct integers") for x in ([1, 1], 1.5, True, "1")],
        ("lpre", {"axes": 1}, "element-wise"),
        ("relative_h1", {"length": [[1, 2]]}, "one number for each axis"),
        ("relative_h1", {"length": [1, 0]}, "length must be a finite number > 0"),
        ("relative_h1", {"periodic": [True, 0]}, "true or false"),
        *[("relative_h1", {"length": [1, 2], "axes": x}, "increasing") for x in ([2, 1], [-2, 1])],
        ("linex_log", {"a": 0}, "a ≠ 0"),
        ("hampel_lare", {"beta": 6}, "alpha < beta < gamma"),
        ("robust_max", {"epsilon": 2}, "epsilon < alpha − 1"),
        ("robust_lpre", {"epsilon": 1.4}, "epsilon <"),
        ("tweedie_deviance", {"power": 0.5}, "power"),
        ("lpre", {"link": "expo"}, "'exp'"),
        ("lpre", {"offset": -1}, "offset must be a finite number ≥ 0"),
        ("lpre", {"output_scale": 0}, "output_scale"),
        ("lpre", {"transforms": [{"name": "clipp"}]}, "'clip'"),
        ("lpre", {"transforms": "invert"}, "must be a list"),
        ("huber_log", {"alpha": {"name": "linear"}}, "Unknown schedule"),
        ({"alpha": 3}, {}, "'name'"),
        (3, {}, "'name'"),
    ],
)
def test_get_loss_rejects_invalid_options(name, options, message):
    with pytest.raises(rf.ConfigError, match=message):
        rf.get_loss(name, **options)


def test_get_loss_accepts_name_mapping_and_loss():
    loss = rf.get_loss("huber", delta=3e-3)
    assert rf.get_loss(loss) is loss
    assert rf.get_loss(MappingProxyType({"name": "huber", "delta": 3e-3})) == loss
    assert rf.get_loss(yaml.safe_load("{name: huber, delta: 3e-3}")) == loss
    assert rf.get_loss(loss, delta=1) == rf.get_loss("huber") != loss


@pytest.mark.parametrize(("alias", "name"), [("mse", "squared_error"), ("mae", "absolute_error")])
def test_get_loss_accepts_abbreviation(alias, name):
    assert rf.get_loss(alias) == rf.get_loss(name)
    assert alias not in rf.list_losses()
    rf.register_loss(alias)(lambda r: r.log**2)
    assert rf.get_loss(alias).name == alias


def test_get_loss_accepts_nested_config_containers(monkeypatch):
    class ConfigDict:
        """Is not a `Mapping`, like the class in ml_collections."""

        def __init__(self, values):
            self.values = values

        def __iter__(self):
            return iter(self.values)

        def __getitem__(self, key):
            return self.values[key]

    def make_config(mapping, sequence):
        term = mapping(
            {"weight": 2, "loss": mapping({"name": "quantile", "q": sequence(["1e-1"])})}
        )
        return mapping({"name": "combine", "terms": sequence([term])})

    monkeypatch.setitem(sys.modules, "ml_collections", SimpleNamespace(ConfigDict=ConfigDict))
    expected = rf.get_loss(make_config(dict, list))
    assert rf.get_loss(make_config(ConfigDict, tuple)) == expected
    assert rf.get_loss(make_config(UserDict, UserList)) == expected
    assert rf.get_loss("relative_h1", length=UserList([1, 2])).hyperparameters["length"] == (1, 2)


def test_loss_is_immutable():
    q = np.array([0.1, 0.9])
    loss = rf.get_loss("log_quantile", q=q)
    q[0] = 7
    assert loss.hyperparameters["q"].tolist() == [0.1, 0.9]
    with pytest.raises(AttributeError):
        loss.link = "exp"


def test_list_losses_filters_by_property():
    assert set(rf.list_losses()) == {*get_formulas(np), *get_sample_formulas(*[None] * 4)}
    assert "smape" in rf.list_losses(bounded=True, symmetric=True)
    assert "smape" not in rf.list_losses(bounded=False)
    with pytest.raises(rf.ConfigError, match="'bounded'"):
        rf.list_losses(bound=True)


def test_register_loss_adds_validation_and_configs():
    @rf.register_loss(symmetric=True)
    def cauchy(r, scale: Annotated[float, rf.Range(gt=0)] = 1.0):
        return jnp.log1p((r.log / scale) ** 2)

    loss = rf.get_loss("cauchy", scale=2, link="exp")
    mean = loss([2.0, np.nan], [1, 0], where=[True, False], reduction="mean")
    assert mean == np.float32(np.log(2))
    assert rf.get_loss(loss.to_config()) == loss
    with pytest.raises(rf.ConfigError, match="> 0"):
        rf.get_loss("cauchy", scale=0)
    with pytest.raises(rf.ConfigError, match="already registered"):
        rf.register_loss(cauchy)
    with pytest.raises(rf.ConfigError, match="'bounded'"):
        rf.register_loss("other", bouned=True)(cauchy)


@pytest.mark.parametrize(
    ("declarations", "expected"),
    [
        ({}, False),
        ({"estimates_mean": True}, True),
        ({"estimates_mean": lambda exponent: exponent == 3}, False),
        ({"estimates": "the mean"}, True),
        ({"estimates": lambda exponent: "the mean" if exponent == 2 else "a centre"}, True),
        ({"estimates": "the mean", "estimates_mean": False}, False),
        ({"estimates": "the median"}, False),
    ],
)
def test_register_loss_declares_or_infers_estimates_mean(declarations, expected):
    rf.register_loss("custom", **declarations)(lambda r, exponent=2: abs(r.error) ** exponent)
    assert rf.get_loss("custom").properties.estimates_mean is expected
    assert "custom" in rf.list_losses(estimates_mean=expected)


def test_hyperparameter_that_needs_float64_is_rejected_for_float32():
    with jax.enable_x64(True), pytest.raises(rf.ConfigError, match="float32"):
        rf.get_loss("huber_log", alpha=1 + 1e-9)(np.float32(2), np.float32(1))


@pytest.mark.slow
def test_plugin_loads_lazily_from_entry_point(tmp_path):
    (tmp_path / "extra.py").write_text(
        "import ratioflax as rf\n@rf.register_loss\ndef quartic(r): return r.minus_one**4\n"
    )
    dist_info = tmp_path / "extra-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[ratioflax.losses]\nextra = extra\n")
    code = """
import sys, ratioflax as rf
rf.get_loss("lpre")
assert "extra" not in sys.modules
assert rf.get_loss("quartic")(3, 1) == 16
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
