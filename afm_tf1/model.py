"""The graph class, in the style of tensorflow-DeepFM."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import comb
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from afm_tf1.backend import build_in_graph, tf
from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.encoding.rows import Rows
from afm_tf1.losses import LOSSES
from afm_tf1.parameters import (
    TRAINER_PARAMETERS,
    GraphParameters,
    document_parameters,
    get_parameter_values,
    validate_parameters,
)
from afm_tf1.runtime.builder import GraphBuilder, build_outputs
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.gradients import build_single_step
from afm_tf1.runtime.train_step import count_batch_rows, run_steps
from afm_tf1.runtime.transposed import TransposedNetwork
from afm_tf1.runtime.variables import State
from afm_tf1.training import metrics
from afm_tf1.training.callbacks import create_reporters
from afm_tf1.training.inputs import to_examples, to_rows
from afm_tf1.training.objective import Objective
from afm_tf1.training.trainer import PRETRAIN, TRAIN, Stage, Trainer

MAX_EMBEDDING_FLOATS = 1_000_000_000
MAX_ROW_FLOATS = 6_000_000  # in the pair tensor of one row
RESULT_NAMES = ("train_result", "valid_result", "pretrain_result", "best_epoch")


@document_parameters
@dataclass(eq=False, repr=False)
class AFM(TransposedNetwork):
    """An Attentional Factorization Machine on feature indices `Xi` and values `Xv`, each N x field_size.

    A value of 0 marks an absent feature. The model owns `graph`, `sess` and `weights`, and has the blog's tensors,
    `loss` and `optimizer` as attributes. After `fit`, `train_result` and `valid_result` hold one metric value for
    each epoch, and `best_epoch` is the epoch that was kept, counting from 1.
    """

    @property
    def score_shape(self) -> tuple[int, ...]:
        """Of one row's raw score."""
        return ()

    def __post_init__(self) -> None:
        _validate_graph_parameters(self)
        engine = Engine(GraphBuilder(type(self), dict(vars(self))))
        self.graph, self.sess, self.weights = engine.graph, engine.sess, engine.weights
        self._graph_attributes = {"graph", "sess", "weights", "engine", "_graph_attributes", "_has_tensors"}
        self._has_tensors = False
        self.engine = engine
        self.record_results({})

    def __setattr__(self, name: str, value: Any) -> None:
        """The trainer's parameters can change. What the graph was built from cannot."""
        if (engine := vars(self).get("engine")) and name in TRAINER_PARAMETERS:
            _validate_graph_parameters(GraphParameters(**get_parameter_values(self, GraphParameters) | {name: value}))
            if name == "learning_rate":
                engine.set_learning_rate(value)
        elif engine and name in engine.builder.attributes:
            raise AttributeError(
                f"{name} is built into the graph: create a new model, and pass get_weights() to its set_weights()"
            )
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """The blog's tensors are built on first access, since for a wide model that takes seconds."""
        if not name.startswith("_"):
            self._build_tensors()
        return super().__getattribute__(name)

    def __dir__(self) -> list[str]:
        self._build_tensors()
        return list(super().__dir__())

    def _build_tensors(self) -> None:
        """Build graph.py on this instance, without rewrites, so that every tensor can be fed."""
        if "engine" not in vars(self):  # an instance of the builder's, or one under construction
            return
        with self.engine.build_lock, build_in_graph(self.graph):
            if not self._has_tensors:
                self._has_tensors, existing_names = True, set(vars(self))
                try:
                    self._initInputs()
                    build_outputs(self)
                finally:
                    self._graph_attributes |= vars(self).keys() - existing_names

    @property
    def optimizer(self) -> tf.Operation:
        """One step on the fed rows, along the gradients of `loss` and of the L2 terms."""
        self._build_tensors()
        with self.engine.build_lock, build_in_graph(self.graph):
            if "_optimizer" not in self._graph_attributes:
                self._optimizer = build_single_step(self.engine, self)
                self._graph_attributes.add("_optimizer")
        return self._optimizer

    def fit(
        self,
        Xi_train: ArrayLike,
        Xv_train: ArrayLike,
        y_train: ArrayLike,
        Xi_valid: ArrayLike | None = None,
        Xv_valid: ArrayLike | None = None,
        y_valid: ArrayLike | None = None,
        early_stopping: bool = False,
        refit: bool = False,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Continue training from the current weights.

        Parameters
        ----------
        Xi_train, Xv_train : N x field_size, or N x field_size x L
            Feature indices and values. With L, each field is the sum of up to L features.
        y_train : N
            Labels: 0 and 1, or -1 and 1, under logloss.
        Xi_valid, Xv_valid, y_valid : optional
            Validation rows, scored after each epoch.
        early_stopping : bool
            With validation rows, stop after `patience` epochs without improvement, and restore the best epoch.
        refit : bool
            Then train again from the initial weights, on training and validation rows, for that many epochs.
        sample_weight : N, optional
            The weight of each training row.
        """
        train, valid = to_examples(Xi_train, Xv_train, y_train, sample_weight, self), None
        if Xi_valid is not None and Xv_valid is not None and y_valid is not None:
            valid = to_examples(Xi_valid, Xv_valid, y_valid, None, self)
        elif not (Xi_valid is None and Xv_valid is None and y_valid is None):
            raise ValueError("pass all of Xi_valid, Xv_valid and y_valid, or none")
        trainer = Trainer(Objective(self.engine, self, train, valid), create_reporters(self))
        try:
            trainer.run(early_stopping, refit)
        finally:  # also after Ctrl-C
            self.record_results(trainer.stages)
        return self

    def fit_on_batch(self, Xi: ArrayLike, Xv: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Take one step on rows given as for `fit`. Returns their mean loss before the step, without the L2 terms."""
        batch = to_examples(Xi, Xv, y, sample_weight, self)
        if self.engine.l2:
            count_batch_rows(self.engine, batch, self.use_attention)
        return run_steps(self.engine, batch, 1, self.use_attention, batch.weight.mean(), None).loss

    def raw_scores(self, rows: Rows) -> np.ndarray:
        """`out` for encoded rows."""
        return self.engine.score(rows, self.use_attention)

    def predict(self, Xi: ArrayLike, Xv: ArrayLike) -> np.ndarray:
        """N predictions for `Xi` and `Xv`, given as for `fit`. Under logloss they are probabilities."""
        return metrics.to_prediction(self.raw_scores(to_rows(Xi, Xv, self)), LOSSES[self.loss_type].like)

    def evaluate(self, Xi: ArrayLike, Xv: ArrayLike, y: ArrayLike) -> float:
        """`eval_metric` on rows given as for `fit`: by default AUC under logloss, and RMSE under mse."""
        examples = to_examples(Xi, Xv, y, None, self)
        metric = metrics.choose_metric(self, LOSSES[self.loss_type].like)
        return metric.compute(examples.label, self.raw_scores(examples.rows), None)

    def get_weights(self) -> State:
        """The weights as NumPy arrays, under the blog's keys."""
        return self.engine.get_state(self.weights)

    def set_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Set some or all of the weights from `arrays`, which has the keys of `get_weights`."""
        self.engine.set_state(arrays)

    def record_results(self, stages: Mapping[int, Stage]) -> None:
        pretraining, training = (stages.get(index, Stage(index, 0)) for index in (PRETRAIN, TRAIN))
        self.train_result, self.valid_result = training.train_result, training.valid_result
        self.pretrain_result, self.best_epoch = pretraining.valid_result, training.kept_epoch

    def get_results(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RESULT_NAMES}

    def set_results(self, results: Mapping[str, Any]) -> None:
        for name in RESULT_NAMES:
            setattr(self, name, results[name])

    def __getstate__(self) -> tuple[dict[str, Any], State, dict[str, Any]]:
        """The attributes that the graph was built from, the Variables, and the attributes that were set afterwards."""
        later = {name: value for name, value in vars(self).items() if name not in self._graph_attributes}
        return {name: later.pop(name) for name in self.engine.builder.attributes}, self.engine.get_state(), later

    def __setstate__(self, pickled: tuple[dict[str, Any], State, dict[str, Any]]) -> None:
        initial, state, later = pickled
        for name, value in initial.items():
            setattr(self, name, value)
        AFM.__post_init__(self)
        self.engine.set_state(state)
        for name, value in later.items():
            setattr(self, name, value)


def _validate_graph_parameters(parameters: GraphParameters) -> None:
    validate_parameters(parameters)
    if parameters.field_size > MAX_FIELDS:
        raise ValueError(f"field_size is {parameters.field_size}; the limit is {MAX_FIELDS}")
    if (table_floats := parameters.feature_size * parameters.embedding_size) > MAX_EMBEDDING_FLOATS:
        raise ValueError(
            f"{parameters.feature_size:,} features with an `embedding_size` of {parameters.embedding_size} need "
            f"{table_floats:,} floats; the limit is {MAX_EMBEDDING_FLOATS:,}"
        )
    depth = max(parameters.embedding_size, parameters.attention_size)
    if parameters.use_attention and (row_floats := comb(parameters.field_size, 2) * depth) > MAX_ROW_FLOATS:
        raise ValueError(
            f"{parameters.field_size} fields with an `embedding_size` or `attention_size` of {depth} need "
            f"{row_floats:,} floats for each row; the limit is {MAX_ROW_FLOATS:,}"
        )
    if parameters.loss_type not in LOSSES:
        raise ValueError(f"loss_type must be one of {', '.join(LOSSES)}, not {parameters.loss_type!r}")
    metrics.check_metric(parameters, LOSSES[parameters.loss_type].like)
