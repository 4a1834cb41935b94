"""Each field's contribution to a raw score, relative to a baseline: its main effect plus its share of interactions.

For an FM these are Shapley values. N is rows and F fields.
"""

from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from afm_tf1.encoding.entries import hash_keys
from afm_tf1.encoding.rows import Rows
from afm_tf1.explanation.pair_statistics import PairStatistics
from afm_tf1.explanation.surrogate import EPSILON, Surrogate, fit_surrogate, limit_blas_threads
from afm_tf1.explanation.terms import count_fields, fetch_field_tensor, fetch_terms
from afm_tf1.fields import get_pair_indices
from afm_tf1.model import AFM
from afm_tf1.runtime.parallel import run_parallel
from afm_tf1.tuning.background import BackgroundSample, draw_source_rows, has_fixed_positions, recombine_fields
from afm_tf1.tuning.fitted_model import FittedModel

SURROGATE_ROWS, MAX_SURROGATE_CELLS = 16_000, 1_000_000  # shuffled rows that the surrogate is fitted to
SWAP_COUNT = 4000  # single-cell swaps that estimate `residual_share`
CHUNK_CELLS = 80_000  # rows x fields


@dataclass(frozen=True)
class Baseline:
    """The mean score of the background sample, and a model of the deviations from it, in the graph's unit."""

    field_count: int
    score: float
    surrogate: Surrogate
    statistics: PairStatistics
    mean_linear: np.ndarray  # F x 1: the mean first-order terms
    residual_share: np.ndarray | float = 0.0  # F x 1: each field's fraction of the surrogate's error
    lift: np.ndarray | float = 0.0  # F x 1: each field's part of `BackgroundSample.lift`

    def decompose_scores(self, model: AFM, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Main effects (F x N), shares of interactions (F x N) and the residual (N)."""
        embedding = fetch_field_tensor(model.engine, rows, self.field_count, "embedding")
        vectors = embedding - self.surrogate.mean
        linear = fetch_field_tensor(model.engine, rows, self.field_count, "yFirstOrder") - self.mean_linear
        main = linear + self.surrogate.compute_main_effects(vectors)
        shares = self.surrogate.compute_interaction_shares(vectors) - self.lift
        if len(self.statistics.pairs):
            shares = shares + self.statistics.compute_shares(model.engine, rows, embedding)
        return main, shares, model.raw_scores(rows) - (main + shares).sum(axis=0) - self.score

    def compute_interactions(self, model: AFM, rows: Rows, embedding: np.ndarray) -> np.ndarray:
        """P x N, for `rows` and their F x N x K `embedding`."""
        interactions = self.surrogate.compute_interactions(embedding - self.surrogate.mean)
        pair_indices = get_pair_indices(self.field_count)[*self.statistics.pairs.T]
        interactions[pair_indices] += self.statistics.compute_interactions(model.engine, rows, embedding)
        return interactions


def compute_contributions(
    fitted: FittedModel, baseline: Baseline | None, rows: Rows
) -> tuple[float, np.ndarray, np.ndarray]:
    """The baseline score, the contributions (N x F) and the main effects (N x F), in the unit of the raw score."""
    model, target, field_counts = fitted.model, fitted.target, count_fields(fitted.encoder, rows)
    main, shares = np.zeros((2, field_counts.max(initial=1), len(rows)))
    score, F = (baseline.score, baseline.field_count) if baseline else (0.0, -1)

    def fill_chunk(baseline: Baseline, indices: np.ndarray) -> None:
        main[:F, indices], surrogate_shares, residual = baseline.decompose_scores(model, rows.take(indices))
        shares[:F, indices] = surrogate_shares + baseline.residual_share * residual

    if baseline and len(aligned := np.flatnonzero(field_counts == F)):
        chunks = np.array_split(aligned, -(-len(aligned) * F // CHUNK_CELLS))
        with limit_blas_threads():
            run_parallel([partial(fill_chunk, baseline, indices) for indices in chunks])
    if len(unaligned := np.flatnonzero(field_counts != F)):  # sparse rows that the surrogate does not apply to
        terms = fetch_terms(model.engine, rows.take(unaligned), field_counts[unaligned])
        fields, score = np.arange(len(terms.linear))[:, None], score if baseline else terms.bias
        pair_shares = (fields[:, None] == np.triu_indices(len(fields), 1)).sum(axis=1) / 2 @ terms.pairs
        is_present = fields < np.maximum(field_counts[unaligned], 1)
        main[fields, unaligned] = terms.linear
        shares[fields, unaligned] = pair_shares + (terms.bias - score) * is_present / is_present.sum(axis=0)
    return score * target.scale + target.offset, (main + shares).T * target.scale, main.T * target.scale


def compute_column_importances(fitted: FittedModel, column_count: int) -> np.ndarray:
    """For each input column, the standard deviation of its contribution over the background sample."""
    if not fitted.background:
        raise AttributeError("feature_importances_ needs a background sample, which a version 1 model lacks: refit it")
    if column_count >= 2**31:
        raise AttributeError("feature_importances_ has a value for each column, but sparse text has no fixed columns")
    encoder, rows = fitted.encoder, fitted.background.rows
    _, contributions, _ = compute_contributions(fitted, get_baseline(fitted, rows), rows)
    if not encoder.sparse_:
        importances = dict(zip(encoder.field_names, contributions.std(axis=0), strict=True))
        return np.array([importances.get(name, 0.0) for name in encoder.input_names_])
    entries = contributions[np.arange(contributions.shape[1]) < rows.lengths[:, None]]
    mean, square = (np.bincount(rows.index, x, encoder.feature_size) / len(rows) for x in (entries, entries**2))
    by_feature, ids = np.sqrt(np.maximum(square - mean**2, 0)), encoder.sparse_.ids
    if buckets := encoder.sparse_.buckets:
        return by_feature[hash_keys(pa.array(np.arange(column_count)), buckets)]
    return np.bincount(ids[ids < column_count], by_feature[ids < column_count], column_count)


_baseline_cache: WeakKeyDictionary[BackgroundSample, tuple[bytes, Baseline]] = WeakKeyDictionary()


def get_baseline(fitted: FittedModel, rows: Rows) -> Baseline | None:
    """From the background sample, or from `rows` if there is none. None for sparse ids without fixed positions."""
    model, encoder = fitted.model, fitted.encoder
    background = fitted.background or BackgroundSample.from_rows(model, rows)
    if encoder.is_sparse and not (background.rows.common_length and has_fixed_positions(background.rows)):
        return None
    key = model.raw_scores(background.rows.take(slice(0, 32))).tobytes()  # changes with `set_weights`
    if _baseline_cache.get(background, [None])[0] != key:
        field_count = int(count_fields(encoder, background.rows)[0])
        with limit_blas_threads():
            _baseline_cache[background] = key, _fit_baseline(model, background, field_count)
    return _baseline_cache[background][1]


def _fit_baseline(model: AFM, background: BackgroundSample, F: int) -> Baseline:
    repeats = max(2, min(SURROGATE_ROWS, MAX_SURROGATE_CELLS // F) // len(background.rows))
    sources = draw_source_rows(background.rows, repeats * len(background.rows))
    rows = recombine_fields(background.rows, sources)
    scores, linear = model.raw_scores(rows).astype(float), fetch_field_tensor(model.engine, rows, F, "yFirstOrder")
    embedding = fetch_field_tensor(model.engine, rows, F, "embedding")
    statistics = PairStatistics.fit(model.engine, rows, embedding)
    known_terms = linear.sum(axis=0) + statistics.compute_interactions(model.engine, rows, embedding).sum(axis=0)
    surrogate = fit_surrogate(embedding, scores - known_terms)
    baseline = Baseline(F, scores.mean(), surrogate, statistics, linear.mean(axis=1, keepdims=True, dtype=float))

    # Swapping one field's cell measures how much of the residual depends on that field.
    count = SWAP_COUNT // F
    swapped = [np.where(np.arange(sources.shape[1]) == f, sources[-count:], sources[:count]) for f in range(-1, F)]
    _, shares, residual = baseline.decompose_scores(model, recombine_fields(background.rows, np.vstack(swapped)))
    sensitivity = np.square(residual[count:].reshape(F, count) - residual[:count]).mean(axis=1, keepdims=True) + EPSILON
    interaction_variance = shares.var(axis=1, keepdims=True) + sensitivity / 4
    lift = background.lift * interaction_variance / interaction_variance.sum()
    residual_share = sensitivity / sensitivity.sum()
    return replace(baseline, score=baseline.score + background.lift, residual_share=residual_share, lift=lift)
