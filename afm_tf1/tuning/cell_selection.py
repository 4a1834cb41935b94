"""Selects the cells that get target statistics: which numbers are binned, and which pairs of fields are counted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from afm_tf1 import target_statistics as statistics
from afm_tf1.datasets import Examples
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.encoding.quantities import FIRST_KNOT, NumericEncoder
from afm_tf1.runtime.parallel import run_parallel

FOLD_COUNT = 5
BIN_COUNT = 64
FIRST_POSITION = 1 + 1 / np.pi  # irrational, so that no round number lies on the edge of a bin


def get_folds(examples: Examples, feature_size: int, id_fields: Sequence[int] = ()) -> np.ndarray:
    """Copies of a row share a fold, also if they differ in `id_fields`."""
    keys = statistics.compute_field_keys(examples.rows, np.zeros(feature_size))[0]
    is_used = ~np.isin(np.arange(keys.shape[1] - 1), id_fields)
    return keys[:, :-1].sum(axis=1, where=is_used if is_used.any() else True) % statistics.PRIME % FOLD_COUNT


def _find_knots(encoder: FeatureEncoder) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each number or date: its field, its knots, and their features."""
    for field, (column, features) in enumerate(zip(encoder.columns_, encoder.features_, strict=True)):
        if isinstance(column, NumericEncoder):
            yield field, column.knots, features[FIRST_KNOT : column.first_exact_feature]


def interpolate_positions(encoder: FeatureEncoder, stored: np.ndarray) -> np.ndarray:
    """`statistics/positions` with the knots that an update has added, so that every number stays in its bin."""
    positions = np.pad(stored, (0, encoder.feature_size - len(stored)))
    for _, knots, features in _find_knots(encoder):
        if (is_old := positions[features] > 0).any():
            positions[features] = np.interp(knots, knots[is_old], positions[features[is_old]])
    return positions


def compute_terms(examples: Examples) -> list[np.ndarray]:
    """What each row adds to the three sums of its cells."""
    return [examples.weight * examples.label, examples.weight, np.ones(len(examples))]


def stack_inputs(sums: Sequence[np.ndarray], keys: np.ndarray, difference: np.ndarray, min_count: int) -> np.ndarray:
    """From the three sums of the cells with these `keys`. The inputs are the last axis."""
    label_sum, weight_sum, row_count = sums
    return np.stack(
        statistics.compute_inputs(label_sum, weight_sum, row_count * (row_count >= min_count), keys > 0, difference), -1
    )


@dataclass
class CellSelector:
    """Rates cells by the least-squares fit of their out-of-fold statistics, on a sample with standardized labels."""

    examples: Examples
    encoder: FeatureEncoder
    field_count: int
    min_count: int

    def __post_init__(self) -> None:
        self._folds, self._terms = get_folds(self.examples, self.encoder.feature_size), compute_terms(self.examples)
        self._root_weight = np.sqrt(self.examples.weight)
        self._target = self.examples.label * self._root_weight

    def _compute_inputs(self, field_keys: np.ndarray, pair: tuple[int, int]) -> np.ndarray:
        keys, difference = (x[:, 0] for x in statistics.compute_cells(field_keys, np.array([pair])))
        cell = pd.factorize(keys)[0]
        cell_fold = cell * FOLD_COUNT + self._folds
        sums = [np.bincount(cell, term)[cell] - np.bincount(cell_fold, term)[cell_fold] for term in self._terms]
        return stack_inputs(sums, keys, difference, self.min_count)

    def _fit_residuals(self, field_keys: np.ndarray, pairs: list[tuple[int, int]], target: np.ndarray) -> np.ndarray:
        inputs = [self._compute_inputs(field_keys, pair) for pair in pairs]
        X = np.column_stack([*inputs, np.ones(len(target))]) * self._root_weight[:, None]
        return target - X @ np.linalg.lstsq(X.T @ X, X.T @ target, rcond=1e-7)[0]

    def _compute_error(self, field_keys: np.ndarray, pair: tuple[int, int], target: np.ndarray) -> float:
        return float(np.square(self._fit_residuals(field_keys, [pair], target)).sum())

    def select_positions(self) -> np.ndarray:
        """`statistics/positions`. A number is binned unless its exact values predict better, as those of ids do."""
        positions = np.zeros(self.encoder.feature_size, np.float32)
        for _, knots, features in _find_knots(self.encoder):
            positions[features] = FIRST_POSITION + np.linspace(0, BIN_COUNT, len(knots))
        all_keys = [statistics.compute_field_keys(self.examples.rows, x) for x in (0 * positions, positions)]
        for field, _, features in _find_knots(self.encoder):
            exact, binned = (self._compute_error(keys, (field, field), self._target) for keys in all_keys)
            positions[features] *= binned < exact
        return positions

    def select_pairs(self, positions: np.ndarray) -> np.ndarray:
        """`statistics/pairs`: those that best fit the residuals of the single fields."""
        keys, fields = statistics.compute_field_keys(self.examples.rows, positions), range(self.field_count)
        residuals = self._fit_residuals(keys, [(field, field) for field in fields], self._target)
        pairs = list(combinations(fields, 2))
        errors = run_parallel([partial(self._compute_error, keys, pair, residuals) for pair in pairs])
        best = [pairs[index] for index in np.argsort(errors)]
        return np.array((best + [(MAX_FIELDS, MAX_FIELDS)] * statistics.PAIR_COUNT)[: statistics.PAIR_COUNT])
