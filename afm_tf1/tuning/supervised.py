"""The task of the classifier and the regressor: labeled rows, and the graph's own loss."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from afm_tf1.datasets import collect_dataset, concatenate_examples, sample_examples
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.encoder import to_name_list
from afm_tf1.extensions import ExtendedAFM, compute_frequencies, get_extensions
from afm_tf1.model import AFM
from afm_tf1.parameters import (
    ENCODER_PARAMETERS,
    ExtensionParameters,
    Parameters,
    SupervisedParameters,
    get_parameter_values,
)
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.model_check import is_edited
from afm_tf1.runtime.variables import add_member_suffix, is_statistic, is_table
from afm_tf1.training import metrics
from afm_tf1.training.objective import Objective, ScoredRows
from afm_tf1.tuning import cross_fitting, label_checks, splitting
from afm_tf1.tuning.background import BackgroundSample
from afm_tf1.tuning.cell_selection import get_folds
from afm_tf1.tuning.chunks import (
    LabeledChunk,
    encode_chunks,
    hash_groups,
    hash_rows,
    scale_weights,
    select_column,
)
from afm_tf1.tuning.engine_cache import EngineCache, Hyperparameters, to_graph_parameters
from afm_tf1.tuning.fitted_model import FittedModel
from afm_tf1.tuning.search import MIN_SEARCH_VALID_ROWS, Search, complete_hyperparameters, estimate_l2_linear
from afm_tf1.tuning.splitting import HoldoutSplit
from afm_tf1.tuning.targets import UNBOUNDED, Target, compute_class_weights, estimate_prediction_floor
from afm_tf1.tuning.task import INHERITED_ON_UPDATE, Task, Trial

# The parameters that do not apply to more than two classes, with their defaults.
BINARY_PARAMETERS = {
    "model_class": None,
    "group_column": None,
    "negative_sampling_rate": 1,
    "use_target_statistics": False,
}
MAX_REFIT_ROWS = 150_000  # with more, the holdout is too small a part to justify a second training
MAX_LEAVE_ONE_OUT_ROWS = 1000
MIN_FLOOR_SKEWNESS, FLOOR_SAMPLE_ROWS = 1.0, 20_000  # see `_fit_prediction_floor`


class SupervisedTask(Task):
    parameters: SupervisedParameters
    target_holdout_rows = 6000
    updates_in_place = True

    def __init__(
        self,
        parameters: SupervisedParameters,
        target: Target,
        chunks: Iterable[LabeledChunk],
        valid_chunks: Iterable[LabeledChunk] | None,
        previous: FittedModel | None,
    ) -> None:
        super().__init__(parameters, target, chunks, valid_chunks, previous)
        for parameter in "time_column", "group_column":
            if (name := getattr(parameters, parameter)) is not None:
                select_column(next(iter(chunks)).X, name, parameter)
        # Named metrics are computed on the standardized labels, and a metric function on the original ones.
        self.metric_scale = target.scale if parameters.eval_metric in (None, "rmse", "mae") else 1.0
        sampling_rate = getattr(parameters, "negative_sampling_rate", None)
        if previous and sampling_rate and not np.isclose(np.log(sampling_rate), previous.target.offset):
            rate = np.exp(previous.target.offset)
            raise ValueError(
                f"negative_sampling_rate is {rate:g} in the previous model, and an update cannot change it"
            )
        # The mean number of copies of each class's rows; see `_undo_oversampling`.
        self._copies = self._valid_copies = np.ones(max(2, target.output_size))
        if target.output_size > 1:
            for name, default in BINARY_PARAMETERS.items():
                if getattr(parameters, name) not in (None, default):
                    raise ValueError(f"`{name}` needs two classes, but the labels have {target.output_size}")
        elif target.classes is not None and not previous:
            self._undo_oversampling()

    def _undo_oversampling(self) -> None:
        """Train on the distinct rows, since the vocabulary and L2 would count copies as independent evidence.

        `finalize` restores the class ratio of the input through the bias.
        """
        ignored = to_name_list(self.parameters.ignore)
        if not (oversampling := label_checks.find_oversampling(self.chunks, self.target, ignored)):
            return
        self._copies, factors = oversampling
        self.chunks, input_row_count = scale_weights(self.chunks, factors), self.row_count
        self.row_count = sum(map(len, self.chunks))
        self.logger.info(f"One class is oversampled: merged {input_row_count - self.row_count:,} duplicate rows")
        if self.valid_chunks is None:
            self._valid_copies = self._copies
        elif oversampling := label_checks.find_oversampling(self.valid_chunks, self.target, ignored):
            self._valid_copies = oversampling[0]  # only reweighted, since a metric function expects every row
            labels = (self.target.encode_labels(chunk.y).astype(np.intp) for chunk in self.valid_chunks)
            self.valid_chunks = scale_weights(self.valid_chunks, [1 / self._valid_copies[y] for y in labels])

    @property
    def _bias_shift(self) -> float:
        is_balanced = getattr(self.parameters, "class_weight", None) == "balanced"
        return 0.0 if is_balanced else float(np.log(self._copies[1] / self._copies[0]))

    def hash_data(self) -> Iterator[np.ndarray]:
        for chunks in self.chunks, self.valid_chunks or ():
            for chunk in chunks:
                yield hash_rows(chunk.X, to_name_list(self.parameters.ignore))
                yield self.target.encode_labels(chunk.y)
                yield chunk.weight

    @property
    def _holdout_fraction(self) -> float:
        if self.valid_chunks is not None:
            return 0.0
        if self.parameters.validation_fraction is not None:
            return self.parameters.validation_fraction
        return splitting.get_default_fraction(self.row_count, self.target_holdout_rows) * self.parameters.early_stopping

    def _should_refit(self) -> bool:
        if self.parameters.refit is not None:
            return self.parameters.refit
        is_beneficial = self.row_count <= MAX_REFIT_ROWS or self.parameters.time_column is not None
        return bool(self._holdout_fraction) and is_beneficial

    def prepare(self) -> tuple[FeatureEncoder, HoldoutSplit]:
        parameters, fraction = self.parameters, self._holdout_fraction
        if not fraction:
            masks: Iterable[np.ndarray] = []
        elif parameters.time_column is not None:
            masks = splitting.split_by_time(self.chunks, parameters.time_column, fraction, self.row_count)
        else:
            ignored = to_name_list(parameters.ignore)
            masks = splitting.split_stratified(self.chunks, self.target, ignored, fraction, self.row_count, self.seed)
        split = HoldoutSplit.from_masks(masks)
        encoder = self._fit_encoder(split)
        if not self.previous:
            label_checks.warn_about_leakage(self.chunks, self.target, encoder.field_names)
        return encoder, split

    def _fit_encoder(self, split: HoldoutSplit) -> FeatureEncoder:
        """Fit on the training rows, so that validation has unseen values as later data will.

        With `time_column` and a refit it is fitted on all rows, since the holdout has the newest values. Their
        features are zero until the refit.
        """
        uses_all_rows = self.parameters.time_column is not None and self._should_refit()
        tables = (chunk.X for chunk in (self.chunks if uses_all_rows else split.select(self.chunks, holdout=False)))
        if self.previous:
            encoder = copy.deepcopy(self.previous.encoder).extend(tables)
            self.logger.info(f"{encoder.feature_size - self.previous.encoder.feature_size:,} new features")
        else:
            options = {
                name: x for name, x in get_parameter_values(self.parameters).items() if name in ENCODER_PARAMETERS
            }
            encoder = FeatureEncoder(**options, blend=True).fit_chunks(tables)
        self.log_columns(encoder)
        return encoder

    def encode(self, encoder: FeatureEncoder, split: HoldoutSplit) -> None:
        parameters, target = self.parameters, self.target
        self.encoder, self.refit, self._groups = encoder, self._should_refit(), None
        labels = ((chunk.y, chunk.weight) for chunk in self.chunks)
        class_weights = compute_class_weights(getattr(parameters, "class_weight", None), target, labels)
        self._split, self._class_weights = split, class_weights
        train = collect_dataset(encode_chunks(split.select(self.chunks, holdout=False), encoder, target, class_weights))
        if train is None:
            raise ValueError("no rows are left to train on: lower `validation_fraction`")
        self.train = train

        def select_valid_chunks() -> Iterable[LabeledChunk]:
            return self.valid_chunks or split.select(self.chunks, holdout=True)

        valid_parts = encode_chunks(select_valid_chunks(), encoder, target, class_weights)
        if not callable(parameters.eval_metric) and parameters.group_column is None:
            self.valid = collect_dataset(valid_parts)
        else:  # the rows must keep their order, so they stay in memory
            self.valid = concatenate_examples(parts) if (parts := list(valid_parts)) else None
            if parts and (name := parameters.group_column) is not None:
                self._groups = np.hstack([hash_groups(chunk.X, name) for chunk in select_valid_chunks()])
        valid_count = len(self.valid or ())
        self.logger.info(
            f"{len(train):,} training rows, {valid_count:,} for validation, {encoder.feature_size:,} features"
        )
        self._summarize_training_rows()
        self._cross_fitter = self._create_cross_fitter()

    def _summarize_training_rows(self) -> None:
        self._is_used, sums = np.zeros(self.encoder.feature_size, bool), np.zeros(2)
        self._class_totals = np.zeros(len(self._copies))
        for window in self.train.windows():
            self._is_used[window.rows.index] = True
            sums += window.weight.sum(dtype=np.float64), np.square(window.rows.lengths).sum()
            if self.target.classes is not None:
                self._class_totals += np.bincount(window.label.astype(np.intp), window.weight, len(self._copies))
        self._mean_weight = float(sums[0] / len(self.train))
        # Sparse rows differ in length. The model's `field_size`, which scales attention_p, is their root mean square.
        rms_length = max(2, round((sums[1] / len(self.train)) ** 0.5))
        self._field_size = rms_length if self.encoder.is_sparse else self.encoder.field_size
        self._weight_field_count = getattr(
            self.previous and self.previous.model, "weight_field_count", self._field_size
        )

    def get_fixed_hyperparameters(self) -> Hyperparameters:
        fixed = {name: x for name, x in get_parameter_values(self.parameters, Parameters).items() if x is not None}
        fixed |= self._get_fixed_extensions()
        fixed |= {"feature_size": self.encoder.feature_size, "field_size": self._field_size}
        fixed |= {"loss_type": self.target.loss_type, "random_seed": self.seed} | self._adapt_metric()
        if self.previous:
            fixed = {name: getattr(self.previous.model, name) for name in INHERITED_ON_UPDATE} | fixed
            fixed["field_size"] = self.previous.model.field_size if self.encoder.is_sparse else self._field_size
        return fixed

    def _get_fixed_extensions(self) -> Hyperparameters:
        """A previous model fixes all of them, and so does a `model_class`, which has none."""
        requested = {
            name: x for name, x in get_parameter_values(self.parameters, ExtensionParameters).items() if x is not None
        }
        if not self.previous and not self.parameters.model_class:
            return requested | ({"use_target_statistics": False} if self.target.output_size > 1 else {})
        fixed = get_extensions(self.previous.model if self.previous else None)
        for name in [name for name in requested if requested[name] != fixed[name]]:
            cause = "in the previous model, and an update cannot change it" if self.previous else "with a `model_class`"
            raise ValueError(f"`{name}` is {fixed[name]} {cause}")
        return fixed

    def _adapt_metric(self) -> Hyperparameters:
        """`eval_metric`, where it is a function of the validation rows."""
        metric = self.parameters.eval_metric
        if metric == "gauc" and not self.valid:
            return {"eval_metric": next(iter(metrics.METRICS_BY_LOSS[self.target.loss_type]))}
        if metric == "gauc" and self.valid and self._groups is not None:
            (valid,) = self.valid.windows()
            gauc = metrics.ValidationGAUC(valid.weight, self._groups)
            if np.isnan(gauc(valid.label, valid.label)):
                raise ValueError("`eval_metric='gauc'` is undefined: no group has two different labels in validation")
            return {"eval_metric": gauc}
        if callable(metric) and self.valid and self.target.classes is None:
            return {"eval_metric": metrics.UnscaledMetric(metric, self.target.scale, self.target.offset)}
        return {}

    @property
    def _can_search(self) -> bool:
        return len(self.valid or ()) >= MIN_SEARCH_VALID_ROWS and not self.previous

    @property
    def _l2_unit(self) -> float:
        """L2 is relative to the summed row weights. Without a search to tune it, large weights are taken as counts."""
        return self._mean_weight if self._can_search else min(1.0, self._mean_weight)

    @property
    def _stops_early(self) -> bool:
        return bool(self.valid and self.parameters.early_stopping)

    @property
    def _has_edited_attention(self) -> bool:
        return self.parameters.use_attention and is_edited(self.parameters.model_class)

    @cached_property
    def _known_hyperparameters(self) -> Hyperparameters:
        """The fixed ones, and on few rows the L2 strengths from ridge regression."""
        fixed = ({"temperature": None} if self._has_edited_attention else {}) | self.get_fixed_hyperparameters()
        represents_more_rows = fixed.get("epoch") == 1 or self._mean_weight >= 2  # the start of a stream, or counts
        if "l2_linear" in fixed or represents_more_rows or not 10 <= len(self.train) <= MAX_LEAVE_ONE_OUT_ROWS:
            return fixed
        l2 = estimate_l2_linear(self.train, self.encoder.feature_size, self.target)
        return ({} if self._can_search else {"l2_reg": 16 * max(1.0, l2)}) | {"l2_linear": l2} | fixed

    def get_default_hyperparameters(self) -> Hyperparameters:
        return complete_hyperparameters(self._known_hyperparameters, len(self.train), self._stops_early, self._l2_unit)

    def search(self, cache: EngineCache) -> Trial | None:
        if not self._can_search:
            return None
        search = Search(self, cache, self._known_hyperparameters, self._l2_unit, self._stops_early)
        best_trial = search.run_on_edited_model() if self._has_edited_attention else search.run()
        return best_trial if self._stops_early else replace(best_trial, states=())  # trials always stop early

    @cached_property
    def _frequencies(self) -> np.ndarray:
        return compute_frequencies(self.train, self.encoder.feature_size)

    def create_model(self, hyperparameters: Hyperparameters) -> AFM:
        model_class, disabled = self.parameters.model_class, get_extensions(None)
        is_extended = any(hyperparameters.get(name, value) != value for name, value in disabled.items())
        if is_extended or self.target.output_size > 1:
            sizes = {"weight_field_count": self._weight_field_count, "output_size": self.target.output_size}
            model_class, parameters = ExtendedAFM, hyperparameters | sizes
        else:
            parameters = {name: value for name, value in hyperparameters.items() if name not in disabled}
        model = self.initialize_model(model_class, parameters, self._is_used)
        if not self.previous and parameters.get("use_frequency"):
            model.set_weights({"feature_frequency": self._frequencies})
        if not self.previous and model.init != "blog" and self._class_totals.all():
            log_totals = np.log(self._class_totals)
            model.set_weights({"class_bias": log_totals} if model.score_shape else {"bias": np.diff(log_totals)[0]})
        return model

    def _read_parts(self, includes_valid: bool) -> Iterator[cross_fitting.Part]:
        chunks: Iterable[LabeledChunk] = self._split.select(self.chunks, holdout=False)
        if includes_valid:
            chunks = chain(self.chunks, self.valid_chunks or ())
        if (name := self.parameters.time_column) is not None:
            # An update of a few days cannot show whether days or months come first, and either gives valid folds.
            times, read_times = splitting.sample_times(self.chunks, name, self.row_count, bool(self.previous))
        row_ids = splitting.find_row_id_columns(next(iter(self.chunks)).X)
        id_fields = [field for field, column in enumerate(self.encoder.field_names) if column in row_ids]
        for chunk in chunks:
            (examples,) = encode_chunks([chunk], self.encoder, self.target, self._class_weights)
            if name is None:
                yield examples, get_folds(examples, self.encoder.feature_size, id_fields), cross_fitting.OTHER_FOLDS
            else:
                yield examples, cross_fitting.get_periods(read_times(chunk), times), cross_fitting.EARLIER_FOLDS

    def _create_cross_fitter(self) -> cross_fitting.CrossFitter:
        previous = self.previous.model if self.previous else None
        stored = previous.engine.get_state(filter(is_statistic, previous.weights)) if previous else {}
        return cross_fitting.CrossFitter(
            self._read_parts, self.train, self.encoder, self._weight_field_count, self.parameters.min_count, stored
        )

    def create_objective(self, engine: Engine, hyperparameters: Hyperparameters) -> Objective:
        parameters = to_graph_parameters(hyperparameters)
        if hyperparameters.get("use_target_statistics"):
            return cross_fitting.CrossFittedObjective(engine, parameters, self._cross_fitter, self.valid)
        return Objective(engine, parameters, self.train, self.valid)

    def finalize(self, model: AFM, hyperparameters: Hyperparameters) -> FittedModel:
        if self.encoder.columns_to_smooth:
            tables = model.engine.get_state(filter(is_table, model.weights))
            model.set_weights({name: self.encoder.smooth_table(table) for name, table in tables.items()})
        if self._bias_shift:
            names = [add_member_suffix("bias", index) for index in range(getattr(model, "members", 1))]
            model.set_weights({name: bias + self._bias_shift for name, bias in model.engine.get_state(names).items()})
        if self.target.limits and self.target.limits[1] == UNBOUNDED:
            self.target = replace(self.target, limits=(self._fit_prediction_floor(model), UNBOUNDED))
        background = BackgroundSample.from_dataset(
            model, self.train, self.previous.background if self.previous else None
        )
        return FittedModel(self.encoder, self.target, model, background)

    def _fit_prediction_floor(self, model: AFM) -> float:
        """For non-negative labels: 0, unless they are skewed and reach near 0. An update can only lower it."""
        sample = sample_examples(self.train, FLOOR_SAMPLE_ROWS)
        if self.previous:
            max_floor = self.previous.target.limits[0] if self.previous.target.limits else 0.0
        else:  # the labels are standardized, so their third moment is the skewness
            skewness = np.average(sample.label.astype(float) ** 3, weights=sample.weight)
            reaches_zero = self.target.offset / self.target.scale + sample.label.min() < 1  # within one deviation
            max_floor = np.inf if skewness > MIN_FLOOR_SKEWNESS and reaches_zero else 0.0
        if not max_floor:
            return 0.0
        unclipped = replace(self.target, limits=None)
        labels, scores = map(unclipped.to_raw_score, (sample.label, model.raw_scores(sample.rows)))
        # Standardization in float32 rounds away labels that are far smaller than their standard deviation.
        min_label = min(self.target.encode_labels(chunk.y).min() for chunk in self.chunks)
        labels[sample.label == sample.label.min()] = min_label
        return float(min(max_floor, max(min_label, estimate_prediction_floor(labels, scores, sample.weight))))

    def summarize(self, valid_scores: ScoredRows) -> dict[str, float]:
        labels, scores, weights = valid_scores
        weights = np.ones(len(labels)) if weights is None else weights
        if self.target.classes is None:
            labels, scores = replace(self.target, limits=None).to_raw_score(labels), self.target.to_raw_score(scores)
        else:
            scores, weights = scores + self._bias_shift, weights * self._valid_copies[labels.astype(np.intp)]
        accumulator = metrics.MetricAccumulator(self.target.loss_type)
        accumulator.add(labels, scores, weights, self._groups)
        return accumulator.report()
