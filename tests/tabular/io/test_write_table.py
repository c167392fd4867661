import numpy as np
import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.columns import TableFormat
from ratioflax.tabular.io.read_table import read_table
from ratioflax.tabular.io.write_table import write_table


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_write_table_round_trips_under_any_path(tmp_path, suffix):
    values = np.exp(np.random.default_rng(0).normal(0, 20, (100, 2))).astype(np.float32)
    ids = np.array([f'00{i},\t"é"' for i in range(100)], object)
    path = tmp_path / "k=v" / f"it's [a]*{suffix}"
    write_table(path, {"id": ids, "prediction": values[:, 0], "q0.9": values[:, 1]})
    write_table(path.with_name(f"it's a{suffix}"), {"prediction": np.zeros(1)})
    table = read_table(path, TableFormat())
    assert table.names == ("id", "prediction", "q0.9")
    np.testing.assert_array_equal(table["id"].get_raw_text(), ids)
    np.testing.assert_array_equal(table.parse_numbers("q0.9").astype(np.float32), values[:, 1])


def test_write_table_escapes_formulas(tmp_path):
    cells = np.array(["=1+1", " @x", "-1+1", "-3.5", "007", ""], object)
    write_table(tmp_path / "out.csv", {"=a": cells, "n": np.full(6, -2)})
    actual = [line.removesuffix(",-2") for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert actual == ["'=a,n", "'=1+1", "' @x", "'-1+1", "-3.5", "007", ""]


def test_write_table_rejects_unsupported_suffix(tmp_path):
    with pytest.raises(DataError, match="must end in"):
        write_table(tmp_path / "out.xlsx", {"a": np.zeros(1)})


@pytest.mark.parametrize("name", ["directory.csv", "file/out.csv"])
def test_write_table_reports_unwritable_path_and_leaves_no_draft(tmp_path, name):
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match=rf"Can't write .*{name}: \[Errno"):
        write_table(tmp_path / name, {"a": np.zeros(1)})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["directory.csv", "file"]


def test_write_table_overwrites_no_other_file(tmp_path):
    (tmp_path / "o.csv").write_text("original")
    (tmp_path / "tmp_o.csv").write_text("original")
    write_table(tmp_path / "o.csv", {"a": np.ones(1, bool)})
    actual = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert actual == {"o.csv": "a\ntrue\n", "tmp_o.csv": "original"}
