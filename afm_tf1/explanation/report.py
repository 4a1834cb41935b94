"""The content of the HTML report."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from afm_tf1.explanation.binning import compute_sums_of_squares, format_amount, select_largest, sort_by_effect
from afm_tf1.explanation.explanation import MAX_NOTABLE_PAIRS, MAX_SAMPLE_ROWS, explain_rows, sample_row_indices
from afm_tf1.explanation.formatting import format_field, format_fixed, tabulate_row
from afm_tf1.explanation.html import render_bars, render_cards, render_grid, render_page, render_table, render_text
from afm_tf1.explanation.terms import count_fields
from afm_tf1.training.metrics import MetricAccumulator, to_prediction
from afm_tf1.tuning.background import RowSampler
from afm_tf1.tuning.fitted_model import FittedModel
from afm_tf1.tuning.targets import parse_weights

MAX_COLUMN_CARDS, MAX_LIST_LENGTH = 8, 10
MAX_TABLE_ROWS, MAX_GRID_COLUMNS = 25, 5  # for all bins to be shown
UNIFORM_ATTENTION = 0.9  # effective pairs, as a fraction of all pairs
# Thresholds with two significant digits. The table shows the tenths, and those that select these shares of the rows.
THRESHOLDS = np.concatenate([[0], *(np.arange(10, 100) / 10**exponent for exponent in (6, 5, 4, 3, 2))])
SELECTED_SHARES = 0.5, 0.2, 0.1, 0.05, 0.01
METRIC_TITLES = {"auc": "AUC", "logloss": "log loss", "accuracy": "accuracy", "rmse": "RMSE", "mae": "MAE"}

type Metrics = dict[str, float]
type Chunk = tuple[Any, pd.Series | None, pd.Series | None]  # X, and the labels and weights if they are known


class Report:
    """Metrics over all `chunks`, and the explanation of a sample of their rows, which includes `row_indices`.

    A classifier's report is about one class: `target`, by default the last.
    """

    def __init__(
        self,
        fitted: FittedModel,
        chunks: Iterable[Chunk],
        label: str | None,
        row_indices: list[int],
        target: Any = None,
    ) -> None:
        self.fitted, self.target, self.label = fitted, fitted.target, label or "the label"
        self.event, self.class_index = None, 0
        if (classes := self.target.classes) is not None:
            target = classes[-1] if target is None else target
            self.class_index = self.target.find_class(target)
            self.event = f"{self.label} is {classes[self.class_index]}"
        explained = fitted.select_target(target)
        self.histogram = np.zeros((2, len(THRESHOLDS)))  # a classifier's row weights, by label and by threshold
        sampler = RowSampler(MAX_SAMPLE_ROWS, row_indices)
        self.metrics, self.row_count = self._score_chunks(chunks, sampler), sampler.row_count
        if invalid := [index for index in row_indices if not 0 <= index < self.row_count]:
            raise ValueError(f"`rows={invalid[0]}` is out of range: the data has rows 0 to {self.row_count - 1}")
        sampler.keep(sample_row_indices(count_fields(fitted.encoder, fitted.encoder.encode(sampler.X))))
        self.sample, self.unseen = sampler.metadata, Counter[str]()
        fitted.encoder.encode(sampler.X, self.unseen)
        ranked = self.sample["prediction"].sort_values(ascending=False, kind="stable").index
        self.row_indices = list(dict.fromkeys(row_indices or ranked[[0, len(ranked) // 2, -1]]))

        self.row_explanation = explain_rows(explained, sampler.X)
        self.explanation = explanation = self.row_explanation.population
        self.columns, self.pairs = explanation.column_importance(), explanation.pair_importance()
        self.notable_pairs = explanation.notable(self.pairs).index
        starts_from_bias = explanation.is_sparse and explanation.baseline == explanation.bias
        self.baseline_name = "a row with no ids" if starts_from_bias else "an average row"

    def _score_chunks(self, chunks: Iterable[Chunk], sampler: RowSampler) -> Metrics:
        """Every row is scored and every label parsed, so that a bad cell is refused as in `predict` and `evaluate`."""
        accumulator = MetricAccumulator(self.target.loss_type)
        for X, y, raw_weights in chunks:
            scores = self.fitted.raw_scores(X, None)
            labels, predictions = np.full(len(scores), np.nan), to_prediction(scores, self.target.loss_type)
            predictions = predictions[:, self.class_index] if scores.ndim == 2 else predictions
            weights = np.ones(len(scores)) if raw_weights is None else parse_weights(raw_weights)
            if y is not None:
                has_label = y.notna().to_numpy()
                labels[has_label] = self.target.encode_labels(y.dropna())
                accumulator.add(labels[has_label], scores[has_label], weights[has_label])
                if self.event:
                    bins = THRESHOLDS.searchsorted(predictions[has_label], "right") - 1
                    np.add.at(
                        self.histogram, ((labels[has_label] == self.class_index).astype(int), bins), weights[has_label]
                    )
            outcomes = labels == self.class_index if self.event else labels
            sampler.add(X, label=labels, outcome=outcomes, weight=weights, prediction=predictions)
        with suppress(ValueError):  # no row has a label
            return accumulator.report()
        return {}

    def render(self, model_name: str, files: list[str], valid_scores: Metrics, svgs: list[str]) -> str:
        """The page. `valid_scores` are the metrics from training, and `svgs` the figures of the last section."""
        elements = [*self._render_summary(model_name, files, valid_scores), *self._render_columns()]
        elements += [*self._render_pairs(), *self._render_rows(), *self._render_attention()]
        elements += [render_text("Fit", "h2"), render_cards([svg] for svg in svgs), *self._render_thresholds()]
        return render_page(f"What predicts {self.label}", elements)

    def _format_prediction(self, value: float) -> str:
        return f"{format_amount(100 * value, 3)}%" if self.event else format_amount(value)

    def _render_ranking(self, headers: list[str], values: pd.Series, limit: float, *notes: Iterable[str]) -> str:
        labels = [format_field(self.explanation, field) for field in values.index]
        return render_bars(headers, values.set_axis(labels), limit, *notes, signed=False)

    def _render_summary(self, model_name: str, files: list[str], valid_scores: Metrics) -> Iterator[str]:
        explanation, sample_size = self.explanation, len(self.sample)
        inputs = "sparse ids" if explanation.is_sparse else _format_count(len(self.columns), "column")
        outcome = f"the chance that {self.event}" if self.event else self.label
        scope = "the" if sample_size == self.row_count else f"a random sample of {sample_size:,} of the"
        sources = _join(files if len(files) <= 3 else [files[0], "other files"])
        yield render_text(
            f"The model {model_name} uses {inputs} to predict {outcome}. "
            f"This report describes {scope} {_format_count(self.row_count, 'row')} in {sources}."
        )
        yield render_text(" ".join(self._describe_metrics(valid_scores)))
        if explanation is not self.row_explanation:
            yield render_text(
                "These rows are too few to show what the model has learned. The findings on columns and pairs describe "
                f"{len(explanation.linear):,} rows of training cells instead, with each column sampled independently."
            )
        if columns := _join(format_field(explanation, name) for name in explanation.notable(self.columns).index[:3]):
            pairs = ", then ".join(format_field(explanation, pair) for pair in self.notable_pairs[:2])
            finding = f"The strongest interaction is {pairs}." if pairs else "No pair interacts notably."
            yield render_text(f"The prediction depends most on {columns}. {finding}")
        prediction = float(to_prediction(np.array(explanation.baseline), self.target.loss_type))
        unit = f"the log-odds that {self.event}" if self.event else f"the prediction, in the unit of {self.label}"
        chance = f", a chance of {self._format_prediction(prediction)}" if self.event else ""
        if (class_count := self.target.output_size) > 1:
            unit, chance = f"the log of {outcome}, minus the mean of that log over all {class_count} classes", ""
        yield render_text(
            f"Effects below describe the model, and need not be causes. They are changes in the score, "
            f"which is {unit}. For {self.baseline_name} it is {format_amount(explanation.baseline, 3)}{chance}."
        )
        if explanation.is_sparse:
            yield render_text("Fields are positions: 0 is a sparse row's lowest known id, 1 the next, and so on.")
        if counts := ", ".join(f"{name} ({count:,})" for name, count in self.unseen.items()):
            yield render_text(f"Cells among the {sample_size:,} rows that were unseen or rare in training: {counts}.")

    def _describe_metrics(self, valid_scores: Metrics) -> Iterator[str]:
        if text := _format_metrics(valid_scores):
            yield f"On validation rows during training it reached {text}."
        if not self.metrics:
            yield "These rows have no labels."
            return
        yield f"On this data it reaches {_format_metrics(self.metrics)}, which is optimistic for training rows."
        if "mean_label" in self.metrics:
            means = (self._format_prediction(self.metrics[name]) for name in ("mean_prediction", "mean_label"))
            yield "It predicts {} on average, where the labels average {}.".format(*means)

    def _render_columns(self) -> Iterator[str]:
        yield render_text("Which columns matter", "h2")
        yield render_text(
            "Importance is how far a column moves the score, as a standard deviation over the rows. "
            "It counts the column's own effect and its share of interactions."
        )
        explanation = self.explanation
        own, limit = explanation.own_effects.std(ddof=0), self.columns.max()
        notes = (format_fixed(value, limit, signed=False) for value in own[self.columns.index])
        yield self._render_ranking(["column", "importance", "own"], self.columns, limit, notes)
        names = explanation.notable(own.sort_values(ascending=False)).index[:MAX_COLUMN_CARDS]
        if tables := [explanation.effects(name, by) for name in names for (by,) in explanation.notable_groupings(name)]:
            yield render_text("What each column does on its own", "h2")
            yield render_text(f"The mean change in the score for each value, from {self.baseline_name}, on one scale.")
            yield self._render_effect_cards(tables, np.square(explanation.own_effects).mean())

    def _render_pairs(self) -> Iterator[str]:
        if self.pairs.empty:
            return
        yield render_text("Which pairs interact", "h2")
        yield render_text(
            "A pair's importance is how far it moves the score beyond what its two columns do on their own. "
            f"For {len(self.notable_pairs) or 'none'} of the {_format_count(len(self.pairs), 'pair')}, "
            "that is more than a tenth of the score's own standard deviation."
        )
        limit = max(self.pairs.max(), self.columns.max())
        yield self._render_ranking(["pair", "importance"], self.pairs.head(MAX_LIST_LENGTH), limit)
        explanation, pairs = self.explanation, self.notable_pairs[:MAX_NOTABLE_PAIRS]
        if tables := [explanation.combinations(x, by) for x in pairs for by in explanation.notable_groupings(*x)]:
            yield render_text("What each combination of values adds to the two columns' own effects, on one scale.")
            yield self._render_effect_cards(tables, self.pairs**2)

    def _render_effect_cards(self, tables: list[pd.DataFrame], mean_squares: pd.Series) -> str:
        """A card for each table of a field's or a pair's effects. `mean_squares` is by field or by pair."""
        limit, cards = max(_truncate(table)["effect"].abs().max() for table in tables), []
        for table in tables:
            truncated, is_pair, titles = _truncate(table), table.index.nlevels > 1, table.attrs["titles"]
            field = tuple(table.index.names) if is_pair else table.index.name
            if _fits_grid(table):
                across = int(table.index.levshape[1] <= table.index.levshape[0])  # the field with fewer bins
                grid = table["effect"].rename_axis(titles).unstack(across).sort_index().sort_index(axis=1)
                body = render_grid(grid, limit)
            else:
                values = truncated["effect"].set_axis(
                    [" × ".join(x) if is_pair else x or "(no id)" for x in truncated.index]
                )
                body = render_bars(["value", "effect", "rows"], values, limit, map("{:,}".format, truncated["rows"]))
            coverage = _render_coverage(truncated, table, "combinations" if is_pair else "values", mean_squares[field])
            cards.append([render_text(" × ".join(titles), "h3"), coverage, body])
        return render_cards(cards)

    def _render_rows(self) -> Iterator[str]:
        yield render_text("Single rows", "h2")
        yield render_text(
            "What each cell adds to the row's score: its own effect, and its share of the row's "
            "interactions. Rows count from 0."
        )
        yield render_cards(map(self._render_row_card, self.row_indices))

    def _render_row_card(self, row_index: int) -> Iterator[str]:
        label, prediction = self.sample.loc[row_index, ["label", "prediction"]]
        cells, pairs = tabulate_row(self.row_explanation, self.sample.index.get_loc(row_index), MAX_LIST_LENGTH)
        classes, limit = self.target.classes, np.abs([*cells["total"], *pairs, self.columns.max()]).max()
        heading = f"Row {row_index}: prediction {self._format_prediction(prediction)}"
        if not np.isnan(label):
            heading += f", label {format_amount(label, 10) if classes is None else classes[int(label)]}"
        yield render_text(heading, "h3")
        score = self.explanation.baseline + cells["total"].sum()
        start, end = (format_fixed(value, limit, signed=False) for value in (self.explanation.baseline, score))
        is_clipped = classes is None and abs(score - prediction) > 1e-3 * self.target.scale
        note = " The prediction is that score, clipped to the labels' range." if is_clipped else ""
        yield render_text(f"These take the score from {start} to {end}.{note}")
        own = (format_fixed(value, limit) for value in cells["own"])
        yield render_bars(["cell", "adds", "own"], cells["total"], limit, own)
        if len(pairs):
            yield render_bars(["interactions among them", "adds"], pairs, limit)

    def _render_attention(self) -> Iterator[str]:
        field_counts, attention = (self.explanation.cells != "").sum(axis=1).to_numpy(), self.explanation.attention
        if not (has_pairs := field_counts > 1).any():
            return
        yield render_text("Attention", "h2")
        if not self.fitted.model.use_attention:
            yield render_text("Attention is off: this is a plain factorization machine, where every pair has weight 1.")
            return
        pair_count, weights = (field_counts * (field_counts - 1) / 2)[has_pairs].mean(), attention.to_numpy()[has_pairs]
        effective = (weights.sum(axis=1) ** 2 / np.square(weights).sum(axis=1).clip(1e-30)).mean()
        spread = f"On average a row spreads it over {effective:,.1f} effective pairs of {format_amount(pair_count, 3)}."
        if effective > UNIFORM_ATTENTION * pair_count:
            yield render_text(f"Attention is nearly uniform, much as in a plain factorization machine. {spread}")
            return
        yield render_text(f"Attention favours some pairs. {spread} A high weight alone does not move the score.")
        top = attention.mean().astype(float).nlargest(MAX_LIST_LENGTH // 2)
        yield self._render_ranking(["pair", "mean weight"], top, top.max())

    def _render_thresholds(self) -> Iterator[str]:
        negatives, positives = self.histogram[:, ::-1].cumsum(axis=1)[:, ::-1]  # at or above each threshold
        if not (positives[0] and negatives[0]):
            return
        selected = positives + negatives
        shares, rows = selected / selected[0], []
        tenths = THRESHOLDS.searchsorted(np.arange(1, 10) / 10)
        for index in np.union1d(tenths, np.abs(shares - np.array(SELECTED_SHARES)[:, None]).argmin(axis=1)):
            if selected[index]:
                rates = shares[index], positives[index] / selected[index], positives[index] / positives[0]
                rows.append((format_amount(THRESHOLDS[index]), [render_text(f"{rate:.1%}", "td") for rate in rates]))
        yield render_text("Precision and recall by threshold", "h2")
        yield render_text(
            "A threshold selects the rows whose prediction is at least that. Precision is the share of those in which "
            f"{self.event}, and recall is the share of all such rows that it selects. This covers every labeled row."
        )
        headers = ["threshold", "rows selected", "precision", "recall"]
        yield render_cards([[render_table("numbers", headers, rows, len("100.0%"))]])


def _fits_grid(effects: pd.DataFrame) -> bool:
    shape = getattr(effects.index, "levshape", None)
    return shape is not None and min(shape) <= MAX_GRID_COLUMNS and max(shape) <= MAX_TABLE_ROWS


def _truncate(effects: pd.DataFrame) -> pd.DataFrame:
    """All bins if they fit in a card, and otherwise those with the largest sums of squares."""
    is_short = _fits_grid(effects) if effects.index.nlevels > 1 else len(effects) <= MAX_TABLE_ROWS
    return effects if is_short else sort_by_effect(select_largest(effects, MAX_LIST_LENGTH))


def _render_coverage(truncated: pd.DataFrame, effects: pd.DataFrame, noun: str, mean_square: float) -> str:
    share = min(1, compute_sums_of_squares(truncated).sum() / (mean_square * effects["rows"].sum()))
    if len(truncated) == len(effects):
        text = f"These groups show {share:.0%} of the variation; the rest lies within the groups."
        return render_text(text) if share < 0.95 else ""
    percentage = f"{share:.0%}" if share >= 0.01 else "under 1%"
    return render_text(
        f"The {len(truncated)} largest of {len(effects):,} {noun}. They hold {percentage} of the variation."
    )


def _format_metrics(metrics: Metrics) -> str:
    values = ((title, metrics.get(name)) for name, title in METRIC_TITLES.items())
    return _join(f"{title} {format_amount(x, 3)}" for title, x in values if x is not None and np.isfinite(x))


def _join(words: Iterable[str]) -> str:
    *first, last = [*words] or [""]
    return f"{', '.join(first)} and {last}" if first else last


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
