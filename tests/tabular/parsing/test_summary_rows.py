import numpy as np
import pandas as pd
import pytest

from ratioflax.errors import DataError

RNG = np.random.default_rng(0)
SALES = pd.DataFrame(
    {
        "city": np.repeat(["Bonn", "Jena", "Kiel", "Ulm"], [8, 1, 6, 15]),
        "year": np.repeat([2020, 2021, 2022, 2023], [8, 1, 6, 15]),
        "area": RNG.uniform(30, 200, 30).round(1),
        "price": RNG.integers(1000, 9000, 30),
    }
)
CSV = SALES.to_csv(index=False)
AREA, PRICE = SALES["area"], SALES["price"]


def format_total(rows, label):
    return f"{label},,{rows['area'].sum():.1f},{rows['price'].sum()}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "footer",
    [
        format_total(SALES, "Summe"),
        format_total(SALES, "Yhteensä"),
        format_total(SALES, ""),
        f",Total,,{PRICE.sum()}\n",
        f"Kaikki,2023,{AREA.mean():.1f},{PRICE.sum()}\n",
        f"Average,,{AREA.mean():.1f},{PRICE.mean():.0f}\n",
        f"Keskiarvo,,{AREA.mean():.1f},{PRICE.mean():.0f}\n",
        format_total(SALES, "Total") + f"Average,,,{PRICE.mean():.2f}\n",
    ],
)
def test_summary_rows_in_footer_are_skipped_and_counted(read_content, footer):
    table, footer_length = read_content(CSV + footer), len(footer.splitlines())
    assert table.compute_fingerprint() == read_content(CSV).compute_fingerprint()
    assert f"totals skipped: {footer_length}, first row 31" in table.notes[0]
    assert len(read_content(CSV + footer, skip_footer=0)) == 30 + footer_length


@pytest.mark.slow
@pytest.mark.parametrize("label", ["{} Total", "Välisumma"])
@pytest.mark.parametrize("repeats_key", [False, True])
def test_summary_rows_include_nested_subtotals(read_content, label, repeats_key):
    text = "city,year,area,price\n"
    for (city, year), rows in SALES.groupby(["city", "year"]):
        subtotal = format_total(rows, label.format(city))
        text += rows.to_csv(index=False, header=False)
        text += subtotal.replace(",,", f",{year},") if repeats_key else subtotal
        if city == "Kiel":
            text += format_total(SALES[:15], label.format("North"))
    table = read_content(text + format_total(SALES, "All"))
    assert table.compute_fingerprint() == read_content(CSV).compute_fingerprint()


@pytest.mark.parametrize(
    ("text", "row_count"),
    [
        ("id,area\na,50\nb,100\nTotal,150\n", 2),
        ("id,area\na,50\nb,100\nc,150\n", 3),
        ("id,area\na,50\nb,150\nc,100\n", 3),
        ("rooms\n1\n2\n3\n2\n2\n1\n1\n2\n4\n", 9),
    ],
)
def test_summary_rows_require_keyword_in_short_table(read_content, text, row_count):
    assert len(read_content(text)) == row_count


@pytest.mark.parametrize("footer", ["Total,,,5\n", "Summe,2023,100,99999\n", "Average,,1,2\n"])
def test_summary_rows_with_wrong_values_are_rejected(read_content, footer):
    with pytest.raises(DataError, match=r"Row 31 .* match the column sums. Set data.skip_footer=1"):
        read_content(CSV + footer)
    assert len(read_content(CSV + footer, skip_footer=1)) == 30


@pytest.mark.parametrize(
    ("text", "row_count"),
    [
        (CSV + "Total,2023,60,2000\n", 31),
        (CSV.replace("Bonn", "Average") + "Average,,60,2000\n", 31),
        ("quality,rooms\nGood,2\nPoor,4\nAverage,3\n", 3),
    ],
    ids=["last_label", "recurring_label", "short_table"],
)
def test_summary_rows_exclude_data_with_keyword(read_content, text, row_count):
    assert len(read_content(text)) == row_count


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [1, 2])
@pytest.mark.parametrize("seed", range(20))
def test_summary_rows_exclude_chance_sums_of_small_counts(make_table, column_count, seed):
    rng = np.random.default_rng(seed)
    counts = {f"n{i}": rng.poisson(2, 25) for i in range(column_count)}
    assert len(make_table({"kind": rng.choice(["a", "b"], 25), **counts})) == 25
