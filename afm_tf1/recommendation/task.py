"""The recommender's task: the holdout of interactions, the default hyperparameters, and the fitted catalog."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from afm_tf1.datasets import sample_examples
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.categories import FIRST_KEY
from afm_tf1.model import AFM
from afm_tf1.parameters import LEARNING_RATES, GraphParameters, Parameters, RecommenderParameters, get_parameter_values
from afm_tf1.recommendation import top_k
from afm_tf1.recommendation.catalog import Catalog
from afm_tf1.recommendation.cold_start import fit_side_embeddings
from afm_tf1.recommendation.history import InteractionHistory
from afm_tf1.recommendation.interactions import WINDOW_SIZES, FieldLayout, Interactions, gather_entries
from afm_tf1.recommendation.objective import (
    OBJECTIVE_PARAMETERS,
    VALID_TOP,
    RankingDataset,
    RankingObjective,
    SquaredLossObjective,
    add_item_offsets,
)
from afm_tf1.recommendation.preparation import TrainingLog
from afm_tf1.recommendation.search import GRID_FACTORS, MIN_VALID_QUERIES, POPULARITY_WEIGHTS, RankingSearch
from afm_tf1.recommendation.sequence import Baskets, SequenceObjective, TiedAFM, to_graph_weights, to_tied_weights
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.model_check import is_edited
from afm_tf1.training.objective import ScoredRows
from afm_tf1.tuning import splitting
from afm_tf1.tuning.chunks import LabeledChunk, hash_values
from afm_tf1.tuning.engine_cache import EngineCache, Hyperparameters
from afm_tf1.tuning.splitting import HoldoutSplit
from afm_tf1.tuning.targets import Target
from afm_tf1.tuning.task import INHERITED_ON_UPDATE, Task, Trial

POPULARITY_HALF_LIVES = (0.2, 0.05, 0.0125)  # fractions of the log
MAX_VALID_QUERIES = 4000
MAX_VALID_SCORES = 200_000_000  # queries x items
MAX_DEFAULT_TABLE_FLOATS = 32_000_000  # a larger catalog gets a smaller `embedding_size`
UPDATE_EPOCHS, SEQUENCE_UPDATE_EPOCHS = 10, 3


class RankingTask(Task):
    parameters: RecommenderParameters
    previous: Catalog | None
    target_holdout_rows = 2000

    def __init__(
        self,
        parameters: RecommenderParameters,
        chunks: Iterable[LabeledChunk],
        valid_chunks: Iterable[LabeledChunk] | None,
        previous: Catalog | None,
        side_tables: tuple[Any, Any],
    ) -> None:
        """`side_tables` are the users' and the items', each of which may be None."""
        self.log = log = TrainingLog(parameters, chunks, valid_chunks, previous, side_tables)
        super().__init__(parameters, Target(), log.chunks, log.valid_chunks, previous)
        self.users, self.items, self.has_times = log.users, log.items, log.schema.time_column is not None
        self._interactions: Interactions | None = None
        self._baseline_scores: dict[str, float] = {}
        self._half_life = 0.0
        # The softmax relies on the unedited FM's inner product.
        is_plain_fm = not (is_edited(parameters.model_class) or parameters.use_attention)
        self.allows_history = self.has_times and is_plain_fm and parameters.use_history in (None, True)
        if previous:
            self.allows_history = bool(previous.layout.history_fields)
            if parameters.use_history not in (None, self.allows_history):
                raise ValueError(
                    f"use_history is {self.allows_history} in the earlier model, and an update cannot change it"
                )
        elif parameters.use_history and not self.allows_history:
            raise ValueError("`use_history` needs a `time_column`, and an unedited model without `use_attention`")

    def hash_data(self) -> Iterable[np.ndarray]:
        return self.log.hash_data()

    def prepare(self) -> tuple[FeatureEncoder, HoldoutSplit]:
        encoder = self.log.fit_encoder()
        layout = FieldLayout(encoder, self.users, self.items)
        if not self.previous:
            self.log_columns(encoder)
            context = [f"{name}: context" for name in layout.context_fields]
            if roles := [*self.log.schema.describe(), *context]:
                self.logger.info("\n  ".join(["The log's other columns:", *roles]))
        self._interactions = layout.read(self.chunks, self.log.schema)
        return encoder, HoldoutSplit.from_masks([self._select_holdout(self._interactions)])

    def _select_holdout(self, interactions: Interactions) -> np.ndarray:
        parameters, count = self.parameters, len(interactions)
        if (fraction := parameters.validation_fraction) is None:
            has_holdout = parameters.early_stopping and not self.previous
            fraction = min(0.2, 1.5 * splitting.get_default_fraction(count, self.target_holdout_rows)) * has_holdout
        if self.valid_chunks or not fraction:
            return np.zeros(count, bool)
        is_positive = interactions.weight > 0
        if self.has_times and (is_last := self._select_last_baskets(interactions, fraction)).any():
            return is_last & is_positive
        # A whole user-item pair is held out. Without `exclude_seen`, single rows are, so that repeats are validated.
        key = np.full(count, self.seed, np.uint64)
        for codes in interactions.user, interactions.item, *([] if parameters.exclude_seen else [np.arange(count)]):
            key = hash_values(hash_values(key) + codes.astype(np.uint64))
        uniform, user_maximum = key / 2.0**64 * is_positive, np.zeros(len(self.users))
        np.maximum.at(user_maximum, interactions.user, uniform)
        return is_positive & (uniform < np.minimum(fraction, user_maximum[interactions.user]))  # each user keeps a pair

    def _select_last_baskets(self, interactions: Interactions, fraction: float) -> np.ndarray:
        """The last basket of randomly chosen users who have an earlier one, up to `fraction` of the rows."""
        positives = interactions.take(interactions.weight > 0)
        first, last = np.full(len(self.users), np.inf), np.full(len(self.users), -np.inf)
        np.fmin.at(first, positives.user, positives.time)
        np.fmax.at(last, positives.user, positives.time)
        is_last = (interactions.time == last[interactions.user]) & (first < last)[interactions.user]
        users = np.random.default_rng(self.seed).permutation(np.unique(interactions.user[is_last]))[:MAX_VALID_QUERIES]
        row_counts = np.bincount(interactions.user[is_last], minlength=len(self.users))[users]
        return is_last & np.isin(interactions.user, users[row_counts.cumsum() <= fraction * len(interactions)])

    def encode(self, encoder: FeatureEncoder, split: HoldoutSplit) -> None:
        schema, exclude_seen = self.log.schema, self.parameters.exclude_seen
        self.allows_history &= schema.time_column not in encoder.field_names  # a version 2 checkpoint's is context
        self.users, self.items = (entities.drop_unused_values(encoder) for entities in (self.users, self.items))
        self.encoder, self.layout = encoder, FieldLayout(encoder, self.users, self.items)
        layout, shape = self.layout, (len(self.users), len(self.items))
        self._interactions = interactions = self._interactions or layout.read(self.chunks, schema)
        self._is_holdout = is_holdout = split.get_mask(0, len(interactions))
        previous = self.previous.history if self.previous else InteractionHistory.create_empty(self.has_times)
        self.history, train_history = (previous.add(x, shape) for x in (interactions, interactions.take(~is_holdout)))
        if len(active_items := np.flatnonzero(self.history.popularity)) < 2:
            problem = "only one item" if len(active_items) else "no item with a positive weight"
            raise ValueError(f"the log has {problem} in {self.items.name!r}, so there is nothing to rank")
        self.refit = bool(is_holdout.any()) and self.parameters.refit is not False
        train = layout.build_training_queries(train_history.positives, interactions.take(~is_holdout), not exclude_seen)
        refit = self.refit and layout.build_training_queries(self.history.positives, interactions, not exclude_seen)
        self.dataset = RankingDataset(layout, train_history, active_items, exclude_seen, train, refit or None)
        if self.previous:
            self.dataset = replace(self.dataset, update_rates=self._compute_update_rates(interactions))
        self.logger.info(f"{len(interactions):,} interactions of {shape[0]:,} users with {shape[1]:,} items")
        self._add_validation(
            layout.read(self.valid_chunks, schema) if self.valid_chunks else interactions.take(is_holdout)
        )
        self.train, self.valid = self.dataset.train, self.dataset.valid

    def _compute_update_rates(self, new: Interactions) -> np.ndarray:
        """Twice the fraction of each feature's pairs that is `new`, so that updates do not overtrain the others."""
        layout, feature_size = self.layout, self.encoder.feature_size
        pairs, counts = self.history.positives.tocoo(), np.zeros((2, feature_size))
        for total, (user, item) in zip(counts, [(new.user, new.item), (pairs.row, pairs.col)], strict=True):
            for rows, codes in (layout.user_rows, user), (layout.item_rows, item):
                by_entry = np.repeat(np.bincount(codes, minlength=len(rows)), rows.lengths)
                total += np.bincount(rows.index, by_entry, feature_size)
        return np.minimum(1, np.divide(2 * counts[0], counts[1], out=np.ones(feature_size), where=counts[1] > 0))

    def _add_validation(self, valid: Interactions) -> None:
        history, item_count, exclude_seen = self.dataset.history, len(self.items), self.parameters.exclude_seen
        is_known = (valid.item >= 0) & (valid.user >= 0) & (np.diff(history.positives.indptr)[valid.user] > 0)
        valid = valid.take(is_known & (valid.weight > 0))
        is_repeat = gather_entries(top_k.to_exclusion_offsets(history.weights), valid) != 0
        if exclude_seen and is_repeat.sum() > 0.2 * len(valid):
            queries = valid.to_queries(self.layout.user_rows, item_count)
            metrics = top_k.evaluate_counts(history.take(queries.user).count_repeats(), queries.positives, VALID_TOP)
            self.logger.info(
                f"{is_repeat.mean():.0%} of the validation rows are repeats, which are not recommended. With "
                f"exclude_seen=False, each user's most frequent items alone have ndcg {metrics['ndcg'].mean():.4f}"
            )
        if exclude_seen:  # each new pair counts once, or a few pairs with many contexts would dominate
            valid = valid.take(~is_repeat)
            valid = valid.take(np.unique(valid.user.astype(np.int64) * item_count + valid.item, return_index=True)[1])
        if not len(valid):
            if self.valid_chunks:
                raise ValueError("the validation log has no new pair of a user and an item that training knows")
            return
        self.logger.info(f"{len(valid):,} interactions for validation")
        max_queries = int(np.clip(MAX_VALID_SCORES // item_count, MIN_VALID_QUERIES, MAX_VALID_QUERIES))
        sample: Any = sample_examples(valid.to_queries(self.layout.user_rows, item_count), max_queries)
        self.dataset = replace(self.dataset, valid=sample, valid_history=history.take(sample.user))
        # Recommendations are for now, so recent popularity is tuned on the latest quarter of the queries.
        times = np.full(len(self.users), -np.inf)
        np.fmax.at(times, valid.user, valid.time)
        times = times[sample.user]
        self.is_latest = times >= np.sort(times)[-min(len(times), max(MIN_VALID_QUERIES, len(times) // 4))]
        self._evaluate_baselines()

    def _evaluate_baselines(self) -> None:
        dataset = self.dataset
        assert (valid := dataset.valid) and (valid_history := dataset.valid_history)
        seen = top_k.to_exclusion_offsets(valid_history.weights) if dataset.exclude_seen else None
        by_half_life = {
            half_life: top_k.evaluate_popularity(
                dataset.history.compute_popularity(half_life), valid.positives, seen, VALID_TOP
            )
            for half_life in (0.0, *POPULARITY_HALF_LIVES * self.has_times)
        }
        ndcg = {half_life: metrics["ndcg"][self.is_latest].mean() for half_life, metrics in by_half_life.items()}
        self._half_life = max(ndcg, key=ndcg.__getitem__)
        baselines = {"popular_": by_half_life[0]}
        if self.has_times:
            baselines["recent_"] = by_half_life[max(POPULARITY_HALF_LIVES, key=ndcg.__getitem__)]
        if not dataset.exclude_seen:
            baselines["repeat_"] = top_k.evaluate_counts(valid_history.count_repeats(), valid.positives, VALID_TOP)
        for prefix, metrics in baselines.items():
            self._baseline_scores |= top_k.average_metrics(metrics, prefix)

    @cached_property
    def sequence_dataset(self) -> RankingDataset:
        assert self._interactions and (train := self.dataset.history.timeline) and self.history.timeline
        encoder = self.encoder if self.previous else self.log.fit_encoder(with_history=True)
        return replace(
            self.dataset,
            layout=FieldLayout(encoder, self.users, self.items),
            train=Baskets.from_timeline(train, self._interactions.take(~self._is_holdout)),
            refit=Baskets.from_timeline(self.history.timeline, self._interactions) if self.refit else None,
        )

    def get_fixed_hyperparameters(self) -> Hyperparameters:
        values = get_parameter_values(self.parameters)
        names = [*get_parameter_values(Parameters()), *OBJECTIVE_PARAMETERS]
        fixed = {name: values[name] for name in names if values[name] is not None}
        if self.previous:
            inherited = {name: getattr(self.previous.model, name) for name in INHERITED_ON_UPDATE if name != "l2_reg"}
            epoch = SEQUENCE_UPDATE_EPOCHS if self.allows_history else UPDATE_EPOCHS
            fixed = inherited | self.previous.objective_parameters | {"epoch": epoch} | fixed
        sizes = {"feature_size": self.encoder.feature_size, "field_size": self.encoder.field_size}
        return fixed | sizes | {"loss_type": "mse", "random_seed": self.seed}

    @property
    def is_large(self) -> bool:
        """A large log converges in fewer epochs, and its validation curve is smoother."""
        return self.dataset.train.positives.nnz > 300_000

    def get_default_hyperparameters(self) -> Hyperparameters:
        return self.get_sequence_hyperparameters() if self.allows_history else self.get_grid_hyperparameters({})

    def get_sequence_hyperparameters(self) -> Hyperparameters:
        fixed = self.get_fixed_hyperparameters()
        assert (timeline := self.dataset.history.timeline)
        feature_count = fixed["feature_size"] + len(WINDOW_SIZES) * len(self.items)
        return (
            OBJECTIVE_PARAMETERS
            | {
                "use_history": True,
                "popularity_half_life": self._half_life,
                "embedding_size": int(np.clip(MAX_DEFAULT_TABLE_FLOATS // feature_count // 8 * 8, 16, 128)),
                "batch_size": int(np.clip(len(timeline.basket_start) // 50, 16, 512)),
                "epoch": 30 if self.valid and self.parameters.early_stopping else 10,
                # The validation curve's noise is inversely proportional to the root of the query count.
                "patience": int(np.clip(220 / math.sqrt(len(self.valid or ()) or 1), 3, 10)),
                "tolerance": 0.002,
                "learning_rate": LEARNING_RATES[fixed["optimizer_type"]],
                "use_attention": False,
            }
            | fixed
        )

    def get_grid_hyperparameters(self, grid_offsets: dict[str, int]) -> Hyperparameters:
        """Each default, times its factor in GRID_FACTORS to the power of its offset."""
        fixed, train, matrix = self.get_fixed_hyperparameters(), self.dataset.train, self.history.positives
        user_count, item_count = np.count_nonzero(np.diff(matrix.indptr)), np.count_nonzero(self.history.popularity)
        factors = {name: factor ** grid_offsets.get(name, 0) for name, factor in GRID_FACTORS.items()}
        # By default the negatives weigh 28 times as much as the positives. Ranking a user's own items needs far more.
        density, exclude_seen = matrix.nnz / (user_count * item_count), self.parameters.exclude_seen
        default_weight = min(1, 28 * density) if exclude_seen else float(train.positives.data.mean())
        negative_weight = fixed.get("unplayed_weight", default_weight * factors["unplayed_weight"])
        # L2 suppresses every singular value below it. This estimates the largest one of a random log.
        noise_level = math.sqrt(negative_weight * matrix.nnz) * (user_count**-0.5 + item_count**-0.5)
        noise_level *= 2 if self.layout.context_fields else 1
        default_l2 = self.previous.model.l2_reg if self.previous else 1.6 * noise_level
        l2 = fixed.get("l2_reg", default_l2 * factors["l2_reg"] * factors["unplayed_weight"] ** -0.25)
        model_class = self.parameters.model_class or AFM
        overrides_attention = (model_class._attention, model_class._score) != (AFM._attention, AFM._score)
        attention = fixed.get("use_attention", overrides_attention)
        embedding_size = np.clip(
            MAX_DEFAULT_TABLE_FLOATS // fixed["feature_size"] // 8 * 8, 16, 64 if attention else 96
        )
        return (
            OBJECTIVE_PARAMETERS
            | {
                "popularity_half_life": self._half_life,
                "embedding_size": int(embedding_size),
                "batch_size": int(np.clip(len(train) // max(14, train.positives.nnz // 40_000), 8, 4096)),
                "epoch": 40 if self.valid and self.parameters.early_stopping else 25,
                "patience": 3 if self.is_large else 7,
                "tolerance": 0.002,
                "learning_rate": 0.8 * LEARNING_RATES[fixed["optimizer_type"]],
                "l2_reg": l2,
                "l2_linear": 30 * l2,
                "l2_side": 256 * factors["l2_side"],
                "unplayed_weight": negative_weight,
                "temperature": None if overrides_attention else 1.0,  # at 1, attention stays almost uniform
                "use_attention": attention,
                "pretrain_epoch": 20 * attention,
            }
            | fixed
        )

    def search(self, cache: EngineCache) -> Trial | None:
        return RankingSearch(self).run(cache)

    def create_model(self, hyperparameters: Hyperparameters) -> AFM:
        use_history = hyperparameters["use_history"]
        layout = self.sequence_dataset.layout if use_history else self.layout
        parameters = {name: x for name, x in hyperparameters.items() if name not in (*OBJECTIVE_PARAMETERS, "members")}
        parameters |= {"feature_size": layout.encoder.feature_size, "field_size": layout.encoder.field_size}
        # Only ids start at random. The other features have low learning rates, and would keep their initial noise.
        is_id = np.zeros(layout.encoder.feature_size, bool)
        if use_history:
            is_id[layout.item_features[self.dataset.active_items]] = True
        else:
            for entities in self.users, self.items:
                is_id[layout.get_features([entities.name])[FIRST_KEY:]] = True
        model = self.initialize_model(TiedAFM if use_history else self.parameters.model_class, parameters, is_id)
        if previous := self.previous:
            add_item_offsets(model.engine, layout, -previous.popularity_offsets)
            fit_side_embeddings(model, previous.layout, previous.history, undo=True)
            if use_history:
                state, model = model.engine.get_state(), TiedAFM(**parameters)
                trained_items = np.flatnonzero(previous.history.popularity)
                model.engine.set_state(state | to_tied_weights(state, layout, trained_items))
        return model

    def create_objective(self, engine: Engine, hyperparameters: Hyperparameters) -> RankingObjective:
        if hyperparameters["use_history"]:
            return SequenceObjective(engine, hyperparameters, self.sequence_dataset)
        return SquaredLossObjective(engine, hyperparameters, self.dataset)

    def finalize(self, model: AFM, hyperparameters: Hyperparameters) -> Catalog:
        layout, values = self.layout, {name: hyperparameters[name] for name in OBJECTIVE_PARAMETERS}
        if values["use_history"]:
            layout, tied = self.sequence_dataset.layout, model.engine.get_state()
            state = {name: array for name, array in tied.items() if not name.startswith("window_")}
            state |= to_graph_weights(tied, layout, self.dataset.active_items)
            results, model = model.get_results(), AFM(**get_parameter_values(model, GraphParameters))
            model.engine.set_state(state)
            model.set_results(results)
        fit_side_embeddings(model, layout, self.history)
        # If nearly every user has a single item, there is nothing to learn or to validate but popularity.
        item_counts, weight = np.diff(self.history.positives.indptr), values["popularity_weight"]
        if np.sum(item_counts > 1) < min(10 * MIN_VALID_QUERIES, 0.1 * np.sum(item_counts > 0)):
            weight = POPULARITY_WEIGHTS[-1] if self.parameters.popularity_weight is None else weight
        offsets = self.history.compute_popularity_offsets(weight, values["popularity_half_life"])
        add_item_offsets(model.engine, layout, offsets)
        return Catalog(
            layout.encoder,
            self.target,
            model,
            users=self.users,
            items=self.items,
            history=self.history,
            schema=self.log.schema,
            objective_parameters=values,
            popularity_offsets=offsets,
        )

    def summarize(self, valid_scores: ScoredRows) -> dict[str, float]:
        recall, ndcg, _ = valid_scores
        return {"recall": float(recall.mean()), "ndcg": float(ndcg.mean()), **self._baseline_scores}
