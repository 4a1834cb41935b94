"""A log as queries: each is a user in a context, with the items of its interactions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from afm_tf1.datasets import Examples
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.categories import FIRST_KEY, CategoryEncoder, ListEncoder
from afm_tf1.encoding.cells import Cells
from afm_tf1.encoding.rows import Rows, concatenate_rows
from afm_tf1.encoding.table import Table
from afm_tf1.explanation.embeddings import to_sparse_matrix
from afm_tf1.recommendation.cross_scoring import concatenate_fields
from afm_tf1.recommendation.entities import EntityVocabulary, get_keys, to_arrow_frame
from afm_tf1.recommendation.schema import LogSchema
from afm_tf1.tuning.chunks import LabeledChunk, hash_rows, select_column

WINDOW_SIZES = (1, 3, 10, 50)  # each history field is a list of this many of the user's last items
WINDOW_FIELDS = [f"history_{size}" for size in WINDOW_SIZES]
REPEAT_FIELD = "history_repeats"  # how often and how recently the user had the row's item; blank if never
REPEAT_LEVELS = range(1, 17)


@dataclass(frozen=True)
class Queries(Examples):
    """`weight` is each query's fraction of its user's interactions. The labels are not used."""

    user: np.ndarray
    positives: sparse.csr_array  # queries x items

    def take(self, which: np.ndarray | slice) -> Queries:
        return Queries(
            self.rows.take(which), self.label[which], self.weight[which], self.user[which], self.positives[which]
        )


@dataclass(frozen=True)
class Interactions:
    """A log's rows, as codes."""

    user: np.ndarray
    item: np.ndarray
    weight: np.ndarray
    time: np.ndarray  # NaN if the log has none
    context: np.ndarray  # a row of `contexts`
    contexts: Rows  # the distinct ones, after the blank one

    def __len__(self) -> int:
        return len(self.user)

    def take(self, which: np.ndarray) -> Interactions:
        return replace(self, **{x: getattr(self, x)[which] for x in ("user", "item", "weight", "time", "context")})

    def to_queries(self, user_rows: Rows, item_count: int) -> Queries:
        pairs, query = np.unique(self.user.astype(np.int64) * len(self.contexts) + self.context, return_inverse=True)
        user, context = np.divmod(pairs, len(self.contexts))
        positives = sparse.csr_array((self.weight, (query, self.item)), (len(pairs), item_count))
        rows, ones = (
            concatenate_fields(user_rows.take(user), self.contexts.take(context)),
            np.ones(len(pairs), np.float32),
        )
        return Queries(rows, ones, ones, user, positives)


@dataclass(frozen=True)
class FieldLayout:
    """Which of the encoder's columns belong to the user, the item, the history and the context."""

    encoder: FeatureEncoder
    users: EntityVocabulary
    items: EntityVocabulary

    def get_fields(self, entities: EntityVocabulary) -> list[str]:
        return [name for name in (entities.name, *entities.side_names) if name in self.encoder.field_names]

    @cached_property
    def history_fields(self) -> list[str]:
        """Empty for a model that does not use order."""
        lists = {column.name for column in self.encoder.columns_ if isinstance(column, ListEncoder)}
        if not lists.issuperset(WINDOW_FIELDS):
            return []
        return [name for name in (*WINDOW_FIELDS, REPEAT_FIELD) if name in self.encoder.field_names]

    @cached_property
    def context_fields(self) -> list[str]:
        others = self.get_fields(self.users) + self.get_fields(self.items) + self.history_fields
        return [name for name in self.encoder.field_names if name not in others]

    @cached_property
    def item_features(self) -> np.ndarray:
        """The feature of each item's id."""
        return self._encode_values(self.items.name, self.items.keys)

    @cached_property
    def window_features(self) -> np.ndarray:
        """Windows x (items + 1): each item's feature in each window, and then the feature of an empty window."""
        lists = [*([key] for key in self.items.keys), []]
        return np.stack([self._encode_values(name, lists) for name in WINDOW_FIELDS])

    @cached_property
    def window_field_indices(self) -> np.ndarray:
        return np.array([self.encoder.field_names.index(name) for name in WINDOW_FIELDS], np.uint8)

    @cached_property
    def repeat_features(self) -> np.ndarray:
        """The feature of each of REPEAT_LEVELS, or none."""
        has_repeats = REPEAT_FIELD in self.history_fields
        return self._encode_values(REPEAT_FIELD, REPEAT_LEVELS) if has_repeats else np.empty(0, np.int32)

    def _encode_values(self, name: str, values: Any) -> np.ndarray:
        return self.encoder.encode_columns(pd.DataFrame({name: values}), [name]).index

    def get_features(self, names: Sequence[str]) -> np.ndarray:
        """The features of these fields."""
        fields = [
            self.encoder.features_[self.encoder.field_names.index(name)]
            for name in names
            if name in self.encoder.field_names
        ]
        return np.concatenate([np.empty(0, np.int32), *fields])

    def encode(self, entities: EntityVocabulary, codes: np.ndarray) -> Rows:
        return self.encoder.encode_columns(entities.to_frame(codes), self.get_fields(entities))

    def resolve_ids(self, table: Table, entities: EntityVocabulary, source: str) -> tuple[np.ndarray, np.ndarray]:
        """Each row's code, or -1, and its key. A known id has the key that training gave it."""
        cells = select_column(table, entities.name, entities.role, source)
        codes, keys = self.resolve_values(cells, entities)
        return codes[cells.codes], keys[cells.codes]

    def resolve_values(self, cells: Cells, entities: EntityVocabulary) -> tuple[np.ndarray, np.ndarray]:
        """As `resolve_ids`, for each distinct value."""
        codes = entities.find_codes(keys := get_keys(cells))
        if len(unknown := np.flatnonzero(codes < 0)):  # the encoder knows which other spellings can mean only one id
            column = self.encoder.columns_[self.encoder.field_names.index(entities.name)]
            assert isinstance(column, CategoryEncoder)
            features = column.lookup(cells.keys.take(unknown))
            if matches := [column.keys[feature - FIRST_KEY] for feature in features if feature >= FIRST_KEY]:
                codes[unknown[features >= FIRST_KEY]] = entities.find_codes(np.array(matches, object))
        return codes, np.where(codes < 0, keys, entities.keys.to_numpy()[codes])

    @cached_property
    def user_rows(self) -> Rows:
        return self.encode(self.users, np.arange(len(self.users)))

    @cached_property
    def item_rows(self) -> Rows:
        return self.encode(self.items, np.arange(len(self.items)))

    @cached_property
    def blank_context(self) -> Rows:
        return self.encode_contexts(Table(pd.DataFrame(index=[0])))

    def encode_contexts(self, table: Table) -> Rows:
        """A column that the table lacks is blank."""
        has_all_columns = set(self.context_fields) <= set(table.names)
        cells = (
            table
            if has_all_columns
            else self.override_columns(table, create_blank_frame(self.context_fields, len(table)))
        )
        return self.encoder.encode_columns(cells, self.context_fields)

    def override_columns(self, table: Table, known: pd.DataFrame) -> pd.DataFrame:
        """`known`, with each column that `table` also has taken from `table`."""
        folded = {name.strip().casefold(): name for name in table.names if name not in self.encoder.input_names_}
        for name in known:
            if name not in table.names and (other := folded.get(name.strip().casefold())):
                raise ValueError(f"the data has no column {name!r}; did you mean {other!r}?")
        override_frame = to_arrow_frame(table, [name for name in known if name in table.names])
        return pd.DataFrame(dict(known) | dict(override_frame), known.index)

    def read(self, chunks: Iterable[LabeledChunk], schema: LogSchema) -> Interactions:
        """An id that the vocabularies lack has the code -1."""
        parts, contexts, keys = [], [self.blank_context], [np.zeros(1, np.uint64)]
        for chunk in chunks:
            context: np.ndarray = np.zeros(len(chunk), np.int32)
            if self.context_fields:
                rows = self.encode_contexts(Table(chunk.X))
                hashes, first, context = np.unique(self.hash_contexts(rows), return_index=True, return_inverse=True)
                context = (context + sum(map(len, keys))).astype(np.int32)
                contexts.append(rows.take(first))
                keys.append(hashes - self.hash_contexts(self.blank_context))  # the blank one is 0, and sorts first
            codes = self.users.encode_ids(chunk.X), self.items.encode_ids(chunk.X)
            parts.append((*codes, chunk.weight, schema.read_times(Table(chunk.X)), context))
        user, item, weight, time, context = map(np.concatenate, zip(*parts, strict=True))
        _, first, distinct = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
        context = distinct.astype(np.int32)[context]
        return Interactions(user, item, weight, time, context, concatenate_rows(contexts).take(first))

    def hash_contexts(self, rows: Rows) -> np.ndarray:
        return hash_rows(to_sparse_matrix(rows, self.encoder.feature_size))

    def build_training_queries(self, totals: sparse.csr_array, interactions: Interactions, repeats: bool) -> Queries:
        """Each user with all of their items in a blank context, and then in each context of `interactions`.

        A pair counts by the logarithm of its total weight, or by that weight if `repeats` are to be predicted too.
        Its contexts share that.
        """
        confidence = totals.copy()
        confidence.data /= np.median(totals.data)
        if not repeats:
            # Down-weight the interactions of very active users and of very popular items.
            by_user, by_item = np.diff(totals.indptr), np.bincount(totals.indices)
            rarity = (np.repeat(by_user, by_user) * by_item[totals.indices].astype(float)) ** -0.22
            confidence.data = (np.log2(1 + confidence.data) * rarity / rarity.mean()).astype(np.float32)
        pairs, interactions = (
            confidence.tocoo(),
            interactions.take((interactions.context > 0) & (interactions.weight > 0)),
        )
        interactions = interactions.take(gather_entries(totals, interactions) > 0)
        weight = interactions.weight * (gather_entries(confidence, interactions) / gather_entries(totals, interactions))
        overall = pairs.row, pairs.col, np.zeros(pairs.nnz, np.int32), pairs.data
        in_context = interactions.user, interactions.item, interactions.context, weight
        user, item, context, weight = map(np.concatenate, zip(overall, in_context, strict=True))
        unordered = Interactions(user, item, weight, np.full(len(user), np.nan), context, interactions.contexts)
        queries = unordered.to_queries(self.user_rows, len(self.items))
        fraction = queries.positives.sum(axis=1) / confidence.sum(axis=1)[queries.user]
        return replace(queries, weight=fraction.astype(np.float32))


def create_blank_frame(names: Sequence[str], rows: int) -> pd.DataFrame:
    return pd.DataFrame(np.nan, range(rows), names)


def gather_entries(matrix: sparse.csr_array, interactions: Interactions) -> np.ndarray:
    """The entry of users x items for each interaction."""
    return matrix[interactions.user, interactions.item] if len(interactions) else np.empty(0, np.float32)
