"""Expand paths, choose each file's reader, and concatenate the files into one stream of chunks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from afm_tf1.readers.chunks import (
    TEXT,
    ArrowChunk,
    Chunk,
    ColumnSelection,
    NoRowsError,
    build_chunk,
    group_chunks,
    match_names,
    prefetch_chunks,
)
from afm_tf1.readers.delimited import read_delimited
from afm_tf1.readers.json_lines import JsonLinesReader, is_json
from afm_tf1.readers.layout import Layout, detect_layout
from afm_tf1.readers.parquet import is_parquet, read_parquet
from afm_tf1.readers.paths import expand_paths, parse_partitions
from afm_tf1.readers.sparse import is_sparse, read_sparse_chunks, reject_vowpal_wabbit
from afm_tf1.readers.text import FileFormat, read_text

DEFAULT_FORMAT = FileFormat()
MAX_UNMERGED_FILES = 32
SHORT_HEAD_LINES = 5


def read_table(path: str | Path, **format_flags: Any) -> pd.DataFrame:
    """Read a whole table into a frame that is indexed by line number. Cells of text files stay text.

    Args:
        path: A file, directory or glob of text tables, JSON Lines or Parquet.
        **format_flags: `sep`, `decimal`, `encoding` and `no_header`, as in `FileFormat`.
    """
    frames = []
    for parts in _read_groups([path], FileFormat(**format_flags), ColumnSelection()):
        if parts[0].sparse_width:
            raise ValueError(f"{path} is sparse text, not a table: use read_sparse")
        frame = cast(pd.DataFrame, build_chunk(parts).features)
        frames.append(frame if len(parts) == 1 else frame.set_axis(np.concatenate([part.numbers for part in parts])))
    # `concat` converts categorical columns with different categories to strings.
    return pd.concat(frames).astype(dict.fromkeys(frames[0].select_dtypes("category"), "category"))


def read_sparse(path: str | Path) -> tuple[csr_array, np.ndarray | None]:
    """Read a whole sparse file, and return its features and its labels (None if it has no labels).

    Args:
        path: A libFM, libSVM or libFFM file. A feature's column is its id, plus 10**15 times its libFFM field.
    """
    chunks = [build_chunk([part]) for part in read_sparse_chunks(Path(path), *read_text(Path(path), None))]
    labels = None if chunks[0].label is None else np.concatenate([chunk.label for chunk in chunks])
    return vstack([chunk.features for chunk in chunks], format="csr"), labels


def read_chunks(
    patterns: Sequence[str | Path],
    file_format: FileFormat = DEFAULT_FORMAT,
    *,
    expect: Sequence[str] = (),
    keep: Sequence[str] = (),
    ignore: Sequence[str] = (),
    scored: Sequence[str] = (),
    is_used: Callable[[str], bool] | None = None,
) -> Iterator[Chunk]:
    """Stream files as chunks, with the columns in the first file's order.

    Names in `expect`, `keep` and `ignore` match in any letter case, and locate a header below a title.

    Args:
        patterns: Files, directories and globs, which are read in this order.
        file_format: The options for text files.
        expect: Columns that every table must have.
        keep: Required columns that are also returned unmodified, in `Chunk.typed`.
        ignore: Optional columns, which do not count towards the limit on fields.
        scored: Columns that only a fitted encoder reads. They may be returned as Arrow dictionaries.
        is_used: Whether the caller needs a column's values. Other Parquet columns are not loaded, and are all null.
    """
    selection = ColumnSelection(expect, keep, ignore, lambda name: name in keep or not is_used or is_used(name))
    return (build_chunk(parts, scored) for parts in _read_groups(patterns, file_format, selection))


def _read_groups(
    patterns: Sequence[str | Path], file_format: FileFormat, selection: ColumnSelection
) -> Iterator[list[ArrowChunk]]:
    """Return the parts of each chunk. Many small files share a chunk, since each chunk has a fixed cost."""
    paths = expand_paths(patterns)
    chunks = _align_columns(_FileReader(paths, file_format).read(patterns, selection))
    groups = group_chunks(chunks) if len(paths) > MAX_UNMERGED_FILES else ([chunk] for chunk in chunks)
    return prefetch_chunks(groups, paths)


class _FileReader:
    """Reads each of `paths` with the reader for its format."""

    def __init__(self, paths: list[Path], file_format: FileFormat) -> None:
        self.paths, self.file_format = paths, file_format
        self.json_reader = JsonLinesReader(paths, file_format.encoding)
        self.layout: Layout | None = None  # of the previous text table

    def read(self, patterns: Sequence[str | Path], selection: ColumnSelection) -> Iterator[ArrowChunk]:
        errors = []
        for path, partition in zip(self.paths, parse_partitions(self.paths, patterns, selection), strict=True):
            try:
                for chunk in self._read_file(path, replace(selection, partition_columns=list(partition))):
                    yield _add_partition_columns(chunk, partition, selection.keep)
            except NoRowsError as error:
                errors.append(error)
        if len(errors) == len(self.paths):
            raise errors[-1]

    def _read_file(self, path: Path, selection: ColumnSelection) -> Iterator[ArrowChunk]:
        if is_parquet(path):
            return read_parquet(path, selection)
        head, blocks = read_text(path, self.file_format.encoding)
        if not self.file_format.sep:
            if is_json(head):
                return self.json_reader.read(path, blocks, selection)
            reject_vowpal_wabbit(path, head)
        if is_sparse(head, self.file_format):
            if selection.keep:
                raise ValueError(f"{path} is sparse text, so it has no column {selection.keep[0]!r} to keep")
            return read_sparse_chunks(path, head, blocks)
        # Detection takes longer than parsing a small file, so a few lines may confirm the previous file's layout.
        if not self.layout or self.layout != detect_layout(head[:SHORT_HEAD_LINES], self.file_format, selection.names):
            self.layout = detect_layout(head, self.file_format, selection.names)
        if not self.layout:
            raise NoRowsError(f"{path} has no rows that can be read as a table")
        return read_delimited(path, self.layout, blocks, self.file_format, selection)


def _add_partition_columns(chunk: ArrowChunk, partition: dict[str, str], keep: Sequence[str]) -> ArrowChunk:
    if chunk.sparse_width:
        return chunk
    table, kept = chunk.table, dict(chunk.kept)
    for name, value in partition.items():
        if name not in table.column_names:
            kept[name] = pa.repeat(pa.scalar(value, TEXT), len(table))
            table = table.append_column(name, kept[name].dictionary_encode())
    return replace(chunk, table=table, kept={name: kept[name] for name in keep})


def _align_columns(chunks: Iterator[ArrowChunk]) -> Iterator[ArrowChunk]:
    first_path, columns = None, None
    for chunk in chunks:
        names = None if chunk.sparse_width else chunk.table.column_names
        if not first_path:
            first_path, columns = chunk.path, names
        if names == columns:
            yield chunk
            continue
        if names is None or columns is None:
            raise ValueError(f"{first_path} and {chunk.path} are incompatible: one is a table, one is sparse text")
        names = match_names(names, columns)
        if difference := sorted(set(names) ^ set(columns)):
            raise ValueError(f"{first_path} and {chunk.path} have different columns: only one has {difference[0]!r}")
        yield replace(chunk, table=chunk.table.rename_columns(names).select(columns))
