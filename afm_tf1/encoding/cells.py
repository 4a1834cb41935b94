"""One column of any container, factorized so that each distinct value is processed once."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from afm_tf1.encoding.limits import MAX_LIST_LENGTH, MAX_NESTING_DEPTH
from afm_tf1.encoding.parsing import (
    LIST_SEPARATOR,
    apply_rewrites,
    apply_rules,
    build_list_rules,
    format_number,
    is_integer_valued,
    to_keys,
)
from afm_tf1.encoding.rows import compute_offsets

TEXT = pa.large_string()
SCALAR_TYPES = {str: TEXT, type(None): TEXT} | dict.fromkeys((float, np.float64), pa.float64())
SCALAR_TYPES |= dict.fromkeys((int, np.int64), pa.int64())
MAX_SMALL_COLUMN_ROWS = 256
LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)


def escape_controls(text: str) -> str:
    """Replace the characters that a terminal would interpret with Python escape sequences."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: repr(match[0])[1:-1], text)


def create_cell_error(location: str, column: str, value: str, problem: str) -> ValueError:
    truncated = value if len(value) <= 40 else value[:40] + "..."
    return ValueError(f"{escape_controls(location)}, column {column!r}: {truncated!r} {problem}")


@dataclass
class Cells:
    name: str
    codes: np.ndarray  # for each row, its index in `values`
    values: pa.Array  # text, integers, float64, timestamps or lists; each is used by some row
    format_location: Callable[[int], str]  # from a row index to its location in an error message
    is_categorical: bool = False  # the column has a categorical dtype with numeric values
    timezone: Any = None  # of a timestamp column, whose `values` are in UTC

    @cached_property
    def keys(self) -> pa.Array:
        return _format_keys(self.values)

    @property
    def holds_lists(self) -> bool:
        return pa.types.is_large_list(self.values.type)

    def count_rows(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.values))

    def reject_values(self, is_invalid: np.ndarray, problem: str) -> None:
        """Raise ValueError for the first row whose value is marked in `is_invalid`, if any."""
        if is_invalid.any():
            row = int(is_invalid[self.codes].argmax())
            raise create_cell_error(self.format_location(row), self.name, self.keys[self.codes[row]].as_py(), problem)

    def split_lists(self, list_syntax: str) -> pa.Array:
        if self.holds_lists:
            return self.values
        return pc.split_pattern(apply_rules(self.keys, build_list_rules(list_syntax)), LIST_SEPARATOR)

    def factorize_items(self, list_syntax: str) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """Each list item's index in `values` and its code, then the keys. Duplicate and blank items are omitted."""
        lists = self.split_lists(list_syntax)
        items = _format_item_keys(lists)
        is_present = pc.not_equal(items, "")
        parents = pc.list_parent_indices(lists).filter(is_present).to_numpy()
        encoded = items.filter(is_present).dictionary_encode()
        base = len(encoded.dictionary) + 1
        parents, codes = np.divmod(pd.unique(parents * base + encoded.indices.to_numpy()), base)
        too_long = np.bincount(parents, minlength=len(lists)) > MAX_LIST_LENGTH
        self.reject_values(too_long, f"has more than {MAX_LIST_LENGTH} items, the limit for one list")
        return parents, codes, encoded.dictionary


def fill_masked(array: Any) -> Any:
    """Replace the masked cells of a masked array with missing values. Any other input is returned unchanged."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    if array.dtype.kind in "fmM":
        return array.filled(np.nan if array.dtype.kind == "f" else np.array(["NaT"], array.dtype)[0])
    return np.where(np.ma.getmaskarray(array), np.array(None), array.data.astype(object))


def _check_nesting_depth(nodes: Iterable[Any]) -> None:
    """Raise ValueError if cells, or Arrow types, are nested beyond MAX_NESTING_DEPTH. This is not recursive."""
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = {id(node): node for node in nodes if isinstance(node, (*LIST_TYPES, dict, pa.DataType))}
        if not containers:
            return
        nodes = chain.from_iterable(map(_get_children, containers.values()))
    raise ValueError(f"a cell is nested more than {MAX_NESTING_DEPTH} levels deep")


def _get_children(node: Any) -> Iterable[Any]:
    if isinstance(node, pa.DataType):
        return [node.field(index).type for index in range(node.num_fields)]
    if isinstance(node, np.ndarray):
        return node.flat if node.dtype == object else ()
    children = node.values() if isinstance(node, dict) else node
    return () if set(map(type, children)) <= SCALAR_TYPES.keys() else children  # fast path for long vectors


def factorize_column(column: Any) -> tuple[np.ndarray, pa.Array]:
    """The codes and values of `Cells`, from a NumPy, pandas or Arrow array."""
    column = fill_masked(column)
    if type(column) is np.ndarray and len(column) == 1 and type(column[0]) in SCALAR_TYPES:  # single-row fast path
        cell = None if column[0] != column[0] else column[0]
        with suppress(OverflowError):
            return np.zeros(1, np.int32), pa.array([cell], SCALAR_TYPES[type(cell)])
    if isinstance(column, pd.Categorical):
        codes, used = pd.factorize(column.codes)
        known = used >= 0
        inner, values = factorize_column(column.categories.array.take(used[known]))
        renumbered = np.full(len(used), len(values))
        renumbered[known] = inner
        return renumbered[codes], values if known.all() else pa.concat_arrays([values, pa.nulls(1, values.type)])
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        if isinstance(column, pd.arrays.NumpyExtensionArray | pd.arrays.SparseArray):
            column = np.asarray(column)
        if column.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        if column.dtype.kind not in "biufmM" and not isinstance(column, pd.arrays.ArrowExtensionArray):
            return _factorize_objects(np.asarray(column, dtype=object))
        if isinstance(column, np.ndarray):  # Arrow takes only this machine's byte order
            column = column.astype(column.dtype.newbyteorder("="), copy=False)
        column = pa.array(column)
    if column.type.num_fields:
        _check_nesting_depth([column.type])
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if column.type == pa.dictionary(pa.int32(), TEXT) and not column.null_count:  # the readers' output type
        codes = column.indices.to_numpy().astype(np.intp)
        if np.bincount(codes, minlength=len(column.dictionary)).all():
            return codes, column.dictionary
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _factorize_lists(pc.list_value_length(column).fill_null(0).to_numpy(), column.flatten())
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type) or isinstance(column, pa.ExtensionArray):
        return _factorize_objects(np.fromiter(column.to_pylist(), object))
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return encoded.indices.to_numpy(), _normalize_type(encoded.dictionary)


def _normalize_type(values: pa.Array) -> pa.Array:
    dtype = values.type
    if dtype in (TEXT, pa.float64()) or pa.types.is_integer(dtype):
        return values
    if pa.types.is_floating(dtype):  # convert through text, so that float32 0.1 equals the text 0.1
        return values.cast(TEXT).cast(pa.float64())
    if pa.types.is_timestamp(dtype):
        return values.cast(pa.timestamp(dtype.unit))
    if pa.types.is_duration(dtype):
        return pa.array(values.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    return values.cast(TEXT)


def _factorize_objects(column: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    cell_types = set(map(type, column))
    if np.ma.MaskedArray in cell_types or type(np.ma.masked) in cell_types:
        column = np.fromiter((None if cell is np.ma.masked else fill_masked(cell) for cell in column), object)
        cell_types = set(map(type, column))
    has_lists = any(issubclass(cell_type, LIST_TYPES) for cell_type in cell_types)
    if has_lists or dict in cell_types:
        _check_nesting_depth(column)
    if has_lists:
        first_items = (item for cell in column[:9] if isinstance(cell, LIST_TYPES) for item in cell)
        if any(isinstance(item, float | np.floating) for item in first_items):
            with suppress(pa.ArrowException):  # converting vectors through text is slow
                return factorize_column(pa.array(column, from_pandas=True))
        lists = [cell if isinstance(cell, LIST_TYPES) else _format_cell(cell).split(LIST_SEPARATOR) for cell in column]
        items = pa.array([_format_cell(item) for cell in lists for item in cell], TEXT)
        return _factorize_lists(np.fromiter(map(len, lists), np.int64), items)
    if cell_types & {bool, np.bool_, dict}:  # True equals 1, and a dict is unhashable
        column = np.fromiter(map(_format_cell, column), object)
    if len(column) <= MAX_SMALL_COLUMN_ROWS and cell_types <= SCALAR_TYPES.keys():  # pandas has a large fixed cost
        values: Any = {}
        codes = np.array([values.setdefault(cell, len(values)) for cell in column.tolist()], np.intp)
    else:
        codes, values = pd.factorize(column, use_na_sentinel=False)
    return codes, pa.array([_format_cell(value) for value in values], TEXT)


def _factorize_lists(lengths: np.ndarray, items: pa.Array) -> tuple[np.ndarray, pa.Array]:
    return np.arange(len(lengths)), pa.LargeListArray.from_arrays(compute_offsets(lengths), items)


def _format_item_keys(lists: pa.Array) -> pa.Array:
    codes, values = factorize_column(lists.flatten())
    return _format_keys(values).take(codes)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, str | int):
        return cell if isinstance(cell, str) else str(cell)
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float | np.floating):
        return format_number(float(str(cell)))
    if isinstance(cell, timedelta):
        return format_number(cell.total_seconds())
    if isinstance(cell, bytes):
        return cell.decode()
    return str(cell).removesuffix(" 00:00:00")


def _format_keys(values: pa.Array) -> pa.Array:
    if values.type == pa.float64():
        numbers = values.to_numpy(zero_copy_only=False)
        integer_mask = is_integer_valued(numbers)
        integers = pa.array(np.where(integer_mask, numbers, 0).astype(np.int64)).cast(TEXT)
        return pc.if_else(integer_mask, integers, pa.array(numbers, from_pandas=True).cast(TEXT)).fill_null("")
    if pa.types.is_integer(values.type):
        return values.cast(TEXT).fill_null("")
    if pa.types.is_timestamp(values.type):
        values = apply_rewrites(values.cast(TEXT), [(r"( 00:00:00)?(\.0+)?$", "")])
    elif pa.types.is_large_list(values.type):
        values = pc.binary_join(
            pa.LargeListArray.from_arrays(values.offsets, _format_item_keys(values)), pa.scalar(LIST_SEPARATOR, TEXT)
        )
    return to_keys(values)
