"""Conversion of one sheet of an Excel or OpenDocument workbook to CSV text."""

import csv
import datetime
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum, load_workbook

from ratioflax.errors import DataError, make_unknown_name_error
from ratioflax.tabular.columns import ReadContext, normalize_text
from ratioflax.tabular.io.decompression import check_decompressed_size

_HEADER_SEARCH_ROW_COUNT = 50


def read_sheet_lines(path: Path, context: ReadContext) -> Iterator[str]:
    """Returns the lines of the sheet that contains the table, as comma-separated text."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = 0
            for member in archive.infolist():
                with archive.open(member) as file:
                    byte_count = check_decompressed_size(file, path, byte_count)
    with load_workbook(path) as workbook:
        sheet = workbook.get_sheet_by_name(_find_sheet(workbook, context), load_merged_cells=False)
    text = io.StringIO(newline=None)
    writer = csv.writer(text, lineterminator="\n")
    decimal_mark = context.format.decimal_mark or "."
    for row in sheet.to_python(skip_empty_area=not context.format.skip_rows):
        writer.writerow([_format_cell(cell, decimal_mark) for cell in row])
    text.seek(0)
    return text


def _find_sheet(workbook: CalamineWorkbook, context: ReadContext) -> str:
    """Returns the name of the sheet in `data.sheet`, or else of the training run's sheet.

    Without either, it is the single visible sheet with the most required columns and a 2-D shape.
    """
    sheet_names = {normalize_text(name): name for name in workbook.sheet_names}
    requested_name = context.format.sheet or context.training_format.sheet or ""
    if name := sheet_names.get(normalize_text(requested_name)):
        return name
    if context.format.sheet:
        raise make_unknown_name_error("sheet", context.format.sheet, sheet_names.values())
    column_names, scores = set(map(normalize_text, context.required_columns)), {}
    for metadata in workbook.sheets_metadata:
        if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet:
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            rows = sheet.to_python(nrows=_HEADER_SEARCH_ROW_COUNT)
            texts = {normalize_text(str(cell)) for row in rows for cell in row}
            scores[metadata.name] = (len(column_names & texts), sheet.height > 1, sheet.width > 1)
    best_names = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best_names) != 1:
        listing = ", ".join(map(repr, best_names or workbook.sheet_names))
        hint = "Select the one that contains the table with data.sheet=NAME."
        raise DataError(f"{context.source_name} has the sheets {listing}. {hint}")
    return best_names[0]


def _format_cell(cell: object, decimal_mark: str) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal_mark)
    return str(cell)
