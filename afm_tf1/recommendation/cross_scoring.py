"""Scoring every row of one table with every row of another, without joining them.

A softmax splits over groups of pairs: a group acts as one pair whose score is the log of its sum of exps, and whose
term is its attention-weighted mean. So the pairs inside a table are pooled once a row, and a pair across the tables
is scored once for each two distinct vectors. The network's own methods do both. Row attention gives every pair a
score that depends on both rows, so there the pairs are kept apart until the rows are combined.

A plain FM is simpler still: its score is the inner product of a vector for each row.

A changed model may not split in this way. Its tables are joined, a block at a time.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from math import comb
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from afm_tf1.backend import tf
from afm_tf1.encoding.rows import Rows, concatenate_rows
from afm_tf1.fields import get_pair_indices
from afm_tf1.graph import Network
from afm_tf1.runtime.builder import GraphBuilder, GraphSpec, feed_rows, get_members, pad_to_simd_width
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.fast_paths import is_fast_path_valid
from afm_tf1.runtime.functions import build_loop
from afm_tf1.runtime.microbatch import split_rows
from afm_tf1.runtime.rewriter import rewrite_tensors
from afm_tf1.runtime.rewrites import RULE_SETS

type Fields = tuple[int, ...]  # those of the model that a table has


class PreparedTable(NamedTuple):
    """N rows of one table for one network, as arrays or as placeholders. Its own pairs are G groups."""

    vectors: Any  # D x K: the distinct field vectors
    codes: Any  # F x N: where in `vectors` each field is
    linear: Any  # N: with half of the bias
    score: Any  # N x G
    term: Any  # N x G
    row_sums: Any  # N x C for each, or none without row attention


def _has_row_attention(network: Network) -> bool:
    return getattr(network, "row_attention", False)


def _score_pairs(network: Any, products: tf.Tensor) -> tf.Tensor:
    """Without row attention. `_score` sets attributes, which a cached network must not have replaced."""
    builder = GraphBuilder(type(network), vars(network))
    return builder.create_network(row_attention=False)._score(products)


def _build_pair_terms(network: Network, products: tf.Tensor) -> list[tf.Tensor]:
    """The paper's attention score and the unweighted term of each of these products, M x K."""
    score = rewrite_tensors([_score_pairs(network, tf.expand_dims(products, 1))], *RULE_SETS)[0]
    return [tf.reshape(x, [-1]) for x in (score, tf.matmul(products, network.weights["attention_p"]))]


def _merge_groups(score: tf.Tensor, term: tf.Tensor) -> list[tf.Tensor]:
    """The groups along the first axis, as one group."""
    largest = tf.reduce_max(score, axis=0, keepdims=True)
    exp = tf.exp(score - largest)
    exp_sum = tf.reduce_sum(exp, axis=0, keepdims=True)
    return [largest + tf.log(exp_sum), tf.reduce_sum(exp * term, axis=0, keepdims=True) / exp_sum]


def _pool_groups(network: Network, score: tf.Tensor, term: tf.Tensor) -> list[tf.Tensor]:
    return [score, term] if _has_row_attention(network) or score.shape[0] < 2 else _merge_groups(score, term)


def _build_table_terms(_: Engine, network: Any, fields: Fields) -> list[tf.Tensor]:
    """The fields' vectors, and the rest of a `PreparedTable`."""
    vectors, P = tf.gather(network.embedding, fields, axis=1), comb(len(fields), 2)
    pairs = _build_pair_terms(network, tf.reshape(Network._pairs(network, vectors), [-1, network.embeddingSize]))
    groups = _pool_groups(network, *(tf.transpose(tf.reshape(x, [-1, max(1, P)])[:, :P]) for x in pairs))
    linear = tf.reduce_sum(network.yFirstOrder, axis=1) + network.yBias[:, 0] / 2
    return [
        vectors,
        linear,
        *map(tf.transpose, groups),
        *(network.project_row() if _has_row_attention(network) else []),
    ]


def _create_placeholders(network: Any, fields: Fields) -> PreparedTable:
    def create_floats(*shape: int | None) -> tf.Tensor:
        return tf.placeholder(tf.float32, shape)

    codes = tf.placeholder(tf.int32, [len(fields), None])
    row_sums = [create_floats(None, None), create_floats(None, 1)] if _has_row_attention(network) else []
    return PreparedTable(
        create_floats(None, network.embeddingSize),
        codes,
        create_floats(None),
        create_floats(None, None),
        create_floats(None, None),
        row_sums,
    )


def _build_cross_scores(
    _: Engine, network: Any, outer_fields: Fields, inner_fields: Fields
) -> tuple[PreparedTable, PreparedTable, tf.Tensor]:
    """Placeholders for N outer and M inner rows, and their N x M `out`."""
    outer, inner = _create_placeholders(network, outer_fields), _create_placeholders(network, inner_fields)
    pairs = [*product(outer_fields, inner_fields), *combinations(outer_fields, 2), *combinations(inner_fields, 2)]
    order, M = get_pair_indices(network.fieldSize)[*np.transpose(pairs)], tf.size(inner.linear)
    inner_groups = [tf.transpose(inner.score), tf.transpose(inner.term)]

    def score_inner_fields(i: tf.Tensor) -> list[tf.Tensor]:
        pairs = _build_pair_terms(network, inner.vectors * outer.vectors[i])
        return [x[None] for x in _pool_groups(network, *(tf.gather(x, inner.codes) for x in pairs))]

    # One at a time, so that the tensors stay in the cache.
    across = build_loop(tf.shape(outer.vectors)[0], score_inner_fields, [outer.vectors, inner.vectors, inner.codes])

    def score_inner_rows(i: tf.Tensor) -> list[tf.Tensor]:
        score, term = (
            tf.concat(
                [
                    tf.reshape(tf.gather(table, outer.codes[:, i]), [-1, M]),
                    within[i, :, None] + tf.zeros([M]),
                    inner_group,
                ],
                0,
            )
            for table, within, inner_group in zip(across, (outer.score, outer.term), inner_groups, strict=True)
        )
        if _has_row_attention(network):
            row_score = network.score_row(*(x[i] + y for x, y in zip(outer.row_sums, inner.row_sums, strict=True)))
            score += tf.gather(tf.transpose(row_score), order)
        return _merge_groups(score, term)[1:]

    inputs = [M, *across, *inner_groups, *inner.row_sums, outer.codes, outer.score, outer.term, *outer.row_sums]
    (interaction,) = build_loop(tf.size(outer.linear), score_inner_rows, inputs)
    return outer, inner, interaction + outer.linear[:, None] + inner.linear


def renumber_fields(rows: Rows) -> tuple[Rows, int]:
    """Rows that hold some of the model's fields, with those numbered from 0; and how many they are."""
    is_used = np.bincount(fields := np.asarray(rows.field), minlength=1) > 0
    return replace(rows, field=(is_used.cumsum() - 1).astype(np.uint8)[fields]), max(1, int(is_used.sum()))


def concatenate_fields(left: Rows, right: Rows) -> Rows:
    """Each row of one joined to the same row of the other."""
    halves = concatenate_rows([left, right]).take(np.arange(2 * len(left)).reshape(2, -1).T.ravel())
    return replace(halves, start=halves.start[::2])


def _get_network(engine: Engine) -> Network:
    """For a table's rows as they are: the other table's fields are absent. It builds no pairs."""
    return engine.get_network(GraphSpec(engine.model.field_size, False, builds_pairs=False, multi_valued=True))


def _fetch_by_row(engine: Engine, rows: Rows, tensors: list[tf.Tensor], pairwise: bool) -> list[np.ndarray]:
    network, results = _get_network(engine), [np.empty((len(rows), *x.shape[1:]), np.float32) for x in tensors]
    for part in split_rows(rows, network.fieldSize, engine.get_depth(pairwise), pairwise):
        part_rows = rows.take(part.rows)
        arrays = engine.sess.run(tensors, {k: pad_to_simd_width(x) for k, x in feed_rows(network, part_rows).items()})
        for result, x in zip(results, arrays, strict=True):
            result[part.rows] = x[: len(part_rows)]
    return results


def build_factors(network: Network) -> tf.Tensor:
    """N x (K + 2), for a plain FM on some of the fields: the sum of their vectors, their own score, and 1."""
    within = network.out - network.weights["bias"] / 2  # each side adds half of the bias
    return tf.concat([tf.reduce_sum(network.embedding, axis=1), within, tf.ones_like(within)], axis=1)


def swap_bias_columns(vectors: tf.Tensor) -> tf.Tensor:
    """One side's factors, reordered so that their inner product with the other side's is the joined row's `out`."""
    return tf.concat([vectors[:, :-2], vectors[:, -1:], vectors[:, -2:-1]], axis=1)


def _build_member_factors(engine: Engine) -> list[tf.Tensor]:
    return [tf.concat([build_factors(network) for network in get_members(_get_network(engine))], axis=1)]


def _build_factor_product(engine: Engine) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    members = len(get_members(_get_network(engine)))
    outer, inner = (tf.placeholder(tf.float32, engine.get_or_build(_build_member_factors)[0].shape) for _ in range(2))
    swapped = tf.concat([swap_bias_columns(part) for part in tf.split(outer, members, axis=1)], axis=1)
    return outer, inner, tf.matmul(swapped / members, inner, transpose_b=True)


@dataclass(frozen=True)
class FactorScorer:
    """For a plain FM: an inner product of one vector for each row."""

    engine: Engine

    def compute_factors(self, rows: Rows) -> np.ndarray:
        return _fetch_by_row(self.engine, rows, self.engine.get_or_build(_build_member_factors), False)[0]

    def prepare(self, rows: Rows) -> tuple[np.ndarray, int]:
        """The padded factors, and the row count. TensorFlow copies a fed array unless it is aligned, as Arrow's are."""
        factors = pad_to_simd_width(self.compute_factors(rows))
        aligned = np.frombuffer(pa.allocate_buffer(factors.nbytes), np.float32).reshape(factors.shape)
        aligned[:] = factors
        return aligned, len(rows)

    def score(self, outer: tuple[np.ndarray, int], inner: tuple[np.ndarray, int]) -> np.ndarray:
        fed_outer, fed_inner, out = self.engine.get_or_build(_build_factor_product)
        return self.engine.sess.run(out, {fed_outer: outer[0][: outer[1]], fed_inner: inner[0]})[:, : inner[1]]


@dataclass(frozen=True)
class AttentionScorer:
    """For a model with attention: merges groups of pairs."""

    engine: Engine

    def prepare(self, rows: Rows) -> tuple[Fields, list[PreparedTable]]:
        """A `PreparedTable` for each ensemble member. No field is ever absent, since missing is a value."""
        fields = tuple(np.flatnonzero(np.bincount(np.asarray(rows.field))).tolist())
        return fields, [
            self._prepare_member(rows, network, fields) for network in get_members(_get_network(self.engine))
        ]

    def _prepare_member(self, rows: Rows, network: Network, fields: Fields) -> PreparedTable:
        tensors = self.engine.get_or_build(_build_table_terms, network, fields)
        vectors, linear, score, term, *row_sums = _fetch_by_row(self.engine, rows, tensors, True)
        distinct, codes = np.unique(vectors.view(f"V{4 * network.embeddingSize}").ravel(), return_inverse=True)
        distinct = distinct.view(np.float32).reshape(len(distinct), -1)
        return PreparedTable(distinct, codes.astype(np.int32).reshape(len(rows), -1).T, linear, score, term, row_sums)

    def score(self, outer: tuple[Fields, list[PreparedTable]], inner: tuple[Fields, list[PreparedTable]]) -> np.ndarray:
        """N x M. The graph loops over the outer side, so that should be the smaller one."""
        scores = []
        for network, outer_table, inner_table in zip(
            get_members(_get_network(self.engine)), outer[1], inner[1], strict=True
        ):
            *fed, out = self.engine.get_or_build(_build_cross_scores, network, outer[0], inner[0])
            padded = tf.nest.map_structure(pad_to_simd_width, inner_table._replace(codes=inner_table.codes.T))
            arrays = [outer_table, padded._replace(codes=padded.codes.T)]
            feed = dict(zip(tf.nest.flatten(fed), tf.nest.flatten(arrays), strict=True))
            scores.append(self.engine.sess.run(out, feed)[:, : len(inner_table.linear)])
        return np.mean(scores, axis=0)


@dataclass(frozen=True)
class JoinScorer:
    """For any model: scores the joined rows."""

    engine: Engine
    attention: bool

    def prepare(self, rows: Rows) -> Rows:
        return rows

    def score(self, outer: Rows, inner: Rows) -> np.ndarray:
        first, second = np.indices((len(outer), len(inner)))
        return self.engine.score(
            concatenate_fields(outer.take(first.ravel()), inner.take(second.ravel())), self.attention
        ).reshape(first.shape)


def _compare_with_join(attention: bool, engine: Engine) -> tuple[np.ndarray, np.ndarray]:
    rng, halves = np.random.default_rng(0), np.array_split(np.arange(engine.model.field_size), 2)
    tables = [Rows.from_padded(rng.integers(12, size=(16, len(x))), np.ones((16, len(x))), x) for x in halves]
    scorer: Any = AttentionScorer(engine) if attention else FactorScorer(engine)
    return scorer.score(*map(scorer.prepare, tables)), JoinScorer(engine, attention).score(*tables)


COMPARISONS = {attention: partial(_compare_with_join, attention) for attention in (False, True)}


def select_cross_scorer(engine: Engine, attention: bool, both_have_fields: bool) -> Any:
    if both_have_fields and is_fast_path_valid(engine, COMPARISONS[bool(attention)]):
        return AttentionScorer(engine) if attention else FactorScorer(engine)
    return JoinScorer(engine, attention)
