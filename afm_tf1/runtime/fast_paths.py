"""Fast paths that assume something about the model's formula, each beside the check that it still holds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.encoding.rows import CodedRows, Rows
from afm_tf1.graph import Network
from afm_tf1.log import get_logger
from afm_tf1.runtime.builder import Feed, GraphSpec, feed_rows, optimize_network
from afm_tf1.runtime.functions import find_upstream_ops
from afm_tf1.runtime.microbatch import MAX_MICROBATCHES_PER_RUN, Microbatch, split_evenly, split_rows
from afm_tf1.runtime.model_check import (
    GRAPH_ERRORS,
    TEST_SIZES,
    create_test_engine,
    is_engine_edited,
    run_once_per_class,
)
from afm_tf1.runtime.parallel import run_parallel

if TYPE_CHECKING:
    from afm_tf1.runtime.engine import Engine

type Comparison = Callable[[Engine], tuple[np.ndarray, np.ndarray]]  # a fast path's result, and the full graph's


def is_fast_path_valid(engine: Engine, compare: Comparison) -> bool:
    """Whether both results of `compare` agree on a test model of the same class. A fallback is logged."""
    return engine.get_or_build(_check_at_required_sizes, compare)


def _check_at_required_sizes(engine: Engine, compare: Comparison) -> bool:
    """An edited model keeps its own sizes, since an edit such as keeping the 10 best pairs has no effect on 6 pairs."""
    names = TEST_SIZES.keys() - {"feature_size"} if is_engine_edited(engine) else ()
    sizes = TEST_SIZES | {name: getattr(engine.model, name) for name in names}
    return run_once_per_class(engine, _check_fast_path, compare, tuple(sizes.items()))


def _check_fast_path(engine: Engine, compare: Comparison, sizes: tuple[tuple[str, int], ...]) -> bool:
    try:
        results = compare(create_test_engine(engine, dict(sizes), use_attention=True))
        cause = None if np.allclose(*results, rtol=1e-3, atol=1e-3) else "its result differs"
    except GRAPH_ERRORS as error:  # the model uses a tensor that the fast path does not build
        cause = repr(error)
    if cause:
        get_logger(engine.model.verbose).info(f"{type(engine.model).__name__} runs without a fast path: {cause}")
    return not cause


class PairlessFMNetwork(Network):
    """With `builds_pairs` off, a plain FM sums its pairs in time that is linear in the number of fields."""

    builds_pairs = True

    def _pairs(self, embedding: tf.Tensor) -> tf.Tensor:
        return super()._pairs(embedding) if self.builds_pairs else None

    def _pool(self) -> tf.Tensor:
        if self.builds_pairs:
            return super()._pool()
        fields = self.embedding
        return (tf.square(tf.reduce_sum(fields, axis=1)) - tf.reduce_sum(fields * fields, axis=1)) / 2


def create_test_rows(engine: Engine) -> Rows:
    """32 random rows for a test engine, in which some fields are absent."""
    rng, shape = np.random.default_rng(0), (32, engine.model.field_size)
    return Rows.from_padded(rng.integers(engine.model.feature_size, size=shape), rng.normal(size=shape).round() / 2)


def compare_pairless_fm(engine: Engine) -> tuple[np.ndarray, np.ndarray]:
    rows, F = create_test_rows(engine), engine.model.field_size
    networks = [engine.get_network(GraphSpec(F, False, builds_pairs)) for builds_pairs in (False, True)]
    feed: Feed = {}
    for network in networks:
        feed |= feed_rows(network, rows) | {network.label: np.ones((32, 1)), network.trainPhrase: True}
        feed[network.dropoutSeed] = [0, 0]
    pairless, full = (np.append(*engine.sess.run([network.out, network.loss], feed)) for network in networks)
    return pairless, full


def score_distinct_cells(engine: Engine, rows: CodedRows) -> np.ndarray:
    """Raw scores of a table whose cells may be several features. Each distinct cell is looked up and summed once."""
    (F, N), network = rows.codes.shape, _get_table_network(engine)
    cell_network = engine.get_or_build(_build_cell_lookups)
    cells = replace(rows.cells, field=np.zeros(len(rows.cells.index), np.uint8))
    cell_sums = {sums: np.empty((len(cells), sums.shape[2]), np.float32) for sums in _get_field_sums(network)}

    def sum_cells(microbatch: Microbatch) -> None:
        results = engine.sess.run(_get_field_sums(cell_network), feed_rows(cell_network, cells.take(microbatch.rows)))
        for sums, result in zip(cell_sums.values(), results, strict=True):
            sums[microbatch.rows] = result[:, 0]

    def score_rows(microbatch: Microbatch) -> None:
        feed = {network.featureIndex: rows.codes.T[microbatch.rows]}
        scores[microbatch.rows] = engine.run_microbatches(network.out, feed, microbatch.count, cell_sums)

    scores, spec = engine.allocate_scores(N), engine.get_scoring_spec(network.use_attention)
    run_parallel([partial(sum_cells, part) for part in split_rows(cells, 1, network.embedding_size, False)])
    depth = engine.get_depth(spec.attention, spec.is_transposed)
    parts = split_evenly(N, F, F, depth, spec.builds_pairs, 8 * MAX_MICROBATCHES_PER_RUN)  # each run copies the sums
    run_parallel([partial(score_rows, part) for part in parts])
    return scores


def can_score_distinct_cells(engine: Engine) -> bool:
    """The score must depend on the features through the fields' sums alone. A large graph is not built twice.

    Never for an edited model, whose `_lookup` may depend on a row's other fields.
    """
    return not engine.is_large and not is_engine_edited(engine) and engine.get_or_build(_uses_only_field_sums)


def _get_table_network(engine: Engine) -> Network:
    spec = engine.get_scoring_spec(engine.model.use_attention)
    return engine.get_network(spec._replace(one_hot=True))  # no field is absent


def _get_field_sums(network: Network) -> list[tf.Tensor]:
    return [sums for *_, sums in network.lookups]


def _uses_only_field_sums(engine: Engine) -> bool:
    network = _get_table_network(engine)
    return network.featureIndex.op not in find_upstream_ops([network.out], _get_field_sums(network))


def _build_cell_lookups(engine: Engine) -> Network:
    network = engine.builder.build_inputs(GraphSpec(1, False, multi_valued=True), engine.weights)
    for table, *_ in _get_table_network(engine).lookups:
        Network._lookup(network, table)
    return optimize_network(network)
