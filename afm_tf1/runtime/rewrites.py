"""The rules that replace ops by faster ops with the same values, so that `graph.py` needs no speed tricks."""

from afm_tf1.backend import tf
from afm_tf1.runtime.pair_rewrites import ELEMENTWISE_RULES, PAIR_RULES
from afm_tf1.runtime.rewriter import Resolver, Rule, get_shape


def _get_uniform_value(tensor: tf.Tensor) -> float | None:
    """The value of every element, if the graph fixes it. The `featureValue` of one-hot rows is a OnesLike op."""
    op = tensor.op
    if op.type == "OnesLike":
        return 1.0
    if op.type == "Const" and tensor.shape.rank == 0:
        return float(tf.get_static_value(tensor))
    if op.type == "ExpandDims":
        return _get_uniform_value(op.inputs[0])
    if op.type in ("Mul", "Sub") and (right := _get_uniform_value(op.inputs[1])) is not None:
        left = _get_uniform_value(op.inputs[0])
        return None if left is None else left * right if op.type == "Mul" else left - right
    return None


def _drop_neutral_operand(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    """x * 1 and x - 0, so that one-hot rows pay for neither values nor masks."""
    left, right = op.inputs
    is_neutral = _get_uniform_value(right) == (1 if op.type == "Mul" else 0)
    return resolve(left) if is_neutral and get_shape(left) == get_shape(op.outputs[0]) != [] else None


def sum_segments(
    rows: tf.Tensor, segment_ids: tf.Tensor, segment_count: tf.Tensor, weights: tf.Tensor | None = None
) -> tf.Tensor:
    """tf.unsorted_segment_sum of M x C rows times their M `weights`, as a sparse matrix product, which is faster."""
    C = rows.shape.as_list()[1]
    if C == 1 and weights is None:
        return tf.unsorted_segment_sum(rows, segment_ids, segment_count)
    # The kernel is fast only below 32 columns, so a wider row is treated as several narrow ones.
    width = next((width for width in range(31, 7, -1) if C % width == 0), C)
    part_count, row_count = C // width, tf.size(segment_ids)
    weights = tf.ones([row_count], rows.dtype) if weights is None else weights
    # The halves of a little-endian int64 are an index pair. tf.stack along the last axis is four times as slow.
    pairs = tf.cast(segment_ids, tf.int64) + tf.range(0, tf.cast(row_count, tf.int64) * 2**32, 2**32, tf.int64)
    if part_count > 1:
        pairs = tf.concat([pairs * part_count + part * (2**32 + 1) for part in range(part_count)], 0)
        weights = tf.tile(weights, [part_count])
    sums = tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=tf.bitcast(pairs, tf.int32),
        a_values=weights,
        a_shape=tf.cast(tf.stack([segment_count, row_count]) * part_count, tf.int64),
        b=tf.reshape(rows, [-1, width]),
    )
    return tf.reshape(sums, [-1, C])


def _use_sparse_segment_sum(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    """Only the sums of `sum_by_field`, whose segment ids are never negative. Feature values become `weights`."""
    if not op.name.startswith("sum_by_field"):
        return None
    rows, segment_ids, segment_count = map(resolve, op.inputs)
    weights = None
    if rows.op.type == "Reshape" and (product := rows.op.inputs[0].op).type == "Mul":
        vectors, factors = product.inputs
        if get_shape(vectors)[2:] == get_shape(rows)[1:] and get_shape(factors) == [*get_shape(vectors)[:2], 1]:
            rows, weights = tf.reshape(vectors, rows.op.inputs[1]), tf.reshape(factors, [-1])
    return sum_segments(rows, segment_ids, segment_count, weights)


FIELD_RULES: dict[str, Rule] = {
    "Mul": _drop_neutral_operand,
    "Sub": _drop_neutral_operand,
    "UnsortedSegmentSum": _use_sparse_segment_sum,
}
RULE_SETS = (FIELD_RULES, PAIR_RULES, ELEMENTWISE_RULES)
