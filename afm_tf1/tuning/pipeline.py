"""The one training pipeline: split, encode, search, train, refit, with resuming and Ctrl-C, for any task."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from afm_tf1.datasets import Examples
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.extensions import build_ensemble
from afm_tf1.log import get_logger
from afm_tf1.model import AFM
from afm_tf1.parameters import TRAINER_PARAMETERS, Parameters
from afm_tf1.persistence.atomic_write import StrPath
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.parallel import run_parallel
from afm_tf1.training.callbacks import create_reporters
from afm_tf1.training.objective import ScoredRows
from afm_tf1.training.trainer import TRAIN, Callback, Trainer, TrainerState
from afm_tf1.tuning.checkpoint import VERSION_1_HOLDOUT_ROWS, Checkpoint, compute_fingerprint, hash_as_version_1
from afm_tf1.tuning.engine_cache import EngineCache, Hyperparameters
from afm_tf1.tuning.fitted_model import FittedModel
from afm_tf1.tuning.search import VALIDATED_MEMBERS, get_member_hyperparameters
from afm_tf1.tuning.splitting import HoldoutSplit
from afm_tf1.tuning.task import Task, Trial, format_hyperparameters

MEMBER_REFIT_EPOCH_FACTOR = 1.25  # an ensemble's best epoch is later than its members' own


class Pipeline:
    def __init__(self, task: Task, checkpoint_directory: StrPath | None = None) -> None:
        self.task, self.cache = task, EngineCache(task.create_model)
        self.checkpoint = Checkpoint(checkpoint_directory, self.fingerprint) if checkpoint_directory else None
        self.result: FittedModel | None = None  # after Ctrl-C, the best model so far if there is one
        self.valid_scores: dict[str, float] = {}

    def run(self) -> None:
        self.task.encode(*self.prepare())
        trial = self.select_hyperparameters()
        with self.open_model(trial.hyperparameters) as model:
            self.train(model, trial, self.cache.borrow_engine_for(model))

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        task = self.task
        return compute_fingerprint(task.parameters, task.hash_data(), task.previous.model if task.previous else None)

    def prepare(self) -> tuple[FeatureEncoder, HoldoutSplit]:
        """The fitted encoder and the holdout."""
        if not (checkpoint := self.checkpoint):
            return self.task.prepare()
        if checkpoint.version_1_digest:  # that format stores no split, so it is drawn as version 1 drew it
            self.task.target_holdout_rows = VERSION_1_HOLDOUT_ROWS
        checkpoint.preparation = checkpoint.preparation or self.task.prepare()
        return checkpoint.preparation

    def select_hyperparameters(self) -> Trial:
        """Return the Trial from the checkpoint, the search or the defaults."""
        task, checkpoint = self.task, self.checkpoint
        if checkpoint and checkpoint.version_1_digest and checkpoint.version_1_digest != hash_as_version_1(task):
            get_logger(verbose=True).warning(
                f"{checkpoint.path} is from an earlier release, and the data no longer encodes as it did. "
                f"It is kept as {checkpoint.discard()}, and training starts again."
            )
        if checkpoint and checkpoint.state:
            task.logger.info(f"Resuming from {checkpoint.path}")
            trial = Trial(task.get_default_hyperparameters() | checkpoint.hyperparameters)
        else:
            trial = self._search() or Trial(task.get_default_hyperparameters())
        fixed = task.get_fixed_hyperparameters()
        selected = {name: value for name, value in trial.hyperparameters.items() if name not in fixed}
        if checkpoint:
            checkpoint.hyperparameters = selected
        task.logger.info(f"Chosen: {format_hyperparameters(selected)}")
        return trial

    def _search(self) -> Trial | None:
        task = self.task
        try:
            return task.search(self.cache)
        except KeyboardInterrupt:
            if task.best_trial and task.best_trial.states:
                hyperparameters, state = task.best_trial.hyperparameters, task.best_trial.states[0]
                model = task.create_model(get_member_hyperparameters(hyperparameters, 0))
                model.engine.set_state(state.variables)
                model.record_results(state.stages)
                self.result = task.finalize(model, hyperparameters)
            raise
        finally:
            task.best_trial = None

    @contextmanager
    def open_model(self, hyperparameters: Hyperparameters) -> Iterator[AFM]:
        """The model to train. If that is the previous model itself, a failure restores it."""
        if not (previous := self.task.previous):
            yield self.task.create_model(get_member_hyperparameters(hyperparameters, 0))
            return
        model, graph_attributes = previous.model, previous.model.engine.builder.attributes
        graph_names = graph_attributes.keys() & hyperparameters.keys() - set(TRAINER_PARAMETERS)
        if not self.task.updates_in_place or any(graph_attributes[x] != hyperparameters[x] for x in graph_names):
            yield self.task.create_model(hyperparameters)
            return
        attributes = {name: getattr(model, name) for name in TRAINER_PARAMETERS} | model.get_results()
        state = model.engine.get_state()
        try:
            for name in TRAINER_PARAMETERS:
                setattr(model, name, hyperparameters.get(name, getattr(Parameters, name, None)))
            yield model
        finally:
            if not self.result:
                for name, value in attributes.items():
                    setattr(model, name, value)
                model.engine.set_state(state)

    def train(
        self,
        model: AFM,
        trial: Trial,
        engine_context: AbstractContextManager[Engine],
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Train `model` on `lent_engine`, then any further members, and set `result` and `valid_scores`."""
        task, checkpoint, hyperparameters = self.task, self.checkpoint, trial.hyperparameters
        member_count = 1 if task.previous else hyperparameters.get("members", 1)
        callbacks = [*filter(None, [checkpoint]), *callbacks, *create_reporters(model, task.metric_scale)]
        resume_from = (checkpoint and checkpoint.state) or next(iter(trial.states), None)
        stages = {}
        try:
            with engine_context as engine:
                trainer = Trainer(task.create_objective(engine, hyperparameters), callbacks, resume_from)
                stages = trainer.stages
                trainer.run(task.parameters.early_stopping, task.refit and member_count == 1, bool(task.previous))
                first_state = trainer.get_state() if member_count > 1 else None
            model.record_results(stages)
            valid_scores = trainer.valid_scores
            if first_state:
                task.logger.info(f"Training {member_count - 1} more models, to take the mean of {member_count}")
                states, valid_scores = self._train_members(trial, first_state, valid_scores)
                model = build_ensemble(model, [state.variables for state in states])
        except KeyboardInterrupt:
            if any(stage.epoch_count for stage in stages.values()):
                model.record_results(stages)
                self.result = task.finalize(model, hyperparameters)
            raise
        self.result = task.finalize(model, hyperparameters)
        self.valid_scores = task.summarize(valid_scores) if valid_scores else {}

    def _train_members(
        self, trial: Trial, first_state: TrainerState, first_scores: ScoredRows | None
    ) -> tuple[list[TrainerState], ScoredRows | None]:
        """Every member's state, and the mean scores of the members that did not train on the validation rows."""
        task, member_count = self.task, trial.hyperparameters["members"]

        def train_member(index: int, resume_from: TrainerState | None, refit: bool) -> tuple[TrainerState, Any]:
            hyperparameters = get_member_hyperparameters(trial.hyperparameters, index)
            with self.cache.borrow_engine(hyperparameters) as engine:
                trainer = Trainer(task.create_objective(engine, hyperparameters), (), resume_from)
                trainer.run(task.parameters.early_stopping, refit, refit_epoch_factor=MEMBER_REFIT_EPOCH_FACTOR)
                return trainer.get_state(), trainer.valid_scores

        # Members that read from disk train one at a time, so that only one window is in memory.
        is_in_memory = isinstance(task.train, Examples) and isinstance(task.valid, Examples | None)
        run_jobs: Any = run_parallel if is_in_memory else lambda jobs: [job() for job in jobs]
        validated_count = min(VALIDATED_MEMBERS, member_count - 1) if task.refit and task.valid else member_count
        trial_states = dict(enumerate(trial.states))
        others = run_jobs([partial(train_member, i, trial_states.get(i), False) for i in range(1, validated_count)])
        states, scores = zip((first_state, first_scores), *others, strict=True)
        # The remaining members skip validation. They are refitted for as long as the member that trained longest.
        longest = max(states, key=lambda state: state.stages[TRAIN].kept_epoch)
        refitted = run_jobs([partial(train_member, i, longest, True) for i in range(validated_count, member_count)])
        mean_scores = first_scores and (first_scores[0], np.mean([x[1] for x in scores], axis=0), first_scores[2])
        return [*states, *(state for state, _ in refitted)], mean_scores
