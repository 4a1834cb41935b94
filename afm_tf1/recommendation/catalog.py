"""A fitted recommender: it takes ids, side columns and histories, and returns ranked ids."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from afm_tf1.encoding.cells import TEXT
from afm_tf1.encoding.rows import Rows, compute_offsets
from afm_tf1.encoding.table import Table
from afm_tf1.explanation.embeddings import sum_embeddings, to_sparse_matrix
from afm_tf1.recommendation import top_k
from afm_tf1.recommendation.cold_start import HistoryRegression, normalize_counts
from afm_tf1.recommendation.cross_scoring import concatenate_fields
from afm_tf1.recommendation.entities import (
    EntityVocabulary,
    get_keys,
    infer_id_types,
    restore_ids,
    to_arrow_frame,
    to_named_table,
)
from afm_tf1.recommendation.history import InteractionHistory, expand_ranges
from afm_tf1.recommendation.interactions import (
    REPEAT_FIELD,
    WINDOW_FIELDS,
    FieldLayout,
    Interactions,
    create_blank_frame,
)
from afm_tf1.recommendation.objective import get_repeat_biases
from afm_tf1.recommendation.schema import LogSchema, drop_blank_ids
from afm_tf1.recommendation.top_k import Ranker, Ranking
from afm_tf1.tuning.chunks import LabeledChunk, select_column
from afm_tf1.tuning.fitted_model import FittedModel

USERS_PER_CHUNK = 20_000


@dataclass(frozen=True)
class EntityBatch:
    """The users or the items that a caller names."""

    ids: np.ndarray  # as given
    keys: np.ndarray  # as text
    codes: np.ndarray  # -1 for one that the vocabulary lacks
    rows: Rows
    is_described: np.ndarray  # whether the model knows its id or any of its side columns

    def take(self, which: np.ndarray) -> EntityBatch:
        return EntityBatch(
            self.ids[which], self.keys[which], self.codes[which], self.rows.take(which), self.is_described[which]
        )


@dataclass(frozen=True)
class CandidateSet:
    """The items to choose from."""

    items: EntityBatch
    ranker: Ranker
    is_whole_catalog: bool

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        return pd.Index(self.items.keys, dtype=object).get_indexer(pd.Index(keys, dtype=object))

    def select_columns(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """From N x items to N x candidates. A new item gets an empty column."""
        if self.is_whole_catalog:
            return matrix
        padded = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], matrix.shape[1] + 1))
        return padded[:, self.items.codes]

    def select_values(self, by_item: np.ndarray) -> np.ndarray:
        return np.append(by_item, 0)[self.items.codes]


class NewInteractions(NamedTuple):
    """The rows of a `history` argument whose item is known."""

    users: EntityBatch  # of all rows, each once, in order of appearance
    user_keys: np.ndarray
    item: np.ndarray
    weight: np.ndarray
    time: np.ndarray


class Request(NamedTuple):
    """What applies to all users of one call."""

    top: int
    candidates: CandidateSet
    exclude_seen: bool
    history: NewInteractions | None = None
    excluded: tuple[np.ndarray, np.ndarray] | None = None  # user keys, and indices of candidates


@dataclass(frozen=True, kw_only=True)
class Catalog(FittedModel):
    users: EntityVocabulary
    items: EntityVocabulary
    history: InteractionHistory
    schema: LogSchema
    objective_parameters: dict[str, Any]
    popularity_offsets: np.ndarray  # the part of each item's first-order weight that was added after training

    @cached_property
    def layout(self) -> FieldLayout:
        return FieldLayout(self.encoder, self.users, self.items)

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}  # without what is cached

    def _read_ids(self, table: Table, entities: EntityVocabulary, source: str) -> tuple[EntityBatch, np.ndarray]:
        """The distinct ids of `table`, with their stored side columns, and each row's index among them."""
        cells = select_column(table, entities.name, entities.role, source)
        codes, keys = self.layout.resolve_values(cells, entities)
        ids = entities.ids[codes]
        if (codes < 0).any():
            ids = restore_ids(keys, np.where(codes < 0, infer_id_types(table, cells), entities.id_types[codes]))
        rows = self._stored_rows[entities.role].take(codes % (len(entities) + 1))
        return EntityBatch(ids, keys, codes, rows, codes >= 0), cells.codes

    def _select_entities(self, entities: EntityVocabulary, given: Any) -> tuple[EntityBatch, Table]:
        """From ids, or from a frame whose side columns override the side table's."""
        if not _is_frame(given):
            is_array = hasattr(given, "__array__")
            values = np.atleast_1d(given) if is_array else list(given) if is_collection(given) else [given]
            given = pd.DataFrame({entities.name: values})
        layout, table = self.layout, to_named_table(given, source := f"the {entities.role}s")
        has_sides = bool(set(table.names) & set(entities.side_names))
        if has_sides and entities.name not in table.names:
            ids, keys, codes = np.full(len(table), None), np.full(len(table), "", object), np.full(len(table), -1)
        else:
            distinct, indices = self._read_ids(table, entities, source)
            if not has_sides:
                return distinct.take(indices), table
            ids, keys, codes = distinct.ids[indices], distinct.keys[indices], distinct.codes[indices]
        frame = entities.to_frame(codes)
        frame[entities.side_names] = layout.override_columns(table, frame[entities.side_names])
        filled = [(get_keys(cells) != "")[cells.codes] for cells in Table(frame).select(list(frame), list(frame))]
        rows = self.encoder.encode_columns(frame, layout.get_fields(entities))
        return EntityBatch(ids, keys, codes, rows, np.any(filled, axis=0)), table

    @cached_property
    def _stored_rows(self) -> dict[str, Rows]:
        """Each known id's row, and then a blank one."""
        return {x.role: self.layout.encode(x, np.append(np.arange(len(x)), -1)) for x in (self.users, self.items)}

    @cached_property
    def _all_candidates(self) -> CandidateSet:
        codes, rows = np.arange(len(self.items)), self.layout.item_rows
        items = EntityBatch(self.items.ids, self.items.keys.to_numpy(), codes, rows, codes >= 0)
        return CandidateSet(items, Ranker(self.model.engine, rows, self.model.use_attention), True)

    def select_candidates(self, candidates: Any) -> CandidateSet:
        if candidates is None:
            return self._all_candidates
        items = self._select_described_items(candidates, "`candidates`")
        if len(repeated := items.ids[pd.Index(items.ids).duplicated()].tolist()):
            raise ValueError(f"`candidates` needs one row for each {self.items.name!r}, but repeats {repeated[0]!r}")
        return CandidateSet(items, Ranker(self.model.engine, items.rows, self.model.use_attention), False)

    def _select_described_items(self, given: Any, source: str) -> EntityBatch:
        items, _ = self._select_entities(self.items, given)
        if not len(items.ids):
            raise ValueError(f"there are no {source}")
        if unknown := items.ids[~items.is_described].tolist():
            if not items.is_described.any():
                raise ValueError(f"unknown item {unknown[0]!r} in {source}: a new one needs side columns")
            message = f"skipped {len(unknown):,} of the {source}, such as {unknown[0]!r}: a new item needs side columns"
            warnings.warn(message, stacklevel=2)
        return items.take(np.flatnonzero(items.is_described))

    def read_history(self, history: Any) -> NewInteractions:
        table = to_named_table(history, "`history`")
        users, indices = self._read_ids(table, self.users, "`history`")
        user_keys, (items, _) = users.keys[indices], self.layout.resolve_ids(table, self.items, "`history`")
        weights, is_usable = self.schema.read_weights(table), (items >= 0) & (user_keys != "")
        if not is_usable.all():
            message = f"skipped {np.sum(~is_usable):,} rows of `history` that have no user or an unknown item"
            warnings.warn(message, stacklevel=2)
        first_rows = np.sort(np.unique(pd.factorize(user_keys)[0], return_index=True)[1])
        columns = (x[is_usable] for x in (user_keys, items, weights, self.schema.read_times(table)))
        return NewInteractions(users.take(indices[first_rows[user_keys[first_rows] != ""]]), *columns)

    def read_excluded(self, exclude: Any, candidates: CandidateSet) -> tuple[np.ndarray, np.ndarray]:
        table = to_named_table(exclude, "`exclude`")
        user_keys, item_keys = (self.layout.resolve_ids(table, x, "`exclude`")[1] for x in (self.users, self.items))
        indices = candidates.find_indices(item_keys)
        return user_keys[indices >= 0], indices[indices >= 0]

    def _select_history(self, codes: np.ndarray, keys: np.ndarray, new: NewInteractions | None) -> InteractionHistory:
        """The stored and the `new` interactions of each of these users."""
        history = self.history.take(codes)
        if new is None:
            return history
        user, rows = _join_keys(keys, new.user_keys)
        columns = new.item[rows], new.weight[rows], new.time[rows], np.zeros(len(rows), np.int32)
        return history.add(Interactions(user, *columns, self.layout.blank_context), history.weights.shape)

    @cached_property
    def _history_regression(self) -> HistoryRegression:
        return HistoryRegression(self.model, self.layout, self.history)

    @cached_property
    def _repeat_biases(self) -> np.ndarray:
        return get_repeat_biases(self.model.engine, self.layout)

    @cached_property
    def _recent_popularity(self) -> np.ndarray:
        return self.history.compute_popularity(self.objective_parameters["popularity_half_life"]) / len(self.users)

    def _rank(self, users: EntityBatch, contexts: Table | None, request: Request) -> tuple[Ranking, int]:
        """Also returns the number of users of whom nothing is known. Those get the most popular items."""
        layout, rows, candidates = self.layout, users.rows, request.candidates
        history = self._select_history(users.codes, users.keys, request.history)
        if layout.context_fields and len(rows):
            blanks = layout.blank_context.take(np.zeros(len(rows), np.intp))
            rows = concatenate_fields(rows, layout.encode_contexts(contexts) if contexts else blanks)
        if layout.history_fields:
            rows = concatenate_fields(rows, history.encode_windows(layout))
        elif request.history:
            rows = concatenate_fields(
                rows, self._history_regression.encode_change(self.history.take(users.codes), history)
            )
        offsets = candidates.select_columns(history.compute_score_offsets(self._repeat_biases, request.exclude_seen))
        if request.excluded:
            user, pair = _join_keys(users.keys, request.excluded[0])
            offsets += sparse.csr_array((np.full(len(user), -np.inf), (user, request.excluded[1][pair])), offsets.shape)
        is_known = users.is_described | (np.diff(history.positives.indptr) > 0)
        if is_known.all():
            return top_k.concatenate_rankings(candidates.ranker.rank(rows, request.top, offsets)), 0

        known, unknown = np.flatnonzero(is_known), np.flatnonzero(~is_known)
        ranking = top_k.concatenate_rankings(candidates.ranker.rank(rows.take(known), request.top, offsets[known]))
        popularity, offsets = candidates.select_values(self._recent_popularity), offsets[unknown]
        popular = np.argsort(-popularity, kind="stable")[: request.top + np.diff(offsets.indptr).max()]
        fallback = top_k.rank_scores(
            self.model.engine, popularity[popular] + offsets[:, popular].toarray(), request.top
        )
        fallback = fallback._replace(context=unknown[fallback.context], candidate=popular[fallback.candidate])
        merged = top_k.concatenate_rankings([ranking._replace(context=known[ranking.context]), fallback])
        order = np.argsort(merged.context, kind="stable")
        return Ranking(*(part[order] for part in merged)), len(unknown)

    def split_users(self, history: NewInteractions | None) -> list[Any]:
        """In chunks: the users of `history`, or without one all known users."""
        count = len(history.users.ids if history else self.users)
        chunks = np.array_split(np.arange(count), max(1, -(-count // USERS_PER_CHUNK)))
        return [history.users.take(chunk) if history else self.users.ids[chunk] for chunk in chunks]

    def recommend(self, given: Any, request: Request) -> tuple[pd.DataFrame, int]:
        """Also returns how many users got the most popular items. For a frame, the index is the row's index in it."""
        users, table = (given, None) if isinstance(given, EntityBatch) else self._select_entities(self.users, given)
        ranking, unknown_count = self._rank(users, table if _is_frame(given) else None, request)
        ids = {
            self.users.name: users.ids[ranking.context],
            self.items.name: request.candidates.items.ids[ranking.candidate],
        }
        columns = ids | {"rank": ranking.rank + 1, "score": ranking.out}
        return pd.DataFrame(columns, ranking.context if _is_frame(given) else None, copy=False), unknown_count

    def _read_positives(self, chunks: Iterable[LabeledChunk]) -> Iterator[pd.DataFrame]:
        names = [self.users.name, self.items.name, *self.users.side_names, *self.layout.context_fields]
        for chunk in drop_blank_ids(chunks, {x.role: x.name for x in (self.users, self.items)}):
            table = Table(chunk.X)
            frame = to_arrow_frame(table, [name for name in names if name in table.names])
            frame[self.layout.context_fields] = self.layout.override_columns(
                table, create_blank_frame(self.layout.context_fields, len(table))
            )
            yield frame[self.schema.apply_weights(chunk).weight > 0]

    def evaluate(self, chunks: Iterable[LabeledChunk], request: Request) -> dict[str, float]:
        """An unknown item counts as a miss, unless the caller restricted the candidates."""
        layout, candidates, log = self.layout, request.candidates, Table(pd.concat(self._read_positives(chunks)))
        (user_codes, user_keys), (item_codes, item_keys) = (
            layout.resolve_ids(log, x, "the log") for x in (self.users, self.items)
        )
        column, seen = candidates.find_indices(item_keys), top_k.to_exclusion_offsets(self.history.weights)
        is_relevant = (column >= 0) | candidates.is_whole_catalog
        if request.exclude_seen and len(known := np.flatnonzero((user_codes >= 0) & (item_codes >= 0))):
            is_relevant[known] &= seen[user_codes[known], item_codes[known]] == 0
        if not is_relevant.any():
            raise ValueError(
                "no interaction is left to evaluate: each is of an item that its user has seen, or of no candidate"
            )
        # A query is a user in a context, with the side columns of its first row.
        log, query = log[np.flatnonzero(is_relevant)], pd.factorize(user_keys[is_relevant])[0].astype(np.uint64)
        if layout.context_fields:
            query += layout.hash_contexts(layout.encode_contexts(log))
        _, first, query = np.unique(query, return_index=True, return_inverse=True)
        column = np.where(column < 0, len(candidates.items.ids) + pd.factorize(item_keys)[0], column)[is_relevant]
        truth = sparse.csr_array(
            (np.ones(len(query)), (query, column)), (len(first), len(candidates.items.ids) + len(item_keys))
        )
        users, contexts = self._select_entities(self.users, log[first])
        metrics = top_k.evaluate_ranking(self._rank(users, contexts, request)[0], truth, request.top)
        seen = candidates.select_columns(top_k.to_exclusion_offsets(self.history.take(users.codes).weights))
        popularity = candidates.select_values(self.history.popularity)
        popular = top_k.evaluate_popularity(popularity, truth, seen if request.exclude_seen else None, request.top)
        return top_k.average_metrics(metrics) | top_k.average_metrics(popular, "popular_")

    def find_similar(self, given: Any, top: int, candidates: CandidateSet) -> pd.DataFrame:
        """With the columns query, item, rank and similarity."""

        def compute_unit_vectors(items: EntityBatch) -> np.ndarray:
            vectors = sum_embeddings(self.model, items.rows)
            return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)

        queries = self._all_candidates.items if given is None else self._select_described_items(given, "query items")
        query_vectors, vectors = compute_unit_vectors(queries), compute_unit_vectors(candidates.items)
        own_index, rankings = candidates.find_indices(queries.keys), []
        for start in range(0, len(query_vectors), step := max(1, top_k.TILE_FLOATS // len(vectors))):
            similarity = np.clip(query_vectors[start : start + step] @ vectors.T, -1, 1)
            similarity[own_index[start : start + step, None] == np.arange(len(vectors))] = -np.inf
            rankings.append(top_k.rank_scores(self.model.engine, similarity, top, start))
        ranking = top_k.concatenate_rankings(rankings)
        ids = {"query": queries.ids[ranking.context], self.items.name: candidates.items.ids[ranking.candidate]}
        return pd.DataFrame(ids | {"rank": ranking.rank + 1, "similarity": ranking.out})

    def complete_pairs(self, X: Any, new: NewInteractions | None = None) -> pd.DataFrame:
        """Pairs of a user and an item, with every column that the model reads."""
        layout, table = self.layout, to_named_table(X, "the pairs")
        (users, keys), (items, pair_item_keys) = (
            layout.resolve_ids(table, x, "the log") for x in (self.users, self.items)
        )
        parts = [
            self.users.to_frame(users),
            self.items.to_frame(items),
            create_blank_frame(layout.context_fields, len(table)),
        ]
        frame = pd.concat(parts, axis=1)
        if layout.history_fields:
            _, first, user_index = np.unique(pd.factorize(keys)[0], return_index=True, return_inverse=True)
            history = self._select_history(users[first], keys[first], new)
            item_keys = pa.array(self.items.keys.to_numpy()[history.windows.indices], TEXT)
            lists = pa.LargeListArray.from_arrays(history.windows.indptr.astype(np.int64), item_keys)
            for window, name in enumerate(WINDOW_FIELDS):
                frame[name] = pd.arrays.ArrowExtensionArray(lists.take(user_index * len(WINDOW_FIELDS) + window))
            if REPEAT_FIELD in layout.history_fields and len(table):
                levels = history.repeat_levels[user_index, items] * (items >= 0)
                frame[REPEAT_FIELD] = np.where(levels > 0, levels.astype(str), "")
        return layout.override_columns(table, frame).assign(**{self.users.name: keys, self.items.name: pair_item_keys})

    def attribute_to_history(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """For completed `pairs`: each earlier item's term in the interaction of the history with the row's item."""
        layout = self.layout
        candidates = sum_embeddings(self.model, self.encoder.encode_columns(pairs, layout.get_fields(self.items)))
        if layout.history_fields:
            entries = to_sparse_matrix(self.encoder.encode_columns(pairs, WINDOW_FIELDS), self.encoder.feature_size)
            entries = entries[:, (features := layout.window_features[:, :-1].ravel())].tocoo()
            vectors = self.model.engine.get_state(["feature_embedding"])["feature_embedding"][features[entries.col]]
        else:
            users, _ = layout.resolve_ids(Table(pairs), self.users, "the pairs")
            entries = normalize_counts(self.history.take(users).positives).tocoo()
            vectors = self._history_regression.item_effects[entries.col]
        terms = entries.data * np.einsum("nk,nk->n", vectors, candidates[entries.row], dtype=float)
        sums = sparse.csr_array(
            (terms, (entries.row, entries.col % len(self.items))), (len(pairs), len(self.items))
        ).tocoo()
        order = np.lexsort((-sums.data, sums.row))
        columns = {"row": sums.row, self.items.name: self.items.ids[sums.col], "contribution": sums.data}
        return pd.DataFrame({name: column[order] for name, column in columns.items()})


def _join_keys(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each two equal keys, one from each array."""
    codes, distinct = pd.factorize(np.concatenate([left, right]))
    order = np.argsort(right_codes := codes[len(left) :], kind="stable")
    start = compute_offsets(np.bincount(right_codes, minlength=len(distinct)))
    offsets, matches = expand_ranges(start[codes[: len(left)]], start[codes[: len(left)] + 1])
    return np.repeat(np.arange(len(left)), np.diff(offsets)), order[matches]


def _is_frame(given: Any) -> bool:
    return hasattr(given, "columns") or isinstance(given, Table)


def is_collection(ids: Any) -> bool:
    return _is_frame(ids) or (np.iterable(ids) and not isinstance(ids, str | bytes))
