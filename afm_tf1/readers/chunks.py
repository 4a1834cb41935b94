"""Types shared by the readers: the chunk that they yield, and the caller's selection of columns."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from afm_tf1.encoding import limits

TEXT = pa.large_string()
ENCODED_TEXT = pa.dictionary(pa.int32(), TEXT)
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # except tab and line feed


class NoRowsError(ValueError):
    """A file has no data rows. Such a file is skipped if another input file has rows."""


@dataclass(frozen=True)
class Chunk:
    """Up to CHUNK_ROWS rows.

    The index of each pandas member locates the rows: error messages cite its name followed by its value.
    """

    features: pd.DataFrame | csr_array  # tables: every column, including the label
    label: pd.Series | None = None  # sparse files with labels only
    typed: pd.DataFrame | None = None  # tables only: the unmodified `keep` columns


@dataclass(frozen=True)
class ArrowChunk:
    """Up to CHUNK_ROWS rows of one file, before conversion to a `Chunk`."""

    path: Path
    unit: str  # "line" or "row"
    numbers: np.ndarray  # the line or row number of each row
    table: pa.Table  # of a sparse file: the columns `ids`, `values` and, if it has labels, `label`
    kept: dict[str, pa.ChunkedArray]
    sparse_width: int | None = None


@dataclass(frozen=True)
class ColumnSelection:
    """The column arguments of `read_chunks`."""

    expect: Sequence[str] = ()
    keep: Sequence[str] = ()
    ignore: Sequence[str] = ()
    is_used: Callable[[str], bool] = lambda name: True
    partition_columns: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.expect, *self.keep, *self.ignore]

    def select_kept(self, table: pa.Table) -> dict[str, pa.ChunkedArray]:
        return {name: table[name] for name in self.keep if name in table.column_names}

    def rename_columns(self, header: Sequence[str]) -> list[str]:
        """Use the caller's spellings. In other names, escape the control characters that a terminal would execute."""
        requested = self.names
        return match_names([name if name in requested else _escape_controls(name) for name in header], requested)

    def resolve_header(self, path: Path, header: Sequence[str], hint: str = "") -> list[str]:
        """Validate `header` and return it in the caller's spelling. `hint` is appended to errors about names."""
        names = self.rename_columns(header)
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{path} has {count} columns named {name!r}{hint}")
        for name in (*self.expect, *self.keep):
            if name not in names and name not in self.partition_columns:
                raise ValueError(f"{path} has no column {name!r}; {_suggest_column(name, names)}{hint}")
        # Two columns may be the label and the weight. A longer `expect` is a fitted model's own selection.
        column_count = len(set(names) - {*self.keep, *self.ignore})
        if column_count > limits.MAX_FIELDS + 2 and len(self.expect) <= 2:
            raise ValueError(
                f"{path} has {column_count} columns, and the limit is {limits.MAX_FIELDS} fields: "
                "exclude some with `ignore`"
            )
        return names


def _escape_controls(name: str) -> str:
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], name)


def normalize_name(name: str) -> str:
    return name.strip().casefold()


def match_names(names: Sequence[str], requested_names: Sequence[str]) -> list[str]:
    """Rename each of `names` that alone matches an absent requested name, ignoring case and padding."""
    result = list(names)
    for requested in requested_names:
        if requested in result:
            continue
        key = normalize_name(requested)
        matches = [i for i, name in enumerate(result) if normalize_name(name) == key and name not in requested_names]
        if len(matches) == 1:
            result[matches[0]] = requested
    return result


def _suggest_column(name: str, names: list[str]) -> str:
    names_by_key = {normalize_name(other): other for other in names}
    if matches := get_close_matches(normalize_name(name), names_by_key, n=1):
        return f"the nearest is {names_by_key[matches[0]]!r}"
    return "its columns are " + ", ".join(repr(other[:40]) for other in names[:8]) + (", ..." if names[8:] else "")


def rechunk_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield tables of CHUNK_ROWS rows, as for a DataFrame, so that a frame and its file train the same model."""
    buffer = None
    for table in tables:
        buffer = table if buffer is None else pa.concat_tables([buffer, table])
        while len(buffer) >= limits.CHUNK_ROWS:
            yield buffer[: limits.CHUNK_ROWS]
            buffer = buffer[limits.CHUNK_ROWS :]
    if buffer:
        yield buffer


def prefetch_chunks[T](chunks: Iterator[T], paths: Iterable[Path]) -> Iterator[T]:
    """Read the next chunk of `paths` in a background thread while the caller processes the current one."""
    if not all(map(Path.is_file, paths)):  # Ctrl-C cannot interrupt a thread that blocks on a pipe
        yield from chunks
        return
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, chunks, None)
        while (chunk := future.result()) is not None:
            future = executor.submit(next, chunks, None)
            yield chunk


def group_chunks(chunks: Iterable[ArrowChunk]) -> Iterator[list[ArrowChunk]]:
    """Group consecutive chunks with equal schemas into at most CHUNK_ROWS rows."""
    for _, similar_chunks in groupby(chunks, lambda chunk: (chunk.table.schema, chunk.sparse_width)):
        group, row_count = list[ArrowChunk](), 0
        for chunk in similar_chunks:
            if row_count + len(chunk.table) > limits.CHUNK_ROWS:
                yield group
                group, row_count = [], 0
            group.append(chunk)
            row_count += len(chunk.table)
        yield group


def build_chunk(parts: list[ArrowChunk], scored: Sequence[str] = ()) -> Chunk:
    """Concatenate `parts`, and convert them to pandas or SciPy."""
    first, table = parts[0], pa.concat_tables(part.table for part in parts)
    index = pd.Index(first.numbers, name=f"{first.path} {first.unit}")
    if len(parts) > 1:
        index = pd.RangeIndex(1, len(table) + 1, name=f"the concatenation of {first.path} to {parts[-1].path} row")
    if first.sparse_width:
        values, ids = (np.array(pc.list_flatten(table[name])) for name in ("values", "ids"))
        offsets = np.append(0, np.cumsum(pc.list_value_length(table["ids"])))
        label = pd.Series(table["label"].to_numpy(), index) if "label" in table.column_names else None
        return Chunk(csr_array((values, ids, offsets), shape=(len(table), first.sparse_width)), label)
    features = {name: _to_feature(table[name], name in scored) for name in table.column_names}
    kept_table = pa.concat_tables(pa.table(part.kept) for part in parts)
    kept = {name: _to_series(kept_table[name]).array for name in first.kept}
    return Chunk(pd.DataFrame(features, index, copy=False), typed=pd.DataFrame(kept, index))


def _to_feature(column: pa.ChunkedArray, is_scored: bool) -> pd.api.extensions.ExtensionArray:
    """In dictionary-encoded text, convert blanks to null and merge duplicate values."""
    if column.type != ENCODED_TEXT:
        return _to_series(column).array
    text = column.chunk(0) if column.num_chunks == 1 else column.cast(TEXT).combine_chunks().dictionary_encode()
    if is_scored:  # the encoder handles blanks and duplicates, and a Categorical would take a fifth of the time
        return pd.arrays.ArrowExtensionArray(text)
    merged = pc.if_else(pc.equal(text.dictionary, ""), None, text.dictionary).dictionary_encode()
    codes = merged.indices.take(text.indices).fill_null(-1).to_numpy()
    return pd.Categorical.from_codes(codes, pd.Index(merged.dictionary.to_pandas()), validate=False)


def _to_series(column: pa.ChunkedArray) -> pd.Series:
    dtype = column.type
    if pa.types.is_map(dtype) or pa.types.is_struct(dtype):
        return pd.Series(column.to_pylist(), dtype=object)
    if pa.types.is_nested(dtype) or pa.types.is_decimal(dtype):  # by default these become Python objects
        return column.to_pandas(types_mapper=pd.ArrowDtype)
    if pa.types.is_integer(dtype) or pa.types.is_boolean(dtype):  # by default a null converts ids to floats
        return column.to_pandas(types_mapper=pd.ArrowDtype).convert_dtypes(dtype_backend="numpy_nullable")
    return column.to_pandas(date_as_object=False)
