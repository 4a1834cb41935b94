"""The base class of the classifier, the regressor and the recommender."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from afm_tf1 import model_file
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.explanation.embeddings import get_embeddings
from afm_tf1.model import AFM
from afm_tf1.parameters import NO_OUTPUT, serialize_parameters
from afm_tf1.persistence import archive
from afm_tf1.persistence.atomic_write import StrPath
from afm_tf1.runtime.parallel import limit_cores
from afm_tf1.serving.saved_model import export_saved_model
from afm_tf1.tuning.fitted_model import FittedModel
from afm_tf1.tuning.pipeline import Pipeline
from afm_tf1.tuning.task import Task

type PipelineRunner = Callable[[Pipeline], None]


class BaseAFMEstimator(BaseEstimator):
    """After `fit`: `model_` is the graph class, `encoder_` the FeatureEncoder, `params_` the parameters in effect,
    `best_epoch_` the epoch that was kept, and `valid_scores_` its validation metrics from before any refit.
    """

    n_jobs: int | None
    model_class: Any
    file_format_: dict[str, Any]  # how the command line read the training file

    def _run_pipeline(self, task: Task, checkpoint_dir: StrPath | None, run: PipelineRunner | None = None) -> None:
        pipeline = Pipeline(task, checkpoint_dir)
        try:
            with limit_cores(self.n_jobs):
                (run or Pipeline.run)(pipeline)
        finally:  # after Ctrl-C, the estimator keeps the best model so far
            if pipeline.result:
                self.fitted_model_, self.valid_scores_ = pipeline.result, pipeline.valid_scores
                if not task.previous:
                    self._record_input(next(iter(task.chunks)).X)

    def _record_input(self, X: Any) -> None:
        self.file_format_ = {}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fitted_model_")

    def _get_fitted_model(self) -> FittedModel:
        check_is_fitted(self)
        return self.fitted_model_

    @property
    def model_(self) -> AFM:
        return self._get_fitted_model().model

    @property
    def encoder_(self) -> FeatureEncoder:
        return self._get_fitted_model().encoder

    @property
    def best_epoch_(self) -> int:
        return self.model_.best_epoch

    def embeddings(self, column: str | int) -> pd.DataFrame:
        """A row for each value of `column` that has its own vector."""
        return get_embeddings(self.encoder_, self.model_, column)

    def export(self, path: StrPath) -> dict[str, Any]:
        """Write a model that takes raw columns, and return its inputs by column.

        A `path` that ends in .onnx is an ONNX file. Any other is a new directory for a SavedModel.
        """
        if Path(path).suffix.lower() != ".onnx":
            return export_saved_model(self._get_fitted_model(), path)
        from afm_tf1.serving.onnx_export import export_onnx  # needs an optional extra

        return export_onnx(self._get_fitted_model(), path)

    def save(self, path: StrPath) -> None:
        """Write the model to the file `path`, which is all that `load` needs."""
        archive.write(path, "model", *self._pack())

    def _pack(self) -> tuple[archive.Header, archive.Arrays]:
        header, arrays = model_file.pack(self._get_fitted_model())
        fitted = {"valid_scores": self.valid_scores_, "file_format": self.file_format_}
        return {"params": serialize_parameters(self), "fitted": fitted, **header}, arrays

    @classmethod
    def from_archive(cls, header: archive.Header, arrays: archive.Arrays) -> Self:
        estimator, fitted_model = cls(**header["params"] | NO_OUTPUT), model_file.unpack(header, arrays)
        estimator.model_class = estimator.model_class and type(fitted_model.model)
        estimator.fitted_model_ = fitted_model
        estimator.valid_scores_, estimator.file_format_ = (
            header["fitted"]["valid_scores"],
            header["fitted"]["file_format"],
        )
        return estimator
