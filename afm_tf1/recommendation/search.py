"""Selects a recommender's objective and hyperparameters, on validation queries."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from afm_tf1.recommendation.objective import RankingObjective, SquaredLossObjective
from afm_tf1.runtime.parallel import run_parallel
from afm_tf1.runtime.train_step import DivergenceError
from afm_tf1.training.trainer import Callback, Stage, Trainer
from afm_tf1.tuning.engine_cache import EngineCache, Hyperparameters
from afm_tf1.tuning.task import Trial, format_hyperparameters

if TYPE_CHECKING:
    from afm_tf1.recommendation.task import RankingTask

MIN_VALID_QUERIES = 50
GRID_FACTORS = {"l2_reg": 1.3, "unplayed_weight": 3.0, "l2_side": 8.0}  # between neighboring values of the search
POPULARITY_WEIGHTS = (0.01, 0.03, 0.1, 0.3, 3.0)  # at the last, popularity alone decides the order
SCORED_TRIAL_EPOCHS = 4  # a trial's score is the mean over its last epochs, since one epoch's NDCG is noisy
MIN_NORM_RATIO = 0.98  # of the item embeddings after and before an epoch of an update
MAX_SEARCH_GAIN = 1.15  # the squared loss is searched only if this factor on its first trial's NDCG would make it win


class RankingSearch:
    def __init__(self, task: RankingTask) -> None:
        self.task = task
        self._trial_scores: dict[tuple[int, ...], float] = {}  # by grid point

    def run(self, cache: EngineCache) -> Trial | None:
        """Choose the objective, then its hyperparameters, then the weight of popularity, all by validation NDCG."""
        if self.task.previous:
            return (
                None if self.task.allows_history or self.task.parameters.l2_reg is not None else self._limit_l2(cache)
            )
        if len(self.task.valid or ()) < MIN_VALID_QUERIES:
            return None
        if not self.task.allows_history:
            return self._tune_popularity(cache, self._search_grid(cache))
        # The two objectives have different tables, so they cannot share engines, also with the final model.
        cache, sequence_cache = EngineCache(self.task.create_model), EngineCache(self.task.create_model)
        jobs: list[Any] = [partial(self._run_sequence_trial, sequence_cache)]
        if self.task.parameters.use_history is None:
            jobs.append(partial(self._score_points, cache, [self._get_grid_origin()]))
        sequence = run_parallel(jobs)[0]
        if MAX_SEARCH_GAIN * max(self._trial_scores.values(), default=0) > sequence.score:
            unordered = self._search_grid(cache)
            if self.task.best_trial is not sequence:
                return self._tune_popularity(cache, unordered)
        return self._tune_popularity(sequence_cache, sequence)

    def _limit_l2(self, cache: EngineCache) -> Trial:
        """Lower an update's `l2_reg` until one epoch no longer shrinks the embeddings.

        The search may have chosen a value that is good for a few epochs, but in the end drives every embedding to 0.
        """
        assert self.task.previous
        features = self.task.previous.layout.item_features
        for offset in range(0, -10, -2):
            values = self.task.get_grid_hyperparameters({"l2_reg": offset})
            with cache.borrow_engine(values) as engine:
                before = engine.get_state(["feature_embedding"])["feature_embedding"][features]
                dataset = replace(self.task.dataset, valid=None, update_rates=1.0)
                objective = SquaredLossObjective(engine, values | {"epoch": 1}, dataset)
                Trainer(objective).run(early_stopping=False, refit=False)
                after = engine.get_state(["feature_embedding"])["feature_embedding"][features]
            if np.linalg.norm(after) >= MIN_NORM_RATIO * np.linalg.norm(before):
                break
        return Trial(values)

    def _run_sequence_trial(self, cache: EngineCache) -> Trial:
        """A whole training run, which the final model need not repeat."""
        values = self.task.get_sequence_hyperparameters()
        with cache.borrow_engine(values) as engine:
            trainer = Trainer(self.task.create_objective(engine, values))
            trainer.run(self.task.parameters.early_stopping, refit=False)
            assert trainer.valid_scores
            return self._record_trial(values, ["use_history"], float(trainer.valid_scores[1].mean()), trainer)

    def _record_trial(self, values: Hyperparameters, names: Iterable[str], score: float, trainer: Trainer) -> Trial:
        trial = Trial(values, score, -score, [trainer.get_state()])
        if not self.task.best_trial or score > self.task.best_trial.score:
            self.task.best_trial = trial
        self.task.logger.info(f"trial {format_hyperparameters({x: values[x] for x in names})}: valid ndcg {score:.4f}")
        return trial

    def _tune_popularity(self, cache: EngineCache, trial: Trial) -> Trial:
        """On the weights of the best trial. A gain counts only if it is twice its standard error."""
        if self.task.parameters.popularity_weight is not None or not (best := self.task.best_trial):
            return trial
        with cache.borrow_engine(best.hyperparameters) as engine:
            engine.set_state(best.states[0].variables)
            objective = self.task.create_objective(engine, best.hyperparameters)
            baseline, best_gain, best_weight = objective.score_validation(False)[1], 0.0, 0.0
            for weight in POPULARITY_WEIGHTS:
                half_life = best.hyperparameters["popularity_half_life"]
                objective.popularity_offsets = self.task.dataset.history.compute_popularity_offsets(weight, half_life)
                gains = (objective.score_validation(False)[1] - baseline)[self.task.is_latest]
                if gains.mean() < min(0, best_gain) - (error := gains.std() / math.sqrt(len(gains))):
                    break
                if gains.mean() > max(best_gain, 2 * error):
                    best_gain, best_weight = gains.mean(), weight
        return replace(trial, hyperparameters=trial.hyperparameters | {"popularity_weight": best_weight})

    def _get_grid_origin(self) -> dict[str, int]:
        fixed, has_side_columns = (
            self.task.get_fixed_hyperparameters(),
            self.task.users.side_names or self.task.items.side_names,
        )
        return {name: 0 for name in GRID_FACTORS if name not in fixed and (has_side_columns or name != "l2_side")}

    def _score_points(self, cache: EngineCache, points: list[dict[str, int]]) -> list[float]:
        new_points = [point for point in points if tuple(point.values()) not in self._trial_scores]
        results = run_parallel([partial(self._run_trial, cache, point) for point in new_points])
        self._trial_scores.update(zip((tuple(point.values()) for point in new_points), results, strict=True))
        return [self._trial_scores[tuple(point.values())] for point in points]

    def _search_grid(self, cache: EngineCache) -> Trial:
        """Coordinate ascent for the squared loss, by short runs of a plain FM."""
        offsets, score_grid_points = self._get_grid_origin(), partial(self._score_points, cache)
        if self.task.has_times:  # recent popularity is tuned on a trial, even if the grid is one point
            score_grid_points([offsets])
        margin = 0.005 if self.task.is_large else 0.015  # a smaller relative gain is treated as noise
        if {"l2_reg", "l2_side"} <= offsets.keys():  # four trials at once keep two cores busy
            score_grid_points([offsets, offsets | {"l2_reg": -1}, offsets | {"l2_reg": 1}, offsets | {"l2_side": -1}])
        for name in offsets:
            steps = [-1] if name == "l2_side" else [-1, 1]  # at its default, l2_side makes side columns harmless
            for _ in range(5):
                neighbors = [offsets | {name: offsets[name] + step} for step in steps]
                current_score, *neighbor_scores = score_grid_points([offsets, *neighbors])
                if neighbor_scores[best := int(np.argmax(neighbor_scores))] <= current_score * (1 + margin):
                    break
                offsets, steps = neighbors[best], [size if steps[best] > 0 else -size for size in (1, 2)]
        return Trial(self.task.get_grid_hyperparameters(offsets))

    def _run_trial(self, cache: EngineCache, grid_offsets: dict[str, int]) -> float:
        values = self.task.get_grid_hyperparameters(grid_offsets) | {"use_attention": False}
        values["epoch"] = min(values["epoch"], 12 if self.task.is_large else 18)
        values["embedding_size"] = self.task.parameters.embedding_size or min(64, values["embedding_size"])
        try:
            with cache.borrow_engine(values) as engine:
                objective = SquaredLossObjective(engine, values, replace(self.task.dataset, valid=None))
                trainer = Trainer(objective, [scorer := TrialScorer(self.task.create_objective(engine, values))])
                trainer.run(early_stopping=False, refit=False)
                return self._record_trial(values, grid_offsets, float(np.mean(scorer.scores)), trainer).score
        except DivergenceError:
            return 0.0


class TrialScorer(Callback):
    """Validates only a trial's last epochs."""

    def __init__(self, objective: RankingObjective) -> None:
        self.objective = objective
        self.scores: list[float] = []

    def on_epoch_end(self, trainer: Trainer, stage: Stage, seconds: float) -> None:
        if stage.epoch_count > stage.max_epochs - SCORED_TRIAL_EPOCHS:
            self.scores.append(self.objective.metric.compute(*self.objective.score_validation(attention=False)))
