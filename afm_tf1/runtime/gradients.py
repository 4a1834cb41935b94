"""The gradients of a network's loss, and the update that applies them together with the L2 terms."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from afm_tf1.backend import tf
from afm_tf1.graph import Network
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.rewrites import sum_segments
from afm_tf1.runtime.variables import is_table, strip_member_suffix

WARM_UP_STEPS = 30
MAX_DENSE_ROWS_PER_ENTRY = 2  # a table with at most this many rows for each entry of a batch is updated densely
SEEN_ROW_BUCKETS = 2**24
ROW_WEIGHT = "/row_weight"  # among the table gradients: the fraction of the batch's weight in each entry's row


class Gradients(NamedTuple):
    index: tf.Tensor  # M: the feature of each entry
    tables: dict[str, tf.Tensor]  # M x width
    dense: dict[str, tf.Tensor]


def build_gradients(engine: Engine, network: Network) -> Gradients:
    """A table's gradient is taken for the rows that were looked up, so that a step touches no others."""
    looked_up = [rows for _, rows, _ in network.lookups]
    shards = [(name, *shard) for name in engine.weights for shard in enumerate(engine.variables.shards[name])]
    gradients = tf.gradients(network.loss, [*looked_up, *(v for *_, v in shards)], stop_gradients=looked_up)
    tables: dict[str, tf.Tensor] = {}
    for (name, rows, _), gradient in zip(network.lookups, gradients, strict=False):
        if gradient is not None and engine.variables.shards[name][0].trainable:
            entries = tf.reshape(gradient, [-1, rows.shape[2]])
            tables[name] = tables[name] + entries if name in tables else entries
    if network.l2_reg or network.l2_linear:
        row_weight = tf.abs(tf.sign(network.featureValue)) * (network.sampleWeight / network.totalWeight)
        tables[ROW_WEIGHT] = tf.reshape(row_weight, [-1, 1])

    # Every step uses the index, and so runs the update ops. A control input is modified, so it must be a new op.
    with tf.control_dependencies([tf.identity(network.updates)]):
        index, dense = tf.reshape(network.featureIndex, [-1]), {}
    for (name, shard_index, variable), gradient in zip(shards, gradients[len(looked_up) :], strict=True):
        if gradient is None or not variable.trainable:
            continue
        if not is_table(name):
            dense[name] = tf.convert_to_tensor(gradient)
            continue
        # The model reads this table outside `_lookup`. Those rows are appended as further entries.
        if not isinstance(gradient, tf.IndexedSlices):
            gradient = tf.IndexedSlices(gradient, tf.range(variable.shape[0]))
        rows = tf.cast(gradient.indices, tf.int32) * len(engine.variables.shards[name]) + shard_index
        tables.setdefault(name, tf.zeros([tf.size(index), variable.shape[1]]))
        for key, entries in tables.items():
            appended = gradient.values if key == name else tf.zeros([tf.size(rows), entries.shape[1]])
            tables[key] = tf.concat([entries, appended], 0)
        index = tf.concat([index, rows], 0)
    return Gradients(index, tables, dense)


def prefers_dense_update(engine: Engine, batch_size: int) -> bool:
    """Whether updating every row of the tables is faster than finding the distinct rows of a batch."""
    max_rows = MAX_DENSE_ROWS_PER_ENTRY * batch_size * engine.model.field_size
    return engine.optimizer.supports_dense_update and engine.model.feature_size <= max_rows


def build_update(engine: Engine, gradients: Gradients, dense_tables: bool = False) -> tf.Operation:
    learning_rate = engine.learning_rate.read_value()
    if engine.model.optimizer_type == "adagrad":
        # Without a warm-up, Adagrad's first steps move every weight by the full rate. All pairs overshoot together,
        # and the large gradients that follow stay in the accumulators.
        learning_rate *= tf.minimum(engine.counters["step_count"].assign_add(1.0) / WARM_UP_STEPS, 1.0)
    table_updates = _update_tables(engine, gradients, learning_rate, dense_tables)
    return tf.group(*table_updates, *_update_dense_weights(engine, gradients.dense, learning_rate))


def _update_tables(engine: Engine, gradients: Gradients, learning_rate: tf.Tensor, dense: bool) -> list[tf.Operation]:
    features, segment_ids = (None, gradients.index) if dense else tf.unique(gradients.index)
    feature_count = engine.model.feature_size if dense else tf.size(features)

    def read_rows(table: tf.Variable) -> tf.Tensor:
        return table if dense else tf.nn.embedding_lookup(table, features)

    sums = {name: sum_segments(entries, segment_ids, feature_count) for name, entries in gradients.tables.items()}
    if ROW_WEIGHT in sums:
        # A feature's L2 term is divided among the rows that have it, so that a step changes no other feature.
        fraction = tf.div_no_nan(sums.pop(ROW_WEIGHT), read_rows(engine.counters["feature_count"]))
        for name in sums:
            if (l2 := engine.l2.get(strip_member_suffix(name))) is not None:
                sums[name] += l2 * fraction * read_rows(engine.weights[name])
    update = engine.optimizer.update_dense if dense else partial(engine.optimizer.update_rows, rows=features)
    return [update(name, gradient, learning_rate) for name, gradient in sums.items()]


def _get_learning_rate_multiplier(model: Network, name: str) -> float:
    """Every row updates the weights outside the tables, so they take smaller steps, in proportion to their scale."""
    scales = {"attention_p": model.numPairs if model.init == "small" else 1, "attention_h": model.attentionGain}
    return {"bias": 1.0, "class_bias": 1.0, "attention_b": 0.01}.get(name, 0.1 * scales.get(name, 1))


def _update_dense_weights(
    engine: Engine, gradients: dict[str, tf.Tensor], learning_rate: tf.Tensor
) -> Iterator[tf.Operation]:
    for name, gradient in gradients.items():
        if (l2 := engine.l2.get(strip_member_suffix(name))) is not None:
            gradient += tf.div_no_nan(l2, engine.counters["row_count"]) * engine.weights[name]
        multiplier = _get_learning_rate_multiplier(engine.model, strip_member_suffix(name))
        if name.startswith(("target_", "row_")) and "statistics/table" in engine.weights:
            # An update may repeat rows that the statistics have counted, and must not learn to trust that leak.
            multiplier *= tf.cast(engine.counters["fit_count"] <= 1, tf.float32)
        yield engine.optimizer.update_dense(name, gradient, learning_rate * multiplier)


def build_row_counting(engine: Engine, network: Network) -> tf.Operation:
    """Add the fed rows to the counters that scale L2, unless an earlier step had the same rows.

    A loop of single steps has no epoch boundaries. If rows were counted every time, the L2 terms would tend to 0.
    """
    is_present = tf.not_equal(network.featureValue, 0)
    entry_hashes = _hash_elements(tf.cast(network.featureIndex, tf.float64), tf.cast(network.featureValue, tf.float64))
    row_hashes = tf.reduce_sum(entry_hashes * tf.cast(is_present, tf.int64), 1, keepdims=True)
    buckets = (row_hashes + _hash_elements(network.label)) % SEEN_ROW_BUCKETS
    is_seen = engine.get_or_build(_create_seen_flags)
    new_weight = network.sampleWeight * tf.cast(~tf.gather(is_seen, buckets), tf.float32)  # N x 1
    entry_weight = tf.expand_dims(new_weight * tf.cast(is_present, tf.float32), 2)
    with tf.control_dependencies([new_weight]):
        return tf.group(
            tf.raw_ops.ResourceScatterUpdate(resource=is_seen.handle, indices=buckets, updates=True),
            tf.raw_ops.ResourceScatterAdd(
                resource=engine.counters["feature_count"].handle, indices=network.featureIndex, updates=entry_weight
            ),
            engine.counters["row_count"].assign_add(tf.reduce_sum(new_weight), read_value=False),
        )


def _hash_elements(*matrices: tf.Tensor) -> tf.Tensor:
    """One int64 for each element index, from that element of all `matrices`."""
    elements = tf.reshape(tf.stack(matrices, 2), [-1, len(matrices)])
    return tf.reshape(tf.bitcast(tf.fingerprint(elements), tf.int64), tf.shape(matrices[0]))


def _create_seen_flags(engine: Engine) -> tf.Variable:
    zeros = tf.zeros([SEEN_ROW_BUCKETS], tf.bool)
    is_seen = tf.Variable(zeros, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    engine.sess.run(is_seen.initializer)
    return is_seen


def build_single_step(engine: Engine, network: Network) -> tf.Operation:
    """The op behind `AFM.optimizer`."""
    gradients = build_gradients(engine, network)
    with tf.control_dependencies([build_row_counting(engine, network)] if engine.l2 else []):
        return build_update(engine, gradients)
