"""Decompression, with a size limit, and decoding of text files."""

import bz2
import gzip
import io
import lzma
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import charset_normalizer

from ratioflax.errors import DataError
from ratioflax.tabular.columns import ReadContext

MAX_DECOMPRESSED_BYTES = 1 << 30
DECOMPRESSION_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
"""The exceptions that the standard library raises for a corrupt file."""

_STREAM_CLASSES = {".gz": gzip.GzipFile, ".bz2": bz2.BZ2File, ".xz": lzma.LZMAFile}


def read_text_lines(path: Path, context: ReadContext) -> Iterator[str]:
    """Yields the lines of an optionally compressed text file, with universal newlines."""
    is_compressed = path.suffix.lower() in (*_STREAM_CLASSES, ".zip")
    content = _decompress_file(path) if is_compressed else path.read_bytes()
    encoding = context.format.encoding or _detect_encoding(content, context)
    hint = "Specify its encoding, such as data.encoding=cp1250 or data.encoding=utf-16-le."
    try:
        for line in io.TextIOWrapper(io.BytesIO(content), encoding):
            if "\0" in line:
                raise DataError(f"{path} is not {encoding} text. {hint}")
            yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DataError(f"Can't read {path} as {encoding} text: {error}. {hint}") from None


def check_decompressed_size(file: IO[bytes], path: Path, byte_count: int = 0) -> int:
    """Returns `byte_count` plus the bytes in `file`. Raises as soon as that exceeds the limit."""
    while chunk := file.read(1 << 22):
        byte_count += len(chunk)
        if byte_count > MAX_DECOMPRESSED_BYTES:
            limit = f"{MAX_DECOMPRESSED_BYTES >> 30} GB"
            hint = "Save the table as uncompressed CSV or as Parquet."
            raise DataError(f"{path} decompresses to over {limit}, the limit. {hint}")
    return byte_count


def _detect_encoding(content: bytes, context: ReadContext) -> str:
    """Returns UTF-8, UTF-16 or one code page. Unrestricted, the library confuses code pages."""
    training_encoding = context.training_format.encoding
    is_unicode = (training_encoding or "utf").lower().startswith(("utf", "ascii"))
    matches = charset_normalizer.from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "cp1252" if is_unicode else str(training_encoding)],
        threshold=math.inf,  # A table isn't prose, so no mix of symbols excludes an encoding.
        preemptive_behaviour=False,
    )
    # Nearly any bytes are valid in a code page, so Unicode takes precedence.
    encodings = sorted((match.encoding for match in matches), key=lambda name: "utf" not in name)
    return encodings[0] if encodings else training_encoding or "utf-8"


def _decompress_file(path: Path) -> bytes:
    """Returns the decompressed content. A first pass checks its size in constant memory."""
    with _open_compressed(path) as file:
        check_decompressed_size(file, path)
    with _open_compressed(path) as file:
        return file.read()


def _open_compressed(path: Path) -> IO[bytes]:
    if stream_class := _STREAM_CLASSES.get(path.suffix.lower()):
        return stream_class(path)  # type: ignore[no-any-return]
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise DataError(f"{path} must contain one file, with no password. Extract the table.")
        return archive.open(names[0])
