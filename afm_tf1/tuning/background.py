"""Samples of rows: the background sample, which a model keeps for explanations, and a sample of a stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from afm_tf1.datasets import Dataset
from afm_tf1.encoding.rows import Rows, compute_offsets, concatenate_rows, get_entry_fields
from afm_tf1.model import AFM
from afm_tf1.persistence.archive import Arrays

MIN_BACKGROUND_ROWS, MAX_BACKGROUND_ROWS = 200, 2000
MAX_BACKGROUND_ENTRIES = 100_000  # long rows make a smaller sample
MIN_ANONYMOUS_ROWS = 25  # a statistic of fewer rows could identify which cells belong together


@dataclass(frozen=True, eq=False)
class BackgroundSample:
    """A sample of each field's training cells. `of` and `unpack` order them by `unlink_cells`, so no row is kept."""

    rows: Rows
    weight: float  # the total weight of the training rows
    lift: Any  # the mean score of the training rows minus that of `rows`, in the graph's unit; by class if several

    @classmethod
    def from_dataset(cls, model: AFM, train: Dataset, previous: BackgroundSample | None = None) -> BackgroundSample:
        """Sample `train` and the `previous` sample, each in proportion to its weight."""
        window = next(train.windows())
        sample = cls.from_rows(model, window.rows, window.weight * (len(train) / len(window)))
        if not previous:
            return sample
        totals, sizes = [previous.weight, sample.weight], np.array([len(previous.rows), len(sample.rows)])
        rows = _sample_rows(concatenate_samples(previous.rows, sample.rows), np.repeat(totals / sizes, sizes))
        return cls(unlink_cells(rows), sum(totals), np.average([previous.lift, sample.lift], 0, totals))

    @classmethod
    def from_rows(cls, model: AFM, rows: Rows, weights: np.ndarray | None = None) -> BackgroundSample:
        weights = np.ones(len(rows)) if weights is None else weights
        original = _sample_rows(rows, weights)
        unlinked, lift = unlink_cells(original), np.zeros(model.score_shape)
        if len(original) >= MIN_ANONYMOUS_ROWS:
            lift = model.raw_scores(original).mean(0, float) - model.raw_scores(unlinked).mean(0, float)
        return cls(unlinked, float(weights.sum(dtype=float)), lift)

    def pack(self) -> Arrays:
        arrays = {name: getattr(self.rows, name) for name in ("start", "index", "value", "field")}
        return {name: x for name, x in arrays.items() if x is not None} | {"sums": np.append(self.weight, self.lift)}

    @classmethod
    def unpack(
        cls, arrays: Arrays, feature_size: int, field_size: int, score_shape: tuple[int, ...]
    ) -> BackgroundSample:
        rows, sums = Rows(**{name: x for name, x in arrays.items() if name != "sums"}), arrays["sums"]
        if not (
            rows.start[0] == 0
            and 0 < len(rows) <= MAX_BACKGROUND_ROWS
            and len(rows.index) == len(rows.value) == len(fields := get_entry_fields(rows)) == rows.start[-1]
            and rows.lengths.min() >= 0
            and ((rows.index >= 0) & (rows.index < feature_size) & (fields >= 0) & (fields < field_size)).all()
            and np.isfinite(np.append(rows.value, sums)).all()
        ):
            raise ValueError("its background sample does not fit its weights")
        # The order of the cells in a version 2 file can be inverted to give the training rows.
        return cls(
            unlink_cells(rows), float(sums[0]), sums[1:].reshape(score_shape) * (len(rows) >= MIN_ANONYMOUS_ROWS)
        )


def _sample_rows(rows: Rows, weights: np.ndarray) -> Rows:
    """Systematic sampling in proportion to `weights`. A small table with equal weights gives every row.

    No row is drawn twice, since equal counts would link its cells. The largest weights are clipped, so that at least
    MIN_ANONYMOUS_ROWS rows are drawn.
    """
    max_count = MAX_BACKGROUND_ENTRIES * len(rows) // (len(rows.index) + 1)
    max_count = np.clip(max_count, MIN_BACKGROUND_ROWS, MAX_BACKGROUND_ROWS)
    max_weight = float(np.sort(weights[weights > 0])[-MIN_ANONYMOUS_ROWS:][0])
    order = np.random.default_rng(0).permutation(len(rows))
    cumulative = np.minimum(weights[order].astype(float) / max_weight, 1).cumsum()
    count = min(max_count, int(cumulative[-1]))
    return rows.take(order[cumulative.searchsorted((np.arange(count) + 0.5) / count * cumulative[-1])])


def unlink_cells(rows: Rows) -> Rows:
    """Arrange the cells in a pseudo-random order that depends only on each field's multiset of cells.

    Every table with those multisets gives the same result, so the result does not tell which cells shared a row.
    """
    fields = get_entry_fields(rows)
    if rows.field is None:  # each entry is a cell; keep the multiset of row lengths
        # Without fixed positions, the last positions would hold only the longest row, so all entries are pooled.
        order = np.lexsort((rows.value, rows.index, fields * has_fixed_positions(rows)))
        result = Rows(compute_offsets(np.sort(rows.lengths)), rows.index[order], rows.value[order])
        slots = np.lexsort((np.random.default_rng(1).random(len(order)), get_entry_fields(result)))
        return replace(result, index=result.index[slots.argsort()], value=result.value[slots.argsort()])
    cells = _split_cells(rows, F := int(fields.max(initial=0)) + 1)
    entries = np.column_stack([cells.index, cells.value])
    keys = np.array([entries[start:stop].tobytes() for start, stop in pairwise(cells.start.tolist())], object)
    return recombine_fields(rows, np.random.default_rng(1).permuted(keys.reshape(-1, F).argsort(axis=0), axis=0))


def concatenate_samples(*parts: Rows) -> Rows:
    """Like `concatenate_rows`, but only some parts need to have explicit fields."""
    has_fields = any(rows.field is not None for rows in parts)
    return concatenate_rows([replace(rows, field=get_entry_fields(rows)) if has_fields else rows for rows in parts])


def has_fixed_positions(rows: Rows) -> bool:
    """Whether each feature occurs in only one field, as in a table or in one-hot sparse rows."""
    return len(np.unique(rows.index * np.int64(256) + get_entry_fields(rows))) == len(np.unique(rows.index))


def draw_source_rows(rows: Rows, count: int) -> np.ndarray:
    """count x F: the indices of `rows`, repeated as needed and permuted independently for each field."""
    field_count = int(get_entry_fields(rows).max(initial=0)) + 1
    return np.random.default_rng(0).permuted(np.tile(np.arange(count)[:, None] % len(rows), field_count), axis=0)


def recombine_fields(rows: Rows, sources: np.ndarray) -> Rows:
    """New rows, of which row n takes field f from the row `sources[n, f]`."""
    F = sources.shape[1]
    selected = _split_cells(rows, F).take((sources * F + np.arange(F)).ravel())
    return replace(selected, start=selected.start[::F])


def _split_cells(rows: Rows, F: int) -> Rows:
    """A row for each cell, in which row n * F + f is field f of row n."""
    cell_indices = np.repeat(np.arange(len(rows)) * F, rows.lengths) + get_entry_fields(rows)
    return replace(rows, start=compute_offsets(np.bincount(cell_indices, minlength=len(rows) * F)))


class RowSampler:
    """A seeded uniform sample of `size` rows from a stream of frames or CSR matrices. It includes `required` rows."""

    def __init__(self, size: int, required: Sequence[int] = ()) -> None:
        self.size, self.required, self.rng = max(size, len(required)), required, np.random.default_rng(0)
        self.X: Any = None
        self.metadata, self.row_count = pd.DataFrame(), 0  # `metadata` is indexed by position in the stream

    def add(self, X: Any, **columns: np.ndarray) -> None:
        """Each row gets a random key, and the smallest keys are kept. `columns` go into `metadata`."""
        index = self.row_count + np.arange(X.shape[0])
        keys = np.where(np.isin(index, self.required), -1, self.rng.random(len(index)))
        self.row_count += len(index)
        selected = np.sort(np.argsort(keys)[: self.size])
        X, metadata = _take_rows(X, selected), pd.DataFrame(columns | {"key": keys}, index).iloc[selected]
        if sparse.issparse(self.X):
            X = sparse.vstack([self.X, X], "csr")
        elif self.X is not None:  # as objects, or one chunk's floats would round another's long ids
            X = pd.concat([self.X.astype(object), X.astype(object)])
        self.X, self.metadata = X, pd.concat([self.metadata, metadata])
        self.keep(np.argsort(self.metadata["key"].to_numpy())[: self.size])

    def keep(self, positions: np.ndarray) -> None:
        """Reduce the sample to its rows at `positions` and the required ones."""
        positions = np.union1d(positions, np.flatnonzero(self.metadata["key"] < 0))
        self.X, self.metadata = _take_rows(self.X, positions), self.metadata.iloc[positions]


def _take_rows(X: Any, positions: np.ndarray) -> Any:
    return X[positions] if sparse.issparse(X) else X.iloc[positions]
