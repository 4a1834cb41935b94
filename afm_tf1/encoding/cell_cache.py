"""Encodes a few dicts by looking up each cell's entries. On so few rows, the column encoders' fixed costs dominate."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from afm_tf1.encoding.rows import Rows, compute_offsets

if TYPE_CHECKING:
    from afm_tf1.encoding.encoder import FeatureEncoder

MAX_ROWS = 256  # of a call
MAX_CACHED_CELLS, MAX_TEXT_LENGTH = 2000, 200  # for each column, and of each cell
ENTRY = np.dtype([("index", np.int32), ("value", np.float32), ("field", np.uint8)], align=True)
CELL_TYPES = {str, int, float, bool, type(None)}


class CellCache:
    """For one state of an encoder. Calls may be concurrent, so a full cache is replaced and not cleared."""

    def __init__(self, field_count: int) -> None:
        self._entries: list[dict[tuple[type, Any], bytes]] = [{} for _ in range(field_count)]

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return CellCache, (len(self._entries),)  # a pickle must hold no scored cells

    def encode_records(self, encoder: FeatureEncoder, records: Sequence[Mapping[Any, Any]]) -> Rows | None:
        """As `encoder.encode`. None if there are many rows, or if a cell is absent or is not a plain value."""
        if len(records) > MAX_ROWS:
            return None
        try:  # True equals 1, so the key has the type; NaN equals nothing, so it becomes None
            keys = [
                [(type(x), x if x == x else None) for x in (row[name] for row in records)]
                for name in encoder.field_names
            ]
        except KeyError, ValueError, TypeError:  # the last two from comparing an array or pandas' NA
            return None
        if not CELL_TYPES.issuperset(cell_type for column in keys for cell_type, _ in column):
            return None
        cells = [list(map(entries.get, column)) for entries, column in zip(self._entries, keys, strict=True)]
        if fields := [field for field, column in enumerate(cells) if None in column]:
            coded = encoder.encode_cells(records, fields=fields)
            entries = np.zeros(len(coded.cells.index), ENTRY)
            entries["index"], entries["value"], start = coded.cells.index, coded.cells.value, coded.cells.start
            for field, codes in zip(fields, coded.codes, strict=True):
                entries["field"] = field
                cells[field] = [entries[start[code] : start[code + 1]].tobytes() for code in codes]
                self._store_cells(field, keys[field], cells[field])
        rows = [b"".join(row) for row in zip(*cells, strict=True)]
        entries = np.frombuffer(b"".join(rows), ENTRY)
        index, value, entry_fields = (entries[name].copy() for name in ("index", "value", "field"))
        start = compute_offsets(np.array([len(row) // ENTRY.itemsize for row in rows]))
        return Rows(start, index, value, None if encoder.is_single else entry_fields)

    def _store_cells(self, field: int, keys: list[tuple[type, Any]], cells: list[Any]) -> None:
        if len(self._entries[field]) > MAX_CACHED_CELLS:
            self._entries[field] = {}
        for key, cell in zip(keys, cells, strict=True):
            if key[0] is not str or len(key[1]) <= MAX_TEXT_LENGTH:
                self._entries[field][key] = cell
