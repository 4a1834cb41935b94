"""The scikit-learn classifier and regressor, which take raw columns."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from afm_tf1.encoding.encoder import to_name_list
from afm_tf1.encoding.table import Table, is_records, record_input_columns
from afm_tf1.estimator_base import BaseAFMEstimator, PipelineRunner
from afm_tf1.explanation.contributions import compute_column_importances
from afm_tf1.explanation.drift import compute_drift
from afm_tf1.explanation.explanation import Explanation, explain_rows
from afm_tf1.extensions import get_extensions
from afm_tf1.parameters import (
    ClassifierParameters,
    Parameters,
    RegressorParameters,
    SupervisedParameters,
    document_parameters,
    get_parameter_values,
    validate_parameters,
)
from afm_tf1.persistence import archive
from afm_tf1.persistence.atomic_write import StrPath
from afm_tf1.recommendation.table_ranking import recommend
from afm_tf1.recommender import AFMRecommender
from afm_tf1.runtime.parallel import limit_cores
from afm_tf1.training import metrics
from afm_tf1.tuning import targets
from afm_tf1.tuning.background import BackgroundSample
from afm_tf1.tuning.chunks import LabeledChunk, hash_groups, split_into_chunks, to_label_series
from afm_tf1.tuning.fitted_model import ClassSelector
from afm_tf1.tuning.label_checks import drop_outliers
from afm_tf1.tuning.supervised import SupervisedTask
from afm_tf1.tuning.targets import Target


class AFMEstimator(BaseAFMEstimator, SupervisedParameters):
    """The base class of AFMClassifier and AFMRegressor."""

    def _create_target(
        self, chunks: Iterable[LabeledChunk], classes: Any, previous: Target | None, is_partial: bool
    ) -> Target:
        raise NotImplementedError

    def _filter_rows(self, chunks: Iterable[LabeledChunk]) -> Iterable[LabeledChunk]:
        return chunks

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train a new model, and return the estimator.

        Args:
            X: A frame, an array, a list of dicts or a sparse matrix, with raw values.
            y: A label for each row.
            sample_weight: A non-negative weight for each row. Rows of weight zero are dropped.
            X_val: Validation rows. By default, some rows of `X` are held out.
            y_val: The labels of `X_val`.
            sample_weight_val: The weights of `X_val`.
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("pass both X_val and y_val, or neither")
        if X_val is None and sample_weight_val is not None:
            raise ValueError("sample_weight_val needs X_val and y_val")
        valid = None if X_val is None else split_into_chunks(X_val, y_val, sample_weight_val, "sample_weight_val")
        return self.fit_chunks(split_into_chunks(X, y, sample_weight), valid)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch from the current weights and optimizer state. New values get their own features.

        Args:
            X: Rows, as for `fit`.
            y: A label for each row.
            classes: All labels of a classifier. Needed if the first batch lacks some.
            sample_weight: A non-negative weight for each row.
        """
        if is_update := self.__sklearn_is_fitted__():
            self._check_feature_count(X)
        if getattr(self, "class_weight", None) == "balanced":
            raise ValueError("`class_weight='balanced'` would differ from one partial_fit to the next: pass a dict")
        if classes is not None:
            classes = _sort_labels(targets.find_distinct_labels([to_label_series(classes)]))
        one_pass = copy.copy(self).set_params(epoch=1, validation_fraction=0.0)
        return self.fit_chunks(
            split_into_chunks(X, y, sample_weight), classes=classes, update=is_update, params=one_pass
        )

    def fit_chunks(
        self,
        chunks: Iterable[LabeledChunk],
        valid_chunks: Iterable[LabeledChunk] | None = None,
        *,
        classes: Any = None,
        update: bool = False,
        params: SupervisedParameters | None = None,
        checkpoint_dir: StrPath | None = None,
        run: PipelineRunner | None = None,
    ) -> Self:
        """Train on chunks of rows, which need not fit in memory together.

        Args:
            chunks: The training rows. They are iterated several times.
            valid_chunks: The validation rows. By default, some training rows are held out.
            classes: A classifier's labels or its `Target`; of two, the second is positive. By default, the rows'.
            update: Continue from the fitted model.
            params: For `partial_fit`: the parameters of its single pass, which replace the estimator's.
            checkpoint_dir: A directory in which to save each epoch, and from which to resume.
            run: A function that runs the pipeline, such as on a cluster.
        """
        validate_parameters(self)
        previous = self._get_fitted_model() if update else None
        chunks, valid_chunks = self._filter_rows(chunks), valid_chunks and self._filter_rows(valid_chunks)
        target = self._create_target(chunks, classes, previous.target if previous else None, is_partial=bool(params))
        metrics.check_metric(self, target.loss_type)
        self._run_pipeline(SupervisedTask(params or self, target, chunks, valid_chunks, previous), checkpoint_dir, run)
        return self

    def _record_input(self, X: Any) -> None:
        super()._record_input(X)
        record_input_columns(self, X)

    @property
    def target_(self) -> Target:
        """The conversion between labels and the graph's output."""
        return self._get_fitted_model().target

    @property
    def background_(self) -> BackgroundSample | None:
        """The sample that contributions are relative to. A file of format version 1 has none."""
        return self._get_fitted_model().background

    @background_.setter
    def background_(self, background: BackgroundSample | None) -> None:
        self.fitted_model_ = replace(self.fitted_model_, background=background)

    @property
    def params_(self) -> dict[str, Any]:
        """The parameters in effect, including those that the search selected."""
        values = get_parameter_values(self.model_, Parameters) | get_extensions(self.model_)
        return values | ({"eval_metric": "gauc"} if self.eval_metric == "gauc" and self.valid_scores_ else {})

    def _check_feature_count(self, X: Any) -> None:
        """Frames are matched by name and sparse rows by id, so only other input needs the training column count."""
        check_is_fitted(self)
        if isinstance(X, Table) or hasattr(X, "columns") or is_records(X):
            return
        if self.encoder_.is_sparse and (sparse.issparse(X) or self.n_features_in_ > 2**31):
            return
        width = (X if sparse.issparse(X) else Table(X)).shape[-1]
        if width != self.n_features_in_ and width < 2**31:
            name, expected = type(self).__name__, self.n_features_in_
            raise ValueError(f"X has {width} features, but {name} is expecting {expected} features as input")
        if hasattr(self, "feature_names_in_"):
            message = f"X does not have valid feature names, but {type(self).__name__} was fitted with feature names"
            warnings.warn(message, UserWarning, stacklevel=4)

    def raw_scores(self, X: Any, unseen: Counter[str] | None = None) -> np.ndarray:
        """Each row's log-odds of the positive class, or its predicted value. With C > 2 classes, N x C scores.

        Args:
            X: Rows with the training columns.
            unseen: A counter to which the result of `unseen(X)` is added.
        """
        self._check_feature_count(X)
        with limit_cores(self.n_jobs):
            return self._get_fitted_model().raw_scores(X, unseen)

    def unseen(self, X: Any) -> dict[str, int]:
        """By column, the number of cells that were unseen or rare in training and use a fallback feature.

        Args:
            X: Rows with the training columns.
        """
        counts: Counter[str] = Counter()
        self._get_fitted_model().encoder.encode(X, counts)
        return dict(counts)

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        """AUC and log loss, or RMSE and MAE; GAUC with a `group_column`; the mean prediction and the mean label.

        With more than two classes: the mean AUC of each against the rest, log loss and accuracy.

        Args:
            X: Rows with the training columns.
            y: A label for each row.
            sample_weight: A non-negative weight for each row.
        """
        return self.evaluate_chunks(split_into_chunks(X, y, sample_weight))

    def evaluate_chunks(self, chunks: Iterable[LabeledChunk], unseen: Counter[str] | None = None) -> dict[str, float]:
        """The metrics of `evaluate`, for rows that need not fit in memory together.

        Args:
            chunks: The labeled rows. They are iterated once.
            unseen: A counter to which each chunk's unseen cells are added, by column.
        """
        target = self.target_
        accumulator = metrics.MetricAccumulator(target.loss_type)
        for chunk in chunks:
            label, score = target.encode_labels(chunk.y), self.raw_scores(chunk.X, unseen)
            group = None if self.group_column is None else hash_groups(chunk.X, self.group_column)
            accumulator.add(label, score, chunk.weight, group)
        return accumulator.report()

    def explain(self, X: Any, target: Any = None) -> Explanation:
        """Decompose each row's raw score into each column's contribution, and into the graph's terms.

        Args:
            X: Rows with the training columns.
            target: With more than two classes, the class whose score is explained.
        """
        self._check_feature_count(X)
        with limit_cores(self.n_jobs):
            return explain_rows(self._get_fitted_model().select_target(target), X)

    def drift(self, X: Any) -> pd.DataFrame:
        """Compare new rows with the training rows: a row for each column, with the largest effect on the score first.

        The result has the missing and unseen rates then and now, the population stability index `psi`, and
        `score_shift`, the change in the mean raw score that the column causes.

        Args:
            X: Rows with the training columns. No labels are needed.
        """
        self._check_feature_count(X)
        with limit_cores(self.n_jobs):
            return compute_drift(self._get_fitted_model(), X)

    @property
    def feature_importances_(self) -> np.ndarray:
        """For each input column, its effect on the raw score of training rows, including its share of the pairs.

        With more than two classes, the mean over the classes.
        """
        fitted = self._get_fitted_model()
        class_count = fitted.target.output_size
        models = map(ClassSelector(fitted).select_class, range(class_count)) if class_count > 1 else [fitted]
        with limit_cores(self.n_jobs):
            return np.mean([compute_column_importances(model, self.n_features_in_) for model in models], axis=0)

    def recommend(self, contexts: Any, candidates: Any, top: int = 10, exclude: Any = None) -> pd.DataFrame:
        """The `top` candidates for each context, as columns context, candidate (row indices), rank and prediction.

        Args:
            contexts: A table with a row for each user or situation.
            candidates: A table with a row for each item. The two tables together have the training columns.
            top: The number of candidates for each context.
            exclude: A table of pairs to exclude, with columns of both tables, such as the training log.
        """
        with limit_cores(self.n_jobs):
            return recommend(self._get_fitted_model(), contexts, candidates, top, exclude)

    def _pack(self) -> tuple[archive.Header, archive.Arrays]:
        header, arrays = super()._pack()
        header["fitted"]["n_features_in"] = self.n_features_in_
        header["fitted"]["feature_names_in"] = getattr(self, "feature_names_in_", None)
        return header, arrays

    @classmethod
    def from_archive(cls, header: archive.Header, arrays: archive.Arrays) -> Self:
        """The estimator in the `header` and `arrays` of a model file. `load` calls this."""
        estimator = super().from_archive(header, arrays)
        estimator.n_features_in_ = header["fitted"]["n_features_in"]
        if (names := header["fitted"].get("feature_names_in")) is not None:
            estimator.feature_names_in_ = np.array(names, object)
        return estimator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags


def _sort_labels(labels: dict[Any, Any]) -> list[Any]:
    """The classes as scikit-learn's scorers expect them: sorted."""
    return sorted(labels.values(), key=lambda label: (isinstance(label, str), label))


@document_parameters
@dataclass(eq=False, repr=False, kw_only=True)
class AFMClassifier(ClassifierMixin, AFMEstimator, ClassifierParameters):
    """An Attentional Factorization Machine for 2 to 100 classes, on a frame, an array or a sparse matrix as it is."""

    def _create_target(
        self, chunks: Iterable[LabeledChunk], classes: Any, previous: Target | None, is_partial: bool
    ) -> Target:
        if previous:
            return previous
        if classes is None:
            labels = targets.find_distinct_labels(chunk.y for chunk in chunks)
            if any(isinstance(key, float) and not key.is_integer() for key in labels) and len(labels) > 2:
                raise ValueError("Unknown label type: the labels are continuous, so use AFMRegressor")
            classes = _sort_labels(labels)
            if len(labels) > 2 and targets.are_nearly_binary(targets.count_labels(chunk.y for chunk in chunks)):
                listing = targets.format_labels(classes)
                warnings.warn(
                    f"almost all rows have two of the classes {listing}: correct the others if they are errors",
                    stacklevel=4,
                )
        target = classes if isinstance(classes, Target) else targets.create_class_target(list(classes))
        # Training on a fraction r of the negatives multiplies the odds by 1 / r, which the offset corrects.
        return replace(target, offset=float(np.log(self.negative_sampling_rate)))

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted."""
        return np.sort(np.asarray(self.target_.classes))

    @property
    def positive_class_(self) -> Any:
        """Of two classes, the one that `raw_scores`, `evaluate`, `explain`, `recommend` and `export` refer to.

        It is `classes_[1]`, unless the command line chose the other, as for "clicked" against "not clicked".
        """
        if self.target_.output_size > 1:
            raise AttributeError("a model of more than two classes has no positive_class_")
        return np.asarray(self.target_.classes)[1]

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds of `classes_[1]` for each row of `X`. With C > 2 classes, N x C scores that sum to 0 by row."""
        scores = self.raw_scores(X)
        return scores if scores.ndim == 2 or self.positive_class_ == self.classes_[1] else -scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """N x C: the probability of each of `classes_` for each row of `X`."""
        scores = self.decision_function(X)
        return softmax(scores, 1) if scores.ndim == 2 else expit(scores[:, None] * [-1, 1])

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """N x C: the logarithm of `predict_proba(X)`, without underflow."""
        scores = self.decision_function(X)
        return log_softmax(scores, 1) if scores.ndim == 2 else log_expit(scores[:, None] * [-1, 1])

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class for each row of `X`."""
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(np.intp)]


@document_parameters
@dataclass(eq=False, repr=False, kw_only=True)
class AFMRegressor(RegressorMixin, AFMEstimator, RegressorParameters):
    """An Attentional Factorization Machine for regression, as of ratings, on a frame, an array or a sparse matrix."""

    def _create_target(
        self, chunks: Iterable[LabeledChunk], classes: Any, previous: Target | None, is_partial: bool
    ) -> Target:
        parts = ((chunk.y, chunk.weight) for chunk in chunks)
        target = targets.create_regression_target(parts, self.clip, may_be_constant=is_partial or bool(previous))
        return previous.extend_limits(target) if previous else target

    def _filter_rows(self, chunks: Iterable[LabeledChunk]) -> Iterable[LabeledChunk]:
        return drop_outliers(chunks, to_name_list(self.ignore))

    def predict(self, X: Any) -> np.ndarray:
        """The expected label for each row of `X`."""
        return self.raw_scores(X)


def load(path: StrPath) -> AFMClassifier | AFMRegressor | AFMRecommender:
    """Read the estimator that `save` wrote to the file `path`. Nothing in the file is executed."""
    with archive.read(path, "model") as (header, arrays):
        if "recommender" in header:
            return AFMRecommender.from_archive(header, arrays)
        return (AFMRegressor if header["target"]["classes"] is None else AFMClassifier).from_archive(header, arrays)
