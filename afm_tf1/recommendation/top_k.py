"""The best candidates for encoded contexts, block by block with a running top k, and the metrics of a ranking."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from afm_tf1.backend import tf
from afm_tf1.datasets import split_range
from afm_tf1.encoding.rows import Rows
from afm_tf1.recommendation.cross_scoring import FactorScorer, select_cross_scorer
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.parallel import CORE_COUNT, run_parallel

BLOCK_ROWS = 2048  # of either table
FACTOR_BLOCK_ROWS = 16_384  # of the candidates of a plain FM
TILE_FLOATS = 2_000_000  # contexts x candidates x fields that a core scores at once
MIN_SELECTION_FLOATS = 65_536  # scores that are collected before their top is selected


class Ranking(NamedTuple):
    """An entry for each recommendation, by context and then by rank. The first three count from 0."""

    context: np.ndarray
    candidate: np.ndarray
    rank: np.ndarray
    out: np.ndarray


def concatenate_rankings(parts: Iterable[Ranking]) -> Ranking:
    empty = *np.empty((3, 0), np.int64), np.empty(0)
    return Ranking(*map(np.concatenate, zip(empty, *parts, strict=True)))


def check_top(top: Any) -> int:
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
        raise ValueError(f"`top` must be a whole number from 1 up, not {top!r}")
    return int(top)


def _split_blocks(length: int, max_size: int) -> list[slice]:
    return split_range(length, -(-length // max_size))


def _build_top_k(_: Engine) -> tuple[tf.Tensor, tf.Tensor, tuple[tf.Tensor, tf.Tensor]]:
    """Each row's largest scores, in order, and their indices. Of equal ones, the earlier comes first."""
    score, top = tf.placeholder(tf.float32, [None, None]), tf.placeholder(tf.int32, [])
    return score, top, tuple(tf.math.top_k(score, top))


class Ranker:
    """Prepares the candidates once, with the weights of that moment."""

    def __init__(self, engine: Engine, candidates: Rows, attention: bool, both_have_fields: bool = True) -> None:
        self.engine, self.scorer = engine, select_cross_scorer(engine, attention, both_have_fields)
        has_factors = isinstance(self.scorer, FactorScorer)
        self.blocks = _split_blocks(len(candidates), FACTOR_BLOCK_ROWS if has_factors else BLOCK_ROWS)
        self._context_floats = self.blocks[0].stop * (2 if has_factors else engine.model.field_size)
        self.prepared_blocks = run_parallel(
            [partial(self.scorer.prepare, candidates.take(block)) for block in self.blocks]
        )

    def rank(
        self, contexts: Rows, top: int, offsets: sparse.csr_array | None = None, columns: np.ndarray | None = None
    ) -> Iterator[Ranking]:
        """By block of contexts. `offsets` add to the scores, and minus infinity excludes a pair.

        `offsets` has a row for each context, and `columns` holds each candidate's column in it.
        """
        max_size = min(BLOCK_ROWS, TILE_FLOATS // self._context_floats, -(-len(contexts) // CORE_COUNT))
        blocks, top = _split_blocks(len(contexts), max(1, max_size)), min(top, self.blocks[-1].stop)
        for batch in _split_blocks(len(blocks), 8 * CORE_COUNT):
            yield from run_parallel(
                [partial(self._rank_block, contexts, top, offsets, columns, block) for block in blocks[batch]]
            )

    def _rank_block(
        self, contexts: Rows, top: int, offsets: sparse.csr_array | None, columns: np.ndarray | None, block: slice
    ) -> Ranking:
        prepared, context_count = self.scorer.prepare(contexts.take(block)), block.stop - block.start
        if offsets is not None:
            offsets = offsets if context_count == offsets.shape[0] else offsets[block]
            offsets = (offsets if columns is None else offsets[:, columns]).tocsc()
        # One choice for all candidates, so that equal ones are rounded alike and tie.
        has_few_candidates = self.blocks[-1].stop < context_count
        scores: list[np.ndarray] = []
        indices: list[np.ndarray] = []
        pending_count = 0
        for part, candidates in zip(self.blocks, self.prepared_blocks, strict=True):
            score = (
                self.scorer.score(candidates, prepared).T
                if has_few_candidates
                else self.scorer.score(prepared, candidates)
            )
            if offsets is not None:
                ends = offsets.indptr[part.start : part.stop + 1]
                entries, column = slice(ends[0], ends[-1]), np.repeat(np.arange(len(ends) - 1), np.diff(ends))
                score[offsets.indices[entries], column] += offsets.data[entries]
            scores.append(score)
            indices.append(np.broadcast_to(np.arange(part.start, part.stop, dtype=np.int32), score.shape))
            pending_count += score.shape[1]
            # Selecting after fewer candidates would take time quadratic in `top`.
            if pending_count >= max(top, MIN_SELECTION_FLOATS // context_count) or part is self.blocks[-1]:
                score, order = _select_top(self.engine, np.hstack(scores), top)
                scores, indices, pending_count = [score], [np.take_along_axis(np.hstack(indices), order, axis=1)], 0
        return _to_ranking(scores[0], indices[0], block.start)


def _select_top(engine: Engine, scores: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    fed_scores, fed_top, top_entries = engine.get_or_build(_build_top_k)
    return engine.sess.run(top_entries, {fed_scores: scores, fed_top: min(top, scores.shape[1])})


def _to_ranking(scores: np.ndarray, indices: np.ndarray, first_context: int) -> Ranking:
    context, rank = np.nonzero(scores != -np.inf)
    return Ranking(first_context + context, indices[context, rank].astype(np.int64), rank, scores[context, rank])


def rank_scores(engine: Engine, scores: np.ndarray, top: int, first_context: int = 0) -> Ranking:
    """From a matrix of contexts x candidates."""
    return _to_ranking(*_select_top(engine, scores, top), first_context)


def to_exclusion_offsets(pairs: sparse.csr_array) -> sparse.csr_array:
    """The offsets that exclude each stored entry of `pairs`."""
    return sparse.csr_array((np.full(pairs.nnz, -np.inf, np.float32), pairs.indices, pairs.indptr), pairs.shape)


def evaluate_ranking(ranking: Ranking, relevant: sparse.csr_array, top: int) -> dict[str, np.ndarray]:
    """Recall and NDCG of each context. `relevant` is contexts x candidates."""
    is_hit = np.isin(ranking.context * relevant.shape[1] + ranking.candidate, _flatten_indices(relevant))
    return _compute_metrics(ranking.context[is_hit], ranking.rank[is_hit], np.diff(relevant.indptr), top)


def evaluate_popularity(
    popularity: np.ndarray, relevant: sparse.csr_array, seen: sparse.csr_array | None, top: int
) -> dict[str, np.ndarray]:
    """As `evaluate_ranking`, if every context gets the most popular candidates that it has not seen."""
    order, count = np.argsort(-popularity, kind="stable"), len(popularity)
    context, rank = np.divmod(relevant_indices := _flatten_indices(relevant[:, order]), count)
    if seen is not None:
        excluded = np.sort(_flatten_indices(seen[:, order]))
        rank = rank - (excluded.searchsorted(relevant_indices) - excluded.searchsorted(context * count))
    return _compute_metrics(context[rank < top], rank[rank < top], np.diff(relevant.indptr), top)


def evaluate_counts(counts: sparse.csr_array, relevant: sparse.csr_array, top: int) -> dict[str, np.ndarray]:
    """As `evaluate_ranking`, if every context gets the candidates with its largest `counts`."""
    entries = counts.tocoo()
    order = np.lexsort((-entries.data, entries.row))
    rank = np.arange(counts.nnz) - counts.indptr[entries.row]
    columns = entries.row.astype(np.int64), entries.col[order], rank, entries.data[order]
    return evaluate_ranking(Ranking(*(column[rank < top] for column in columns)), relevant, top)


def _compute_metrics(
    context: np.ndarray, rank: np.ndarray, relevant_counts: np.ndarray, top: int
) -> dict[str, np.ndarray]:
    """Recall and NDCG of each context, from the ranks of its hits and its number of relevant items."""
    ideal = np.minimum(relevant_counts, min(top, relevant_counts.max()))
    best_gain = np.cumsum(1 / np.log2(np.arange(ideal.max()) + 2))[ideal - 1]
    gain = np.bincount(context, 1 / np.log2(rank + 2), len(relevant_counts))
    return {"recall": np.bincount(context, minlength=len(relevant_counts)) / relevant_counts, "ndcg": gain / best_gain}


def average_metrics(metrics: dict[str, np.ndarray], prefix: str = "") -> dict[str, float]:
    return {prefix + name: float(values.mean()) for name, values in metrics.items()}


def _flatten_indices(matrix: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)) * matrix.shape[1] + matrix.indices
