"""The training loss and validation metric. The default is the graph's loss on labeled rows."""

from collections.abc import Iterable, Iterator

import numpy as np

from afm_tf1.datasets import Dataset, Examples, concatenate_datasets
from afm_tf1.losses import LOSSES
from afm_tf1.parameters import GraphParameters, Parameters
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.train_step import StepResult, run_steps
from afm_tf1.runtime.variables import State
from afm_tf1.training import metrics

MIN_STEPS_PER_RUN, MAX_STEPS_PER_RUN = 4, 16
MAX_PAIRS_PER_RUN = 4_000_000  # Ctrl-C takes effect only between runs
MAX_SNAPSHOTS = 8  # of the weights in an epoch, for `average_weights`

type ScoredRows = tuple[np.ndarray, np.ndarray, metrics.Weight]  # labels, raw scores, and weights unless all are equal


class Objective:
    """A recommender subclasses this to train on other batches and to validate by ranking."""

    restarts_for_refit = True  # if not, a refit continues from the validated weights

    def __init__(self, engine: Engine, parameters: GraphParameters, train: Dataset, valid: Dataset | None) -> None:
        self.engine, self.parameters, self.train, self.valid = engine, parameters, train, valid
        self.train_metric, self.metric = self.choose_metrics()
        self.counted_weights: State = {}  # computed from `train`, and set before training on it
        self._mean_weight = 1.0

    def choose_metrics(self) -> tuple[metrics.Metric, metrics.Metric]:
        """For the training rows, and for the validation rows."""
        parameters, valid, loss_type = self.parameters, self.valid, LOSSES[self.parameters.loss_type].like
        if callable(parameters.eval_metric):  # a callable `eval_metric` is applied only to `valid`
            labels = np.hstack([window.label for window in valid.windows()]) if valid else None
            train_metric = metrics.choose_metric(Parameters(), loss_type, auc_is_defined=False)
            return train_metric, metrics.choose_metric(
                parameters, loss_type, True, labels, self.engine.model.score_shape
            )
        has_both_classes = any(x.label.min() < x.label.max() for x in (valid or self.train).windows())
        metric = metrics.choose_metric(parameters, loss_type, has_both_classes)
        return metric, metric

    def add_validation_rows(self) -> None:
        """Append `valid` to `train`, before a refit."""
        if self.valid:
            self.train = concatenate_datasets(self.train, self.valid)

    def count_refit_epochs(self, best_epoch: int, epoch_count: int) -> int:
        return best_epoch

    def count_rows(self, is_update: bool) -> State:
        """The counters that scale L2. With `is_update`, the training rows add to those of earlier fits."""
        has_table_l2 = self.parameters.l2_reg or self.parameters.l2_linear
        names = ["feature_count", "row_count"] if has_table_l2 else ["row_count"]
        counters = {name: previous * float(is_update) for name, previous in self.engine.get_counters(names).items()}
        total_weight = 0.0
        for window in self.train.windows():
            total_weight += window.weight.sum(dtype=np.float64)
            if has_table_l2:
                weight = np.repeat(window.weight, window.rows.lengths) * (window.rows.value != 0)
                counters["feature_count"][:, 0] += np.bincount(window.rows.index, weight, self.parameters.feature_size)
        self._mean_weight = total_weight / len(self.train)
        return counters | {"row_count": counters["row_count"] + total_weight}

    @property
    def steps_per_run(self) -> int:
        batch_size, F = self.parameters.batch_size, self.parameters.field_size
        epoch_steps = len(self.train) // batch_size
        limit = min(MAX_STEPS_PER_RUN, MAX_PAIRS_PER_RUN // (batch_size * F * F // 2 + 1))
        if self.parameters.average_weights:  # snapshots are taken between runs
            shortest = min(MIN_STEPS_PER_RUN, epoch_steps // MIN_STEPS_PER_RUN)
            limit = min(limit, max(epoch_steps // MAX_SNAPSHOTS, shortest))
        return max(1, limit) if self.engine.uses_functions else 1

    def run_steps(self, batches: Iterable[Examples], attention: bool, rng: np.random.Generator) -> Iterator[StepResult]:
        """Each of `batches` holds the rows of up to `steps_per_run` steps."""
        for examples in batches:
            step_count = -(-len(examples) // self.parameters.batch_size)
            yield run_steps(self.engine, examples, step_count, attention, self._mean_weight, rng)

    def score_validation(self, attention: bool) -> ScoredRows:
        assert self.valid
        return concatenate_scores(
            (x.label, self.engine.score(x.rows, attention), x.weight) for x in self.valid.windows()
        )

    def compute_loss(self, dataset: Dataset) -> float:
        attention = self.parameters.use_attention
        return sum(self.engine.compute_loss(window, attention) * len(window) for window in dataset.windows()) / len(
            dataset
        )


def concatenate_scores(parts: Iterable[tuple[np.ndarray, ...]]) -> ScoredRows:
    labels, scores, weights = map(np.concatenate, zip(*parts, strict=True))
    return labels, scores, weights if weights.min() < weights.max() else None
