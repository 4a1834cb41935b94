"""What the objectives share, and the squared-loss objective, which treats a log as a set of pairs.

The latter is the graph's own loss, with label 1 on every interaction, and with label 0 and a small weight on every
pair of a query and an item. A step estimates the second sum from sampled pairs. For a plain FM under squared loss
it has a closed form, since the sum of a query's squared scores is p (Q'Q) p'.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from afm_tf1.backend import tf
from afm_tf1.datasets import Examples
from afm_tf1.encoding.rows import Rows, concatenate_rows
from afm_tf1.graph import Network
from afm_tf1.recommendation import top_k
from afm_tf1.recommendation.cross_scoring import build_factors, concatenate_fields, renumber_fields, swap_bias_columns
from afm_tf1.recommendation.history import InteractionHistory
from afm_tf1.recommendation.interactions import FieldLayout, Queries
from afm_tf1.runtime.builder import Feed, GraphSpec, feed_rows, optimize_network
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.fast_paths import is_fast_path_valid
from afm_tf1.runtime.gradients import build_gradients, build_update
from afm_tf1.runtime.model_check import is_engine_edited
from afm_tf1.runtime.rewriter import register_gradient
from afm_tf1.runtime.train_step import StepResult, raise_if_diverged, run_steps
from afm_tf1.runtime.variables import State
from afm_tf1.training.metrics import Metric
from afm_tf1.training.objective import Objective, ScoredRows
from afm_tf1.tuning.engine_cache import Hyperparameters, to_graph_parameters

# Hyperparameters that the graph class does not have, and their values where they do not apply or a file lacks them.
OBJECTIVE_PARAMETERS = {
    "unplayed_weight": None,
    "l2_side": None,
    "use_history": False,
    "popularity_weight": 0.0,
    "popularity_half_life": 0.0,
}
VALID_TOP = 10
MAX_UNSEEN_ITEMS = 4096  # in a step, beside the positives of its queries; more are sampled
TABLE_RATE_MULTIPLIERS = {"feature_embedding": 1.0, "feature_bias": 0.1}  # the second is under far stronger L2
NEGATIVES_PER_POSITIVE = 8  # where there is no closed form
MAX_LOSS_SAMPLE = 20_000  # interactions


@register_gradient
def _attach_inner_product_gradient(
    d_products: tf.Tensor, left: tf.Tensor, right: tf.Tensor, left_rows: tf.Tensor, right_rows: tf.Tensor
) -> list[tf.Tensor | None]:
    """Two sparse products, which never hold a vector for each pair."""

    def scatter(target: tf.Tensor, target_rows: tf.Tensor, source: tf.Tensor, source_rows: tf.Tensor) -> tf.Tensor:
        shape = tf.cast([tf.shape(target)[0], tf.shape(source)[0]], tf.int64)
        indices = tf.stack([target_rows, source_rows], 1)
        return tf.raw_ops.SparseTensorDenseMatMul(a_indices=indices, a_values=d_products, a_shape=shape, b=source)

    return [scatter(left, left_rows, right, right_rows), scatter(right, right_rows, left, left_rows), None, None]


def _build_closed_form(engine: Engine, field_count: int) -> tuple[Network, list[tf.Tensor]]:
    """A network that is fed a batch's queries and then its items, each as a row, and whose loss covers all pairs."""
    spec = GraphSpec(field_count, attention=False, builds_pairs=False, multi_valued=True)
    network = optimize_network(engine.builder.build_network(spec, engine.weights))
    dtypes = (tf.int32, tf.int32, tf.float32, tf.float32, tf.float32)
    query, item, confidence, query_weight, item_weight = placeholders = [tf.placeholder(x, [None]) for x in dtypes]
    P, Q = tf.split(build_factors(network), [tf.size(query_weight), -1])
    P = swap_bias_columns(P)
    grams = [tf.matmul(x, x * weight[:, None], transpose_a=True) for x, weight in ((P, query_weight), (Q, item_weight))]
    scores = _attach_inner_product_gradient(
        tf.reduce_sum(tf.gather(P, query) * tf.gather(Q, item), 1), P, Q, query, item
    )
    positive_loss, negative_loss = tf.reduce_sum(confidence * tf.square(1 - scores)), tf.reduce_sum(grams[0] * grams[1])
    network.loss = (positive_loss + negative_loss) / network.totalWeight
    return network, placeholders


def _feed_closed_form(
    engine: Engine, batch: Queries, items: Rows, item_weight: np.ndarray, total_weight: float
) -> tuple[Network, Feed]:
    """`batch.positives` has a column for each of `items`. A negative's weight is its query's times its item's."""
    (query_rows, query_fields), (item_rows, item_fields) = renumber_fields(batch.rows), renumber_fields(items)
    network, placeholders = engine.get_or_build(_build_closed_form, max(query_fields, item_fields))
    positives = batch.positives.tocoo()
    query_totals = np.bincount(positives.row, positives.data, len(batch)) + batch.weight * item_weight.sum()
    item_totals = np.bincount(positives.col, positives.data, len(items)) + item_weight * batch.weight.sum()
    feed = dict(
        zip(placeholders, (positives.row, positives.col, positives.data, batch.weight, item_weight), strict=True)
    )
    feed |= {network.sampleWeight: np.append(query_totals, item_totals)[:, None], network.totalWeight: total_weight}
    return network, feed | feed_rows(network, concatenate_rows([query_rows, item_rows]))


def compare_closed_form(engine: Engine) -> tuple[np.ndarray, np.ndarray]:
    """The closed form, and the graph's loss on every pair."""
    rng, ones = np.random.default_rng(0), np.ones(6, np.float32)
    index, value = rng.integers(12, size=(2, 6, 2)), rng.uniform(0.5, 1, (2, 6, 2))
    queries, items = (Rows.from_padded(index[side], value[side], 2 * side + np.arange(2)) for side in (0, 1))
    batch = Queries(queries, ones, ones, ones, sparse.eye_array(6, format="csr"))
    network, feed = _feed_closed_form(engine, batch, items, ones, 42)
    query, item = np.hstack([np.indices((6, 6)).reshape(2, -1), [range(6)] * 2])
    pairs = Examples(
        concatenate_fields(queries.take(query), items.take(item)), np.repeat([0.0, 1.0], [36, 6]), np.ones(42)
    )
    return engine.sess.run(network.loss, feed), np.array(engine.compute_loss(pairs, attention=False))


def _create_rate_multipliers(engine: Engine) -> dict[str, tf.Variable]:
    multipliers = engine.optimizer.learning_rate_multipliers
    for name in TABLE_RATE_MULTIPLIERS:
        value = tf.placeholder(tf.float32, [engine.model.feature_size, 1])
        multipliers[name] = tf.Variable(value, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    return multipliers


def _build_step(engine: Engine, network: Network) -> tf.Tensor:
    with tf.control_dependencies([build_update(engine, build_gradients(engine, network))]):
        return tf.identity(network.loss)


def add_item_offsets(engine: Engine, layout: FieldLayout, offsets: np.ndarray) -> State:
    """Add to the first-order weight of each item's id. Returns the state that undoes it."""
    state = engine.get_state(["feature_bias"])
    biases = state["feature_bias"].copy()
    biases[layout.item_features[: len(offsets)], 0] += offsets
    engine.set_state({"feature_bias": biases})
    return state


def get_repeat_biases(engine: Engine, layout: FieldLayout) -> np.ndarray:
    """The whole term of each repeat level, since those features have no embedding."""
    return engine.get_state(["feature_bias"])["feature_bias"][layout.repeat_features, 0]


@dataclass(frozen=True)
class RankingDataset:
    """Training, validation and refit queries shared by all trials."""

    layout: FieldLayout
    history: InteractionHistory  # of the training rows
    active_items: np.ndarray  # an item without interactions is unknown, not disliked, so it is never a negative
    exclude_seen: bool
    train: Any  # the objective's batches are taken from this
    refit: Any = None
    valid: Queries | None = None
    valid_history: InteractionHistory | None = None  # of each validation query
    update_rates: np.ndarray | float = 1.0  # a factor on each feature's learning rate

    def validate(self, engine: Engine, attention: bool, item_offsets: np.ndarray) -> ScoredRows:
        """The recall and the NDCG of each validation query."""
        assert self.valid and self.valid_history
        offsets = self.valid_history.compute_score_offsets(get_repeat_biases(engine, self.layout), self.exclude_seen)
        state = add_item_offsets(engine, self.layout, item_offsets)
        try:
            ranker = top_k.Ranker(engine, self.layout.item_rows, attention)
            ranking = top_k.concatenate_rankings(ranker.rank(self.valid.rows, VALID_TOP, offsets))
        finally:
            engine.set_state(state)
        metrics = top_k.evaluate_ranking(ranking, self.valid.positives, VALID_TOP)
        return metrics["recall"], metrics["ndcg"], None


class RankingObjective(Objective):
    """The training metric is the loss, and the validation metric NDCG over all items."""

    steps_per_run = 1  # each batch samples its own items

    def __init__(self, engine: Engine, hyperparameters: Hyperparameters, dataset: RankingDataset) -> None:
        super().__init__(engine, to_graph_parameters(hyperparameters), dataset.train, dataset.valid)
        self.dataset = dataset
        self.popularity_offsets = dataset.history.compute_popularity_offsets(
            hyperparameters["popularity_weight"], hyperparameters["popularity_half_life"]
        )

    def choose_metrics(self) -> tuple[Metric, Metric]:
        def average(_: np.ndarray, values: np.ndarray, weights: Any) -> float:
            return float(values.mean())

        return Metric("loss", average, False), Metric("ndcg", average, True)

    def add_validation_rows(self) -> None:
        self.train = self.dataset.refit or self.train


class SquaredLossObjective(RankingObjective):
    """Its batches are queries."""

    train: Queries

    def __init__(self, engine: Engine, hyperparameters: Hyperparameters, dataset: RankingDataset) -> None:
        super().__init__(engine, hyperparameters, dataset)
        self.item_rows, self.active_items = dataset.layout.item_rows, dataset.active_items
        self.negative_weight, self.l2_side = hyperparameters["unplayed_weight"], hyperparameters["l2_side"]

    def count_refit_epochs(self, best_epoch: int, epoch_count: int) -> int:
        """NDCG reaches a plateau and does not fall, so the best epoch is early by chance."""
        return epoch_count

    def count_rows(self, is_update: bool) -> State:
        """The L2 of an id or a context grows with the root of its pairs' weight. A smaller count means stronger L2."""
        layout, train = self.dataset.layout, self.train
        query_totals = train.positives.sum(axis=1) + self.negative_weight * train.weight * len(self.active_items)
        item_totals = train.positives.sum(axis=0)[self.active_items] + self.negative_weight * train.weight.sum()
        totals, relative_totals = np.zeros((2, self.parameters.feature_size))  # the second to the mean id's
        for entities, rows, weight in (
            (layout.users, train.rows, query_totals),
            (layout.items, self.item_rows.take(self.active_items), item_totals),
        ):
            by_feature = np.bincount(rows.index, np.repeat(weight, rows.lengths) * (rows.value != 0), len(totals))
            by_id = by_feature[layout.get_features([entities.name])]
            totals, relative_totals = totals + by_feature, relative_totals + by_feature / by_id[by_id > 0].mean()
        strength = np.sqrt(relative_totals)
        strength[layout.get_features([*layout.users.side_names, *layout.items.side_names])] = self.l2_side
        # A feature that many ids share changes many scores, so it gets a lower learning rate.
        multiplier = 1 / np.maximum(1, np.maximum(strength, np.sqrt(relative_totals)))
        multiplier[layout.get_features([layout.users.name, layout.items.name])] = 1
        multiplier *= self.dataset.update_rates
        for name, variable in self.engine.get_or_build(_create_rate_multipliers).items():
            self.engine.assign(variable, TABLE_RATE_MULTIPLIERS[name] * multiplier[:, None])
        strength *= (train.positives.nnz / (self.dataset.refit or train).positives.nnz) ** 0.5  # l2_reg is for all rows
        counts = np.divide(totals, strength, out=np.zeros_like(totals), where=totals > 0)
        return {"feature_count": counts[:, None], "row_count": np.array(query_totals.sum())}

    def run_steps(self, batches: Iterable[Any], attention: bool, rng: np.random.Generator) -> Iterator[StepResult]:
        engine = self.engine
        # The check of the closed form runs outside training, so it cannot see an edit that depends on `trainPhrase`.
        is_plain_fm = not attention and self.parameters.dropout_keep == 1 and not is_engine_edited(engine)
        has_closed_form = is_plain_fm and is_fast_path_valid(engine, compare_closed_form)
        for batch in batches:
            if has_closed_form:
                network, feed = _feed_closed_form(engine, *self._select_items(batch, rng), len(batch))
                loss = float(engine.sess.run(engine.get_or_build(_build_step, network), feed))
            else:
                pairs = self._sample_pairs(batch, rng)
                loss = run_steps(engine, pairs, 1, attention, len(batch) / len(pairs), rng).loss
            raise_if_diverged(not np.isfinite(loss))
            yield StepResult(batch, np.full(len(batch), loss), loss)

    def _select_items(self, batch: Queries, rng: np.random.Generator) -> tuple[Queries, Rows, np.ndarray]:
        """The batch's positive items, then the others or a sample of them with the same total weight."""
        positives, columns = batch.positives, np.zeros(batch.positives.shape[1], np.int32)
        columns[positives.indices] = 1
        items, unseen = np.flatnonzero(columns), self.active_items[columns[self.active_items] == 0]
        sampled = rng.choice(unseen, min(len(unseen), MAX_UNSEEN_ITEMS), replace=False)
        weight = np.append(np.ones(len(items)), np.full(len(sampled), len(unseen) / max(1, len(sampled))))
        columns[items], items = np.arange(len(items)), np.append(items, sampled)
        entries = positives.data, columns[positives.indices], positives.indptr
        batch = replace(batch, positives=sparse.csr_array(entries, (len(batch), len(items))))
        return batch, self.item_rows.take(items), self.negative_weight * weight

    @cached_property
    def _sampling_probabilities(self) -> np.ndarray:
        """For each active item. Popular items score highest, so their negatives matter most."""
        weights = np.sqrt(1 + self.dataset.train.positives.sum(axis=0)[self.active_items], dtype=np.float64)
        return weights / weights.sum()

    def _sample_pairs(self, batch: Queries, rng: np.random.Generator) -> Examples:
        positives, negative_counts = batch.positives.tocoo(), NEGATIVES_PER_POSITIVE * np.diff(batch.positives.indptr)
        query = np.repeat(np.arange(len(batch)), negative_counts)
        sampled = rng.choice(len(self.active_items), len(query), p=self._sampling_probabilities)
        weight = self.negative_weight * (batch.weight / negative_counts)[query] / self._sampling_probabilities[sampled]
        query, item = np.append(positives.row, query), np.append(positives.col, self.active_items[sampled])
        rows = concatenate_fields(batch.rows.take(query), self.item_rows.take(item))
        label, weight = np.arange(len(rows)) < positives.nnz, np.append(positives.data, weight)
        return Examples(rows, label.astype(np.float32), weight.astype(np.float32))

    def score_validation(self, attention: bool) -> ScoredRows:
        return self.dataset.validate(self.engine, attention, self.popularity_offsets)

    def compute_loss(self, dataset: Any) -> float:
        """Of a sample of the positives, which is enough to detect divergence."""
        positives = dataset.positives.tocoo()
        sample = slice(None, None, -(-positives.nnz // MAX_LOSS_SAMPLE))
        rows = concatenate_fields(dataset.rows.take(positives.row[sample]), self.item_rows.take(positives.col[sample]))
        examples = Examples(rows, *np.ones((2, len(rows)), np.float32))
        return self.engine.compute_loss(examples, self.parameters.use_attention)
