"""Selects the hyperparameters of a classifier or a regressor that the user left open, on validation rows.

1. Plain FMs, which are cheap, move `l2_reg` by factors of four while that helps, and of tied ones the middle wins.
2. They do the same for `l2_linear` if L2 is strong, or for `embedding_size` if it is weak.
3. `use_frequency` and `use_target_statistics` are tried, and the better is kept if it helps.
4. Attention is tried, and a nearly linear model is selected if nothing has beaten it.
5. If pairs or statistics beat that model clearly, the result is the mean of several models.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from sklearn.linear_model import RidgeCV

from afm_tf1.datasets import Dataset, sample_examples
from afm_tf1.extensions import get_extensions
from afm_tf1.parameters import LEARNING_RATES, Parameters
from afm_tf1.runtime.engine import LARGE_GRAPH_FIELDS
from afm_tf1.runtime.parallel import run_parallel
from afm_tf1.runtime.train_step import DivergenceError
from afm_tf1.training.metrics import Metric
from afm_tf1.training.objective import ScoredRows
from afm_tf1.training.trainer import PRETRAIN, TRAIN, Trainer, TrainerState
from afm_tf1.tuning.engine_cache import EngineCache, Hyperparameters
from afm_tf1.tuning.targets import Target
from afm_tf1.tuning.task import Task, Trial, format_hyperparameters

DEFAULT_L2, MIN_L2, MAX_L2 = 16, 1 / 16, 4096  # the last shrinks the pair terms almost to zero
MAX_ATTENTION_L2 = 128  # with more, the pair terms are too small for attention to matter
MIN_SEARCH_VALID_ROWS = 20  # with fewer, the winner would be random
MIN_STATISTICS_ROWS = 5000  # with fewer, too few combinations of values recur
MAX_STATISTICS_ROWS = 500_000  # each training row holds about a kilobyte of them
CLEAR_GAIN = 0.01  # the relative gain required of a choice that makes the model several times as slow
MAX_SEARCH_TABLE_FLOATS = 50_000_000  # `embedding_size` is not raised past this
ENSEMBLE_MEMBERS = 4
VALIDATED_MEMBERS = 2  # the others are refitted on all rows
LOGGED_HYPERPARAMETERS = ("l2_reg", "l2_linear", "embedding_size", *get_extensions(None))


def complete_hyperparameters(
    fixed: Hyperparameters, row_count: int, stops_early: bool, l2_unit: float, l2: float = DEFAULT_L2
) -> Hyperparameters:
    """`fixed`, and a value for each other hyperparameter that suits `l2`, which is in multiples of `l2_unit`."""
    batch_size = int(np.clip(row_count // 48, 16, 1024))
    epoch_steps = math.ceil(row_count / fixed.get("batch_size", batch_size))
    has_classes = fixed["loss_type"] == "logloss"
    # Weak L2 allows large weights, which need a higher rate. Squared loss and many pairs overshoot more easily.
    is_strong = l2 > DEFAULT_L2 or fixed.get("l2_linear", 0) > 4 * l2_unit
    rate_factor = min(0.5 if is_strong else 2 if has_classes else 1, (10 if is_strong else 25) / fixed["field_size"])
    return {
        "embedding_size": Parameters.embedding_size,
        "batch_size": batch_size,
        "epoch": max(40, 600 // epoch_steps) if stops_early else max(Parameters.epoch, 400 // epoch_steps),
        "patience": math.ceil(90 / epoch_steps),
        "tolerance": 0.001,
        "learning_rate": round(rate_factor * LEARNING_RATES[fixed["optimizer_type"]], 4),
        "l2_reg": l2_unit * l2,
        "l2_linear": l2_unit * min(l2 / 4, DEFAULT_L2),
        "temperature": 1.0,
        "pretrain_epoch": 0,
        "average_weights": True,
        "eval_metric": "logloss" if has_classes else "rmse",
    } | fixed


def estimate_l2_linear(train: Dataset, feature_size: int, target: Target) -> float:
    """On few rows, the exact leave-one-out error of ridge regression has far less variance than a holdout."""
    examples = sample_examples(train)
    rows = examples.rows
    X = csr_array((rows.value, rows.index, rows.start), (len(rows), feature_size), float)[:, np.unique(rows.index)]
    y = np.eye(target.output_size)[examples.label.astype(int)] if target.output_size > 1 else examples.label
    ridge = RidgeCV(2.0 ** np.arange(-5, 11)).fit(X, y.astype(float), examples.weight)
    # The factor is the loss's curvature: 2 for squares, and p (1 - p), the expected squared error, for log loss.
    l2 = 2 * ridge.alpha_ if target.classes is None else max(0.25, -ridge.best_score_ * ridge.alpha_)
    return float(f"{l2:.2g}")


def get_member_hyperparameters(hyperparameters: Hyperparameters, index: int) -> Hyperparameters:
    return hyperparameters | {"members": 1, "random_seed": hyperparameters["random_seed"] + index * 1_000_003}


def is_better(trial: Trial, other: Trial, margin: float) -> bool:
    """By more than `margin`, relative to the loss of `other`."""
    return trial.loss < (other.loss - margin * abs(other.loss) if other.states else math.inf)


def to_plain_fm(hyperparameters: Hyperparameters) -> Hyperparameters:
    return hyperparameters | {"use_attention": False, "pretrain_epoch": 0}


class Search:
    def __init__(
        self, task: Task, cache: EngineCache, fixed: Hyperparameters, l2_unit: float, stops_early: bool
    ) -> None:
        assert task.valid
        self.task, self.cache, self.fixed, self.l2_unit = task, cache, fixed, l2_unit
        self.complete_for_l2 = partial(complete_hyperparameters, fixed, len(task.train), stops_early, l2_unit)
        self.train, self.valid = sample_examples(task.train), sample_examples(task.valid)
        self.has_all_rows = (len(self.train), len(self.valid)) == (len(task.train), len(task.valid))
        self.margin = max(0.0005, 1 / len(self.valid))  # a smaller relative gain is treated as noise
        self.tie_margin = 0.2 / len(self.valid) ** 0.5  # about the standard error of two FMs' relative difference
        self._select(Trial(to_plain_fm(self.complete_for_l2(DEFAULT_L2))))

    def run(self) -> Trial:
        fixed = self.fixed
        tunes_l2 = "l2_reg" not in fixed  # only then are the extensions tried
        field_size = fixed["field_size"]
        tries_attention = fixed["use_attention"] and "temperature" not in fixed and 2 < field_size <= LARGE_GRAPH_FIELDS
        if tunes_l2:
            trials = self._search_parameter(
                lambda l2: to_plain_fm(self.complete_for_l2(l2)), [4, 16, 64, 256], 4, MIN_L2, MAX_L2
            )
            tied = [trial for trial in trials if trial.states and not is_better(self.best, trial, self.tie_margin)]
            self._select(tied[len(tied) // 2] if tied else self.best)
        base = self.best.hyperparameters
        if not tunes_l2 and ("l2_linear" not in fixed or tries_attention):
            self._select_if_better(self._run_trials([base]), self.margin)
        if "l2_linear" not in fixed and (base["l2_reg"] > DEFAULT_L2 * self.l2_unit or not tunes_l2):
            self._search_parameter(lambda x: base | {"l2_linear": x * base["l2_linear"]}, [1 / 4, 4], 4, 1 / 256, 256)
        elif tunes_l2 and "embedding_size" not in fixed and base["l2_reg"] < DEFAULT_L2 * self.l2_unit:
            max_size = min(64, MAX_SEARCH_TABLE_FLOATS // base["feature_size"])
            self._search_parameter(lambda K: base | {"embedding_size": int(K)}, [32], 2, 32, max_size, CLEAR_GAIN)

        if tunes_l2 or tries_attention:
            fixed = fixed | {"members": self._compare_with_linear(tunes_l2, tries_attention)}
        hyperparameters, states = self.best.hyperparameters, self.best.states
        if fixed["use_attention"] and not hyperparameters["use_attention"] and states:
            # The winning FM becomes the pre-training stage.
            hyperparameters = hyperparameters | {"pretrain_epoch": hyperparameters["epoch"]}
            pretraining = {PRETRAIN: replace(states[0].stages[TRAIN], index=PRETRAIN)}
            states = [] if "pretrain_epoch" in fixed else [TrainerState(pretraining, states[0].variables)]
        return replace(self.best, hyperparameters=hyperparameters | fixed, states=states if self.has_all_rows else [])

    def run_on_edited_model(self) -> Trial:
        """Only step 1 and with attention, since a plain FM, uniform attention or a linear model would hide the edit."""
        self._select(Trial(self.complete_for_l2(DEFAULT_L2)))
        if "l2_reg" not in self.fixed:
            self._search_parameter(self.complete_for_l2, [4, 16], 4, MIN_L2, MAX_ATTENTION_L2)
        return self.best if self.has_all_rows else replace(self.best, states=[])

    def _search_parameter(
        self,
        get_hyperparameters: Callable[[float], Hyperparameters],
        values: list[float],
        factor: float,
        minimum: float,
        maximum: float,
        margin: float | None = None,
    ) -> list[Trial]:
        """Try `values`, and extend the range by `factor` for as long as its lowest or its highest value wins."""
        tried: dict[float, Trial] = {}
        while values := [x for x in values if minimum <= x <= maximum and x not in tried]:
            trials = self._run_trials([get_hyperparameters(x) for x in values])
            self._select_if_better(trials, margin or self.margin)
            tried |= zip(values, trials, strict=True)
            winners = [x for x in values if tried[x] is self.best]
            values = [x / factor for x in winners if x == min(tried)] + [x * factor for x in winners if x == max(tried)]
        return [tried[x] for x in sorted(tried)]

    def _compare_with_linear(self, tunes_l2: bool, tries_attention: bool) -> int:
        """Steps 3 to 5. Returns the number of members."""
        fm, base = self.best, self.best.hyperparameters
        additions: dict[str, Hyperparameters] = {"use_frequency": {}}
        has_statistics_size = self.has_all_rows and MIN_STATISTICS_ROWS <= len(self.train) <= MAX_STATISTICS_ROWS
        has_statistics_size &= self.fixed["field_size"] <= LARGE_GRAPH_FIELDS  # more pairs would be rated on few rows
        if has_statistics_size and self.fixed.get("use_frequency", True):  # the statistics include the frequencies
            # They replace part of what the embeddings would have to learn, so L2 is stronger.
            additions = {"use_target_statistics": {"l2_reg": 2 * base["l2_reg"]}} | additions
        changes = [{name: True} | change for name, change in additions.items() if tunes_l2 and name not in self.fixed]
        *trials, linear = self._run_trials([base | change for change in [*changes, {"l2_reg": MAX_L2 * self.l2_unit}]])
        for trial in reversed(trials):  # statistics make the model larger and slower, so they must win by more
            has_statistics = trial.hyperparameters.get("use_target_statistics")
            self._select_if_better([trial], self.tie_margin if has_statistics else self.margin)
        fm = self.best if self.best.hyperparameters.get("use_target_statistics") else fm
        pairs_help = tunes_l2 and self.has_all_rows and is_better(fm, linear, CLEAR_GAIN)
        member_count = self.fixed.get("members", ENSEMBLE_MEMBERS if pairs_help else 1)
        if tries_attention and not is_better(linear, self.best, self.tie_margin):
            trials = self._run_trials([self._add_attention(tunes_l2)], min(member_count, VALIDATED_MEMBERS))
            self._select_if_better(trials, self.margin)
        if tunes_l2 and not is_better(self.best, linear, max(self.margin, 3 / len(self.valid))):
            self._select(linear)
        return member_count

    def _add_attention(self, tunes_l2: bool) -> Hyperparameters:
        base = self.best.hyperparameters
        learning_rate = min(base["learning_rate"], LEARNING_RATES[base["optimizer_type"]])
        attention: Hyperparameters = {"temperature": None}
        if tunes_l2 and self.fixed.get("row_attention", True):  # it has more capacity than the FM, so L2 is stronger
            attention = {"row_attention": True, "l2_reg": min(2 * base["l2_reg"], MAX_ATTENTION_L2 * self.l2_unit)}
        return base | {"learning_rate": learning_rate} | attention | self.fixed

    def _select(self, trial: Trial) -> None:
        self.best = self.task.best_trial = trial

    def _select_if_better(self, trials: list[Trial], margin: float) -> None:
        winner = min(trials, key=lambda trial: trial.loss, default=self.best)
        if is_better(winner, self.best, margin):
            self._select(winner)

    def _run_trials(self, candidates: list[Hyperparameters], member_count: int = 1) -> list[Trial]:
        """A trial of several members is scored by the mean of their raw scores."""
        members = [get_member_hyperparameters(each, index) for each in candidates for index in range(member_count)]
        results, trials = iter(run_parallel([partial(self.train_member, member) for member in members])), []
        for hyperparameters in candidates:
            trial, finished = Trial(hyperparameters), list(filter(None, [next(results) for _ in range(member_count)]))
            if len(finished) == member_count:
                (metric, *_), scored, states = zip(*finished, strict=True)
                score = metric.compute(scored[0][0], np.mean([scores for _, scores, _ in scored], axis=0), scored[0][2])
                trial = Trial(hyperparameters, score, -score if metric.greater_is_better else score, states)
            self._log_trial(trial)
            trials.append(trial)
        return trials

    def train_member(self, hyperparameters: Hyperparameters) -> tuple[Metric, ScoredRows | None, TrainerState] | None:
        """None if training diverges."""
        try:
            with self.cache.borrow_engine(hyperparameters) as engine:
                objective = self.task.create_objective(engine, hyperparameters)
                if objective.train is self.task.train:
                    objective.train = self.train
                elif not self.has_all_rows:  # the objective has derived its own rows
                    objective.train = sample_examples(objective.train)
                objective.valid = self.valid
                trainer = Trainer(objective)
                trainer.run(early_stopping=True, refit=False)
                return trainer.objective.metric, trainer.valid_scores, trainer.get_state()
        except DivergenceError:
            return None

    def _log_trial(self, trial: Trial) -> None:
        values = trial.hyperparameters
        logged = format_hyperparameters({name: values[name] for name in LOGGED_HYPERPARAMETERS if values.get(name)})
        outcome = f"valid {trial.score * self.task.metric_scale:.4f}" if trial.states else "diverged"
        self.task.logger.info(f"trial {'AFM' if values['use_attention'] else 'FM'} {logged}: {outcome}")
