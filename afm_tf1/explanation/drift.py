"""Compares new rows with a model's background sample, column by column. F is the number of fields."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from afm_tf1.encoding.categories import FIRST_KEY, RARE_FEATURE, CategoryEncoder
from afm_tf1.encoding.entries import MISSING_FEATURE
from afm_tf1.encoding.quantities import FIRST_KNOT, DateEncoder, NumberEncoder
from afm_tf1.encoding.rows import Rows
from afm_tf1.explanation.binning import FieldCells, read_columns
from afm_tf1.explanation.embeddings import to_sparse_matrix
from afm_tf1.explanation.surrogate import EPSILON
from afm_tf1.tuning.background import (
    MAX_BACKGROUND_ROWS,
    BackgroundSample,
    RowSampler,
    concatenate_samples,
    recombine_fields,
    unlink_cells,
)
from afm_tf1.tuning.fitted_model import FittedModel

SPARSE_COLUMN = "sparse ids"
MAX_BINS, MIN_BIN_SHARE = 20, 1e-4  # of the population stability index (PSI)
MIN_SCORED_ROWS, MAX_SCORED_PAIRS = 100, 2_000_000  # rows, and rows x F x F, for each estimate of a mean score
MONITORED_ROWS, MAX_NAMED_COLUMNS = 1000, 5
MIN_WARNING_PSI, PSI_SAMPLING_ERROR = 0.5, 100  # the latter is divided by each sample's row count
MIN_WARNING_DISTANCE, BLOCK_COUNT = 0.25, 5  # see `Mixture.compute_distance`


class Distribution(NamedTuple):
    """One column's fractions of missing and of unseen cells, and the relative frequencies of its other values."""

    missing: float
    unseen: float
    frequencies: np.ndarray


def compute_drift(fitted: FittedModel, X: Any) -> pd.DataFrame:
    """A row for each column that the model uses, largest absolute `score_shift` first; one row for sparse input.

    The result's columns are `missing_then`, `missing_now`, `unseen_then`, `unseen_now`, `psi` and `score_shift`.
    """
    if not fitted.background:
        raise ValueError("drift needs a background sample, which a model of format version 1 lacks: refit it")
    if not len(rows := fitted.encoder.encode(X)):
        raise ValueError("there are no rows to compare")
    drift = _compare_columns(fitted, fitted.background, X)
    mixture, shifts = Mixture(fitted, fitted.background, rows), []
    mean_then, mean_now = (mixture.compute_mean(np.full(len(drift), is_new)) for is_new in (False, True))
    for is_new in np.eye(len(drift), dtype=bool):  # the mean of changing it first and last: its Shapley value in an FM
        shift = (mixture.compute_mean(is_new) - mean_then + mean_now - mixture.compute_mean(~is_new)) / 2
        shifts.append(max(np.ravel(shift), key=abs))  # of the class that it shifts most
    return drift.assign(score_shift=shifts).sort_values("score_shift", key=abs, ascending=False, kind="stable")


class DriftMonitor:
    """Samples a stream of chunks, and reports drift that changes the scores. Its cost hardly depends on their size."""

    def __init__(self, fitted: FittedModel) -> None:
        self.fitted, self.sampler = fitted, RowSampler(MONITORED_ROWS)

    def add(self, X: Any) -> None:
        """Sample the frame or CSR matrix `X`."""
        self.sampler.add(X)

    def observe(self, chunks: Iterable[Any]) -> Iterator[Any]:
        """Yield `chunks` unchanged, and sample the `X` of each."""
        for chunk in chunks:
            self.add(chunk.X)
            yield chunk

    def format_warning(self) -> str | None:
        """One line that names the drifted columns, or None."""
        X, background = self.sampler.X, self.fitted.background
        if not background or not self.sampler.row_count:
            return None
        drift = _compare_columns(self.fitted, background, X)
        is_drifted = drift["psi"] > MIN_WARNING_PSI + PSI_SAMPLING_ERROR * (1 / X.shape[0] + 1 / len(background.rows))
        if not is_drifted.any():
            return None
        mixture = Mixture(self.fitted, background, self.fitted.encoder.encode(X))
        if mixture.compute_distance(is_drifted.to_numpy()) <= MIN_WARNING_DISTANCE:
            return None
        drifted = drift[is_drifted].sort_values("psi", ascending=False, kind="stable")
        columns = ", ".join(f"{name!r} ({_describe(row)})" for name, row in drifted[:MAX_NAMED_COLUMNS].iterrows())
        others = f" and {len(drifted) - MAX_NAMED_COLUMNS} more" if len(drifted) > MAX_NAMED_COLUMNS else ""
        return f"drift since training changes the predictions: {columns}{others}. Run afm drift for details"


class Mixture:
    """Scores rows whose fields are drawn independently, some from the background sample and some from new rows."""

    def __init__(self, fitted: FittedModel, background: BackgroundSample, rows: Rows) -> None:
        self.fitted, rng = fitted, np.random.default_rng(0)
        rows = rows.take(rng.permutation(len(rows))[:MAX_BACKGROUND_ROWS])
        if fitted.encoder.is_sparse:  # the whole row is one field, so it needs the background sample's shuffle
            rows = unlink_cells(rows)
        self.rows = concatenate_samples(background.rows, rows)
        F = 1 if fitted.encoder.is_sparse else fitted.encoder.field_size
        count = np.clip(MAX_SCORED_PAIRS // F**2, MIN_SCORED_ROWS, MAX_BACKGROUND_ROWS)
        indices = rng.permuted(np.tile(np.arange(MAX_BACKGROUND_ROWS)[:, None], F), axis=0)[:count]
        self.old_sources, self.new_sources = indices % len(background.rows), len(background.rows) + indices % len(rows)

    def compute_mean(self, is_new: np.ndarray) -> np.ndarray:
        """The mean score when the fields that `is_new` selects come from the new rows."""
        return self._score(np.where(is_new, self.new_sources, self.old_sources)).mean(axis=0)

    def compute_distance(self, is_new: np.ndarray) -> float:
        """The Wasserstein distance between those fields' old and new effects, over the score's standard deviation.

        Unlike a shift in the mean, it also detects a column that became constant. In each block of rows the other
        fields are held fixed, since their variance would hide that.
        """
        block_size = len(self.old_sources) // BLOCK_COUNT
        fixed = self.old_sources[:BLOCK_COUNT].repeat(block_size, axis=0)
        old, new = (
            np.sort(self._score(np.where(is_new, sources[: len(fixed)], fixed)).reshape(BLOCK_COUNT, block_size, -1), 1)
            for sources in (self.old_sources, self.new_sources)
        )
        return np.sqrt(np.mean(np.square(new - old)) / (self._score(self.old_sources).var(axis=0).mean() + EPSILON))

    def _score(self, sources: np.ndarray) -> np.ndarray:
        """In the unit of the raw score, without its offset."""
        rows = self.rows.take(sources[:, 0]) if self.fitted.encoder.is_sparse else recombine_fields(self.rows, sources)
        return self.fitted.model.raw_scores(rows).astype(float) * self.fitted.target.scale


def _compare_columns(fitted: FittedModel, background: BackgroundSample, X: Any) -> pd.DataFrame:
    encoder, size = fitted.encoder, len(background.rows)
    matrix = to_sparse_matrix(background.rows, encoder.feature_size)
    matrix.sum_duplicates()
    row_counts = np.bincount(matrix.indices, minlength=encoder.feature_size)
    if encoder.sparse_:
        rows, unseen_count = encoder.sparse_.encode(X)
        # Every training id has a feature, so the rate of ids that occurred once is the one to expect (Good-Turing).
        singleton_rate = np.sum(row_counts == 1) / max(1, matrix.nnz) * min(1, size / background.weight)
        then = Distribution(np.mean(background.rows.lengths == 0), singleton_rate, row_counts)
        unseen_rate = unseen_count / max(1, unseen_count + len(rows.index))
        counts = np.bincount(rows.index, minlength=encoder.feature_size)
        now = Distribution(np.mean(sparse.csr_array(X).count_nonzero(axis=1) == 0), unseen_rate, counts)
        distributions = {SPARSE_COLUMN: (then, now)}
    else:
        means, row_rates, fields = matrix.sum(axis=0) / size, row_counts / size, read_columns(encoder, X).items()
        distributions = {
            name: (_summarize_background(field.column, means[features], row_rates[features]), _summarize_cells(field))
            for (name, field), features in zip(fields, encoder.features_, strict=True)
        }
    records = [(a.missing, b.missing, a.unseen, b.unseen, _compute_psi(a, b)) for a, b in distributions.values()]
    index = pd.Index(distributions, name="column")
    return pd.DataFrame(records, index, ["missing_then", "missing_now", "unseen_then", "unseen_now", "psi"], float)


def _is_time(column: Any) -> bool:
    return isinstance(column, DateEncoder | NumberEncoder) and column.has_weekdays


def _select_frequencies(column: Any, feature_sums: np.ndarray) -> np.ndarray:
    """The sums for a column's categories or knots. Dates and vectors have one bin, so a later date is not drift."""
    if isinstance(column, CategoryEncoder):
        return feature_sums[FIRST_KEY:]
    if isinstance(column, DateEncoder | NumberEncoder) and not _is_time(column):
        return feature_sums[FIRST_KNOT : FIRST_KNOT + len(column.knots)]
    return np.ones(1)


def _summarize_background(column: Any, feature_means: np.ndarray, row_rates: np.ndarray) -> Distribution:
    """From each of the column's features' mean value, and the fraction of rows that have the feature."""
    missing, unseen = row_rates[MISSING_FEATURE], 0.0
    if isinstance(column, CategoryEncoder):
        unseen = row_rates[RARE_FEATURE]
    elif (
        isinstance(column, NumberEncoder) and column.is_id_like and column.exact_feature_count and not _is_time(column)
    ):
        unseen = max(0.0, 1 - missing - row_rates[FIRST_KNOT + len(column.knots) :][: column.exact_feature_count].sum())
    return Distribution(missing, unseen, _select_frequencies(column, feature_means))


def _summarize_cells(field: FieldCells) -> Distribution:
    column, entries = field.column, field.column.encode(field.distinct)
    shares = np.bincount(field.codes) / len(field.codes)  # for each distinct cell
    means = np.bincount(entries.index, entries.value * shares.repeat(entries.lengths), column.size)
    is_unseen = column.read(field.distinct) < column.knots[0] if _is_time(column) else entries.unseen
    return Distribution(means[MISSING_FEATURE], shares[is_unseen].sum(), _select_frequencies(column, means))


def _compute_psi(then: Distribution, now: Distribution) -> float:
    """Over bins for missing cells, unseen cells, and up to MAX_BINS runs of the other values."""
    frequencies = np.array([x.frequencies / max(x.frequencies.sum(), EPSILON) for x in (then, now)])
    if len(pooled := frequencies.mean(axis=0)) > MAX_BINS:
        bins = ((pooled.cumsum() - pooled / 2) * MAX_BINS).astype(int)
        frequencies = np.array([np.bincount(bins, x) for x in frequencies])
    p, q = (
        np.maximum([x.missing, x.unseen, *(1 - x.missing - x.unseen) * others], MIN_BIN_SHARE)
        for x, others in zip((then, now), frequencies, strict=True)
    )
    return float((p - q) @ np.log(p / q))


def _describe(drift: pd.Series) -> str:
    """The rate that changed by more than a tenth of the rows, or else the PSI."""
    kind = max(("missing", "unseen"), key=lambda kind: abs(drift[f"{kind}_now"] - drift[f"{kind}_then"]))
    then, now = drift[f"{kind}_then"], drift[f"{kind}_now"]
    return f"{now:.0%} {kind}, was {then:.0%}" if abs(now - then) > 0.1 else f"PSI {drift['psi']:.1f}"
