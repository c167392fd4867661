import numpy as np
import pytest

from ratioflax.errors import DataError

NAN = np.nan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([" 1e3 ", "−2", "NA", "None", "#DIV/0!", "-inf"], [1000, -2, NAN, NAN, NAN, -np.inf]),
        (["132500,84", "1,234"], [132500.84, 1.234]),
        (["1.234,5", "1.200", "-7"], [1234.5, 1200, -7]),
        (["132,500.84", "1,200", "1,32,500"], [132500.84, 1200, 132500]),
        (["1.234.567", "1.200"], [1234567, 1200]),
        (["1 234,5", "1\u00a0234", "1\u202f234"], [1234.5, 1234, 1234]),
        (["132'501", "1’200.5"], [132501, 1200.5]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["$132500.84", "-$5", "$-6", "($1,200.50)", "7"], [132500.84, -5, -6, -1200.5, 7]),
        (["1.200,50 €", "5- €"], [1200.5, -5]),
        (["9%", "12.5 %", ""], [9, 12.5, NAN]),
        (["906 sq ft", "1,200.5 sq ft"], [906, 1200.5]),
        (["31,5 m2", "40 m2"], [31.5, 40]),
        (["00:15:06", "25:00:00.5", "1 days 00:00:01"], [906, 90_000.5, 86_401]),
        (["#DIV/0!"] * 1001 + ["2,5"], [NAN] * 1001 + [2.5]),
        (["5"] * 3000 + ["2,5"], [5] * 3000 + [2.5]),
    ],
    ids=lambda value: str(value[0]),
)
def test_parse_numbers_detects_unambiguous_format(read_cells, cells, expected):
    np.testing.assert_array_equal(read_cells(cells).parse_numbers("x"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "separator", "y_cell", "training", "expected"),
    [
        (["132.501"], ",", "a", {}, [132.501]),
        (["132.501"], ";", "2,5", {}, [132_501]),
        (["132,501"], ";", "2,5", {}, [132.501]),
        (["132,501"], ",", "2.5", {}, [132_501]),
        (["132.501"], ";", "a", {"thousands": "."}, [132_501]),
        (["132.501"], ",", "2.5", {"thousands": "."}, [132.501]),
        (["132.501"], ",", "a", {"decimal": ","}, [132.501]),
        (["1.5"], ";", "a", {"decimal": ","}, [1.5]),
        (["5 kg", "?", "6"], ";", "a", {"units": "kg", "missing": "?"}, [5, NAN, 6]),
    ],
)
def test_parse_numbers_resolves_ambiguity_by_file_then_training_format(
    read_cells, cells, separator, y_cell, training, expected
):
    table = read_cells(cells, separator, y_cell, training=training)
    np.testing.assert_array_equal(table.parse_numbers("x"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "separator", "hint", "options", "expected"),
    [
        (["98.000", "132.501"], ";", "data.thousands=. if", {"thousands": "."}, 132_501),
        (["98.000", "132.501"], ";", "data.decimal=. if not", {"decimal": "."}, 132.501),
        (["950", "1.200"], ",", "data.thousands=. if", {"thousands": "."}, 1200),
        (["$950", "$132,501"], ",", "data.thousands=, if", {"thousands": ","}, 132_501),
        (["950", "1,234"], ";", "data.decimal=, if not", {"decimal": ","}, 1.234),
        (["0.5", "12%"], ";", r'data.units=\["%"\]', {"units": "%"}, 12),
        (["5k", "6k"], ";", r'data.units=\["k"\]', {"units": "k"}, 6),
        (["$5", "€6"], ";", r'data.units=\["€"\]', {"units": "€"}, 6),
        (["5", "don't know"], ";", "data.missing", {"missing": "Don't know"}, NAN),
        (["-999.0", "1_000"], ";", "data.missing", {"missing": [-999, "1_000"]}, NAN),
    ],
)
def test_parse_numbers_succeeds_with_option_from_error_hint(
    read_cells, cells, separator, hint, options, expected
):
    with pytest.raises(DataError, match=f"'x' has .* in row [12], .*{hint}"):
        read_cells(cells, separator).parse_numbers("x")
    np.testing.assert_equal(read_cells(cells, separator, **options).parse_numbers("x")[1], expected)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1.5", "2.5", "1,5"], {}, "'1,5' in row 3.*points and commas"),
        (["1,5"], {"thousands": ","}, "points and commas"),
        (["1.5"], {"decimal": ","}, "points and commas"),
        (["15:06"], {}, "hours:minutes:seconds"),
    ],
)
def test_parse_numbers_rejects_misplaced_separators(read_cells, cells, options, message):
    with pytest.raises(DataError, match=message):
        read_cells(cells, **options).parse_numbers("x")
