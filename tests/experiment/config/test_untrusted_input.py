"""The limits on a config file, and on the code that a stored run may import."""

import pytest

import ratioflax as rf
from ratioflax.experiment.config.imports import is_trusted
from ratioflax.experiment.config.schema import load_config

EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)
)
NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(50))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPONENTIAL_ALIASES, "20,000 values"),
        ("a: &a [*a]", "20,000 values"),
        (NESTED_ALIASES, "32 levels"),
        ("[" * 50_000, "32 levels"),
        ("#" * 200_000, "100,000 bytes"),
        ("loss: lpre\nloss: lare", r"'loss' is set twice \(line 2\)"),
        ("data:\n\tpath: a", "line 2"),
        ("loss: !!python/name:len", "constructor"),
        ("- 1", "sections"),
    ],
    ids=lambda value: value[:12],
)
def test_load_config_rejects_invalid_file(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(rf.ConfigError, match=message):
        load_config(path)


@pytest.mark.parametrize(
    ("path", "expected"), [("nets:peak", True), ("other:peak", False), ("nets:os.system", False)]
)
def test_is_trusted_accepts_only_direct_members_of_trusted_module(path, expected):
    assert is_trusted(path, {"nets"}) == expected
