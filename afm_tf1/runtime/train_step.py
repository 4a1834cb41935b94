"""Training steps. A batch is split into microbatches whose gradients feed one update, so the result is the batch's.

Rows of one width take several steps in one run, in which each microbatch is a function call on one core. For rows
of several widths, a cluster or a large graph, each microbatch is a run, and the update is one more.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.datasets import Examples, split_range
from afm_tf1.graph import Network
from afm_tf1.runtime.builder import Feed, GraphSpec, feed_examples, get_row_placeholders
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.functions import Tensors, build_loop, define_serial_function
from afm_tf1.runtime.gradients import Gradients, build_gradients, build_row_counting, build_update, prefers_dense_update
from afm_tf1.runtime.microbatch import count_microbatches
from afm_tf1.runtime.model_check import check_model, run_once_per_class
from afm_tf1.runtime.parallel import run_parallel

SEED_STRIDE = 1000  # between microbatches, since a network adds 1 to its seed for each dropout
type Rng = np.random.Generator | None


class DivergenceError(ValueError):
    pass


def raise_if_diverged(has_diverged: bool | np.bool_) -> None:
    if has_diverged:
        raise DivergenceError("training diverged: lower learning_rate, or scale the feature values and labels down")


class StepResult(NamedTuple):
    examples: Examples
    scores: np.ndarray  # each row's raw score, from before its step
    loss: float  # summed over the steps


def run_steps(
    engine: Engine, examples: Examples, step_count: int, attention: bool, mean_weight: float, rng: Rng
) -> StepResult:
    """Split `examples` evenly among the steps. `rng` seeds the dropout; if it is None, the graph's seed does."""
    spec, total_weight = engine.specialize_spec(engine.get_spec(attention), examples.rows), mean_weight * len(examples)
    microbatch_count = count_microbatches(
        examples.rows, step_count, spec.field_size, engine.get_depth(attention), spec.builds_pairs, engine.core_count
    )
    has_one_width = examples.rows.field is not None or examples.rows.common_length == spec.field_size
    may_split_batch = run_once_per_class(engine, check_model, attention)
    if not may_split_batch and has_one_width:
        microbatch_count = 1
    is_single_call = microbatch_count == step_count == 1
    if is_single_call or (microbatch_count and engine.uses_functions):
        network, dense_tables = engine.get_network(spec), prefers_dense_update(engine, -(-len(examples) // step_count))
        feed = _feed_step(network, examples, total_weight, rng)
        if is_single_call:
            fetch = engine.get_or_build(_build_step, network, dense_tables)
        else:
            placeholder, fetch = engine.get_or_build(_build_step_loop, network, microbatch_count, dense_tables)
            feed[placeholder] = step_count
        run = engine.sess.run_in_pool if min(microbatch_count, engine.core_count) > 1 else engine.sess.run
        values = run(fetch, feed)
        result = StepResult(examples, values[1:].reshape(-1, *engine.model.score_shape), float(values[0]))
    elif step_count > 1:
        batches = (examples.take(rows) for rows in split_range(len(examples), step_count))
        steps = [run_steps(engine, batch, 1, attention, mean_weight, rng) for batch in batches]
        result = StepResult(examples, np.concatenate([step.scores for step in steps]), sum(step.loss for step in steps))
    else:
        result = _run_step_by_microbatch(engine, examples, spec, total_weight, rng)
    raise_if_diverged(not np.isfinite(result.scores).all())
    return result


def count_batch_rows(engine: Engine, batch: Examples, attention: bool) -> None:
    """Update the L2 counters, as `AFM.optimizer` does before its step."""
    network = engine.get_network(engine.specialize_spec(engine.get_spec(attention), batch.rows))
    engine.sess.run(engine.get_or_build(build_row_counting, network), feed_examples(network, batch, 1.0))


def _feed_step(network: Network, examples: Examples, total_weight: float, rng: Rng) -> Feed:
    feed = feed_examples(network, examples, total_weight) | {network.trainPhrase: True}
    return feed | ({network.dropoutSeed: rng.integers(2**30, size=2)} if rng else {})


def _build_microbatch_outputs(engine: Engine, network: Network) -> list[tf.Tensor]:
    """One vector of what is summed over microbatches, then what is concatenated: the scores and the table entries."""
    index, tables, dense = engine.get_or_build(build_gradients, network)
    sums = tf.concat([tf.reshape(tensor, [-1]) for tensor in (network.loss, *dense.values())], 0)
    return [sums, tf.reshape(network.out, [-1]), index, *tables.values()]


def _apply_outputs(
    engine: Engine, network: Network, sums: tf.Tensor, entries: Tensors, dense_tables: bool
) -> tf.Operation:
    """The update for a whole batch's `_build_microbatch_outputs`."""
    _, tables, dense = engine.get_or_build(build_gradients, network)
    _, *parts = tf.split(sums, [1, *(engine.weights[name].shape.num_elements() for name in dense)])
    dense = {name: tf.reshape(part, engine.weights[name].shape) for name, part in zip(dense, parts, strict=True)}
    return build_update(engine, Gradients(entries[0], dict(zip(tables, entries[1:], strict=True)), dense), dense_tables)


def _build_step(engine: Engine, network: Network, dense_tables: bool) -> tf.Tensor:
    """One vector of the loss and then each row's score."""
    sums, scores, *entries = engine.get_or_build(_build_microbatch_outputs, network)
    with tf.control_dependencies([_apply_outputs(engine, network, sums, entries, dense_tables)]):
        return tf.concat([sums[:1], scores], 0)


def _get_inputs(network: Network) -> list[tf.Tensor]:
    row_inputs = network.label, network.sampleWeight, *get_row_placeholders(network)
    statistics = [network.statisticsInput] if hasattr(network, "statisticsInput") else []
    return [network.totalWeight, network.trainPhrase, network.dropoutSeed, *row_inputs, *statistics]


def _define_microbatch_function(engine: Engine, network: Network) -> Callable[[Tensors], Tensors]:
    return define_serial_function(_get_inputs(network), engine.get_or_build(_build_microbatch_outputs, network))


def _build_step_loop(
    engine: Engine, network: Network, microbatch_count: int, dense_tables: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """A placeholder for the number of steps, and one vector of their summed loss and then each row's score."""
    step_count, call = tf.placeholder(tf.int32, []), engine.get_or_build(_define_microbatch_function, network)
    total_weight, is_training, seed, *row_inputs = _get_inputs(network)
    row_count = tf.size(network.label, out_type=tf.int64)
    total_count = tf.cast(step_count * microbatch_count, tf.int64)
    all_offsets = tf.cast(row_count * tf.range(total_count + 1) // total_count, tf.int32)

    def build_iteration(i: tf.Tensor) -> Tensors:
        offsets = tf.gather(all_offsets, indices := i * microbatch_count + tf.range(microbatch_count + 1))
        start, stop, sizes = offsets[0], offsets[-1], offsets[1:] - offsets[:-1]
        batch_weight = total_weight * tf.cast(stop - start, tf.float32) / tf.cast(all_offsets[-1], tf.float32)
        seeds = tf.unstack(seed + SEED_STRIDE * indices[:-1, None], microbatch_count)
        microbatches = zip(
            seeds, *(tf.split(x[start:stop], sizes, num=microbatch_count) for x in row_inputs), strict=True
        )
        sums, *others = zip(*(call([batch_weight, is_training, *inputs]) for inputs in microbatches), strict=True)
        sums, (scores, *entries) = tf.add_n(sums), [tf.concat(parts, 0) for parts in others]
        with tf.control_dependencies([_apply_outputs(engine, network, sums, entries, dense_tables)]):
            return [sums[:1], scores]

    losses, scores = build_loop(step_count, build_iteration, [all_offsets, *_get_inputs(network)])
    return step_count, tf.concat([tf.reduce_sum(losses, keepdims=True), scores], 0)


def _run_step_by_microbatch(
    engine: Engine, batch: Examples, spec: GraphSpec, total_weight: float, rng: Rng
) -> StepResult:
    parts, scores = engine.split_rows(batch.rows, spec), engine.allocate_scores(len(batch))
    feeds = [_feed_step(network, batch.take(part.rows), total_weight, rng) for part, network in parts]
    fetches = [engine.get_or_build(_build_microbatch_outputs, network) for _, network in parts]
    runs = [partial(engine.sess.run, *run) for run in zip(fetches, feeds, strict=True)]
    sums, part_scores, *entries = zip(*run_parallel(runs), strict=True)
    update, placeholders = engine.get_or_build(_build_fed_update, parts[0][1], prefers_dense_update(engine, len(batch)))
    engine.sess.run_in_pool(update, dict(zip(placeholders, [sum(sums), *map(np.concatenate, entries)], strict=True)))
    for (part, _), values in zip(parts, part_scores, strict=True):
        scores[part.rows] = values.reshape(-1, *scores.shape[1:])
    return StepResult(batch, scores, float(np.sum(sums, axis=0)[0]))


def _build_fed_update(engine: Engine, network: Network, dense_tables: bool) -> tuple[tf.Operation, Tensors]:
    outputs = engine.get_or_build(_build_microbatch_outputs, network)
    sums, _, *entries = (tf.placeholder(output.dtype, [None, *output.shape[1:]]) for output in outputs)
    return _apply_outputs(engine, network, sums, entries, dense_tables), [sums, *entries]
