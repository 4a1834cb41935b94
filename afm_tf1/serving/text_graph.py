"""The inputs of a SavedModel: the encoder's text parsing and lookups, and sparse rows, as TensorFlow ops."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.encoding import FeatureEncoder, parsing, times
from afm_tf1.encoding.categories import FIRST_KEY, RARE_FEATURE, CategoryEncoder, ListEncoder
from afm_tf1.encoding.entries import MISSING_FEATURE
from afm_tf1.encoding.inference import ColumnEncoder
from afm_tf1.encoding.limits import FIELD_STEP, MAX_FIELDS, MAX_LIST_LENGTH
from afm_tf1.encoding.quantities import (
    DateEncoder,
    NumberEncoder,
    VectorEncoder,
)
from afm_tf1.encoding.sparse import SparseEncoder
from afm_tf1.serving.feature_graph import Tensor, encode_fields


class RawInputs(NamedTuple):
    """Placeholders by column name, and the N x S index, value and field that `encode` gives with `blend=True`."""

    typed: dict[str, Tensor]
    text: dict[str, Tensor]  # feed either these or the typed ones
    index: Tensor
    value: Tensor  # zero is padding
    field: Tensor | None


def build_raw_inputs(encoder: FeatureEncoder) -> RawInputs:
    """Run `tf.tables_initializer()` before use."""
    if encoder.sparse_:
        ids = tf.placeholder(tf.int64, [None, None], "ids")
        values = tf.placeholder(tf.float32, [None, None], "values")
        typed = {"ids": ids, "values": values}
        if encoder.sparse_.has_fields:
            typed["fields"] = tf.placeholder(tf.int64, [None, None], "fields")
            ids += typed["fields"] * FIELD_STEP
        return RawInputs(typed, {}, *_encode_sparse(encoder.sparse_, ids, values), None)
    typed, text = {}, {}
    for field, column in enumerate(encoder.columns_):
        # Op names allow few characters, so the column name is used only as the dictionary key.
        text[column.name] = tf.placeholder(tf.string, [None], f"column_{field}")
        typed[column.name] = _create_typed_input(column, text[column.name])
    parsed = [_parse_column(column, typed[column.name]) for column in encoder.columns_]
    return RawInputs(typed, text, *encode_fields(encoder, parsed, _lookup_numbers))


def _create_typed_input(column: ColumnEncoder, text: Tensor) -> Tensor:
    """Numbers are read from the text unless they are fed."""
    if isinstance(column, NumberEncoder):
        return tf.placeholder_with_default(_read_numbers(column.name, text, column.has_thousands_separator), [None])
    if not isinstance(column, VectorEncoder):
        return text
    length, blank = len(column.scales), tf.strings.regex_full_match(_to_keys(text), parsing.BLANK_VECTOR)
    items = _split_items(column, tf.where_v2(blank, "|".join(["nan"] * length), text))
    message = f"column {column.name!r} takes vectors of {length} numbers"
    numbers = _read_numbers(
        column.name, assert_condition(items.values, tf.equal(items.row_lengths(), length), message), True
    )
    return tf.placeholder_with_default(tf.reshape(numbers, [-1, length]), [None, length])


def _parse_column(column: ColumnEncoder, cells: Tensor) -> Any:
    """What `encode_fields` takes for the column."""
    if isinstance(column, ListEncoder):
        return _parse_lists(column, cells)
    if isinstance(column, CategoryEncoder):
        return _lookup_keys(column, _to_keys(cells))
    if isinstance(column, DateEncoder):
        return _parse_dates(column, _to_keys(cells))
    return assert_condition(cells, ~tf.math.is_inf(cells), f"column {column.name!r} has an infinite value")


def assert_condition(tensor: Tensor, condition: Tensor, message: str) -> Tensor:
    with tf.control_dependencies([tf.Assert(tf.reduce_all(condition), [message])]):
        return tf.identity(tensor)


def _create_lookup_table(mapping: dict[Any, Any], default: int | str) -> Any:
    key_type, value_type = (tf.string if isinstance(x, str) else tf.int64 for x in (next(iter(mapping)), default))
    entries = tf.lookup.KeyValueTensorInitializer(list(mapping), list(mapping.values()), key_type, value_type)
    return tf.lookup.StaticHashTable(entries, default)


def _apply_rewrites(text: Tensor, rewrites: parsing.Rewrites) -> Tensor:
    for pattern, replacement in rewrites:
        text = tf.strings.regex_replace(text, pattern, replacement)
    return text


def _apply_rules(text: Tensor, rules: parsing.Rules) -> Tensor:
    for pattern, rewrites in rules:
        matches = tf.strings.regex_full_match(text, f"(?s:.*)(?:{pattern})(?s:.*)")
        text = tf.tensor_scatter_nd_update(text, tf.where_v2(matches), _apply_rewrites(text[matches], rewrites))
    return text


def _to_keys(text: Tensor) -> Tensor:
    return _apply_rewrites(text, [(f"^[{parsing.SPACES}]+|[{parsing.SPACES}]+$", ""), *parsing.KEY_REWRITES])


def _lookup_keys(column: CategoryEncoder, keys: Tensor) -> Tensor:
    keys = _apply_rules(keys, column.key_rules)
    if column.buckets:
        hashed = FIRST_KEY + tf.strings.to_hash_bucket_fast(keys, column.buckets)
        return tf.where_v2(tf.equal(keys, ""), np.int64(MISSING_FEATURE), hashed)
    index = _create_lookup_table(column.map_notations(), RARE_FEATURE).lookup(keys)
    if not column.keys:
        return index
    unseen = tf.equal(index, RARE_FEATURE)
    found = _create_lookup_table(column.normalized_features, RARE_FEATURE).lookup(
        _normalize_keys(keys[unseen], column.normalized_features)
    )
    return tf.tensor_scatter_nd_update(index, tf.where_v2(unseen), found)


def _normalize_keys(keys: Tensor, known: Iterable[str]) -> Tensor:
    """As `parsing.normalize_keys`, by a table of the characters in `known`: TensorFlow has no Unicode normalization."""
    alphabet = set("".join([*known, *parsing.BOOLEANS, "0"]))
    folded = {letter: other for letter, other in _build_folding_table().items() if alphabet.issuperset(other)}
    letters = tf.strings.unicode_split(keys, "UTF-8")
    found = _create_lookup_table(folded, "").lookup(letters.values)
    letters = letters.with_values(tf.where_v2(tf.equal(found, ""), letters.values, found))
    return _apply_rewrites(tf.strings.reduce_join(letters, axis=1), parsing.NORMALIZING_REWRITES)


@cache
def _build_folding_table() -> dict[str, str]:
    return {c: folded for c in map(chr, range(0x30000)) if (folded := parsing.fold_text(c)) != c}


def _read_numbers(name: str, text: Tensor, has_thousands_separator: bool) -> Tensor:
    keys = _apply_rewrites(_to_keys(text), [*parsing.BOOLEAN_REWRITES, (parsing.MISSING, "nan")])
    keys = _apply_rules(keys, [(parsing.DECORATED, parsing.DECORATIONS)])
    is_number = tf.strings.regex_full_match(keys, f"nan|{parsing.NUMBER}|{parsing.GROUPED}")
    if not has_thousands_separator:
        is_number &= ~tf.strings.regex_full_match(keys, parsing.ONE_COMMA)
    keys = assert_condition(keys, is_number, f"column {name!r} takes numbers such as 1234.5")
    return tf.strings.to_number(_apply_rewrites(keys, [("[, ]", "")]), tf.float64)


def _split_items(column: ListEncoder | VectorEncoder, cells: Tensor) -> Tensor:
    text = _apply_rules(_to_keys(cells), parsing.build_list_rules(column.list_syntax))
    return tf.strings.split(text, parsing.LIST_SEPARATOR, result_type="RaggedTensor")


def _deduplicate_in_rows(rows: Tensor, items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct (row, item) pairs, and the index of each input item among them."""
    distinct, codes = tf.unique(items, tf.int64)
    base = tf.size(distinct, out_type=tf.int64) + 1
    pairs, inverse = tf.unique(rows * base + codes)
    return pairs // base, tf.gather(distinct, pairs % base), inverse


def _pad_entries(entries: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    """Entries as an N x longest matrix, padded with zeros. It has one slot even when there are no entries."""
    count = tf.shape(like, out_type=tf.int64)[0]
    ragged = tf.RaggedTensor.from_value_rowids(entries, rows, count, validate=False)
    return ragged.to_tensor(shape=tf.maximum(ragged.bounding_shape(), [0, 1]))


def _parse_lists(column: ListEncoder, cells: Tensor) -> tuple[Tensor, Tensor]:
    lists = _split_items(column, cells)
    keys = _to_keys(lists.values)
    non_empty = tf.not_equal(keys, "")
    rows, keys, _ = _deduplicate_in_rows(lists.value_rowids()[non_empty], keys[non_empty])
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(rows, tf.float32), rows, tf.size(cells))
    too_long = f"column {column.name!r} has a list of more than {MAX_LIST_LENGTH} items"
    rows = assert_condition(rows, lengths <= MAX_LIST_LENGTH, too_long)
    index = _pad_entries(tf.cast(_lookup_keys(column, keys), tf.int32), rows, cells)
    return index, _pad_entries(tf.ones_like(rows, tf.bool), rows, cells)


def _lookup_numbers(column: NumberEncoder, numbers: Tensor) -> Tensor:
    if column.buckets:
        is_integer = tf.equal(numbers, tf.floor(numbers)) & (tf.abs(numbers) < parsing.MAX_EXACT_INTEGER)
        keys = tf.strings.as_string(tf.cast(tf.where_v2(is_integer, numbers, 0), tf.int64))
        return tf.where_v2(
            is_integer, column.first_exact_feature + tf.strings.to_hash_bucket_fast(keys, column.buckets), 0
        )
    values, features = column.sorted_exact_values
    found = tf.searchsorted(values[:-1], numbers)
    return tf.where_v2(tf.equal(tf.gather(values, found), numbers), tf.gather(features, found), 0)


def _parse_dates(column: DateEncoder, keys: Tensor) -> Tensor:
    present = ~tf.strings.regex_full_match(keys, parsing.MISSING)
    message = f"column {column.name!r} takes dates such as 2024-01-31 or 2024-01-31T18:30:00Z"
    text = _apply_rules(
        tf.where_v2(present, keys, "1970-01-01"), times.CLEANUP_RULES + times.build_date_rules(column.order)
    )
    text = assert_condition(text, tf.strings.regex_full_match(text, times.DATE), message)
    parts = (_apply_rewrites(text, [(times.DATE, part)]) for part in times.DATE_PARTS.split())
    seconds, is_valid = times.compute_epoch_seconds(*(tf.strings.to_number(part, tf.float64) for part in parts))
    return tf.where_v2(present, assert_condition(seconds, is_valid, message), np.float64(np.nan))


def _encode_sparse(features: SparseEncoder, ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    values = assert_condition(values, tf.math.is_finite(values), "a value is NaN or infinite")
    values = assert_condition(values, tf.equal(tf.shape(ids), tf.shape(values)), "ids and values differ in shape")
    non_empty = tf.where_v2(tf.not_equal(values, 0))
    rows, distinct, inverse = _deduplicate_in_rows(non_empty[:, 0], tf.gather_nd(ids, non_empty))
    sums = tf.math.unsorted_segment_sum(tf.gather_nd(values, non_empty), inverse, tf.size(rows))
    if features.buckets:
        index = tf.strings.to_hash_bucket_fast(tf.strings.as_string(distinct), features.buckets)
    else:
        index = _create_lookup_table({id: feature for feature, id in enumerate(features.ids.tolist())}, -1).lookup(
            distinct
        )
    kept = (index >= 0) & tf.not_equal(sums, 0)
    rows, index = rows[kept], tf.cast(index[kept], tf.int32)
    scaled = (tf.cast(sums[kept], tf.float64) - tf.gather(features.centers, index)) / tf.gather(features.scales, index)
    excess = tf.maximum(tf.abs(scaled) - features.log_threshold, 0)
    value = tf.cast(
        tf.sign(scaled) * (tf.minimum(tf.abs(scaled), features.log_threshold) + tf.math.log1p(excess)), tf.float32
    )
    index, value = _pad_entries(index, rows, ids), _pad_entries(value, rows, ids)
    return assert_condition(
        index, tf.shape(index)[1] <= MAX_FIELDS, f"a row has more than {MAX_FIELDS} features"
    ), value
