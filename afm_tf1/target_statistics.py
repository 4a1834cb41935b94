"""Label statistics of cells, in a hash table of fixed size. A cell is a value of a field or of a pair of fields.

A row has C cells: one for each of its F fields, then one for each of PAIR_COUNT selected pairs. A field's value is its
features, or for a binned number its bin. Cells are counted in NumPy and looked up in the graph, so the functions that
both use are written with operators alone.
"""

from typing import Any

import numpy as np
import pandas as pd

from afm_tf1.backend import tf
from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.encoding.rows import Rows, get_entry_fields
from afm_tf1.fields import sum_by_field
from afm_tf1.graph import Network, Weights

PAIR_COUNT = 32
BUCKET_COUNT, BUCKET_SIZE = 2**17, 4  # a full bucket keeps the cells with the most rows
# An entry of the table is a key's quotient by BUCKET_COUNT, then the sums of weight x label, of weight and of rows.
SHAPES = {
    "statistics/table": [BUCKET_COUNT, BUCKET_SIZE, 4],
    "statistics/pairs": [PAIR_COUNT, 2],  # field indices; MAX_FIELDS in an unused pair
    "statistics/label_moments": [2],  # the mean and the standard deviation that standardize the labels
}
PRIME = 2**31 - 1  # the modulus of the keys; the key 0 marks an absent cell
MIN_VALUE = 0.5  # of a feature that is part of its field's key, such as a number's nearest knot
PRIOR_COUNTS = (1.0, 20.0)  # each shrinks a cell's mean label toward the mean of all rows
INPUT_COUNT = 2 * len(PRIOR_COUNTS) + 1  # for each cell
DIFFERENCE_SCALE = 8  # in bins; a larger difference saturates


def create_statistics_weights(feature_size: int) -> Weights:
    """`positions` is 0, except for the knots of binned numbers. A number's interpolated position is its bin."""
    shapes = SHAPES | {"statistics/positions": [feature_size]}
    return {name: tf.Variable(tf.zeros(shape), trainable=False) for name, shape in shapes.items()}


def _hash_features(index: Any) -> Any:
    for _ in range(3):
        index = (index * 1_103_515_245 + 12_345) % PRIME
        index = index * index % PRIME
    return index


def combine_keys(first: Any, second: Any, is_present: Any) -> Any:
    """The key of a cell, from the keys of its two fields. For a single field, both are the same."""
    return (first + second) % PRIME * is_present


def _select_key(feature_hash: Any, bin_index: Any, field: Any, is_binned: Any) -> Any:
    return feature_hash + is_binned * (_hash_features(PRIME - bin_index * MAX_FIELDS - field) - feature_hash)


def compute_field_keys(rows: Rows, positions: np.ndarray) -> np.ndarray:
    """2 x N x F, the keys and the bins, for the F fields that `rows` have and a last column of zeros."""
    field = get_entry_fields(rows)
    N, width = len(rows), int(field.max(initial=0)) + 2
    cell = np.repeat(np.arange(N) * width, rows.lengths) + field
    hashes = _hash_features(np.arange(len(positions)))[rows.index] * (rows.value >= MIN_VALUE)
    feature_hash, bin_index = (
        np.bincount(cell, terms, N * width).astype(np.int64).reshape(N, width)
        for terms in (hashes, positions[rows.index].astype(np.float64) * rows.value)
    )
    return np.stack([_select_key(feature_hash, bin_index, np.arange(width), bin_index > 0), bin_index])


def _compare_bins(first: Any, second: Any, are_binned: Any) -> Any:
    """Between -1 and 1. Of two related amounts, such as a price and a valuation, it follows their ratio."""
    return are_binned * (first - second) / (abs(first - second) + DIFFERENCE_SCALE)


def compute_cells(field_keys: np.ndarray, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The N x C keys and differences of bins, for `fields` of C x 2."""
    (first, first_bin), (second, second_bin) = (field_keys.take(each, axis=2, mode="clip") for each in fields.T)
    difference = _compare_bins(first_bin, second_bin, first_bin * second_bin > 0).astype(np.float32)
    return combine_keys(first, second, (first > 0) & (second > 0)), difference


def compute_inputs(label_sum: Any, weight_sum: Any, row_count: Any, is_present: Any, difference: Any) -> list[Any]:
    """For each of PRIOR_COUNTS, the cell's shrunken mean label and the prior's share in it; then `difference`."""
    mean, prior_shares = label_sum / (abs(weight_sum) + 1e-12), [prior / (row_count + prior) for prior in PRIOR_COUNTS]
    return [*(x * is_present for share in prior_shares for x in (mean * (1 - share), share)), difference]


def build_statistics_lookup(network: Network, field_count: int) -> tf.Tensor:
    """N x C x INPUT_COUNT, from the table. Training feeds this tensor, so that no row reads its own label."""
    F = network.fieldSize
    is_key = tf.cast(network.featureValue >= MIN_VALUE, tf.float64)
    hashes = tf.cast(_hash_features(tf.cast(network.featureIndex, tf.int64)), tf.float64) * is_key  # exact in float64
    positions = tf.cast(tf.gather(network.weights["statistics/positions"], network.featureIndex), tf.float64)
    # From here on the rows are the last axis, since ops along a short last axis are several times as slow.
    feature_hash, bin_index = (
        tf.cast(tf.transpose(tf.squeeze(sum_by_field(x[..., None], network.featureField, F), 2)), tf.int64)
        for x in (hashes, positions * tf.cast(network.featureValue, tf.float64))
    )
    field_keys = _select_key(feature_hash, bin_index, np.arange(F)[:, None], tf.cast(bin_index > 0, tf.int64))
    fields = tf.minimum(tf.concat([np.indices((field_count, 2), np.int32)[0], get_pair_fields(network)], 0), F)
    padded = [tf.pad(x, [[0, 1], [0, 0]]) for x in (field_keys, tf.cast(bin_index, tf.float32))]
    first, second, first_bin, second_bin = (tf.gather(x, fields[:, i]) for x in padded for i in range(2))
    difference = _compare_bins(first_bin, second_bin, tf.sign(first_bin * second_bin))
    keys = combine_keys(first, second, is_present := tf.cast((first > 0) & (second > 0), tf.int64))
    key_quotient = keys // BUCKET_COUNT
    buckets = tf.gather(network.weights["statistics/table"], keys - key_quotient * BUCKET_COUNT)
    quotient, *sums = tf.unstack(tf.transpose(buckets, [3, 2, 0, 1]))  # each BUCKET_SIZE x C x N
    is_match = tf.cast(tf.equal(quotient, tf.cast(key_quotient, tf.float32)), tf.float32)
    label_sum, weight_sum, row_count = (tf.reduce_sum(x * is_match, axis=0) for x in sums)
    inputs = compute_inputs(label_sum, weight_sum, row_count, tf.cast(is_present, tf.float32), difference)
    inputs = tf.transpose(tf.stack(inputs), [2, 1, 0])
    return tf.placeholder_with_default(inputs, [None, field_count + PAIR_COUNT, INPUT_COUNT], "statistics")


def get_pair_fields(network: Network) -> tf.Tensor:
    return tf.cast(network.weights["statistics/pairs"], tf.int32)


def pack_table(keys: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`statistics/table`, from M keys and their M x 3 sums, and whether each is stored.

    Of equal keys, the one with the most rows is stored, or else the first.
    """
    order = np.lexsort((-sums[:, 2], keys % BUCKET_COUNT))
    order = order[~pd.Index(keys[order]).duplicated()]
    quotient, bucket = np.divmod(keys[order], BUCKET_COUNT)
    rank = np.arange(len(order)) - bucket.searchsorted(bucket)
    table, fits = np.zeros(SHAPES["statistics/table"], np.float32), rank < BUCKET_SIZE
    table[bucket[fits], rank[fits]] = np.column_stack([quotient, sums[order]])[fits]
    return table, np.bincount(order[fits], minlength=len(keys)) > 0


def unpack_table(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bucket, _ = is_used = np.nonzero(table[..., 3])
    return table[is_used][:, 0].astype(np.int64) * BUCKET_COUNT + bucket, table[is_used][:, 1:]
