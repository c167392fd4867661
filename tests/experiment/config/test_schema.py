import pytest
import yaml

from ratioflax.experiment.config.schema import load_config
from ratioflax.experiment.config.terms import choose_link

DATA_OVERRIDES = ["data.path=absent.csv", "data.target=price"]


def test_overrides_keep_text_verbatim():
    config = load_config(
        None,
        ["data.path=a b.csv", "data.target=007", "data.drop=no,1.50", "data.decimal=,",
         "output=1e3", "data.date_format=%d/%m/%Y", "loss=lpre", "loss.offset=3e-3",
         "quantiles=[0.9, 0.1]"],
    )  # fmt: skip
    assert (config.data.target, config.data.drop) == (("007",), ("no", "1.50"))
    assert (config.data.decimal, config.data.date_format) == (",", "%d/%m/%Y")
    assert config.loss.to_dict() == {"name": "lpre", "offset": 0.003}
    assert (config.quantiles, config.output) == ((0.1, 0.9), "1e3")


def test_load_config_reads_bom_and_crlf(tmp_path):
    text = "data:\n  path: a.csv\n  target: No\noptimizer: {learning_rate: 3e-3}\nmodel:\n"
    (path := tmp_path / "config.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    config = load_config(path, ["train.seed=4"])
    assert (config.data.target, config.train.seed) == (("No",), 4)
    assert config.optimizer.to_dict() == {"learning_rate": 3e-3}


@pytest.mark.parametrize(
    ("section", "values"),
    [
        ("loss", {"alpha": 2, "link": "exp", "name": "huber_log"}),
        ("objective", {"physics": {"weight": 1, "function": "nets:residual"}}),
        ("model", {"schema": [1, 2], "name": "nets:Model", "dropout": None}),
        ("optimizer", {"b1": 0.8, "clip_norm": None}),
    ],
)
def test_section_serializes_set_keys_in_order(section, values):
    actual = load_config({section: values}, DATA_OVERRIDES).model_dump(mode="json")[section]
    assert yaml.safe_dump(actual, sort_keys=False) == yaml.safe_dump(values, sort_keys=False)


@pytest.mark.parametrize(
    ("overrides", "link", "alpha"),
    [([], "exp", 1.1), (["loss.name=huber_log"], "exp", 3), (["loss=mape"], "exp", None),
     (["loss=poisson_deviance"], "exp", None), (["loss=huber"], "identity", None)],
)  # fmt: skip
def test_loss_section_resolves_link_and_hyperparameters(overrides, link, alpha):
    term = load_config(None, DATA_OVERRIDES + overrides).loss
    resolved = term.resolve_defaults([term], has_call=False)
    assert (resolved.link, choose_link([resolved])) == ("auto", link)
    assert resolved.to_dict().get("alpha") == alpha
