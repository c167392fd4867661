import numpy as np
import pandas as pd
import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.features.detection import MAX_LABEL_COUNT

DAYS = pd.date_range("2023-01-01", periods=40, freq="11D").insert(3, pd.NaT)
SERIAL_DATES = (DAYS - pd.Timestamp("1899-12-30")).days


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["906 sq ft", "70 sq ft"], "number in sq ft"),
        (["00:15:06", "00:20:00"], "number"),
        (["1A", "2A"], "category, 2 labels"),
        (["1st", "2nd"], "category, 2 labels"),
        (["02/2023", "03/2024"], "date, time of year"),
        (["2023Q2", "2025Q2"], "date, time of year"),
        (["09-Feb-23", "11-Feb-23"], "date"),
        (["1 Jan 2023", "9 Jan 2023", "10 Jan 2023"], "date, time of week"),
    ],
)
def test_detect_feature_classifies_text_column(fit_columns, cells, expected):
    assert fit_columns({"x": cells * 2}).describe_columns() == [("x", expected)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "?", "4"], r"'\?' in row 3.*data.missing.*data.categorical"),
        ([*"1234567", *["ask"] * 20], "'ask' in row 8"),
        ([*(f"{i} kg" for i in range(30)), "5 lb"], "data.units"),
        (["01/02/2024", "03/04/2024"], "day or the month first.*data.date_format"),
        (["31/01/24", "28/02/24"], "data.date_format"),
        (["2024-01-01", "2024-01-02", "soon"], "'soon' in row 3.*data.missing"),
        (["a", "a"], "no column to predict from. 'x' is dropped: constant"),
    ],
)
def test_detect_feature_rejects_ambiguous_column(fit_columns, cells, message):
    with pytest.raises(DataError, match=message):
        fit_columns({"x": cells})


@pytest.mark.slow
@pytest.mark.parametrize("header", ["date", "SaleDate"])
@pytest.mark.parametrize(
    "numbers", [SERIAL_DATES, DAYS.strftime("%Y%m%d").astype(float)], ids=["serial", "yyyymmdd"]
)
def test_detect_feature_parses_numbers_under_date_header_as_dates(
    make_table, fit_columns, encode_columns, header, numbers
):
    assert SERIAL_DATES[0] == 44927  # Excel's value for 2023-01-01
    iso_columns, columns = {header: DAYS, "x": range(41)}, {header: numbers, "x": range(41)}
    features = fit_columns(iso_columns)
    expected = features.encode_table(make_table(iso_columns)).inputs
    np.testing.assert_equal(encode_columns(columns), expected)
    np.testing.assert_equal(features.encode_table(make_table(columns)).inputs, expected)


@pytest.mark.parametrize(
    ("header", "start"), [("salary", 45_000), ("sales_to_date", 45_000), ("date", 19_000)]
)
def test_detect_feature_keeps_other_numbers_numeric(fit_columns, header, start):
    assert fit_columns({header: start + np.arange(40)}).describe_columns() == [(header, "number")]


def test_detect_feature_keeps_unique_measurements(fit_columns):
    ids = np.arange(1, 21)
    features = fit_columns({"day": ids, "paid": ids**2, "CustomerId": ids, "shop_id": ids % 3})
    assert [name for name, text in features.describe_columns() if text != "number"] == [
        "CustomerId"
    ]


def test_detect_feature_applies_date_format_only_to_dates(fit_columns):
    columns = {"city": list("aabb"), "sold": [f"day {i} of 2024" for i in (1, 2, 3, 4)]}
    features = fit_columns(columns, date_format="day %j of %Y")
    assert features.describe_columns() == [("city", "category, 2 labels"), ("sold", "date")]
    columns["sold"][2] = "soon"
    with pytest.raises(DataError, match="'soon' in row 3"):
        fit_columns(columns, date_format="day %j of %Y")
    with pytest.raises(DataError, match="date_format is not a valid pattern"):
        fit_columns(columns, date_format="%Q")


def test_fit_categorical_keeps_most_frequent_labels(make_table, fit_columns):
    labels = [f"shop {i} x" for i in range(MAX_LABEL_COUNT + 50)] * 2 + ["z"] * 3
    features = fit_columns({"shop": labels})
    assert features.category_counts == (MAX_LABEL_COUNT + 1,)
    inputs = features.encode_table(make_table({"shop": ["z"]})).inputs
    assert inputs["categories"].item() == MAX_LABEL_COUNT
