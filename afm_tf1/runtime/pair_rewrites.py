"""Rules that store each N x P x C tensor of the attention as P x N x C, with the same loop and the same softmax.

Stacking the pairs is then one block copy for each pair, and a sum over the pairs adds whole vectors. A rule returns
the stored tensor transposed back. The next rule removes that op, so it runs only before an op that has no rule.
"""

from itertools import combinations

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.fields import get_pair_indices
from afm_tf1.runtime.rewriter import Resolver, Rule, copy_op, get_shape, register_gradient

TRANSPOSE_NAME = "to_row_major"
ELEMENTWISE_OP_TYPES = ("AddV2", "Sub", "Mul", "RealDiv", "Relu", "Tanh", "Sigmoid", "Exp", "StopGradient")


def _to_row_major(stored: tf.Tensor) -> tf.Tensor:
    return tf.transpose(stored, [1, 0, 2], name=TRANSPOSE_NAME)


def _is_pair_major(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Transpose" and TRANSPOSE_NAME in tensor.op.name


def _to_pair_major(tensor: tf.Tensor) -> tf.Tensor:
    stored = tensor.op.inputs[0] if _is_pair_major(tensor) else tf.transpose(tensor, [1, 0, 2])
    N, P, C = tensor.shape.as_list()
    stored.set_shape([P, N, C])  # the model may have set a shape that inference does not find
    return stored


def compute_gradients(output: tf.Tensor, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """tf.gradients for rewritten `tensors`, since `output` may depend on a stored tensor and not on its transpose."""
    stored = [_to_pair_major(x) if _is_pair_major(x) else x for x in tensors]
    gradients = tf.gradients(output, stored, unconnected_gradients="zero")
    return [_to_row_major(d) if _is_pair_major(x) else d for x, d in zip(tensors, gradients, strict=True)]


def _is_batch_of_matrices(tensor: tf.Tensor) -> bool:
    shape = get_shape(tensor)
    return len(shape) == 3 and None not in shape[1:]


def _has_value(tensor: tf.Tensor, value: int) -> bool:
    return np.array_equal(tf.get_static_value(tensor), value)


def _match_pair_loop(op: tf.Operation) -> tf.Operation | None:
    """The op that unstacks an N x F x K embedding, if `op` is the stack of the products of every two of its fields."""
    if op.get_attr("axis") != 1 or any(product.op.type != "Mul" for product in op.inputs):
        return None
    unstack = op.inputs[0].op.inputs[0].op
    if unstack.type != "Unpack" or unstack.get_attr("axis") != 1 or not _is_batch_of_matrices(unstack.inputs[0]):
        return None
    operands = [operand.ref() for product in op.inputs for operand in product.op.inputs]
    expected = [field.ref() for pair in combinations(unstack.outputs, 2) for field in pair]
    return unstack if operands == expected else None


@register_gradient
def _attach_pair_gradient(d_product: tf.Tensor, *fields: tf.Tensor) -> list[tf.Tensor]:
    """A field's gradient is the sum over its pairs of their gradient times the other field."""
    F, K = len(fields), fields[0].shape[1]
    pair_indices, is_other_field = get_pair_indices(F), 1 - np.eye(F, dtype=d_product.dtype.as_numpy_dtype)
    vectors, d_pairs = tf.reshape(tf.stack(fields), [F, -1]), tf.reshape(d_product, [F * (F - 1) // 2, -1])
    d_fields = [tf.matmul(is_other_field[[i]], tf.gather(d_pairs, pair_indices[i]) * vectors) for i in range(F)]
    return [tf.reshape(d_field, [-1, K]) for d_field in d_fields]


def _stack_pairs(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    """The pair loop keeps its products, and gets a gradient with a few ops for each field, not two a pair."""
    if (unstack := _match_pair_loop(op)) is None:
        return None
    return _to_row_major(_attach_pair_gradient(tf.stack([*map(resolve, op.inputs)]), *map(resolve, unstack.outputs)))


def gather_pairs(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    """The pair loop as three ops, for few rows, where the number of ops matters more than memory traffic."""
    if (unstack := _match_pair_loop(op)) is None:
        return None
    embedding = resolve(unstack.inputs[0])
    first, second = (tf.gather(embedding, x, axis=1) for x in np.triu_indices(embedding.shape[1], 1))
    return first * second


def _multiply_rows(stored: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """P x N x K times K x A, as one matrix product in place of P."""
    P, _, K = stored.shape.as_list()
    return tf.reshape(tf.matmul(tf.reshape(stored, [-1, K]), matrix), [P, -1, matrix.shape[1]])


def _flatten_matmul(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    batch, matrix = map(resolve, op.inputs)
    is_transposed = op.get_attr("adj_x") or op.get_attr("adj_y")
    if is_transposed or matrix.shape.rank != 2 or not all(map(_is_batch_of_matrices, (batch, op.outputs[0]))):
        return None
    return _to_row_major(_multiply_rows(_to_pair_major(batch), matrix))


def _widen_bias(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    """N x P x A plus A. The kernel is several times as fast on N rows of length P x A as on N x P short ones."""
    batch, bias = map(resolve, op.inputs)
    if not _is_batch_of_matrices(batch) or get_shape(bias) != get_shape(batch)[2:]:
        return None
    _, P, A = batch.shape.as_list()
    wide_bias, rows = tf.reshape(tf.broadcast_to(bias, [P, A]), [-1]), tf.reshape(_to_pair_major(batch), [-1, P * A])
    return _to_row_major(tf.reshape(tf.nn.bias_add(rows, wide_bias), [P, -1, A]))


def _project_before_pooling(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    """The sum over P of N x P x 1 times N x P x K, times K x 1. With the column applied first, a pair is one number."""
    pooling, column = op.inputs[0].op, op.inputs[1]
    if op.get_attr("transpose_a") or op.get_attr("transpose_b") or get_shape(column)[1:] != [1]:
        return None
    if pooling.type != "Sum" or not _has_value(pooling.inputs[1], 1) or (product := pooling.inputs[0].op).type != "Mul":
        return None
    weights, vectors = map(resolve, product.inputs)
    if not _is_batch_of_matrices(vectors) or get_shape(weights)[2:] != [1]:
        return None
    return tf.reduce_sum(_to_pair_major(weights) * _multiply_rows(_to_pair_major(vectors), resolve(column)), axis=0)


def _keep_layout_elementwise(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    """A scalar or a vector broadcasts along the last axis, which is the same in both layouts."""
    if not any(_is_pair_major(resolve(x)) for x in op.inputs) or any(x.shape.rank not in (0, 1, 3) for x in op.inputs):
        return None
    stored = {x: _to_pair_major(resolve(x)) if x.shape.rank == 3 else resolve(x) for x in op.inputs}
    return _to_row_major(copy_op(op, stored.__getitem__).outputs[0])


def _reduce_pairs(op: tf.Operation, resolve: Resolver) -> tf.Tensor | None:
    tensor, axis = op.inputs
    if not _is_pair_major(resolve(tensor)) or not _has_value(axis, 1):
        return None
    result = copy_op(op, {tensor: _to_pair_major(resolve(tensor)), axis: tf.zeros_like(axis)}.__getitem__).outputs[0]
    return _to_row_major(result) if op.get_attr("keep_dims") else result


def _split_rows(op: tf.Operation, resolve: Resolver) -> list[tf.Tensor] | None:
    """An ensemble splits the pairs among its members."""
    axis, tensor = map(resolve, op.inputs)
    if not _is_pair_major(tensor) or not _has_value(axis, 0):
        return None
    return [_to_row_major(part) for part in tf.split(_to_pair_major(tensor), len(op.outputs), axis=1)]


PAIR_RULES: dict[str, Rule] = {
    "Pack": _stack_pairs,
    "BatchMatMulV2": _flatten_matmul,
    "AddV2": _widen_bias,
    "MatMul": _project_before_pooling,
    "Sum": _reduce_pairs,
    "Max": _reduce_pairs,
    "Split": _split_rows,
}
ELEMENTWISE_RULES: dict[str, Rule] = dict.fromkeys(ELEMENTWISE_OP_TYPES, _keep_layout_elementwise)
