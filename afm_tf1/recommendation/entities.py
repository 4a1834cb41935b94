"""The users or the items that a recommender knows, with their side columns."""

import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.categories import RARE_FEATURE, CategoryEncoder
from afm_tf1.encoding.cells import Cells
from afm_tf1.encoding.parsing import match_pattern
from afm_tf1.encoding.table import Table, is_records
from afm_tf1.explanation.embeddings import restore_integer_ids
from afm_tf1.persistence import archive
from afm_tf1.tuning.chunks import select_column

RARE_VALUE = "(rare)"
ID_TYPES = (int, str, uuid.UUID)  # a model file stores the indices
INTEGER, TEXT, UUID = range(len(ID_TYPES))
ESCAPED_FORMULA = re.compile(r"^'(?=\s*[-+=@])")  # the apostrophe that a CSV output has before such an id


def to_named_table(X: Any, description: str) -> Table:
    is_array = isinstance(X, np.ndarray | list | tuple) and not is_records(X)
    if is_array or sparse.issparse(X) or not (table := Table(X)).has_names:
        raise ValueError(f"{description} must be a pandas or polars data frame, since columns go by name")
    return table


def get_keys(cells: Cells) -> np.ndarray:
    """Each distinct value in the encoder's spelling, where 7, 7.0 and "7" are one."""
    return cells.keys.to_numpy(zero_copy_only=False)


def to_arrow_frame(table: Table, names: Sequence[str]) -> pd.DataFrame:
    """Some columns of any kind of table, in types that a model file can hold."""
    columns = {cells.name: cells.values.take(cells.codes) for cells in table.select(names, table.names)}
    return pd.DataFrame({name: pd.arrays.ArrowExtensionArray(x) for name, x in columns.items()}, range(len(table)))


@dataclass(frozen=True)
class EntityVocabulary:
    """The users, or the items. Each has a code, which is its index in `keys`."""

    role: str  # "user" or "item"
    name: str  # of the id column
    keys: pd.Index = field(default_factory=lambda: pd.Index([], dtype=object))
    side_table: pd.DataFrame | None = None  # the side columns, a row for each key
    id_types: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))  # for each key, see ID_TYPES

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def side_names(self) -> list[str]:
        return [] if self.side_table is None else list(self.side_table)

    @cached_property
    def ids(self) -> np.ndarray:
        return restore_ids(self.keys.to_numpy(), self.id_types)

    def select_ids(self, X: Any, source: str = "the log") -> Cells:
        cells = select_column(X, self.name, self.role, source)
        cells.reject_values(get_keys(cells) == "", f"is blank, but every row of {source} needs its {self.role}")
        return cells

    def find_codes(self, keys: np.ndarray) -> np.ndarray:
        """The code of each of `keys`, or -1."""
        codes = self.keys.get_indexer(pd.Index(keys, dtype=object))
        if escaped := [index for index in np.flatnonzero(codes < 0) if ESCAPED_FORMULA.match(keys[index])]:
            codes[escaped] = self.keys.get_indexer(pd.Index([key[1:] for key in keys[escaped]], dtype=object))
        return codes

    def encode_ids(self, X: Any) -> np.ndarray:
        cells = self.select_ids(X)
        return self.find_codes(get_keys(cells))[cells.codes].astype(np.int32)

    def add_side_table(self, X: Any, ignore: Sequence[str]) -> Self:
        """With a side table's rows, which replace any earlier ones for the same ids."""
        table = to_named_table(X, source := f"`{self.role}s`")
        cells = self.select_ids(table, source)
        keys = pd.Index(get_keys(cells)[cells.codes], dtype=object)
        cells.reject_values(
            np.isin(get_keys(cells), keys[keys.duplicated()]), f"has several rows in {source}: keep one"
        )
        names = [name for name in table.names if name not in (self.name, *ignore)]
        if len(self) and set(names) != set(self.side_names):
            raise ValueError(f"{source} has the side columns {names}, but the model was trained with {self.side_names}")
        extended = self._append_keys([(table, cells)])
        side_table = to_arrow_frame(table, names).set_axis(codes := extended.encode_ids(table))
        if self.side_table is not None:
            side_table = pd.concat([self.side_table.drop(codes, errors="ignore"), side_table])
        return replace(extended, side_table=side_table.reindex(range(len(extended))))

    def add_ids(self, tables: Iterable[Any], allow_missing_side_rows: bool = False) -> Self:
        """With the log's ids. By default, each needs a row in the side table if there is one."""

        def check_ids(table: Table) -> tuple[Table, Cells]:
            cells = self.select_ids(table)
            if self.side_table is not None and not allow_missing_side_rows:
                problem = f"has no row in `{self.role}s`: add one, even a blank one"
                cells.reject_values(self.find_codes(get_keys(cells)) < 0, problem)
            return table, cells

        return self._append_keys(check_ids(Table(table)) for table in tables)

    def _append_keys(self, columns: Iterable[tuple[Table, Cells]]) -> Self:
        keys, types, is_file = [self.keys.to_numpy()], [self.id_types], False
        for table, cells in columns:
            _reject_rounded_ids(cells)
            new = (in_order := pd.unique(cells.codes))[self.find_codes(get_keys(cells)[in_order]) < 0]
            keys.append(get_keys(cells)[new])
            types.append(infer_id_types(table, cells)[new])
            is_file = table.source != "row"
        is_first = ~(all_keys := pd.Index(np.concatenate(keys), dtype=object)).duplicated()
        id_types = np.concatenate(types)[is_first]
        if is_file:  # one type for all of the file's chunks
            id_types[len(self) :] = id_types[len(self) :].max(initial=INTEGER)
        return replace(self, keys=all_keys[is_first], id_types=id_types)

    def sort_keys(self, first_code: int) -> Self:
        """With the ids from `first_code` on in order of length and then of text, which sorts integers by value."""
        keys = self.keys.tolist()
        order = [*range(first_code), *sorted(range(first_code, len(keys)), key=lambda i: (len(keys[i]), keys[i]))]
        side_table = None if self.side_table is None else self.side_table.reindex(order).reset_index(drop=True)
        return replace(self, keys=self.keys[order], id_types=self.id_types[order], side_table=side_table)

    def to_frame(self, codes: np.ndarray) -> pd.DataFrame:
        """The id and the side columns, which are blank for a code of -1."""
        side_table = (
            pd.DataFrame(index=range(len(codes))) if self.side_table is None else self.side_table.reindex(codes)
        )
        return side_table.reset_index(drop=True).assign(
            **{self.name: np.where(codes < 0, "", self.keys.to_numpy()[codes])}
        )

    def drop_unused_values(self, encoder: FeatureEncoder) -> Self:
        """Erase the side columns that `encoder` left out, and the categories that it has no feature for."""
        if self.side_table is None:
            return self
        columns, encoders = dict(self.side_table), dict(zip(encoder.field_names, encoder.columns_, strict=True))
        for cells in Table(self.side_table).select(self.side_names, self.side_names):
            if not (column := encoders.get(cells.name)):
                columns[cells.name] = np.nan  # an update needs the name
            elif type(column) is CategoryEncoder and (is_rare := column.lookup(cells.keys) == RARE_FEATURE).any():
                columns[cells.name] = np.where(is_rare, RARE_VALUE, get_keys(cells))[cells.codes]
        return replace(self, side_table=pd.DataFrame(columns, self.side_table.index))

    def pack(self) -> tuple[archive.Header, archive.Arrays]:
        frame = self.to_frame(np.arange(len(self)))
        table, sink = pa.table(dict(to_arrow_frame(Table(frame), list(frame)))), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        arrays = {f"{self.role}s": np.frombuffer(sink.getvalue(), np.uint8), f"{self.role}_id_types": self.id_types}
        return {f"{self.role}s": {"name": self.name, "has_table": self.side_table is not None}}, arrays

    @classmethod
    def unpack(cls, role: str, header: archive.Header, arrays: archive.Arrays) -> Self:
        header, table = header[f"{role}s"], pa.ipc.open_stream(arrays[f"{role}s"].tobytes()).read_all()
        table.validate(full=True)
        side_table = table.to_pandas(types_mapper=pd.ArrowDtype)
        keys = pd.Index(side_table.pop(header["name"]).to_numpy(object), dtype=object)
        if (id_types := arrays.get(f"{role}_id_types")) is None:  # format version 2 has one type for all ids
            is_text = header["has_text"] or restore_integer_ids(keys).dtype == object
            id_types = np.full(len(keys), TEXT if is_text else INTEGER, np.uint8)
        if id_types.shape != keys.shape or id_types.dtype != np.uint8 or id_types.max() >= len(ID_TYPES):
            raise ValueError(f"the types of its {role} ids are not valid")
        return cls(role, header["name"], keys, side_table if header["has_table"] else None, id_types)


def infer_id_types(table: Table, cells: Cells) -> np.ndarray:
    """For each distinct id, its index in ID_TYPES. A file's cells are all text, so there the spelling decides."""
    if pa.types.is_integer(cells.values.type) and not cells.values.null_count:
        return np.full(len(cells.values), INTEGER, np.uint8)
    is_integer = match_pattern(cells.keys, r"^(0|-?[1-9]\d*)$")
    if table.source != "row":
        return np.full(len(is_integer), INTEGER if is_integer.all() else TEXT, np.uint8)
    is_text = pa.types.is_large_string(cells.values.type)
    types = np.full(len(is_integer), TEXT if is_text else INTEGER, np.uint8)
    is_pandas_text = is_text and isinstance(table.data, pd.DataFrame)
    if is_pandas_text and (column := table.data.iloc[:, table.names.index(cells.name)]).dtype == object:
        values = column.to_numpy()[np.unique(cells.codes, return_index=True)[1]]
        types[:] = [INTEGER if isinstance(x, Number) else UUID if isinstance(x, uuid.UUID) else TEXT for x in values]
    return np.where((types == INTEGER) & ~is_integer, np.uint8(TEXT), types)


def restore_ids(keys: np.ndarray, types: np.ndarray) -> np.ndarray:
    """Ids in the types that they were given in."""
    ids = [ID_TYPES[index](key) for key, index in zip(keys, types.tolist(), strict=True)]
    return pd.Index(ids, None if (types == INTEGER).all() and ids else object).to_numpy()


def _reject_rounded_ids(cells: Cells) -> None:
    """A spreadsheet shows a long number as 9.78085E+12, and saves it so. Different ids then become one."""
    is_rounded = match_pattern(cells.keys, r"^([1-9]\d{5}0{6,}|\d\.\d{1,5}[eE]\+\d\d)$")
    if is_rounded.sum() > max(1, match_pattern(cells.keys, r"^\d{12,}$").sum() / 2):
        cells.reject_values(is_rounded, "is an id that a spreadsheet has rounded: export the column as text")
