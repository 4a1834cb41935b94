"""Each rewrite rule applies to the stock graph, and changes no value or gradient, also on near misses."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import random_rows, randomize

from afm_tf1 import AFM
from afm_tf1.backend import create_session_config, tf
from afm_tf1.extensions import ExtendedAFM
from afm_tf1.fields import sum_by_field
from afm_tf1.runtime.builder import GraphSpec
from afm_tf1.runtime.functions import find_upstream_ops
from afm_tf1.runtime.rewriter import rewrite_tensors
from afm_tf1.runtime.rewrites import RULE_SETS, sum_segments

# P = K = A, so that an operand on the wrong axis still fits.
FEATURES, N, F, P, K, A = 30, 4, 6, 15, 15, 15
PAIRS = list(combinations(range(F), 2))
STOCK_SPECS = {
    "valued": GraphSpec(F, attention=True),
    "one-hot": GraphSpec(F, attention=True, one_hot=True),
    "multi-valued": GraphSpec(F, attention=True, multi_valued=True),
}


def assert_equivalent(sess, original, rewritten, sources, feed):
    """Compare the values, and the gradients of a random projection with respect to `sources`."""
    expected, actual = sess.run([original, rewritten], feed)
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=False, strict=True)
    projection = np.random.default_rng(1).normal(size=np.shape(expected)).astype(expected.dtype)
    gradients = [tf.gradients(output * projection, sources) for output in (original, rewritten)]
    for expected, actual in zip(*sess.run([list(map(tf.convert_to_tensor, x)) for x in gradients], feed), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=False, strict=True)


@pytest.fixture(scope="module")
def model():
    model = AFM(FEATURES, F, K, A)
    randomize(model, scale=0.5)
    return model


@pytest.fixture(scope="module")
def stock_networks(model):
    """Before any rewrite."""
    with model.graph.as_default():
        return {name: model.engine.builder.build_network(spec, model.weights) for name, spec in STOCK_SPECS.items()}


@pytest.fixture(scope="module")
def ensemble_scores():
    """`out` for each kind of row, before any rewrite."""
    engine = ExtendedAFM(FEATURES, F, K, A, weight_field_count=F, members=2).engine
    with engine.graph.as_default():
        return [engine.builder.build_network(spec, engine.weights).out for spec in STOCK_SPECS.values()]


def list_pair_transposes(output):
    """The transposes that `output` needs of a tensor with a vector for each pair."""
    transposes = [op for op in find_upstream_ops([output], []) if op.type == "Transpose"]
    return [op for op in transposes if op.outputs[0].shape.as_list() in ([None, P, K], [P, None, K])]


@pytest.mark.parametrize("parameters", [{}, {"dropout_keep": 0.5}, {"row_attention": True, "members": 2}])
def test_the_pairs_are_stacked_first_and_never_transposed(parameters):
    engine = ExtendedAFM(FEATURES, F, K, A, weight_field_count=F, **parameters).engine
    loss = engine.get_network(STOCK_SPECS["valued"]).loss
    (stack,) = [op for op in find_upstream_ops([loss], []) if op.type == "Pack" and len(op.inputs) == P]
    assert stack.get_attr("axis") == 0
    assert not list_pair_transposes(loss)


def test_one_hot_rows_need_neither_values_nor_a_pooled_vector(model):
    ops = find_upstream_ops([model.engine.get_network(STOCK_SPECS["one-hot"]).attentionPartSum], [])
    assert "OnesLike" not in {op.type for op in ops}
    assert {op.outputs[0].shape[-1] for op in ops if op.type == "Sum"} == {1}


@pytest.mark.parametrize("name", STOCK_SPECS)
def test_the_stock_graph_keeps_its_values_and_gradients(model, stock_networks, name):
    network = stock_networks[name]
    Xi, Xv, _ = random_rows((N, 2 * F if name == "multi-valued" else F), FEATURES, absent=0.2)
    feed = {network.featureIndex: Xi}
    if name != "one-hot":
        feed[network.featureValue] = Xv
    if name == "multi-valued":
        feed[network.featureField] = np.random.default_rng(0).integers(F, size=Xi.shape)
    with model.graph.as_default():
        (rewritten,) = rewrite_tensors([network.out], *RULE_SETS)
        assert rewritten is not network.out
        assert_equivalent(model.sess, network.out, rewritten, list(model.weights.values()), feed)


@pytest.mark.parametrize(("rules", "op_type"), [(rules, op_type) for rules in RULE_SETS[:2] for op_type in rules])
def test_each_rule_matches_the_stock_graph(ensemble_scores, rules, op_type):
    results = []

    def apply_rule(op, resolve):
        results.append(rules[op_type](op, resolve))
        return results[-1]

    with ensemble_scores[0].graph.as_default():
        rewrite_tensors(ensemble_scores, *(x | {op_type: apply_rule} if x is rules else x for x in RULE_SETS))
    assert any(result is not None for result in results)


def test_the_engine_runs_the_rewritten_graph(model):
    op_types = {op.type for op in find_upstream_ops([model.engine.get_network(STOCK_SPECS["multi-valued"]).out], [])}
    assert {"BiasAdd", "SparseTensorDenseMatMul", "IdentityN"} <= op_types


class Inputs(dict):
    """A feed of random values. Calling it adds a placeholder, by default with an unknown first dimension of N rows."""

    def __call__(self, *shape, static_shape=..., dtype=tf.float32):
        if static_shape is ...:
            static_shape = [None if axis == 0 and size == N else size for axis, size in enumerate(shape)]
        placeholder = tf.placeholder(dtype, static_shape)
        self[placeholder] = np.random.default_rng(len(self)).normal(size=shape)
        return placeholder


def rewrite_and_compare(build_pattern):
    """Assert that the rewritten pattern is equivalent. Returns whether any rule applied."""
    with tf.Graph().as_default(), tf.Session(config=create_session_config()) as sess:
        original = build_pattern(inputs := Inputs())
        (rewritten,) = rewrite_tensors([original], *RULE_SETS)
        assert_equivalent(sess, original, rewritten, list(inputs), inputs)
        return rewritten is not original


def create_ones(*shape):
    """A OnesLike op whose first dimension is unknown, like the values of one-hot rows."""
    zeros = tf.placeholder_with_default(tf.zeros(shape), [None, *shape[1:]])
    return tf.raw_ops.OnesLike(x=zeros)


def stack_pairs(embedding, pairs=PAIRS, combine=tf.multiply, unstack_axis=1, stack_axis=1, other=None):
    fields = tf.unstack(embedding, axis=unstack_axis)
    other_fields = fields if other is None else tf.unstack(other, axis=unstack_axis)
    return tf.stack([combine(fields[i], other_fields[j]) for i, j in pairs], axis=stack_axis)


def sum_fields(features):
    return sum_by_field(features, tf.constant(np.arange(N * F, dtype=np.int32).reshape(N, F) % 5), 5)


def sum_pairs(product, **arguments):
    return tf.reduce_sum(product, **{"axis": 1} | arguments)


def create_pair_major(x, width=K):
    """N x P x `width`, from an op whose replacement is stored with the pairs first."""
    return x(N, P, width) + x(width)


def reuse_embedding(x):
    embedding = x(N, F, K)
    return stack_pairs(embedding) * embedding[:, :1]


MATCHES = {
    "x * ones": lambda x: x(N, F) * create_ones(N, F),
    "x * expanded ones": lambda x: x(N, F, K) * tf.expand_dims(create_ones(N, F), 2),
    "x * 1": lambda x: x(N, F) * 1.0,
    "x - mask of zeros": lambda x: x(N, F) - 1e30 * (1 - create_ones(N, F)),
    "matmul": lambda x: x(N, P, K) @ x(K, A),
    "matmul to one column": lambda x: x(N, P, K) @ x(K, 1),
    "bias": lambda x: x(N, P, A) + x(A),
    "pooling": lambda x: sum_pairs(x(N, P, 1) * x(N, P, K)) @ x(K, 1),
    "pooling, shared weights": lambda x: sum_pairs(x(1, P, 1, static_shape=[None, P, 1]) * x(N, P, K)) @ x(K, 1),
    "pooling, one weight for each row": lambda x: sum_pairs(x(N, 1, 1) * x(N, P, K)) @ x(K, 1),
    "pair-major with a scalar": lambda x: x() - tf.sigmoid(create_pair_major(x)),
    "pair-major with a vector": lambda x: x(K) * tf.nn.relu(create_pair_major(x)),
    "pair-major with a matrix": lambda x: create_pair_major(x) * x(P, K),
    "pair-major with a row-major batch": lambda x: x(N, 1, K) * create_pair_major(x),
    "pair-major with rank 4": lambda x: create_pair_major(x) * x(2, 1, P, K),
    "pair-major with an unknown rank": lambda x: create_pair_major(x) * x(P, K, static_shape=None),
    "pair-major sum": lambda x: sum_pairs(create_pair_major(x)),
    "pair-major sum with keepdims": lambda x: sum_pairs(create_pair_major(x), keepdims=True),
    "pair-major sum over axis 0": lambda x: sum_pairs(create_pair_major(x), axis=0),
    "pair-major sum over two axes": lambda x: sum_pairs(create_pair_major(x), axis=[1, 2]),
    "pair-major maximum": lambda x: tf.reduce_max(create_pair_major(x, 1), axis=1, keepdims=True),
    "pair-major split by rows": lambda x: tf.subtract(*tf.split(create_pair_major(x), 2)),
    "pair-major split by pairs": lambda x: tf.split(create_pair_major(x), 3, axis=1)[2],
    "pair-major before an op without a rule": lambda x: tf.cumsum(create_pair_major(x), axis=1),
    "pairs": lambda x: stack_pairs(x(N, F, K)),
    "one pair": lambda x: stack_pairs(x(N, 2, K), [(0, 1)]),
    "pairs whose embedding has another consumer": reuse_embedding,
    "pairs with a sparse gradient": lambda x: tf.gather(stack_pairs(x(N, F, K)), [0, 2, 2]),
    "sum by field": lambda x: tf.unsorted_segment_sum(x(N, K), [2, 0, 2, 4], 6, name="sum_by_field"),
    "sum by field, with values": lambda x: sum_fields(x(N, F, K) * x(N, F, 1)),
    "sum by field, of one column with values": lambda x: sum_fields(x(N, F, 1) * x(N, F, 1)),
    "sum by field, of wide rows with values": lambda x: sum_fields(x(N, F, 48) * x(N, F, 1)),
    "sum by field, with a value for each row": lambda x: sum_fields(x(N, F, K) * x(N, 1, 1)),
    "sum by field, with a value for each element": lambda x: sum_fields(x(N, F, K) * x(N, F, K)),
    "sum by field, with the values first": lambda x: sum_fields(x(N, F, 1) * x(N, F, K)),
    "ops downstream of a replacement": lambda x: tf.tanh(tf.split(x(N, P, A) + x(A), 3, axis=2)[1]),
}
NEAR_MISSES = {
    "x * 2": lambda x: x(N, F) * 2.0,
    "x * 0": lambda x: x(N, F) * 0.0,
    "x - 1": lambda x: x(N, F) - create_ones(N, F),
    "0 - x": lambda x: 0.0 - x(N, F),
    "x * (2 * ones)": lambda x: x(N, F) * (2 * create_ones(N, F)),
    "x * constant that starts with 1": lambda x: x(N, 2) * [1.0, 2.0],
    "x * placeholder that defaults to 1": lambda x: x(N, F) * tf.placeholder_with_default(1.0, []),
    "ones broadcast a column": lambda x: x(N, 1) * create_ones(N, F),
    "ones broadcast a row": lambda x: x(1, F) * create_ones(N, F),
    "ones broadcast a scalar": lambda x: x() * create_ones(N, F),
    "ones broadcast an unknown rank": lambda x: x(F, static_shape=None) * create_ones(N, F),
    "matmul, batch transposed": lambda x: tf.matmul(x(N, K, P), x(K, A), transpose_a=True),
    "matmul, matrix transposed": lambda x: tf.matmul(x(N, P, K), x(A, K), transpose_b=True),
    "matmul of two batches": lambda x: x(N, P, K) @ x(N, K, A),
    "matmul, matrix first": lambda x: x(P, K) @ x(N, K, A),
    "matmul of rank 4": lambda x: x(N, 2, P, K) @ x(K, A),
    "matmul, unknown P": lambda x: x(N, P, K, static_shape=[None, None, K]) @ x(K, A),
    "matmul, unknown A": lambda x: x(N, P, K) @ x(K, A, static_shape=[K, None]),
    "bias first": lambda x: x(A) + x(N, P, A),
    "bias for each pair": lambda x: x(N, P, A) + x(P, 1),
    "bias matrix": lambda x: x(N, P, A) + x(P, A),
    "bias of one element": lambda x: x(N, P, A) + x(1),
    "bias broadcasts the batch": lambda x: x(N, P, 1) + x(A),
    "bias of unknown length": lambda x: x(N, P, A) + x(1, static_shape=[None]),
    "bias, unknown P": lambda x: x(N, P, A, static_shape=[None, None, A]) + x(A),
    "pooling over axis 0": lambda x: sum_pairs(x(N, P, 1) * x(N, P, K), axis=0) @ x(K, 1),
    "pooling over axis 2": lambda x: sum_pairs(x(N, P, 1) * x(N, P, K), axis=2) @ x(P, 1),
    "pooling over two axes": lambda x: sum_pairs(x(N, P, 1) * x(N, P, K), axis=[1, 2]),
    "pooling with keepdims": lambda x: sum_pairs(x(N, P, 1) * x(N, P, K), keepdims=True) @ x(K, 1),
    "pooling to several columns": lambda x: sum_pairs(x(N, P, 1) * x(N, P, K)) @ x(K, A),
    "pooling, transposed": lambda x: tf.matmul(sum_pairs(x(K, P, 1) * x(K, P, K)), x(K, 1), transpose_a=True),
    "pooling, transposed column": lambda x: tf.matmul(sum_pairs(x(N, P, 1) * x(N, P, 1)), x(K, 1), transpose_b=True),
    "pooling, swapped operands": lambda x: sum_pairs(x(N, P, K) * x(N, P, 1)) @ x(K, 1),
    "pooling, element-wise weights": lambda x: sum_pairs(x(N, P, K) * x(N, P, K)) @ x(K, 1),
    "pooling, weights of rank 2": lambda x: sum_pairs(x(P, 1) * x(N, P, K)) @ x(K, 1),
    "pooling of a difference": lambda x: sum_pairs(x(N, P, 1) - x(N, P, K)) @ x(K, 1),
    "pooling by the maximum": lambda x: tf.reduce_max(x(N, P, 1) * x(N, P, K), axis=1) @ x(K, 1),
    "pooling, unknown P": lambda x: sum_pairs(x(N, P, 1) * x(N, 1, K, static_shape=[None, None, K])) @ x(K, 1),
    "pairs, swapped operands": lambda x: stack_pairs(x(N, F, K), [(j, i) for i, j in PAIRS]),
    "pairs, repeated operand": lambda x: stack_pairs(x(N, F, K), [(0, 0), *PAIRS[1:]]),
    "pairs, one repeated": lambda x: stack_pairs(x(N, F, K), [*PAIRS[:-1], PAIRS[0]]),
    "pairs, one omitted": lambda x: stack_pairs(x(N, F, K), PAIRS[:-1]),
    "pairs, reversed order": lambda x: stack_pairs(x(N, F, K), PAIRS[::-1]),
    "pairs of two embeddings": lambda x: stack_pairs(x(N, F, K), other=x(N, F, K)),
    "pairs, added": lambda x: stack_pairs(x(N, F, K), combine=tf.add),
    "pairs, stacked on axis 2": lambda x: stack_pairs(x(N, F, K), stack_axis=2),
    "pairs, unstacked on axis 2": lambda x: stack_pairs(x(N, F, F), unstack_axis=2),
    "pairs of scalars": lambda x: stack_pairs(x(N, F)),
    "pairs, unknown K": lambda x: stack_pairs(x(N, F, K, static_shape=[None, F, None])),
    "another segment sum, with a negative id": lambda x: tf.unsorted_segment_sum(x(N, K), [2, -1, 2, 4], 6),
    "control flow": lambda x: tf.cond(tf.constant(True), lambda: 2.0, lambda: 3.0) * (x(N, P, A) + x(A)),
}


@pytest.mark.parametrize("name", MATCHES)
def test_a_matching_pattern_is_rewritten_to_an_equivalent(name):
    assert rewrite_and_compare(MATCHES[name])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_values_and_gradients(name):
    rewrite_and_compare(NEAR_MISSES[name])


@pytest.mark.xfail(strict=True, reason="_drop_neutral_operand takes two unknown dimensions to be equal")
def test_ones_still_broadcast_a_dimension_of_unknown_size():
    rewrite_and_compare(lambda x: x(1, F, static_shape=[None, F]) * create_ones(N, F))


def test_float64_pairs_have_a_gradient():
    rewrite_and_compare(lambda x: stack_pairs(x(N, F, K, dtype=tf.float64)))


@pytest.mark.parametrize("operation", ["tanh", "bias"])
def test_a_control_dependency_is_kept(operation):
    with tf.Graph().as_default(), tf.Session(config=create_session_config()) as sess:
        x = Inputs()
        product, bias = x(N, P, K) @ x(K, A), x(A)
        with tf.control_dependencies([tf.debugging.check_numerics(product / 0.0, "the check ran")]):
            output = tf.tanh(product) if operation == "tanh" else product + bias
        with pytest.raises(tf.errors.InvalidArgumentError, match="the check ran"):
            sess.run(rewrite_tensors([output], *RULE_SETS), x)


def test_a_copied_op_keeps_the_shape_that_was_set_on_it():
    def build_pattern(x):
        shape = tf.placeholder_with_default([N, F, K], [3])
        embedding = tf.reshape(x(N, F, K) + x(K), shape)
        embedding.set_shape([None, F, K])
        return stack_pairs(embedding)

    rewrite_and_compare(build_pattern)


def test_a_pair_major_tensor_keeps_the_shape_that_was_set_on_it():
    def build_pattern(x):
        product = create_pair_major(x, 1) * x(N, P, K, static_shape=[None, None, None])
        product.set_shape([None, P, K])
        return product @ x(K, A)

    rewrite_and_compare(build_pattern)


@pytest.mark.parametrize("width", [1, 2, 16, 31, 32, 37, 48, 74, 256])
def test_sum_segments_equals_a_matrix_product_at_any_width(width):
    rng = np.random.default_rng(0)
    rows, segment_ids = rng.normal(size=(50, width)).astype(np.float32), rng.integers(7, size=50, dtype=np.int32)
    with tf.Graph().as_default(), tf.Session(config=create_session_config()) as sess:
        sums = sess.run(sum_segments(tf.constant(rows), tf.constant(segment_ids), 9))
    assert_allclose(sums, np.eye(9)[segment_ids].T @ rows, atol=1e-5)
