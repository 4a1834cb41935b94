"""Metrics, from labels and raw scores. With C > 2 classes, the scores are N x C and the labels are class indices.

They agree with scikit-learn's, which take ten times as long for AUC and log loss, and four to sixty times the memory.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, softmax

from afm_tf1.encoding.limits import CHUNK_ROWS
from afm_tf1.parameters import Parameters

type Weight = np.ndarray | None


def _average_in_chunks(
    loss: Callable[[np.ndarray, np.ndarray], np.ndarray], label: np.ndarray, out: np.ndarray, weight: Weight
) -> float:
    total = 0.0
    for start in range(0, len(label), CHUNK_ROWS):
        part = slice(start, start + CHUNK_ROWS)
        losses = loss(label[part], out[part].astype(np.float64))
        total += (losses if weight is None else losses * weight[part]).sum()
    total_weight = len(label) if weight is None else weight.sum(dtype=np.float64)
    return float(total / total_weight) if total_weight else math.nan


def compute_logloss(label: np.ndarray, out: np.ndarray, weight: Weight = None) -> float:
    if out.ndim == 2:
        return _average_in_chunks(lambda y, z: -log_softmax(z, 1)[range(len(y)), y.astype(int)], label, out, weight)
    return _average_in_chunks(lambda y, z: np.log1p(np.exp(-np.abs(z))) + np.maximum(z, 0) - y * z, label, out, weight)


def compute_accuracy(label: np.ndarray, out: np.ndarray, weight: Weight = None) -> float:
    return _average_in_chunks(lambda y, z: z.argmax(axis=1) == y, label, out, weight)


def compute_mse(label: np.ndarray, out: np.ndarray, weight: Weight = None) -> float:
    return _average_in_chunks(lambda y, z: np.square(z - y), label, out, weight)


def compute_rmse(label: np.ndarray, out: np.ndarray, weight: Weight = None) -> float:
    return math.sqrt(compute_mse(label, out, weight))


def compute_mae(label: np.ndarray, out: np.ndarray, weight: Weight = None) -> float:
    return _average_in_chunks(lambda y, z: np.abs(z - y), label, out, weight)


def compute_auc(label: np.ndarray, out: np.ndarray, weight: Weight = None) -> float:
    """The fraction of (positive, negative) pairs that are ordered correctly; a tie counts half. NaN with one class.

    With more than two classes, the mean over those in `label` of each one's AUC against the rest.
    """
    if out.ndim == 2:
        scores = log_softmax(out, 1)
        return float(np.mean([compute_auc(label == c, scores[:, int(c)], weight) for c in np.unique(label)]))

    def sort_scores(mask: np.ndarray) -> tuple[np.ndarray, Weight]:
        scores = out[mask]
        order = None if weight is None else scores.argsort()
        scores.sort()
        return scores, None if weight is None else weight[mask][order]

    (positive, positive_weight), (negative, negative_weight) = sort_scores(label > 0), sort_scores(label <= 0)
    below = None if negative_weight is None else np.append(0, negative_weight.cumsum(dtype=np.float64))
    if not (negative_total := len(negative) if below is None else below[-1]):
        return math.nan

    def compute_fraction_below(_: np.ndarray, scores: np.ndarray) -> np.ndarray:
        ranks = [negative.searchsorted(scores.astype(out.dtype), side) for side in ("left", "right")]
        return np.mean([rank if below is None else below[rank] for rank in ranks], axis=0) / negative_total

    return _average_in_chunks(compute_fraction_below, positive, positive, positive_weight)


def compute_gauc(label: np.ndarray, out: np.ndarray, weight: Weight, group: np.ndarray) -> float:
    """The AUC within each group, weighted by its rows. Groups with one label do not count.

    For regression it is the fraction of pairs with different labels that are ordered correctly. Such a pair is a
    positive and a negative at the highest bit in which the ranks of its labels differ, so each bit is one binary AUC.
    """
    group, rank = (np.unique(x, return_inverse=True)[1] for x in (group, label))
    weight = np.ones(len(label)) if weight is None else weight.astype(np.float64)
    concordant, pair_weights = np.zeros((2, group.max() + 1))
    for bit in range(int(rank.max()).bit_length()):
        block = group * len(rank) + (rank >> bit + 1)
        order = np.lexsort((out, block))
        block, score, is_positive = block[order], out[order], rank[order] >> bit & 1
        positive, below = weight[order] * is_positive, np.append(0, np.cumsum(weight[order] * (1 - is_positive)))
        new_block = np.append(True, block[1:] != block[:-1])
        (start, end), ties = (
            _find_run_bounds(new_block),
            _find_run_bounds(new_block | np.append(True, score[1:] != score[:-1])),
        )
        concordant += np.bincount(group[order], positive * (below[ties].mean(axis=0) - below[start]))
        pair_weights += np.bincount(group[order], positive * (below[end] - below[start]))
    has_pairs = pair_weights > 0
    rows = np.bincount(group, weight)[has_pairs]
    return (
        float(np.average(concordant[has_pairs] / pair_weights[has_pairs], weights=rows))
        if has_pairs.any()
        else math.nan
    )


def _find_run_bounds(is_first: np.ndarray) -> np.ndarray:
    """2 x N: where each entry's run starts and ends."""
    edges, run = np.append(np.flatnonzero(is_first), len(is_first)), is_first.cumsum()
    return np.stack([edges[run - 1], edges[run]])


@dataclass(frozen=True, eq=False)
class ValidationGAUC:
    """GAUC as a metric function, which the trainer calls on all validation rows in their order."""

    weight: np.ndarray
    group: np.ndarray
    __name__ = "gauc"

    def __call__(self, label: np.ndarray, out: np.ndarray) -> float:
        return compute_gauc(label, out, self.weight, self.group)


METRICS_BY_LOSS = {
    "logloss": {"auc": compute_auc, "logloss": compute_logloss},
    "mse": {"rmse": compute_rmse, "mae": compute_mae},
}


class MetricAccumulator:
    """Metrics of rows that arrive in chunks. Rows are stored only for AUC (a byte, and 4 for each score) and GAUC."""

    def __init__(self, loss_type: str) -> None:
        self._loss_type, self._has_classes = loss_type, loss_type == "logloss"
        self._sums, self._total = defaultdict[str, float](float), 0.0
        self._labels, self._scores = array("b" if self._has_classes else "f"), array("f")
        self._weights, self._groups = array("f"), array("Q")

    def add(self, label: np.ndarray, out: np.ndarray, weight: np.ndarray, group: np.ndarray | None = None) -> None:
        if not (total := float(weight.sum(dtype=np.float64))):
            return
        self._total += total
        losses = {"logloss": compute_logloss} if self._has_classes else {"mse": compute_mse, "mae": compute_mae}
        for name, loss in (losses | ({"accuracy": compute_accuracy} if out.ndim == 2 else {})).items():
            self._sums[name] += total * loss(label, out, weight)
        if out.ndim == 1:
            for name, x in ("mean_prediction", to_prediction(out, self._loss_type)), ("mean_label", label):
                self._sums[name] += float(np.sum(x * weight, dtype=np.float64))
        if self._has_classes or group is not None:
            if self._weights or (weight != 1).any():
                _append_values(self._weights, np.append(np.ones(len(self._labels) - len(self._weights)), weight))
            _append_values(self._labels, label)
            _append_values(self._scores, out)
        if group is not None:
            _append_values(self._groups, group)

    def report(self) -> dict[str, float]:
        if not self._total:
            raise ValueError("every row has a weight of zero")
        means = {name: total / self._total for name, total in self._sums.items()}
        labels, scores = np.asarray(self._labels), np.asarray(self._scores)
        scores = scores if len(scores) == len(labels) else scores.reshape(len(labels), -1)
        stored = labels, scores, np.asarray(self._weights) if self._weights else None
        first = {"auc": compute_auc(*stored)} if self._has_classes else {"rmse": math.sqrt(means.pop("mse"))}
        return first | ({"gauc": compute_gauc(*stored, np.asarray(self._groups))} if self._groups else {}) | means


def _append_values(buffer: array, values: np.ndarray) -> None:
    buffer.frombytes(values.astype(buffer.typecode).tobytes())


def to_prediction(out: np.ndarray, loss_type: str) -> np.ndarray:
    return softmax(out, 1) if out.ndim == 2 else expit(out) if loss_type == "logloss" else out


@dataclass(frozen=True)
class UnscaledMetric:
    """A caller's metric, for a graph that trains on standardized labels."""

    function: Callable[..., float]
    scale: float
    offset: float

    def __call__(self, label: np.ndarray, out: np.ndarray) -> float:
        return self.function(*(x.astype(np.float64) * self.scale + self.offset for x in (label, out)))


@dataclass(frozen=True)
class Metric:
    name: str
    compute: Callable[[np.ndarray, np.ndarray, Weight], float]
    greater_is_better: bool


def check_metric(parameters: Parameters, loss_type: str) -> None:
    if (metric := parameters.eval_metric) == "gauc":
        if getattr(parameters, "group_column", None) is None:
            raise ValueError("`eval_metric='gauc'` needs a `group_column`")
    elif isinstance(metric, str) and metric not in METRICS_BY_LOSS[loss_type]:
        raise ValueError(
            f"`eval_metric` {metric} does not apply to {loss_type}: use {' or '.join(METRICS_BY_LOSS[loss_type])}"
        )


def infer_greater_is_better(
    function: Callable[..., float], label: np.ndarray, loss_type: str, class_count: int = 0
) -> bool:
    """Whether a metric function is higher for correct predictions of `label` than for inverted ones."""
    if class_count:
        is_label = np.eye(class_count)[label.astype(int)]
        return bool(function(label, softmax(is_label, 1)) > function(label, softmax(-is_label, 1)))
    correct = 0.1 + 0.8 * label if loss_type == "logloss" else label
    return bool(function(label, correct) > function(label, correct.min() + correct.max() - correct))


def choose_metric(
    parameters: Parameters,
    loss_type: str,
    auc_is_defined: bool = True,
    labels: np.ndarray | None = None,
    score_shape: tuple[int, ...] = (),
) -> Metric:
    """`labels` are those that a metric function will receive. They determine whether greater is better."""
    metric, is_greater_better = (
        parameters.eval_metric or next(iter(METRICS_BY_LOSS[loss_type])),
        parameters.greater_is_better,
    )
    if callable(metric):
        function = metric
        if is_greater_better is None and labels is not None:
            is_greater_better = infer_greater_is_better(function, labels, loss_type, *score_shape)
        name = getattr(function.function if isinstance(function, UnscaledMetric) else function, "__name__", "metric")
        return Metric(
            name, lambda label, out, _: float(function(label, to_prediction(out, loss_type))), bool(is_greater_better)
        )
    if metric == "auc" and not auc_is_defined:
        metric, is_greater_better = "logloss", None
    return Metric(
        metric,
        METRICS_BY_LOSS[loss_type][metric],
        metric == "auc" if is_greater_better is None else bool(is_greater_better),
    )
