"""Read a text table as columns of dictionary-encoded text."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from afm_tf1.encoding import limits
from afm_tf1.encoding.parsing import CURRENCY, match_pattern
from afm_tf1.readers.chunks import (
    ArrowChunk,
    ColumnSelection,
    NoRowsError,
    prefetch_chunks,
    rechunk_tables,
)
from afm_tf1.readers.csv_parser import CsvParser
from afm_tf1.readers.layout import Layout
from afm_tf1.readers.non_data_rows import CellMatrix, reject_non_data_rows
from afm_tf1.readers.text import Block, FileFormat

SPACES = " \u00a0\u2009\u202f"
UNIT = rf"(?:[{SPACES}]?(?:{CURRENCY}|%)[{SPACES}]?)?"
AMOUNT = rf"^[-+−(]?{UNIT}[-+]?(?:NUMBER){UNIT}\)?$"
THOUSANDS_SEPARATORS = {".": f"[,{SPACES}'’]", ",": f"[.{SPACES}'’]"}  # by decimal mark
MIN_PADDED_NUMBERS = 3  # fewer cells such as 1.230 may be typed by hand


def read_delimited(
    path: Path, layout: Layout, blocks: Iterator[Block], file_format: FileFormat, selection: ColumnSelection
) -> Iterator[ArrowChunk]:
    names = _resolve_column_names(path, layout, file_format, selection)
    decimal = file_format.decimal or file_format.usual_decimal
    # Spreadsheets write semicolons in the locales where the point is a thousands separator.
    ambiguous_marks = "." * (decimal == "," or layout.sep == ";") + "," * bool(decimal)
    is_confirmed = bool(file_format.decimal)
    chunk_count = 0
    tables = rechunk_tables(CsvParser(path, layout).parse(blocks))
    for chunk_count, table in enumerate(prefetch_chunks(tables, [path]), 1):
        lines = table["line"].to_numpy()
        for column in table.columns[len(names) : -1]:
            if (row := pc.index(pc.not_equal(pc.utf8_trim_whitespace(column), ""), True).as_py()) >= 0:
                raise ValueError(f"{path} line {lines[row]} has a cell beyond the last named column")
        table = pa.table(table.columns[: len(names)], names)
        cells = CellMatrix(table)
        is_confirmed = is_confirmed or bool(ambiguous_marks) and _proves_decimal_mark(cells.values, decimal or ".")
        if not is_confirmed and (is_ambiguous := _find_ambiguous_numbers(cells, ambiguous_marks)).any():
            column, row = np.argwhere(is_ambiguous)[0]
            raise ValueError(
                f"{path} line {lines[row]}, column {names[column]!r}: {cells.get_row(row)[column]!r} could have a "
                "decimal mark or a thousands separator; specify this file's decimal mark with `decimal='.'` or "
                "`decimal=','`"
            )
        if decimal:
            cells.values = _normalize_numbers(cells.values, decimal)
        is_first, is_last = chunk_count == 1 and not file_format.no_header, len(table) < limits.CHUNK_ROWS
        reject_non_data_rows(path, cells, lines, layout.names, is_first, is_last)
        yield ArrowChunk(path, "line", lines, pa.table(cells.to_columns(), names), selection.select_kept(table))
    if not chunk_count:
        raise NoRowsError(f"{path} has a header but no rows")


def _resolve_column_names(path: Path, layout: Layout, file_format: FileFormat, selection: ColumnSelection) -> list[str]:
    if file_format.no_header and file_format.may_have_header and layout.is_header_ambiguous:
        raise ValueError(
            f"{path} line {layout.first_line} looks like a header, but the model's training file had none: "
            "delete it, or pass `no_header=True` if it is data"
        )
    if file_format.no_header or not layout.is_header_ambiguous:
        return selection.resolve_header(path, layout.names)
    hint = f"; line {layout.first_line} looks like data, so the file may need `no_header=True`"
    names = selection.resolve_header(path, layout.names, hint)
    # A column that is requested by position can match a cell of the first row by chance.
    positions = [name for name in selection.names if name.isdecimal() and int(name) < len(names)]
    numbers = [int(name) for name in names if name.isdecimal()]
    is_numbered = len(numbers) >= len(names) - 1 and numbers == sorted(numbers) and set(positions) <= set(names)
    if positions and not (is_numbered and max(numbers) <= len(names)):
        raise ValueError(f"{path}: column {positions[0]!r} is named by position{hint}")
    return names


def _normalize_numbers(values: pa.Array, decimal: str) -> pa.Array:
    """Rewrite numbers such as 1.234,5 with a decimal point and no thousands separators."""
    ungrouped = pc.replace_substring_regex(values, THOUSANDS_SEPARATORS[decimal], "")
    return pc.if_else(_match_numbers(values, decimal), pc.replace_substring(ungrouped, decimal, "."), values)


def _match_numbers(values: pa.Array, decimal: str) -> np.ndarray:
    integer, fraction = rf"[1-9]\d{{0,2}}(?:{THOUSANDS_SEPARATORS[decimal]}\d{{3}})+|\d+", rf"[{decimal}]\d+"
    number = rf"(?:(?:{integer})(?:{fraction})?|{fraction})(?:[eE][-+]?\d+)?"
    return match_pattern(values, AMOUNT.replace("NUMBER", number))


def _proves_decimal_mark(values: pa.Array, decimal: str) -> bool:
    is_valid, is_valid_other = _match_numbers(values, decimal), _match_numbers(values, "," if decimal == "." else ".")
    return bool((is_valid & ~is_valid_other).any() and not (is_valid_other & ~is_valid).any())


def _find_ambiguous_numbers(cells: CellMatrix, ambiguous_marks: str) -> np.ndarray:
    """Match numbers such as 1.234 with one of `ambiguous_marks`, or else those of a column of grouped integers."""
    if ambiguous_marks:
        return cells.match_cells(AMOUNT.replace("NUMBER", rf"[1-9]\d{{0,2}}[{ambiguous_marks}]\d{{3}}"))
    # No format for fractions writes both 1.230 and 979.
    is_padded = cells.match_cells(r"^\W*[1-9]\d{0,2}\.\d\d0\D*$")
    if (is_grouped := is_padded.sum(axis=1) >= MIN_PADDED_NUMBERS).any():
        is_grouped &= cells.match_cells(r"^\D*[1-9]\d{0,2}\D*$").any(axis=1)
        is_grouped &= cells.match_cells(r"^\D*([1-9]\d{0,2}(\.\d{3})*|0)?\D*$").all(axis=1)
    return is_padded & is_grouped[:, None]
