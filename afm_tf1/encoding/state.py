"""Serializes column encoders as JSON values and numeric arrays. Loading validates them: a file may be damaged."""

from typing import Any

import numpy as np
import pyarrow as pa

from afm_tf1.encoding.categories import CategoryEncoder, ListEncoder
from afm_tf1.encoding.inference import ColumnEncoder
from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.encoding.quantities import DateEncoder, NumberEncoder, NumericEncoder, VectorEncoder
from afm_tf1.encoding.rows import compute_offsets
from afm_tf1.encoding.sparse import SparseEncoder
from afm_tf1.encoding.times import ORDERS, TIME_FORMATS

# Stored key: (attribute, type). The keys are the file format: changing one needs a new version and a migration.
# A NumPy type is an array of that dtype, and `list` is a list of strings.
type Schema = dict[str, tuple[str, Any]]
COLUMN: Schema = {"name": ("name", str), "has_missing": ("has_missing", bool)}
LIST_SYNTAX: Schema = {"list_syntax": ("list_syntax", str)}
BUCKETS: Schema = {"bucket_count": ("buckets", int)}
RARE_VALUES: Schema = {"rare_value_hashes": ("rare_value_hashes", np.uint32)}
SCALING: Schema = {"centers": ("centers", np.float64), "scales": ("scales", np.float64)}
CATEGORY: Schema = {
    "vocabulary": ("keys", list),
    "spellings": ("spellings", list),
    "normalizes_spaces": ("normalizes_spaces", bool),
}
QUANTITY: Schema = COLUMN | {
    "blend": ("blend", bool),
    "knots": ("knots", np.float64),
    "line": ("line", np.float64),
    "has_weekdays": ("has_weekdays", bool),
    "has_hours": ("has_hours", bool),
    "has_trend": ("has_trend", bool),
}
NUMBER: Schema = {
    "exact_values": ("exact_values", np.float64),
    "knots_only": ("knots_only", bool),
    "is_discrete": ("is_discrete", bool),
    "has_thousands_separator": ("has_thousands_separator", bool),
    "time_format": ("time_format", str),
    "cell_count": ("cell_count", int),
    "recurring_count": ("recurring_count", int),
}
DATE: Schema = {"date_order": ("order", str), "utc_offset": ("utc_offset", int | None)}
SPARSE: Schema = {
    "ids": ("ids", np.int64),
    "max_row_length": ("max_row_length", int),
    "log_threshold": ("log_threshold", float),
    "has_fields": ("has_fields", bool),
}
TYPES: dict[str, tuple[type, Schema]] = {
    "category": (CategoryEncoder, COLUMN | BUCKETS | RARE_VALUES | CATEGORY),
    "list": (ListEncoder, COLUMN | BUCKETS | RARE_VALUES | CATEGORY | LIST_SYNTAX),
    "number": (NumberEncoder, QUANTITY | BUCKETS | RARE_VALUES | NUMBER),
    "date": (DateEncoder, QUANTITY | DATE),
    "vector": (VectorEncoder, COLUMN | LIST_SYNTAX | SCALING),
    "sparse": (SparseEncoder, BUCKETS | SCALING | SPARSE),
}


def require_valid(condition: Any, description: str) -> None:
    if not condition:
        raise ValueError(f"invalid {description}")


def read_array(arrays: dict[str, np.ndarray], name: str, dtype: type) -> np.ndarray:
    array = arrays[name]
    require_valid(array.ndim == 1 and array.dtype == dtype and np.isfinite(array).all(), name)
    return array


def serialize_column(column: ColumnEncoder | SparseEncoder, index: int, arrays: dict[str, np.ndarray]) -> dict:
    """Add the arrays of the column at `index` to `arrays`, and return its JSON values."""
    type_name = next(name for name, (encoder_class, _) in TYPES.items() if type(column) is encoder_class)
    meta = {"type": type_name}
    for key, (attribute, value_type) in TYPES[type_name][1].items():
        value, name = getattr(column, attribute), f"columns/{index}/{key}"
        if value_type is list:
            encoded = [text.encode() for text in value]
            arrays[name] = np.frombuffer(b"".join(encoded), np.uint8)
            arrays[f"{name}_offsets"] = compute_offsets(np.fromiter(map(len, encoded), np.int64))
        elif value_type in np.sctypeDict.values():
            arrays[name] = value
        else:
            meta[key] = value
    return meta


def deserialize_column(meta: dict[str, Any], index: int, arrays: dict[str, np.ndarray]) -> Any:
    encoder_class, schema = TYPES[meta["type"]]
    values = {}
    for key, (attribute, value_type) in schema.items():
        name = f"columns/{index}/{key}"
        if value_type is list:
            data, offsets = read_array(arrays, name, np.uint8), read_array(arrays, f"{name}_offsets", np.int64)
            text = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
            text.validate(full=True)
            values[attribute] = text.to_numpy(zero_copy_only=False).tolist()
        elif value_type in np.sctypeDict.values():
            values[attribute] = read_array(arrays, name, value_type)
        else:
            require_valid(isinstance(meta[key], value_type), key)
            values[attribute] = meta[key]
    column = encoder_class(**values)
    _validate_column(column)
    return column


def _validate_column(column: ColumnEncoder | SparseEncoder) -> None:
    if isinstance(column, NumericEncoder):
        require_valid(len(column.knots) and (np.diff(column.knots) > 0).all() and len(column.line) in (0, 4), "knots")
    if isinstance(column, VectorEncoder | SparseEncoder):
        require_valid(0 < len(column.scales) == len(column.centers) and (column.scales > 0).all(), "scales")
    match column:
        case DateEncoder():
            require_valid(column.order in ("", *ORDERS), "date_order")
        case CategoryEncoder():
            _validate_vocabulary(column.keys, column.buckets)
        case NumberEncoder():
            _validate_vocabulary(column.exact_values.tolist(), column.buckets)
            require_valid(column.time_format in ("", *TIME_FORMATS), "time_format")
        case SparseEncoder():
            _validate_vocabulary(column.ids.tolist(), column.buckets)
            require_valid(len(column.scales) == len(column.ids) + column.buckets, "scales")
            require_valid(0 < column.max_row_length <= MAX_FIELDS, "max_row_length")
    if isinstance(column, NumericEncoder) and column.has_trend:
        require_valid(len(column.knot_times[1]) > 1, "has_trend")


def _validate_vocabulary(values: list[Any], bucket_count: int) -> None:
    require_valid(len(set(values) - {""}) == len(values), "vocabulary")
    require_valid(0 <= bucket_count < 2**31 and not (bucket_count and values), "bucket_count")
