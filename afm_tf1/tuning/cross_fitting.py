"""Counts the target statistics, and gives each training row those of the other folds, or of the earlier ones."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap

import numpy as np
import pandas as pd

from afm_tf1 import target_statistics as statistics
from afm_tf1.datasets import Dataset, Examples, collect_dataset, sample_examples
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.parameters import GraphParameters
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.variables import State
from afm_tf1.training.objective import Objective
from afm_tf1.tuning.cell_selection import FOLD_COUNT, CellSelector, compute_terms, interpolate_positions, stack_inputs

MAX_COUNTED_CELLS = 2_000_000  # in memory; past it, those with the fewest rows are dropped
MAX_SELECTION_CELLS = 20_000_000  # rows x candidate pairs
MIN_REREAD_ROWS = 20  # of a stored cell, for an update to read its labels, which may include a row's own
OTHER_FOLDS, EARLIER_FOLDS = 1 - np.eye(FOLD_COUNT, dtype=np.float32), np.tri(FOLD_COUNT, k=-1, dtype=np.float32)

type CellKeys = tuple[np.ndarray, np.ndarray]  # keys and differences
type Part = tuple[Examples, np.ndarray, np.ndarray]  # rows, their folds, and which folds each fold reads


def get_periods(times: np.ndarray, sorted_sample: np.ndarray) -> np.ndarray:
    """Folds in order of time, of about equal size. Equal times share a fold, and a missing time is the earliest."""
    ranks = sorted_sample.searchsorted(np.nan_to_num(times, nan=-np.inf))
    return ranks * FOLD_COUNT // (len(sorted_sample) + 1)


def _standardize_labels(examples: Examples, moments: np.ndarray) -> Examples:
    return replace(examples, label=(examples.label - moments[0]) / moments[1])


@dataclass
class CrossFitter:
    """Nothing is computed until `get_result`, which trials may call in parallel.

    An update cannot tell new rows from rows that were counted before. So it never adds to a stored cell: it replaces
    the cell if it has at least as many rows of it, and otherwise keeps it.
    """

    read_parts: Callable[[bool], Iterable[Part]]  # the training rows; if its argument is true, the validation rows too
    train: Dataset  # on a sample of which the cells are selected
    encoder: FeatureEncoder
    field_count: int
    min_count: int  # a cell with fewer rows is neither stored nor read
    previous: State  # the statistics of the model that is updated, or empty
    _results: dict[bool, tuple[Dataset, State]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def get_result(self, includes_valid: bool) -> tuple[Dataset, State]:
        """The rows with their `statistics`, and the model's statistics once those rows are counted."""
        with self._lock:
            if includes_valid not in self._results:
                self._results[includes_valid] = self._fit(includes_valid)
            return self._results[includes_valid]

    @cached_property
    def _selection(self) -> State:
        """All statistics but the table."""
        if self.previous:
            positions = interpolate_positions(self.encoder, self.previous["statistics/positions"])
            return self.previous | {"statistics/positions": positions}
        sample = sample_examples(self.train, 2 * MAX_SELECTION_CELLS // self.field_count**2)
        mean = np.average(sample.label, weights=sample.weight)
        moments = np.array([mean, np.average(np.square(sample.label - mean), weights=sample.weight) ** 0.5 or 1.0])
        selector = CellSelector(_standardize_labels(sample, moments), self.encoder, self.field_count, self.min_count)
        positions = selector.select_positions()
        pairs = selector.select_pairs(positions)
        return {"statistics/positions": positions, "statistics/pairs": pairs, "statistics/label_moments": moments}

    def _read_keys(self, includes_valid: bool) -> Iterator[tuple[Examples, CellKeys, np.ndarray, np.ndarray]]:
        """For each part: its rows, their cells, their folds, and which folds each fold reads."""
        fields = np.vstack([np.indices((self.field_count, 2))[0], self._selection["statistics/pairs"].astype(int)])
        for examples, folds, visible in self.read_parts(includes_valid):
            field_keys = statistics.compute_field_keys(examples.rows, self._selection["statistics/positions"])
            yield examples, statistics.compute_cells(field_keys, fields), folds, visible

    def _count_cells(self, includes_valid: bool) -> tuple[np.ndarray, np.ndarray]:
        """The M distinct keys of the rows, and their sums: 3 x M x FOLD_COUNT."""
        cells, sums = np.empty(0, np.int64), np.zeros((3, 0, FOLD_COUNT), np.float32)
        for examples, (keys, _), folds, _ in self._read_keys(includes_valid):
            known_count, (codes, cells) = len(cells), pd.factorize(np.append(cells, keys))
            bins = (codes[known_count:].reshape(keys.shape) * FOLD_COUNT + folds[:, None]).ravel()
            terms = compute_terms(_standardize_labels(examples, self._selection["statistics/label_moments"]))
            sums = np.pad(sums, [(0, 0), (0, len(cells) - known_count), (0, 0)])
            for total, term in zip(sums, terms, strict=True):
                total += np.bincount(bins, term.repeat(keys.shape[1]), total.size).reshape(total.shape)
            if len(cells) > MAX_COUNTED_CELLS:
                kept = np.argsort(-sums[2].sum(axis=1), kind="stable")[:MAX_COUNTED_CELLS]
                cells, sums = cells[kept], sums[:, kept]
        return cells, sums

    def _fit(self, includes_valid: bool) -> tuple[Dataset, State]:
        cells, by_fold = self._count_cells(includes_valid)
        is_frequent = (by_fold[2].sum(axis=1) >= self.min_count) & (cells != 0)
        cells, by_fold = cells[is_frequent], by_fold[:, is_frequent]
        old_cells, old_sums = statistics.unpack_table(self.previous.get("statistics/table", np.zeros((0, 1, 4))))
        keys, totals = np.append(cells, old_cells), np.vstack([by_fold.sum(axis=2).T, old_sums])
        table, is_stored = statistics.pack_table(keys, totals)
        stored = pd.Index(keys[is_stored])
        old_sums[:, 0] *= old_sums[:, 2] >= MIN_REREAD_ROWS

        def add_statistics(examples: Examples, row_cells: CellKeys, folds: np.ndarray, visible: np.ndarray) -> Examples:
            keys, difference = row_cells
            sums = np.hstack([by_fold @ visible.T, old_sums.T[..., None].repeat(FOLD_COUNT, 2)], dtype=np.float32)
            # A key that is not stored has the index -1, which selects the appended zeros.
            sums = np.pad(sums[:, is_stored], [(0, 0), (0, 1), (0, 0)]).reshape(3, -1)
            indices = stored.get_indexer(keys.ravel()).reshape(keys.shape) * FOLD_COUNT + folds[:, None]
            return replace(examples, statistics=stack_inputs(sums.take(indices, 1), keys, difference, self.min_count))

        train = collect_dataset(starmap(add_statistics, self._read_keys(includes_valid)))
        assert train
        return train, self._selection | {"statistics/table": table}


class CrossFittedObjective(Objective):
    """The model's table holds the rows that it trains on, so validation rows enter it only in a refit."""

    def __init__(self, engine: Engine, parameters: GraphParameters, fitter: CrossFitter, valid: Dataset | None) -> None:
        train, state = fitter.get_result(includes_valid=False)
        super().__init__(engine, parameters, train, valid)
        self._fitter, self.counted_weights = fitter, state

    def add_validation_rows(self) -> None:
        self.train, self.counted_weights = self._fitter.get_result(includes_valid=True)
