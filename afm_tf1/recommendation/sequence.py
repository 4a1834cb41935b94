"""The objective for a log with times: a softmax over the items, given the user's earlier ones.

The result is a plain FM whose row has a list field for each window of the history. Training ties its weights: an item
has one unit vector, and its embedding in a window is that vector times the window's matrix. `to_graph_weights` writes
those embeddings into an ordinary AFM, which does all scoring, including validation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from afm_tf1.backend import tf
from afm_tf1.datasets import Examples, sample_examples
from afm_tf1.encoding.rows import Rows, concatenate_rows
from afm_tf1.graph import Weights
from afm_tf1.model import AFM
from afm_tf1.parameters import GraphParameters, get_parameter_values
from afm_tf1.recommendation.cross_scoring import concatenate_fields
from afm_tf1.recommendation.history import MAX_REPEAT_LOOKBACK, Timeline, expand_ranges
from afm_tf1.recommendation.interactions import WINDOW_SIZES, FieldLayout, Interactions, Queries
from afm_tf1.recommendation.objective import RankingDataset, RankingObjective
from afm_tf1.runtime.builder import Feed
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.gradients import Gradients, build_update
from afm_tf1.runtime.parallel import run_parallel
from afm_tf1.runtime.train_step import StepResult, raise_if_diverged
from afm_tf1.runtime.variables import State
from afm_tf1.training.objective import ScoredRows

SOFTMAX_TEMPERATURE = 0.1  # divides the cosine of a query and an item
QUERY_KEEP_PROBABILITY = 0.5  # of dropout on the query's fields
NEGATIVE_COUNT = 1024  # sampled for a step; a catalog of up to twice as many items is used whole
UNTIED_SCALE = 0.1  # multiplies the biases and the context's embeddings, and so their effective learning rate
ITEM_LENGTH = 3.0  # of an item's embedding in the graph; the query's fields are divided by it
MEAN_VISIBLE_ITEMS = 3  # of a training basket that join the history, as when a visitor has begun to fill it
TRUNCATION_RATE = 0.1  # of training queries whose history is only the last basket, as for an anonymous visitor
MAX_CONFIDENCE = 3.0  # limits the effect of a large weight
REFIT_EPOCHS = 2
MAX_LOSS_QUERIES = 512
WINDOW_WEIGHTS = ("window_gain", "window_mixing")
INITIAL_GAIN = 0.5


class TiedAFM(AFM):
    """Holds the weights during training. With gains and no mixing matrix, "a then b" would score as "b then a"."""

    def _initWeights(self) -> Weights:
        K, window_count = self.embeddingSize, len(WINDOW_SIZES)
        gains, mixing = tf.fill([window_count, K], INITIAL_GAIN), tf.zeros([window_count, K, K])
        return super()._initWeights() | {"window_gain": tf.Variable(gains), "window_mixing": tf.Variable(mixing)}


def to_graph_weights(state: State, layout: FieldLayout, items: np.ndarray) -> State:
    """The tables of a plain FM, from those of a TiedAFM. `items` are the codes of the trained items."""
    embedding = state["feature_embedding"] * np.float32(UNTIED_SCALE / ITEM_LENGTH)
    vectors = state["feature_embedding"][layout.item_features[items]]
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
    embedding[layout.item_features[items]] = vectors * ITEM_LENGTH
    for features, gain, mixing in zip(
        layout.window_features, state["window_gain"], state["window_mixing"], strict=True
    ):
        embedding[features[items]] = vectors @ ((np.diag(gain) + mixing) / ITEM_LENGTH)
    return {"feature_embedding": embedding, "feature_bias": state["feature_bias"] * np.float32(UNTIED_SCALE)}


def to_tied_weights(state: State, layout: FieldLayout, items: np.ndarray) -> State:
    """The inverse of `to_graph_weights` for the initial gains, except for the lengths of the item vectors."""
    table = state["feature_embedding"]
    vectors, windows = table[layout.item_features[items]] / ITEM_LENGTH, table[layout.window_features[:, items]]
    mixing = np.linalg.pinv(vectors, rtol=1e-4) @ (ITEM_LENGTH * windows - INITIAL_GAIN * vectors)
    embedding = table * np.float32(ITEM_LENGTH / UNTIED_SCALE)
    embedding[layout.item_features] = table[layout.item_features]
    embedding[layout.window_features[:, :-1]] = 0
    return {
        "feature_embedding": embedding,
        "feature_bias": state["feature_bias"] / UNTIED_SCALE,
        "window_mixing": mixing,
    }


@dataclass(frozen=True)
class Baskets(Examples):
    """`rows` are the baskets' contexts. The labels and weights are not used."""

    basket: np.ndarray
    timeline: Timeline

    @classmethod
    def from_timeline(cls, timeline: Timeline, interactions: Interactions) -> Baskets:
        """A basket has the context of one of its `interactions`. One from an earlier fit has the blank context."""
        first = timeline.basket_start[:-1]
        keys = np.rec.fromarrays([timeline.user[first], timeline.time[first]])
        context, logged = np.zeros(len(first) + 1, np.intp), interactions.take(interactions.context > 0)
        logged_keys = np.rec.fromarrays([logged.user.astype(np.intp), logged.time])
        index = keys.searchsorted(logged_keys).clip(max=len(keys) - 1)
        np.maximum.at(context, np.where(keys[index] == logged_keys, index, -1), logged.context)
        ones = np.ones(len(first), np.float32)
        return cls(interactions.contexts.take(context[:-1]), ones, ones, np.arange(len(first)), timeline)

    def take(self, which: np.ndarray | slice) -> Baskets:
        return Baskets(self.rows.take(which), self.label[which], self.weight[which], self.basket[which], self.timeline)


class SoftmaxGraph(NamedTuple):
    """A step reads U rows of the tables: C candidates, the other items of the histories, then untied features."""

    features: tf.Tensor  # U
    item_count: tf.Tensor
    log_inclusion: tf.Tensor  # C: the log of each candidate's probability of being one
    window_rows: tf.Tensor  # the row of each item of each window
    window_ids: tf.Tensor  # and its window, of N x windows
    untied_indices: tf.Tensor  # the entries of a sparse N x U matrix
    untied_values: tf.Tensor
    query_count: tf.Tensor
    repeat_indices: tf.Tensor  # entries of the N x C logits, as are the next two `indices`
    repeat_rows: tf.Tensor  # the row of each one's repeat level
    masked_indices: tf.Tensor
    target_indices: tf.Tensor
    target_weights: tf.Tensor
    dropout_mask: tf.Tensor  # N x 1 x K


def _build_softmax(engine: Engine) -> tuple[SoftmaxGraph, tf.Tensor, tf.Tensor]:
    """The placeholders, the loss, and the loss after an update."""
    indices, floats, K = (tf.int64, [None, 2]), (tf.float32, [None]), engine.model.embedding_size
    rows, count, mask = (tf.int32, [None]), (tf.int32, ()), (tf.float32, [None, 1, K])
    specs = rows, count, floats, rows, rows, indices, floats, count, indices, rows, indices, indices, floats, mask
    fed, weights, window_count = SoftmaxGraph(*(tf.placeholder(*x) for x in specs)), engine.weights, len(WINDOW_SIZES)
    tables = {name: tf.gather(weights[name], fed.features) for name in ("feature_embedding", "feature_bias")}
    N, C = fed.query_count, tf.size(fed.log_inclusion)

    items, untied = tf.split(tables["feature_embedding"], [fed.item_count, -1])
    vectors = tf.concat([tf.nn.l2_normalize(items, 1), UNTIED_SCALE * untied], 0)
    biases = UNTIED_SCALE * tables["feature_bias"][:, 0]
    windows = tf.sparse.segment_mean(vectors, fed.window_rows, fed.window_ids, num_segments=N * window_count)
    windows = tf.reshape(tf.reshape(windows, [N, window_count, K]) * fed.dropout_mask, [N, -1])
    transforms = tf.linalg.diag(weights["window_gain"]) + weights["window_mixing"]
    untied = tf.SparseTensor(fed.untied_indices, fed.untied_values, tf.cast([N, tf.size(fed.features)], tf.int64))
    query = tf.matmul(windows, tf.reshape(transforms, [-1, K]))
    query += tf.sparse.sparse_dense_matmul(untied, vectors) * fed.dropout_mask[:, 0]
    # The scale is the same for all of a query's items, so the graph ranks them alike without it.
    scale = tf.rsqrt(tf.reduce_sum(query * query, 1, keepdims=True) + 0.01) / SOFTMAX_TEMPERATURE
    left = tf.concat([query * scale, scale, -tf.ones_like(scale)], 1)
    right = tf.concat([vectors[:C], biases[:C, None], fed.log_inclusion[:, None]], 1)
    repeats = tf.gather(biases, fed.repeat_rows) * tf.gather(scale[:, 0], fed.repeat_indices[:, 0])
    offsets = tf.concat([repeats, tf.fill(tf.shape(fed.masked_indices)[:1], -1e4)], 0)
    offset_indices = tf.concat([fed.repeat_indices, fed.masked_indices], 0)
    logits = tf.tensor_scatter_nd_add(tf.matmul(left, right, transpose_b=True), offset_indices, offsets)

    # Both the loss and its gradient come from one softmax, so no dense labels are built.
    totals = tf.unsorted_segment_sum(fed.target_weights, fed.target_indices[:, 0], N)[:, None]
    probabilities = tf.nn.softmax(logits)
    losses = -tf.log(tf.gather_nd(probabilities, fed.target_indices) + 1e-30)
    loss = tf.reduce_sum(fed.target_weights * losses)
    d_logits = tf.tensor_scatter_nd_sub(probabilities * totals, fed.target_indices, fed.target_weights)
    sources = tables | {name: weights[name] for name in WINDOW_WEIGHTS}
    gradients = dict(
        zip(sources, map(tf.convert_to_tensor, tf.gradients(logits, [*sources.values()], d_logits)), strict=True)
    )
    dense = {name: gradients.pop(name) for name in WINDOW_WEIGHTS}
    with tf.control_dependencies([build_update(engine, Gradients(fed.features, gradients, dense))]):
        loss_with_update = tf.identity(loss)
    return fed, loss, loss_with_update


class SequenceObjective(RankingObjective):
    """Its batches are baskets. Each is one query, whose targets are the basket's items outside the history."""

    train: Baskets
    restarts_for_refit = False  # the holdout is only some last baskets, which a few more epochs add

    def count_refit_epochs(self, best_epoch: int, epoch_count: int) -> int:
        return min(best_epoch, REFIT_EPOCHS)

    @cached_property
    def _scoring_model(self) -> AFM:
        return AFM(**get_parameter_values(self.engine.model, GraphParameters))

    @cached_property
    def _validation_dataset(self) -> RankingDataset:
        dataset = self.dataset
        assert dataset.valid and dataset.valid_history
        rows = concatenate_fields(dataset.valid.rows, dataset.valid_history.encode_windows(dataset.layout))
        return replace(dataset, valid=replace(dataset.valid, rows=rows))

    def score_validation(self, attention: bool) -> ScoredRows:
        state = self.engine.get_state(["feature_embedding", "feature_bias", *WINDOW_WEIGHTS])
        self._scoring_model.set_weights(to_graph_weights(state, self.dataset.layout, self.dataset.active_items))
        return self._validation_dataset.validate(self._scoring_model.engine, False, self.popularity_offsets)

    def count_rows(self, is_update: bool) -> State:
        return {}  # there is no L2

    def run_steps(self, batches: Iterable[Any], attention: bool, rng: np.random.Generator) -> Iterator[StepResult]:
        timeline, step = self._shuffle_baskets(rng), self.engine.get_or_build(_build_softmax)[2]
        feeds = ((batch, self._feed_baskets(batch, timeline, rng)) for batch in batches)
        upcoming = next(feeds, None)
        while upcoming:  # the next batch's feed is built during the step
            batch, feed = upcoming
            jobs: list[Any] = [partial(self.engine.sess.run_in_pool, step, feed), partial(next, feeds, None)]
            loss, upcoming = run_parallel(jobs)
            raise_if_diverged(not np.isfinite(loss))
            yield StepResult(batch, np.full(len(batch), loss), float(loss))

    def compute_loss(self, dataset: Any) -> float:
        """Of a sample of baskets or of validation queries."""
        rng, sample = np.random.default_rng(0), sample_examples(dataset, MAX_LOSS_QUERIES)
        if isinstance(sample, Queries):
            assert (timeline := self.dataset.train.timeline)
            start, stop = timeline.start[sample.user], timeline.start[sample.user + 1]
            feed = self._feed_queries(sample.rows, timeline, (start, stop, stop), sample.positives.sign(), rng)
        else:
            assert isinstance(sample, Baskets)
            feed = self._feed_baskets(sample, self._shuffle_baskets(rng), rng)
        return float(self.engine.sess.run(self.engine.get_or_build(_build_softmax)[1], feed))

    def _shuffle_baskets(self, rng: np.random.Generator) -> Timeline:
        """The timeline with each basket in random order, and with confidences as its weights."""
        timeline = self.train.timeline
        order = np.argsort(timeline.basket[:-1] + rng.random(len(timeline.item)))
        confidence = np.minimum(np.log2(1 + timeline.weight / np.median(timeline.weight)), MAX_CONFIDENCE)
        return replace(timeline, item=timeline.item[order], weight=confidence[order])

    def _feed_baskets(self, batch: Baskets, timeline: Timeline, rng: np.random.Generator) -> Feed:
        layout, N = self.dataset.layout, len(batch)
        first, end = timeline.basket_start[batch.basket], timeline.basket_start[batch.basket + 1]
        stop = np.minimum(first + rng.geometric(1 / (1 + MEAN_VISIBLE_ITEMS), N), end) - 1
        start = timeline.start[user := timeline.user[first]]
        last_basket = timeline.basket_start[timeline.basket[np.maximum(stop - 1, start)]]
        start = np.where(rng.random(N) < TRUNCATION_RATE, last_basket, start)
        offsets, targets = expand_ranges(stop, end)
        weight = timeline.weight[targets] / np.repeat(np.sqrt(end - stop), end - stop)
        positives = sparse.csr_array((weight, timeline.item[targets], offsets), (N, timeline.item_count))
        contexts = batch.rows
        if layout.context_fields:  # half of the queries train the blank context
            contexts = concatenate_rows([contexts, layout.blank_context]).take(
                np.where(rng.random(N) < 0.5, range(N), N)
            )
        rows = concatenate_fields(layout.user_rows.take(user), contexts)
        return self._feed_queries(rows, timeline, (start, first, stop), positives, rng)

    def _feed_queries(
        self, rows: Rows, timeline: Timeline, bounds: Any, positives: sparse.csr_array, rng: np.random.Generator
    ) -> Feed:
        """`bounds` are where each query's history starts, where its own basket starts, and where its history stops."""
        (start, first, stop), layout, N, window_count = bounds, self.dataset.layout, len(rows), len(WINDOW_SIZES)
        windows, targets = timeline.select_windows(start, stop), positives.tocoo()
        candidates, inclusion = self._sample_candidates(targets.col, rng)
        items = np.append(candidates, np.setdiff1d(windows.indices, candidates))
        item_rows = np.full(timeline.item_count, len(items))
        item_rows[items] = np.arange(len(items))

        # The untied features: the context, the user's side columns, and the missing feature of an empty history.
        is_untied = rows.field != layout.encoder.field_names.index(layout.users.name)
        query = np.append(np.repeat(np.arange(N), rows.lengths)[is_untied], empty := np.flatnonzero(start == stop))
        untied = np.append(rows.index[is_untied], np.full(len(empty), layout.window_features[0, -1]))
        untied, untied_rows = np.unique(untied, return_inverse=True)

        def to_logit_indices(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
            entries = matrix.tocoo()
            is_kept = item_rows[entries.col] < len(candidates)
            return np.column_stack([entries.row, item_rows[entries.col]])[is_kept], entries.data[is_kept]

        # An item of the history is no negative, unless the model has a term for repeats.
        has_repeats = bool(len(layout.repeat_features))
        masked = timeline.sum_ranges(first if has_repeats else np.maximum(start, stop - MAX_REPEAT_LOOKBACK), stop)
        repeat_indices, levels = to_logit_indices(
            timeline.compute_repeat_levels(start if has_repeats else first, first)
        )
        is_kept = rng.random((N, 1, self.parameters.embedding_size), np.float32) < QUERY_KEEP_PROBABILITY
        values = SoftmaxGraph(
            features=np.concatenate([layout.item_features[items], untied, layout.repeat_features]),
            item_count=len(items),
            log_inclusion=np.log(inclusion),
            window_rows=item_rows[windows.indices],
            window_ids=np.repeat(np.arange(N * window_count), np.diff(windows.indptr)),
            untied_indices=np.column_stack([query, len(items) + untied_rows]),
            untied_values=np.append(rows.value[is_untied], np.ones(len(empty))),
            query_count=N,
            repeat_indices=repeat_indices,
            repeat_rows=len(items) + len(untied) + levels - 1,
            masked_indices=to_logit_indices(masked.astype(bool) > positives.astype(bool))[0],
            target_indices=np.column_stack([targets.row, item_rows[targets.col]]),
            target_weights=targets.data / targets.data.sum(),
            dropout_mask=is_kept / np.float32(QUERY_KEEP_PROBABILITY),
        )
        return dict(zip(self.engine.get_or_build(_build_softmax)[0], values, strict=True))

    @cached_property
    def _item_distributions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each item's probability as a target and as a negative, and the cumulative sum of the second."""
        timeline = self.dataset.train.timeline
        counts = np.bincount(timeline.item, minlength=timeline.item_count).astype(float)
        counts[self.dataset.active_items] += 1
        negative = counts**0.75 / np.sum(counts**0.75)
        return counts / counts.sum(), negative, negative.cumsum()

    def _sample_candidates(self, targets: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The `targets` and shared negatives, and each one's probability of being included."""
        if len(active_items := self.dataset.active_items) <= 2 * NEGATIVE_COUNT:
            return (candidates := np.union1d(targets, active_items)), np.ones(len(candidates))
        as_target, as_negative, cumulative = self._item_distributions
        candidates = np.union1d(targets, cumulative.searchsorted(rng.random(NEGATIVE_COUNT) * cumulative[-1]))
        expected_counts = len(targets) * as_target[candidates] + NEGATIVE_COUNT * as_negative[candidates]
        return candidates, np.maximum(-np.expm1(-expected_counts), 1e-9)
