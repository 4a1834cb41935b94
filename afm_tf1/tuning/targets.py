"""Converts labels and weights to the numbers that the graph trains on, and its output back to the labels' unit."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from afm_tf1.encoding.cells import Cells, factorize_column
from afm_tf1.encoding.parsing import NumberFormat, parse_numbers
from afm_tf1.encoding.quantities import DECIMAL_COMMA_ERROR

UNBOUNDED = sys.float_info.max  # a model file's JSON has no infinity
MAX_CLASSES = 100
MAX_EXTRA_LABEL_FRACTION = 0.02  # with more rows outside the two most frequent labels, the task is regression
RECOMMENDER_HINT = "For a log of positives alone, train an AFMRecommender, with `user` and `item`"


def _factorize(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return codes, pd.Index(np.asarray(values, object), dtype=object)


def _reject_rows(column: pd.Series, is_invalid: np.ndarray, role: str, problem: str) -> None:
    if is_invalid.any():
        row = int(is_invalid.argmax())
        cell = column.iloc[row]
        description = "is missing" if pd.isna(cell) else f"{str(cell)[:40]!r} {problem}"
        raise ValueError(f"{column.index.name or 'row'} {column.index[row]}: the {role} {description}")


def normalize_labels(values: Iterable[Any]) -> list[float | str]:
    """1, 1.0, "+1" and True are one label, and so are "Yes" and "yes"."""
    texts = pd.Series([str(value).strip().casefold() for value in values], dtype=object)
    numbers = pd.to_numeric(texts.replace({"true": "1", "false": "0"}), errors="coerce").astype(float)
    return [text if np.isnan(number) else number for text, number in zip(texts, numbers, strict=True)]


def find_distinct_labels(columns: Iterable[pd.Series]) -> dict[float | str, Any]:
    """Each label's first spelling, by key. Stops once there are more than MAX_CLASSES."""
    labels: dict[float | str, Any] = {}
    for column in columns:
        _reject_rows(column, column.isna().to_numpy(), "label", "")
        values = _factorize(column)[1][: 10 * MAX_CLASSES]
        labels = dict(zip(normalize_labels(values)[::-1], values[::-1], strict=True)) | labels
        if len(labels) > MAX_CLASSES:
            break
    return labels


def are_numeric(labels: list[Any]) -> bool:
    """Whether more than two of these distinct labels, and most of them, are numbers in some spelling."""
    _, formats = parse_numbers(pa.array(map(str, labels)))
    return sum(number_format not in (NumberFormat.WORD, NumberFormat.MISSING) for number_format in formats) > max(
        2, len(labels) / 2
    )


def count_labels(columns: Iterable[pd.Series]) -> Counter[float | str]:
    counts: Counter[float | str] = Counter()
    for column in columns:
        codes, values = _factorize(column)
        for key, count in zip(normalize_labels(values), np.bincount(codes), strict=True):
            counts[key] += int(count)
    return counts


def are_nearly_binary(counts: Counter[float | str]) -> bool:
    """Whether so few rows have other than the two most frequent labels that those rows are probably errors."""
    (_, first), (_, second) = counts.most_common(2)
    limit = max(1, min(MAX_EXTRA_LABEL_FRACTION * counts.total(), second / 5))
    return counts.total() - first - second <= limit <= second / 5


def reject_extra_labels(columns: Iterable[pd.Series], counts: Counter[float | str], hint: str) -> None:
    """Raise an error for the first row whose label is not one of the two most frequent."""
    common = [key for key, _ in counts.most_common(2)]
    listing = " and ".join(f"{key:g}" if isinstance(key, float) else repr(key) for key in common)
    for column in columns:
        codes, values = _factorize(column)
        is_extra = np.array([key not in common for key in normalize_labels(values)])[codes]
        _reject_rows(column, is_extra, "label", f"makes more than two classes, beside {listing}. {hint}")


def parse_numeric_column(column: pd.Series, role: str) -> np.ndarray:
    if column.dtype.kind in "biuf":
        parsed = column.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, values = factorize_column(column.array)
        parsed, formats = (part[codes] for part in parse_numbers(Cells(role, codes, values, str).keys))
        _reject_rows(column, formats == NumberFormat.DECIMAL_COMMA, role, DECIMAL_COMMA_ERROR)
        is_ambiguous = (formats == NumberFormat.ONE_COMMA) & (NumberFormat.THOUSANDS not in formats)
        _reject_rows(
            column,
            is_ambiguous,
            role,
            "has a decimal comma or a thousands mark: read it with `decimal=','` or `decimal='.'`",
        )
    _reject_rows(column, ~np.isfinite(parsed), role, "is not a finite number")
    return parsed


def parse_weights(column: pd.Series) -> np.ndarray:
    parsed = parse_numeric_column(column, "weight")
    _reject_rows(column, (parsed < 0) | (parsed > 1e30), "weight", "is not between 0 and 1e30")
    return parsed.astype(np.float32)


@dataclass
class Target:
    """A raw score is the graph's `out` x scale + offset: log-odds, a score for each class, or the label's own unit."""

    classes: np.ndarray | None = None  # the negative and the positive label, or more in sorted order
    scale: float = 1.0
    offset: float = 0.0
    limits: tuple[float, float] | None = None  # of predictions
    negative_labels: Sequence[str] = ()  # that the negative class stands for, if one class is fitted against the rest

    @property
    def output_size(self) -> int:
        return 1 if self.classes is None or len(self.classes) == 2 else len(self.classes)

    def find_class(self, label: Any) -> int:
        """The index of the class `label`, in any spelling."""
        classes = [] if self.classes is None else self.classes.tolist()
        if (key := normalize_labels([label])[0]) not in (keys := normalize_labels(classes)):
            raise ValueError(f"`target` must be one of the model's classes ({format_labels(classes)}), not {label!r}")
        return keys.index(key)

    @property
    def loss_type(self) -> str:
        return "mse" if self.classes is None else "logloss"

    def encode_labels(self, column: pd.Series) -> np.ndarray:
        """Each label's index in `classes`; for regression, its value."""
        if self.classes is None:
            return parse_numeric_column(column, "label")
        codes, values = _factorize(column)
        class_indices = dict.fromkeys(normalize_labels(self.negative_labels), 0)
        class_indices |= {key: i for i, key in enumerate(normalize_labels(self.classes))}
        labels = np.array([class_indices.get(key, -1) for key in normalize_labels(values)], np.float32)[codes]
        listing = " and ".join(map(str, self.classes)) if self.output_size == 1 else format_labels(self.classes)
        quantifier = "neither" if self.output_size == 1 else "none"
        _reject_rows(column, labels < 0, "label", f"is {quantifier} of the model's classes, {listing}")
        return labels

    def to_training_labels(self, column: pd.Series) -> np.ndarray:
        labels = self.encode_labels(column)
        return labels if self.classes is not None else ((labels - self.offset) / self.scale).astype(np.float32)

    def to_raw_score(self, out: np.ndarray) -> np.ndarray:
        score = out.astype(np.float64) * self.scale + self.offset
        return score if self.limits is None else np.clip(score, *self.limits)

    def extend_limits(self, other: Target) -> Target:
        """A copy whose `limits` include those of `other`."""
        limits = self.limits and other.limits and (*self.limits, *other.limits)
        return replace(self, limits=(min(limits), max(limits)) if limits else None)


def estimate_prediction_floor(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """The lowest floor that equals the mean label of the rows whose scores it raises.

    With skewed labels, squared loss leaves errors that exceed the small labels, so many scores are negative.
    """
    order = np.argsort(scores)
    means = np.cumsum((labels * weights)[order]) / np.cumsum(weights[order], dtype=float)
    return float(means[np.argmax(means <= np.append(scores[order][1:], np.inf))])


def format_labels(labels: Iterable[Any]) -> str:
    texts = [repr(str(label)) for label in labels]
    return ", ".join(texts[:5] + ["..."] * (len(texts) > 5))


def create_class_target(labels: list[Any]) -> Target:
    """Two `labels` are the negative and the positive class. More are sorted."""
    listing = format_labels(labels)
    if len(labels) == 1:
        raise ValueError(f"the training labels have only one class, {listing}; two are needed. {RECOMMENDER_HINT}")
    if len(labels) > MAX_CLASSES:
        raise ValueError(f"the labels have more than {MAX_CLASSES} classes, which is the limit: {listing}")
    return Target(np.array(labels) if len(labels) == 2 else np.sort(labels))


def compute_class_weights(
    class_weight: Any, target: Target, parts: Iterable[tuple[pd.Series, np.ndarray]]
) -> np.ndarray | None:
    """Each class's weight, from scikit-learn's `class_weight`."""
    if class_weight is None or target.classes is None:
        return None
    if class_weight == "balanced":
        indices = ((target.encode_labels(y).astype(np.intp), weight) for y, weight in parts)
        totals = np.sum([np.bincount(y, weight, len(target.classes)) for y, weight in indices], axis=0)
        return (totals.mean() / np.where(totals > 0, totals, totals.mean())).astype(np.float32)
    by_key, classes = (
        dict(zip(normalize_labels(class_weight), class_weight.values(), strict=True)),
        normalize_labels(target.classes),
    )
    if by_key.keys() - set(classes):
        raise ValueError(f"`class_weight` names {list(class_weight)}, but the classes are {target.classes.tolist()}")
    return np.array([by_key.get(key, 1) for key in classes], np.float32)


def create_regression_target(
    parts: Iterable[tuple[pd.Series, np.ndarray]], clip: bool, may_be_constant: bool = False
) -> Target:
    """From pairs of labels and weights. The graph sees standardized labels, so one learning rate suits every unit."""
    summaries = []
    for column, weight in parts:
        y = parse_numeric_column(column, "label")
        mean = np.average(y, weights=weight)
        summaries.append((weight.sum(dtype=float), mean, np.average((y - mean) ** 2, weights=weight), y.min(), y.max()))
    total, means, variances, lows, highs = np.array(summaries).T
    mean, low, high = np.average(means, weights=total), float(lows.min()), float(highs.max())
    if low == high and not may_be_constant:
        raise ValueError(
            f"the label is constant ({low:g}), as with one sample; regression needs at least two distinct values"
        )
    deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=total))
    limits = (low, high) if clip else (0.0, UNBOUNDED) if low >= 0 else None
    return Target(None, float(deviation) if low < high else 1.0, float(mean), limits)
