import bz2
import gzip
import io
import lzma
import zipfile

import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.io import decompression

CSV = "city,area,price\nKöln,50.5,100\nBonn,,250\nUlm,70,300\n"


def make_zip(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def format_id(value):
    return "bytes" if isinstance(value, bytes) else str(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CSV.encode("cp1252"), {}),
        (CSV.encode("utf-16"), {}),
        (CSV.encode("mac_roman"), {"encoding": "mac_roman"}),
        (gzip.compress(CSV.encode()), {"name": "table.csv.gz"}),
        (bz2.compress(CSV.encode()), {"name": "table.csv.bz2"}),
        (lzma.compress(CSV.encode()), {"name": "table.csv.xz"}),
        (make_zip(table=CSV), {"name": "table.zip"}),
    ],
    ids=format_id,
)
def test_text_is_independent_of_encoding_and_compression(read_content, content, options):
    expected = read_content(CSV, "moved.csv").compute_fingerprint()
    assert read_content(content, **options).compute_fingerprint() == expected


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("cell", ["ÉÈÀ!ÇÔ", "“±²°µ€”", "crème brûlée à São Tomé"])
def test_encoding_detection_preserves_symbols_in_short_files(read_content, cell, encoding):
    assert read_content(f"x;y\n{cell};1\n".encode(encoding))["x"].get_excerpt(0) == cell


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CSV.encode("utf-16-le"), "table.csv", "data.encoding"),
        (gzip.compress(CSV.encode())[:-9], "table.csv.gz", "can't be read"),
        (make_zip(a=CSV, b=CSV), "table.zip", "one file"),
    ],
    ids=format_id,
)
def test_text_file_error_names_cause(read_content, content, name, message):
    with pytest.raises(DataError, match=message):
        read_content(content, name)


@pytest.mark.parametrize("name", ["table.csv.gz", "table.zip", "table.xlsx"])
def test_decompression_rejects_content_over_limit(read_content, monkeypatch, name):
    monkeypatch.setattr(decompression, "MAX_DECOMPRESSED_BYTES", 1000)
    text = "x\n" + "1\n" * 1000
    content = gzip.compress(text.encode()) if name.endswith("gz") else make_zip(table=text)
    with pytest.raises(DataError, match="decompresses to over"):
        read_content(content, name)
