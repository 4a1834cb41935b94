"""The recommender: from a log of interactions to each user's best items."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from afm_tf1.encoding.limits import CHUNK_ROWS
from afm_tf1.estimator_base import BaseAFMEstimator
from afm_tf1.explanation.explanation import Explanation, explain_rows
from afm_tf1.parameters import (
    Parameters,
    RecommenderParameters,
    document_parameters,
    get_parameter_values,
    validate_parameters,
)
from afm_tf1.persistence import archive
from afm_tf1.persistence.atomic_write import StrPath
from afm_tf1.recommendation.catalog import Catalog, Request, is_collection
from afm_tf1.recommendation.entities import EntityVocabulary, to_named_table
from afm_tf1.recommendation.history import InteractionHistory
from afm_tf1.recommendation.objective import OBJECTIVE_PARAMETERS
from afm_tf1.recommendation.schema import MAX_WEIGHT, LogSchema
from afm_tf1.recommendation.task import RankingTask
from afm_tf1.recommendation.top_k import check_top
from afm_tf1.runtime.parallel import limit_cores
from afm_tf1.tuning.background import MAX_BACKGROUND_ROWS, BackgroundSample
from afm_tf1.tuning.chunks import LabeledChunk

_update_locks = WeakKeyDictionary[object, threading.Lock]()  # by estimator, since a lock cannot be pickled


@document_parameters
@dataclass(eq=False, repr=False, kw_only=True)
class AFMRecommender(BaseAFMEstimator, RecommenderParameters):
    """Learns from a log that holds only positives: a row for each interaction of a user with an item.

    Each other column is the time, a weight, a side column or context. With times, a user's last items are fields.

    After `fit`: `model_` is the graph class, `encoder_` the FeatureEncoder,
    `params_` the parameters in effect, `best_epoch_` the epoch that was kept, and `valid_scores_` its recall and NDCG
    at 10, beside those of simple baselines.
    """

    def fit(
        self, X: Any, y: None = None, sample_weight: Any = None, users: Any = None, items: Any = None, X_val: Any = None
    ) -> Self:
        """Train from scratch.

        Args:
            X: The log: a frame with a row for each interaction.
            y: Must be None, since every row is a positive.
            sample_weight: The strength of each interaction, such as a count. A pair whose total is 0 or less is
                seen, but no positive.
            users, items: Frames of side columns, with a row for each id.
            X_val: A log to validate on. By default, part of `X` is held out.
        """
        valid = None if X_val is None else _split_log(X_val)
        return self.fit_chunks(_split_log(X, y, sample_weight), valid, users=users, items=items)

    def partial_fit(
        self, X: Any, y: None = None, sample_weight: Any = None, users: Any = None, items: Any = None
    ) -> Self:
        """Add interactions and new or changed side rows, given as for `fit`, and continue from the current weights."""
        chunks = _split_log(X, y, sample_weight)
        with _update_locks.setdefault(self, threading.Lock()):
            return self.fit_chunks(chunks, users=users, items=items, update=self.__sklearn_is_fitted__())

    def fit_chunks(
        self,
        chunks: Iterable[LabeledChunk],
        valid_chunks: Iterable[LabeledChunk] | None = None,
        *,
        users: Any = None,
        items: Any = None,
        update: bool = False,
        checkpoint_dir: StrPath | None = None,
    ) -> Self:
        """As `fit`, or with `update` as `partial_fit`, for a log in chunks that need not fit in memory together.

        The chunks are iterated several times. With `checkpoint_dir`, each epoch is saved, and a stopped run resumes.
        """
        validate_parameters(self)
        if self.eval_metric is not None or self.greater_is_better is not None:
            raise ValueError("a recommender always stops on NDCG, so it takes no `eval_metric` or `greater_is_better`")
        task = RankingTask(self, chunks, valid_chunks, self.catalog_ if update else None, (users, items))
        self._run_pipeline(task, checkpoint_dir)
        return self

    @property
    def catalog_(self) -> Catalog:
        return cast(Catalog, self._get_fitted_model())

    @property
    def params_(self) -> dict[str, Any]:
        return get_parameter_values(self.model_, Parameters) | self.catalog_.objective_parameters

    def recommend(
        self,
        users: Any = None,
        top: int = 10,
        candidates: Any = None,
        *,
        history: Any = None,
        exclude: Any = None,
        exclude_seen: bool | None = None,
    ) -> pd.DataFrame:
        """The best items for each user, as the columns user, item, rank and score.

        Args:
            users: Ids, or a frame that may also hold context and side columns. By default, every user of `history`,
                or without one every known user.
            top: The number of items for each user.
            candidates: Item ids, or a frame that may also hold side columns. By default, every known item.
            history: A frame of users, items and optional times, added to the stored interactions for this call.
                An unknown user is an anonymous visitor. A user's rows without times are one basket, the latest.
            exclude: A frame of pairs of a user and an item that are not to be recommended.
            exclude_seen: Overrides the model's parameter for this call.
        """
        options = {"history": history, "exclude": exclude, "exclude_seen": exclude_seen}
        frames = list(self.recommend_chunks(None if users is None else [users], top, candidates, **options))
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def recommend_chunks(
        self,
        chunks: Iterable[Any] | None = None,
        top: int = 10,
        candidates: Any = None,
        *,
        history: Any = None,
        exclude: Any = None,
        exclude_seen: bool | None = None,
    ) -> Iterator[pd.DataFrame]:
        """As `recommend`, with one result for each of `chunks`, which are values of `users`."""
        catalog, unknown_count = self.catalog_, 0
        with limit_cores(self.n_jobs):
            candidate_set = catalog.select_candidates(candidates)
        request = Request(
            check_top(top),
            candidate_set,
            self.exclude_seen if exclude_seen is None else exclude_seen,
            None if history is None else catalog.read_history(history),
            None if exclude is None else catalog.read_excluded(exclude, candidate_set),
        )
        for users in catalog.split_users(request.history) if chunks is None else chunks:
            with limit_cores(self.n_jobs):
                frame, count = catalog.recommend(users, request)
            unknown_count += count
            yield frame
        if unknown_count:
            message = (
                f"there are no known features for {unknown_count:,} of these users, so they get the most popular items"
            )
            warnings.warn(message, stacklevel=3)

    def similar_items(self, item: Any = None, top: int = 10, candidates: Any = None) -> pd.DataFrame:
        """The items with the highest cosine similarity, as the columns item, rank and similarity.

        Args:
            item: One id. With several ids, a frame, or by default every known item, a first column `query` has the id.
            top: The number of items for each query.
            candidates: As for `recommend`.
        """
        catalog = self.catalog_
        with limit_cores(self.n_jobs):
            similar = catalog.find_similar(item, check_top(top), catalog.select_candidates(candidates))
        return similar if item is None or is_collection(item) else similar.drop(columns="query")

    def evaluate(self, X: Any, top: int = 10, candidates: Any = None) -> dict[str, float]:
        """Recall and NDCG of `recommend` with this `top` and these `candidates`, against the later log `X`."""
        return self.evaluate_chunks(_split_log(X), top, candidates)

    def evaluate_chunks(
        self, chunks: Iterable[LabeledChunk], top: int = 10, candidates: Any = None, with_popular: bool = False
    ) -> dict[str, float]:
        """As `evaluate`, for a log in `chunks`. `with_popular` adds the metrics of the most popular items."""
        catalog = self.catalog_
        with limit_cores(self.n_jobs):
            request = Request(check_top(top), catalog.select_candidates(candidates), self.exclude_seen)
            scores = catalog.evaluate(chunks, request)
        return {name: x for name, x in scores.items() if with_popular or not name.startswith("popular_")}

    def score(self, X: Any, y: None = None) -> float:
        """NDCG at 10 against the later log `X`, for scikit-learn's model selection."""
        return self.evaluate(X)["ndcg"]

    def predict(self, X: Any) -> np.ndarray:
        """The score of each row of `X`, a frame of users and items with any context."""
        with limit_cores(self.n_jobs):
            return self._get_fitted_model().raw_scores(self.catalog_.complete_pairs(X), None)

    def complete_pairs(self, X: Any, history: Any = None) -> pd.DataFrame:
        """The rows that the graph scores, for `predict`, `explain` or an exported model.

        Args:
            X: A frame of users and items. Their side columns and history fields are added.
            history: As for `recommend`, for a model that has history fields.
        """
        catalog = self.catalog_
        if history is not None and not catalog.layout.history_fields:
            raise ValueError("this model has no history fields, so only `recommend` takes a `history`")
        return catalog.complete_pairs(X, None if history is None else catalog.read_history(history))

    def explain(self, X: Any) -> Explanation:
        """Decompose the scores of `predict(X)`. Contributions are relative to an average user and item.

        The result's `history` has the columns row, item and contribution: each row's earlier items, largest first.
        """
        catalog, rng = self.catalog_, np.random.default_rng(0)
        vocabularies = catalog.layout.users, catalog.layout.items
        random_pairs = pd.DataFrame(
            {entities.name: rng.choice(entities.ids, MAX_BACKGROUND_ROWS) for entities in vocabularies}
        )
        background = BackgroundSample(self.encoder_.encode(catalog.complete_pairs(random_pairs)), weight=1.0, lift=0.0)
        with limit_cores(self.n_jobs):
            explanation = explain_rows(replace(catalog, background=background), pairs := catalog.complete_pairs(X))
            explanation.history = catalog.attribute_to_history(pairs)  # type: ignore[attr-defined]
        return explanation

    def embeddings(self, column: str | int) -> pd.DataFrame:
        """A row for each value of the column, which may be "user" or "item" whatever the log calls those."""
        layout = self.catalog_.layout
        roles = {entities.role: entities for entities in (layout.users, layout.items)}
        entities = {**roles, **{entities.name: entities for entities in roles.values()}}.get(str(column))
        vectors = super().embeddings(entities.name if entities else column)
        return vectors.set_axis(vectors.index.astype(str)) if entities and entities.ids.dtype == object else vectors

    def _pack(self) -> tuple[archive.Header, archive.Arrays]:
        (header, arrays), catalog = super()._pack(), self.catalog_
        (users, user_arrays), (items, item_arrays) = catalog.users.pack(), catalog.items.pack()
        header["recommender"] = users | items | catalog.objective_parameters | {"schema": catalog.schema.pack()}
        stored = user_arrays | item_arrays | catalog.history.pack() | {"popularity_offsets": catalog.popularity_offsets}
        return header, arrays | archive.add_prefix("history", stored)

    @classmethod
    def from_archive(cls, header: archive.Header, arrays: archive.Arrays) -> Self:
        """Format version 2 has no schema, times or popularity offsets."""
        estimator, stored = super().from_archive(header, arrays), header["recommender"]
        fitted, arrays = estimator.fitted_model_, archive.select_prefix("history", arrays)
        users, items = (
            EntityVocabulary.unpack(role, stored, arrays).drop_unused_values(fitted.encoder)
            for role in ("user", "item")
        )
        estimator.fitted_model_ = Catalog(
            fitted.encoder,
            fitted.target,
            fitted.model,
            users=users,
            items=items,
            history=InteractionHistory.unpack(arrays, (len(users), len(items))),
            schema=LogSchema.unpack(stored["schema"]) if "schema" in stored else LogSchema(),
            objective_parameters={name: stored.get(name, default) for name, default in OBJECTIVE_PARAMETERS.items()},
            popularity_offsets=arrays.get("popularity_offsets", np.zeros(len(items), np.float32)),
        )
        return estimator


def _split_log(X: Any, y: None = None, sample_weight: Any = None) -> list[LabeledChunk]:
    if y is not None:
        raise ValueError("a recommender takes no labels, as every row is a positive: pass counts as sample_weight")
    if not len(table := to_named_table(X, "the log")):
        raise ValueError("the log has no rows")
    weights = np.ones(len(table)) if sample_weight is None else np.asarray(sample_weight, np.float64)
    if weights.shape != (len(table),):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {len(table)} rows")
    for row in np.flatnonzero(~(np.abs(weights) < MAX_WEIGHT)):
        raise ValueError(f"sample_weight, row {row}: {weights[row]} is not a finite number")
    log = LabeledChunk(table, pd.Series(np.ones(len(table), np.int8)), weights.astype(np.float32))
    return [log.take(slice(start, start + CHUNK_ROWS)) for start in range(0, len(table), CHUNK_ROWS)]
