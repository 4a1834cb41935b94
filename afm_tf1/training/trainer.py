"""The one epoch loop: pre-training, early stopping, refitting and resuming, for any objective."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

import numpy as np

from afm_tf1.datasets import Examples, sample_examples, shuffle_batches
from afm_tf1.early_stopping import EarlyStopping
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.model_check import check_model, run_once_per_class
from afm_tf1.runtime.train_step import DivergenceError, StepResult, raise_if_diverged
from afm_tf1.runtime.variables import State, is_statistic
from afm_tf1.training.objective import MAX_SNAPSHOTS, Objective, ScoredRows, concatenate_scores

STAGE_NAMES = ("FM pre-training", "training", "refit, FM pre-training", "refit")
PRETRAIN, TRAIN, REFIT = 0, 1, 2  # indices in STAGE_NAMES; a refit repeats the first two stages
TRAIN_METRIC_ROWS = 100_000  # an epoch's training metric covers its last rows, up to this many
MAX_LOSS_GROWTH = 100  # a final loss of this many times the initial one means divergence
DIVERGENCE_SAMPLE_ROWS = 512


@dataclass
class Stage:
    """A sequence of epochs, and its progress."""

    index: int
    max_epochs: int
    early_stopping: EarlyStopping | None = None
    train_result: list[float] = field(default_factory=list)
    valid_result: list[float] = field(default_factory=list)

    @property
    def epoch_count(self) -> int:
        return len(self.train_result)

    @property
    def is_finished(self) -> bool:
        return self.epoch_count >= self.max_epochs or bool(self.early_stopping and self.early_stopping.should_stop)

    @property
    def kept_epoch(self) -> int:
        return (self.early_stopping.best_epoch if self.early_stopping else None) or self.epoch_count


@dataclass(frozen=True)
class TrainerState:
    """The state from which a Trainer resumes: a checkpoint, or a finished trial that need not be repeated."""

    stages: dict[int, Stage]
    variables: State  # at the end of the last epoch in `stages`
    validated_variables: State = field(default_factory=dict)  # during a refit, the model that it is to replace


class Callback:
    """Hooks into the epoch loop: progress, TensorBoard, checkpoints, or a cluster."""

    def on_resume(self, trainer: Trainer, stage: Stage) -> None:
        """The epochs in `stage` were trained earlier, and the engine now has their result."""

    def filter_batches(self, trainer: Trainer, stage: Stage, batches: Iterable[Examples]) -> Iterable[Examples]:
        return batches

    def on_epoch_end(self, trainer: Trainer, stage: Stage, seconds: float) -> None:
        pass


class Trainer:
    def __init__(
        self, objective: Objective, callbacks: Sequence[Callback] = (), resume_from: TrainerState | None = None
    ) -> None:
        self.objective, self.callbacks, self._resume_from = objective, callbacks, resume_from
        self.engine, self.parameters = objective.engine, objective.parameters
        self.stages: dict[int, Stage] = {}
        self.valid_scores: ScoredRows | None = None  # of the kept epoch, before any refit
        self.previous_fit_count = int(self.engine.get_counters(["fit_count"])["fit_count"])
        self._validated_variables: State = {}

    def run(self, early_stopping: bool, refit: bool, is_update: bool = False, refit_epoch_factor: float = 1) -> None:
        """With `is_update`, the rows add to those of earlier fits, so the L2 terms are divided among both."""
        parameters, has_valid = self.parameters, bool(self.objective.valid)
        run_once_per_class(self.engine, check_model, self.uses_attention(TRAIN))
        initial_variables = self.engine.get_state() if refit and has_valid else None
        pretrain_epochs = parameters.pretrain_epoch if parameters.use_attention and not self.previous_fit_count else 0
        self._run_stages(PRETRAIN, (pretrain_epochs, parameters.epoch), early_stopping and has_valid, is_update)
        if initial_variables:
            self._refit(initial_variables, is_update, refit_epoch_factor)
        elif has_valid:
            self.valid_scores = self.objective.score_validation(self.uses_attention(TRAIN))

    def get_state(self) -> TrainerState:
        return TrainerState(self.stages, self.engine.get_state(), self._validated_variables)

    def _refit(self, initial_variables: State, is_update: bool, epoch_factor: float) -> None:
        """Train again from the initial weights, on the validation rows too, for as many epochs as were kept."""
        objective, valid, stages = self.objective, self.objective.valid, (self.stages[PRETRAIN], self.stages[TRAIN])
        assert valid
        pretrain_epochs, epochs = (objective.count_refit_epochs(x.kept_epoch, x.epoch_count) for x in stages)
        self._validated_variables = self.engine.get_state()
        try:
            self.engine.set_state(initial_variables if objective.restarts_for_refit else {})
            objective.add_validation_rows()
            self._run_stages(REFIT, (pretrain_epochs, round(epoch_factor * epochs)), False, is_update)
            refitted_variables, refitted_loss = self.engine.get_state(), objective.compute_loss(valid)
        except DivergenceError:
            refitted_variables, refitted_loss = {}, np.inf
        finally:
            self.engine.set_state(self._validated_variables)
        self.valid_scores = objective.score_validation(self.uses_attention(TRAIN))
        # The refit has trained on the validation rows. Discard it if its loss on them is still over 1% higher.
        if refitted_loss <= 1.01 * objective.compute_loss(valid):
            self.engine.set_state(refitted_variables)

    def _run_stages(self, first_index: int, epochs: Sequence[int], early_stopping: bool, is_update: bool) -> None:
        objective, parameters = self.objective, self.parameters
        self.engine.set_counters(objective.count_rows(is_update) | {"fit_count": np.array(self.previous_fit_count + 1)})
        self.engine.set_state(objective.counted_weights)
        sample = sample_examples(objective.train, DIVERGENCE_SAMPLE_ROWS)
        label_scale = 1.0 if self.engine.model.score_shape else np.square(sample.label).mean()
        initial_loss = max(1.0, objective.compute_loss(sample), label_scale)
        for index, max_epochs in enumerate(epochs, first_index):
            stopper = EarlyStopping(parameters.patience, objective.metric.greater_is_better, parameters.tolerance)
            stage = self._open_stage(Stage(index, max_epochs, stopper if early_stopping else None))
            try:
                while not stage.is_finished:
                    self._run_epoch(stage)
            finally:  # also after Ctrl-C
                if stage.early_stopping:
                    stage.early_stopping.restore(self.engine.set_state)
        # Early steps may overshoot and recover, so only the final weights are checked.
        raise_if_diverged(not objective.compute_loss(sample) < MAX_LOSS_GROWTH * initial_loss)

    def _open_stage(self, new_stage: Stage) -> Stage:
        """`new_stage`, or the resumed stage with its index."""
        resumed, index = self._resume_from, new_stage.index
        stage = self.stages[index] = resumed.stages.get(index, new_stage) if resumed else new_stage
        if resumed and index == max(resumed.stages):
            self._resume_from = None
            self.engine.set_state(resumed.variables)
            for callback in self.callbacks:
                callback.on_resume(self, stage)
        elif resumed and index == TRAIN:  # a refit was in progress
            self.engine.set_state(resumed.validated_variables)
        return stage

    def _run_epoch(self, stage: Stage) -> None:
        start_time, objective = time.perf_counter(), self.objective
        batches: Iterable[Examples] = self.shuffle_batches(stage.index, stage.epoch_count)
        for callback in self.callbacks:
            batches = callback.filter_batches(self, stage, batches)
        average = WeightAverage(self.engine, len(objective.train))
        recent_run_count = TRAIN_METRIC_ROWS // (self.parameters.batch_size * objective.steps_per_run) + 2
        recent_scores = deque[tuple[np.ndarray, ...]](maxlen=recent_run_count)
        for examples, scores, _ in self.run_steps(stage.index, stage.epoch_count, batches):
            recent_scores.append((examples.label, scores, examples.weight))
            if self.parameters.average_weights:
                average.update(len(examples))

        stage.train_result.append(objective.train_metric.compute(*concatenate_scores(recent_scores)))
        last_weights = self.engine.get_state(average.weights)
        self.engine.set_state(average.weights)
        if objective.valid and stage.index < REFIT:
            valid_scores = objective.score_validation(self.uses_attention(stage.index))
            stage.valid_result.append(objective.metric.compute(*valid_scores))
        if stage.early_stopping:
            stage.early_stopping.update(stage.valid_result[-1], self.engine.get_state)
        if not stage.is_finished:
            self.engine.set_state(last_weights)
        for callback in self.callbacks:
            callback.on_epoch_end(self, stage, time.perf_counter() - start_time)

    def shuffle_batches(self, stage_index: int, epoch: int) -> Iterator[Examples]:
        rng = self._create_rng(stage_index, epoch, stream=0)
        return shuffle_batches(self.objective.train, self.parameters.batch_size, rng, self.objective.steps_per_run)

    def run_steps(self, stage_index: int, epoch: int, batches: Iterable[Examples]) -> Iterator[StepResult]:
        rng = self._create_rng(stage_index, epoch, stream=1)
        return self.objective.run_steps(batches, self.uses_attention(stage_index), rng)

    def uses_attention(self, stage_index: int) -> bool:
        return bool(self.parameters.use_attention) and stage_index % 2 == TRAIN

    def _create_rng(self, stage_index: int, epoch: int, stream: int) -> np.random.Generator:
        """Depends only on its arguments and the seed, so that a resumed run and a worker draw the same numbers.

        A plain FM has the same numbers as pre-training, so that an FM trial can serve as the pre-training stage.
        """
        seed, stage_key = self.parameters.random_seed, stage_index - stage_index % 2 + self.uses_attention(stage_index)
        return np.random.default_rng(
            None if seed is None else [seed, self.previous_fit_count, stage_key, epoch, stream]
        )


class WeightAverage:
    """A mean of snapshots over an epoch, which is less noisy than the last weights. Later snapshots weigh more."""

    def __init__(self, engine: Engine, epoch_rows: int) -> None:
        # A snapshot copies the tables. The snapshots together copy no more table rows than the epoch's steps read.
        self._max_snapshots = min(MAX_SNAPSHOTS, epoch_rows * engine.model.field_size // engine.model.feature_size)
        self._engine, self._epoch_rows, self._row_count, self._snapshot_count = engine, epoch_rows, 0, 0
        self.weights: State = {}

    def update(self, row_count: int) -> None:
        """After steps on `row_count` further rows."""
        before = self._row_count * self._max_snapshots // self._epoch_rows
        self._row_count += row_count
        if self._row_count * self._max_snapshots // self._epoch_rows > before:
            self._snapshot_count += 1
            current = self._engine.get_state(filterfalse(is_statistic, self._engine.weights))
            rate = np.float32(2 / (self._snapshot_count + 1))
            means = self.weights or current
            self.weights = {name: mean + rate * (current[name] - mean) for name, mean in means.items()}
