"""The results of `explain`: raw scores decomposed under the names of the columns."""

from collections import Counter
from functools import cached_property
from math import comb
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import squareform

from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.encoding.rows import Rows
from afm_tf1.encoding.table import Table
from afm_tf1.explanation import binning
from afm_tf1.explanation.binning import FieldCells
from afm_tf1.explanation.contributions import compute_contributions, get_baseline
from afm_tf1.explanation.surrogate import EPSILON, limit_blas_threads, remove_main_effects
from afm_tf1.explanation.terms import MAX_PAIR_VALUES, count_fields, fetch_field_tensor, fetch_terms, get_pair_mask
from afm_tf1.training.metrics import to_prediction
from afm_tf1.tuning.fitted_model import ClassSelector, FittedModel

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 100, 10_000  # for importances and for statistics over pairs
NOTABLE_FRACTION = 0.1  # of the raw score's standard deviation
MAX_NOTABLE_PAIRS = 6

type Pair = tuple[str, str]


class Explanation:
    """Two decompositions of each raw score: `baseline` plus `contributions`, and `bias`, `linear` plus `interaction`.

    Attributes:
        baseline: The mean raw score of the training rows.
        contributions: Rows x fields: each cell's own effect plus its share of interactions.
        own_effects: Rows x fields: the contributions without their shares of interactions.
        bias, linear, interaction: The graph's terms: a float, rows x fields, and rows x pairs.
        attention: Rows x pairs: each pair's weight; with `use_attention=False`, 1 for every pair in the row.
        is_sparse: Whether fields are positions among a sparse row's known ids, in ascending order.
    """

    def __init__(self, fitted: FittedModel, rows: Rows, fields: dict[str, FieldCells], index: Any = None) -> None:
        engine, scale = fitted.model.engine, np.float64(fitted.target.scale)
        self._fitted, self._rows, self._fields, self.is_sparse = fitted, rows, fields, fitted.encoder.is_sparse
        field_counts, names = count_fields(fitted.encoder, rows), pd.Index(fields)
        terms, baseline = fetch_terms(engine, rows, field_counts), get_baseline(fitted, rows)
        pairs = pd.MultiIndex([names, names], np.triu_indices(len(names), 1))

        self.baseline, contributions, own_effects = compute_contributions(fitted, baseline, rows)
        self.contributions = _create_frame(contributions, index, names)
        self.own_effects = _create_frame(own_effects, index, names)
        self.bias = terms.bias * fitted.target.scale + fitted.target.offset
        self.linear = _create_frame(terms.linear.T * scale, index, names)
        self.interaction = _create_frame(terms.pairs.T * scale, index, pairs)
        self.attention = _create_frame(terms.attention.T, index, pairs)

        self._selected_binnings: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        # Pair statistics are computed on first use, from the embeddings of a sample of the rows.
        aligned = np.flatnonzero(field_counts == (baseline.field_count if baseline else -1))
        self._baseline = baseline if len(aligned) else None
        candidates = aligned if self._baseline else np.arange(len(rows))
        self._sample = sample = candidates[sample_row_indices(field_counts[candidates])]
        self._embedding = fetch_field_tensor(engine, rows.take(sample), field_counts[sample].max(), "embedding")

    def __repr__(self) -> str:
        row_count, field_count = self.linear.shape
        return f"<Explanation of {row_count:,} rows: {field_count} fields, {self.interaction.shape[1]:,} pairs>"

    @cached_property
    def cells(self) -> pd.DataFrame:
        """Rows x fields: each cell as text, or the sparse id ("" past a row's end)."""
        texts = {name: field.texts[field.codes] for name, field in self._fields.items()}
        return pd.DataFrame(texts, self.linear.index, dtype=object)

    @cached_property
    def features(self) -> pd.DataFrame:
        """Rows x fields: each cell's category or range, or the sparse id."""
        bins = {name: np.asarray(next(iter(field.binnings.values()))) for name, field in self._fields.items()}
        return pd.DataFrame(bins, self.linear.index, dtype=object)

    @property
    def population(self) -> Explanation:
        """The explanation that importances and `combinations` describe.

        It is this one, unless it has under 100 rows: then it is that of the model's sample of training cells.
        """
        return self._background or self

    def column_importance(self) -> pd.Series:
        """The standard deviation of each field's contribution over `population`, largest first."""
        return _rank(self.population.contributions.std(ddof=0), self.linear.columns)

    def pair_importance(self) -> pd.Series:
        """The standard deviation of each pair's interaction over `population`, largest first."""
        interactions = self.population._interactions
        deviations = pd.Series(interactions.to_numpy().std(axis=0, dtype=float), interactions.columns)
        return _rank(deviations, self.interaction.columns)

    def notable(self, importance: pd.Series) -> pd.Series:
        """The entries of `importance`, by field or pair, that exceed a tenth of the raw score's standard deviation."""
        threshold = self.population._notable_threshold
        return importance[(importance > threshold) & (threshold > 0)]

    def groupings(self, name: str) -> list[str]:
        """The binnings of the field `name`, out of "value", "range", "weekday" and "hour"."""
        if name not in self._fields:
            raise ValueError(f"there is no field {name!r}")
        return list(self._fields[name].binnings)

    def notable_groupings(self, *names: str) -> list[tuple[str, ...]]:
        """The values of `by` that show the effects of one field, or of a pair. With a time there can be several.

        Args:
            names: One field name, or the two of a pair.
        """
        source = self if len(names) == 1 else self._get_pair_source(names)
        if names not in source._selected_binnings:
            values, rows = source._get_values(names)
            fields, min_variance = [source._fields[name] for name in names], source._notable_threshold**2
            source._selected_binnings[names] = binning.select_binnings(values, fields, rows, min_variance)
        return source._selected_binnings[names]

    def effects(self, name: str, by: str | None = None) -> pd.DataFrame:
        """The mean own `effect` and the count of `rows` in each bin, in the bins' order or else highest first.

        Args:
            name: The field.
            by: One of `groupings(name)`; by default, the coarsest that explains most of the effect.
        """
        self.groupings(name)
        effects = self._aggregate_effects((name,), (by,) if by else None)
        return effects if effects.index.ordered else binning.sort_by_effect(effects)

    def combinations(self, pair: Pair, by: tuple[str, ...] | None = None) -> pd.DataFrame:
        """The mean interaction `effect` and the count of `rows` in each combination of bins, largest first.

        Args:
            pair: Two field names, in column order.
            by: One of `groupings` for each of them; by default, the coarsest that explain most of the interaction.
        """
        return binning.select_largest(self._get_pair_source(pair)._aggregate_effects(pair, by))

    def pair_effects(self, row: int) -> pd.DataFrame:
        """For each notable pair, one row's `first` and `second` bin and its own interaction `effect`.

        Over all pairs, notable or not, these sum to the row's contributions minus its own effects.

        Args:
            row: The row's position.
        """
        interactions = self._compute_row_interactions(range(len(self._rows))[row])
        pairs, records = self.notable(self.pair_importance()).index[:MAX_NOTABLE_PAIRS], []
        for pair in pairs:
            selected = zip(pair, self.notable_groupings(*pair)[0], strict=True)
            records.append((*(self._fields[name].binnings[by][row] for name, by in selected), interactions[pair]))
        return pd.DataFrame(records, pairs, ["first", "second", "effect"])

    @cached_property
    def _background(self) -> Explanation | None:
        encoder, background = self._fitted.encoder, self._fitted.background
        if not background or len(self._rows) >= min(MIN_SAMPLE_ROWS, len(background.rows)):
            return None
        if encoder.is_sparse:
            return Explanation(self._fitted, background.rows, binning.read_positions(encoder, background.rows))
        return Explanation(
            self._fitted, background.rows, binning.decode_columns(encoder, background.rows, self._fields)
        )

    @cached_property
    def _notable_threshold(self) -> float:
        return NOTABLE_FRACTION * self.contributions.to_numpy().sum(axis=1).std()

    @cached_property
    def _interactions(self) -> pd.DataFrame:
        """Sampled rows x pairs: the interactions without main effects."""
        is_sampled = get_pair_mask(len(self._fields), len(self._embedding))
        with limit_blas_threads():
            if self._baseline:
                terms = self._compute_fitted_interactions(self._rows.take(self._sample), self._embedding)
            else:
                terms = self.interaction.loc[:, is_sampled].iloc[self._sample].to_numpy(np.float32).T
            terms = remove_main_effects(self._embedding, terms) if len(terms) else terms
        return pd.DataFrame(terms.T, columns=self.interaction.columns[is_sampled], copy=False)

    def _compute_fitted_interactions(self, rows: Rows, embedding: np.ndarray) -> np.ndarray:
        assert self._baseline
        return self._baseline.compute_interactions(self._fitted.model, rows, embedding) * float(
            self._fitted.target.scale
        )

    def _compute_row_interactions(self, row: int) -> pd.Series:
        """By pair. A field's share that the surrogate leaves unexplained goes to its pairs, by their magnitude."""
        values, rows = np.array(self.interaction.iloc[row], float), self._rows.take(np.array([row]))
        F, field_count = len(self._fields), count_fields(self._fitted.encoder, rows)[0]
        if self._baseline and field_count == len(self._embedding):
            embedding = fetch_field_tensor(self._fitted.model.engine, rows, field_count, "embedding")
            values[get_pair_mask(F, field_count)] = self._compute_fitted_interactions(rows, embedding)[:, 0]
        matrix = squareform(values)  # F x F
        remainder = (self.contributions.iloc[row] - self.own_effects.iloc[row]).to_numpy() - matrix.sum(axis=1) / 2
        allocated = abs(matrix) * (remainder / (abs(matrix).sum(axis=1) + EPSILON))[:, None]
        return pd.Series(values + squareform(allocated + allocated.T, checks=False), self.interaction.columns)

    def _get_pair_source(self, pair: tuple[str, ...]) -> Explanation:
        if pair not in self.interaction.columns:
            raise ValueError(f"there is no pair {pair!r}: name two fields, in the order of the columns")
        return self.population if pair in self.population.interaction.columns else self

    def _get_values(self, names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray | slice]:
        """A field's own effects or a pair's interactions, and the rows that they belong to."""
        if len(names) == 1:
            return self.own_effects[names[0]].to_numpy(), slice(None)
        return np.asarray(self._interactions.get(names, np.full(len(self._sample), np.nan))), self._sample

    def _aggregate_effects(self, names: tuple[str, ...], by: tuple[str, ...] | None) -> pd.DataFrame:
        """The result's `attrs["titles"]` names each level of its index, with a time's binning and zone."""
        (values, rows), bins, titles = self._get_values(names), [], []
        for name, grouping in zip(names, by or self.notable_groupings(*names)[0], strict=True):
            if grouping not in (groupings := self.groupings(name)):
                raise ValueError(f"{name!r} can be grouped by {' or '.join(groupings)}, not by {grouping!r}")
            bins.append(self._fields[name].binnings[grouping][rows])
            titles.append(
                f"position {name}" if self.is_sparse else name + self._fields[name].describe_binning(grouping)
            )
        effects = binning.aggregate_effects(values, bins).rename_axis(list(names))
        effects.attrs["titles"] = titles
        return effects


def explain_rows(fitted: FittedModel, X: Any) -> Explanation:
    if not len(rows := fitted.encoder.encode(X)):
        raise ValueError("there are no rows to explain")
    return Explanation(fitted, rows, _read_fields(fitted, X, rows), X.index if isinstance(X, pd.DataFrame) else None)


class ClassReasons:
    """`compute_reasons` for more than two classes: of the class `label`, or else of each row's most probable one."""

    def __init__(self, fitted: FittedModel, label: Any) -> None:
        self.fitted, self._selector = fitted, ClassSelector(fitted)
        self.class_index = None if label is None else fitted.target.find_class(label)

    def compute_reasons(self, X: Any, top: int, unseen: Counter[str]) -> pd.DataFrame:
        probabilities, parts = to_prediction(self.fitted.raw_scores(X, unseen), "logloss"), []
        indices = probabilities.argmax(1) if self.class_index is None else np.full(len(probabilities), self.class_index)
        for index in np.unique(indices):
            rows = np.flatnonzero(indices == index)
            selected = X[rows] if sparse.issparse(X) else Table(X)[rows]
            part = compute_reasons(self._selector.select_class(int(index)), selected, top, Counter()).set_axis(rows)
            parts.append(part.assign(prediction=probabilities[rows, index]))
        reasons = pd.concat(parts).sort_index()
        reasons.insert(0, "class", np.asarray(self.fitted.target.classes)[indices])
        return reasons


def compute_reasons(fitted: FittedModel, X: Any, top: int, unseen: Counter[str]) -> pd.DataFrame:
    """Each row's prediction, and its raw score as the baseline, the `top` largest contributions and the rest."""
    rows, target = fitted.encoder.encode(X, unseen), fitted.target
    baseline, contributions, _ = compute_contributions(fitted, get_baseline(fitted, rows), rows)
    fields = _read_fields(fitted, X, rows)
    order = np.argsort(-np.abs(contributions), axis=1, kind="stable")
    ranked = np.take_along_axis(contributions, order, axis=1)
    cells = np.column_stack([field.texts[field.codes] for field in fields.values()])
    scores = target.to_raw_score((baseline + contributions.sum(axis=1) - target.offset) / target.scale)
    reasons: dict[str, Any] = {"prediction": to_prediction(scores, target.loss_type), "baseline": baseline}
    for rank in range(min(top, MAX_FIELDS if fitted.encoder.is_sparse else len(fields))):
        field = order[:, min(rank, len(fields) - 1)]
        value = np.where(rank < len(fields), cells[np.arange(len(rows)), field], "")  # a sparse row may be shorter
        reasons[f"column_{rank + 1}"] = np.where(value == "", "", np.array(list(fields), object)[field])
        reasons[f"value_{rank + 1}"] = value
        reasons[f"contribution_{rank + 1}"] = ranked[:, rank : rank + 1].sum(axis=1)
    return pd.DataFrame(reasons | {"rest": ranked[:, top:].sum(axis=1)})


def sample_row_indices(field_counts: np.ndarray) -> np.ndarray:
    """The sorted indices of a seeded sample within MAX_SAMPLE_ROWS and MAX_PAIR_VALUES."""
    indices = np.arange(len(field_counts))
    if len(indices) * comb(field_counts.max(), 2) > MAX_PAIR_VALUES:  # a few long sparse rows would shrink the sample
        indices = indices[field_counts <= np.quantile(field_counts, 0.99, method="higher")]
    count = min(len(indices), MAX_SAMPLE_ROWS, MAX_PAIR_VALUES // max(1, comb(field_counts[indices].max(), 2)))
    return np.sort(np.random.default_rng(0).choice(indices, count, replace=False))


def _read_fields(fitted: FittedModel, X: Any, rows: Rows) -> dict[str, FieldCells]:
    encoder = fitted.encoder
    return binning.read_positions(encoder, rows) if encoder.is_sparse else binning.read_columns(encoder, X)


def _rank(importance: pd.Series, index: pd.Index) -> pd.Series:
    return importance.reindex(index, fill_value=0.0).rename("importance").sort_values(ascending=False, kind="stable")


def _create_frame(matrix: Any, index: pd.Index | None, columns: pd.Index) -> pd.DataFrame:
    if sparse.issparse(matrix):
        return pd.DataFrame.sparse.from_spmatrix(matrix, index, columns)
    return pd.DataFrame(matrix, index, columns, copy=False)
