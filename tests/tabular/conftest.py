import numpy as np
import pandas as pd
import pytest

from ratioflax.tabular.columns import TableFormat
from ratioflax.tabular.features.encoder import fit_features
from ratioflax.tabular.io.read_table import read_table


@pytest.fixture
def read_content(tmp_path):
    """A function that writes text or bytes to a file, and reads the file as a table."""

    def read_content(content, name="table.csv", training=None, required_columns=(), **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(
            path,
            TableFormat(**options),
            training_format=TableFormat(**training) if training else None,
            required_columns=required_columns,
        )

    return read_content


@pytest.fixture
def read_cells(read_content):
    """A function that reads a table with `cells` in column x, and `y_cell` throughout column y."""

    def read_cells(cells, separator=";", y_cell="a", **options):
        body = "".join(f'"{cell}"{separator}"{y_cell}"\n' for cell in cells)
        return read_content(f"x{separator}y\n{body}", **options)

    return read_cells


@pytest.fixture
def make_table(read_content):
    """A function that writes columns as CSV with pandas, and reads the file as a table."""
    return lambda columns, **options: read_content(
        pd.DataFrame(columns).to_csv(index=False), **options
    )


@pytest.fixture
def fit_columns(make_table):
    """A function that fits features on all rows of `make_table(columns)`."""

    def fit_columns(columns, date_format=None, **options):
        table = make_table(columns, date_format=date_format)
        return fit_features(table, np.arange(len(table)), **options)

    return fit_columns


@pytest.fixture
def encode_columns(make_table):
    """A function that returns the model inputs of columns, with features fitted on all rows."""

    def encode_columns(columns):
        table = make_table(columns)
        return fit_features(table, np.arange(len(table))).encode_table(table).inputs

    return encode_columns
