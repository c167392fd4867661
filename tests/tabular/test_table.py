import numpy as np
import pytest

from ratioflax.errors import ConfigError, DataError
from ratioflax.tabular.table import MAX_COLUMN_COUNT


def test_table_finds_columns_by_normalized_name(read_content):
    table = read_content("city,area,price\nKöln,50.5,100\nBonn,,250\nUlm,70,300\n")
    assert (len(table), table.names, table.notes) == (3, ("city", "area", "price"), ())
    assert table.find_header(" PRICE") == "price"
    np.testing.assert_array_equal(table.parse_numbers("area"), [50.5, np.nan, 70])
    with pytest.raises(ConfigError, match="Did you mean 'price'"):
        table.find_header("prize")


def test_compute_fingerprint_depends_on_cells_names_and_row_order(read_content):
    texts = ["a,b\n1,2\n3,4", "a,b\n1,2\n3,5", "a,c\n1,2\n3,4", "a,b\n3,4\n1,2"]
    assert len({read_content(text).compute_fingerprint() for text in texts}) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n", "no rows"),
        ("a, A\n1,2\n", "two columns named 'A'"),
        ("a,,c\n1,2,3\n", "Column 2 .* has no header"),
        ("a," * MAX_COLUMN_COUNT + "a\n", "limit is 2,000"),
        ("Sales\n" + "a," * 100_000, "limit is 2,000"),
    ],
    ids=lambda value: value[:30],
)
def test_table_rejects_invalid_header_or_shape(read_content, text, message):
    with pytest.raises(DataError, match=message):
        read_content(text)
