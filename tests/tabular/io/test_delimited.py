import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.table import MAX_COLUMN_COUNT

CSV = "city,area,price\nKöln,50.5,100\nBonn,,250\nUlm,70,300\n"


def format_id(value):
    return repr(value)[:30]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CSV.replace(",", ";"), {}),
        (CSV.replace(",", "\t"), {}),
        (CSV.replace(",", "::"), {"separator": "::"}),
        ("sep=:\r\n" + CSV.replace(",", ":"), {}),
        ("\ufeff" + CSV.replace("\n", "\r\n", 2), {}),
        (CSV.replace("\n", "\r"), {}),
        ("\n" + CSV.replace("\n", "\n \n,,\n"), {}),
        (CSV.replace("\n", ",\n"), {}),
        (" Price,CITY ,area\n100,Köln,50.5\n250,Bonn,\n300,Ulm,70", {}),
        ("Sales\n" + CSV, {}),
        ("Sales,,\n,,\nSource:,us,\n" + CSV, {}),
        ("# Made on 3 May, by us\n# Don't edit\n\n" + CSV.replace(",", ";"), {}),
        ("Price\nall,our,sales\n" + CSV, {"required_columns": ["price"]}),
        (f"Sales\n\n{CSV}Total,,651\nSource: us\n\n", {"skip_rows": 1, "skip_footer": 2}),
    ],
    ids=format_id,
)
def test_delimited_text_is_independent_of_dialect(read_content, text, options):
    expected = read_content(CSV, "moved.csv").compute_fingerprint()
    assert read_content(text, **options).compute_fingerprint() == expected


@pytest.mark.parametrize(
    "content",
    ["city,price\nОмск,1\nТула,2\n", "a:b\nc:d\ncity:price\nОмск:1\nТула:2\n".encode("cp1251")],
    ids=["default_format", "training_format"],
)
def test_delimited_text_may_use_training_format(read_content, content):
    training = {"skip_rows": 2, "skip_footer": 1, "separator": ":", "encoding": "cp1251"}
    table = read_content(content, training=training, required_columns=["city"])
    assert table["city"].get_raw_text().tolist() == ["Омск", "Тула"]


@pytest.mark.parametrize(
    ("text", "names", "first_cell"),
    [
        ("area, m2;price\n31,5;1200\n", ("area, m2", "price"), "31,5"),
        ("city, state\tprice\nAmes, IA\t5\n", ("city, state", "price"), "Ames, IA"),
        ("tags,price\na;b,1\nc;d,2\n", ("tags", "price"), "a;b"),
        ("area\n31,5\n40,25\n", ("area",), "31,5"),
        ('note,price\n"one\n\ntwo",1\n', ("note", "price"), "one\n\ntwo"),
        ('size,note\n5" pipe,a\n\n6" pipe,b\n', ("size", "note"), '5" pipe'),
        ('a,b\n"' + "x," * MAX_COLUMN_COUNT + '",1\n', ("a", "b"), "x," * MAX_COLUMN_COUNT),
        (",price\n0,5\n1,7\n", ("(unnamed)", "price"), "0"),
        ("Sales\ncity,2019,2020\nUlm,1,2\n", ("city", "2019", "2020"), "Ulm"),
    ],
    ids=format_id,
)
def test_dialect_detection_finds_separator_and_header(read_content, text, names, first_cell):
    table = read_content(text)
    assert (table.names, table[names[0]].get_raw_text()[0]) == (names, first_cell)


def test_delimited_text_notes_count_skipped_lines(read_content):
    notes = read_content('Sales\n\na,b\n"x\n\ny",1\n\n,\nz,2\n').notes
    assert notes == ("Lines above the header skipped: 2.", "Blank rows skipped: 2.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("sep=;\n;;\n", "is empty"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Row 2 .* '3,4,5'"),
        ("a,b\n1,2,3\n4,5,6\n", "Row 1 .* '1,2,3'"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "Row 2 .* '4,5'"),
        ("a,b\n" + "1,2\n" * 50_000 + "1,2,3\n1,2\n", "Row 50001 "),
        ('a,b\n"1,2\n3,4\n', "quote"),
        ('size,shop,price\n1,a,5\n2,"Big" shop,7\n', "quote"),
        (CSV + "Source: the census,,\n", "data.skip_footer=1"),
        ("a,b\n1," + "x" * 3_000_000, "over 2 MB"),
    ],
    ids=format_id,
)
def test_delimited_text_error_names_cause(read_content, text, message):
    with pytest.raises(DataError, match=message):
        read_content(text)
