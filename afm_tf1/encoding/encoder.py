"""FeatureEncoder: assigns a model-wide index to each column's features, and joins the columns' entries into rows."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from afm_tf1.encoding import state
from afm_tf1.encoding.categories import FIRST_KEY, CategoryEncoder, ListEncoder
from afm_tf1.encoding.cell_cache import CellCache
from afm_tf1.encoding.cells import TEXT, Cells, escape_controls
from afm_tf1.encoding.entries import MISSING_FEATURE, Entries, count_rare_values
from afm_tf1.encoding.inference import UNIQUE_VALUES_REASON, ColumnEncoder, find_drop_reason, fit_column, is_empty
from afm_tf1.encoding.limits import FIELDED_WIDTH, MAX_FIELDS
from afm_tf1.encoding.quantities import FIRST_KNOT, NumberEncoder, NumericEncoder, VectorEncoder
from afm_tf1.encoding.rows import CodedRows, Rows, compute_offsets
from afm_tf1.encoding.sparse import SparseEncoder
from afm_tf1.encoding.statistics import ValueCounter, count_values
from afm_tf1.encoding.table import FrameOutputMixin, Table, is_records, make_unique, record_input_columns, suggest_name

type Names = str | int | Iterable[str | int] | None
COLUMN_ROLES = ("categorical", "numeric", "multi_value", "ignore")


class TransientColumns(dict[str, CategoryEncoder]):
    """The value counts of left-out columns. They survive `deepcopy`, but are never written to a file or a pickle."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)(self)


class FeatureEncoder(FrameOutputMixin, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Converts raw columns, or sparse rows, to feature indices and values.

    Each column is one field. Its type is inferred unless one of the first four parameters names it.

    Args:
        categorical: Names or indices of columns to read as categories.
        numeric: Columns to read as quantities, without features for individual values.
        multi_value: Columns to read as lists of categories.
        ignore: Columns to leave out.
        min_count: The number of training rows that a value needs to get its own feature.
        hash_buckets: A column with more distinct values than this is hashed into this many features.
        blend: Encode a number or date as several weighted features instead of one.
        sparse_output: Make `transform` return one CSR matrix, for other scikit-learn estimators.
    """

    # Defaults for an unfitted encoder.
    sparse_: SparseEncoder | None = None
    _owners = np.empty(0, np.uint8)  # each feature's field

    def __init__(
        self,
        categorical: Names = None,
        numeric: Names = None,
        multi_value: Names = None,
        ignore: Names = None,
        min_count: int = 2,
        hash_buckets: int | None = None,
        blend: bool = False,
        sparse_output: bool = False,
    ) -> None:
        self.categorical, self.numeric, self.multi_value, self.ignore = categorical, numeric, multi_value, ignore
        self.min_count, self.hash_buckets, self.blend = min_count, hash_buckets, blend
        self.sparse_output = sparse_output

    def _reset(self) -> None:
        self.input_names_: list[str] = []
        self.columns_: list[ColumnEncoder] = []
        self.features_: list[np.ndarray] = []  # for each field, the model-wide index of each of its features
        self.dropped_: dict[str, str] = {}  # name: reason
        self._dropped_columns = TransientColumns()
        self._is_trained = np.empty(0, bool)  # for each feature; kept only without `blend`
        self._feature_initializers: list[tuple[np.ndarray, Rows]] = []  # see `initialize_new_features`
        self.sparse_, self._owners = None, np.empty(0, np.uint8)

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.feature_size)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64"] if self.sparse_output else []
        return tags

    @property
    def is_sparse(self) -> bool:
        return self.sparse_ is not None

    @property
    def feature_size(self) -> int:
        return len(self.sparse_.scales if self.sparse_ else self._owners)

    @property
    def field_size(self) -> int:
        return self.sparse_.max_row_length if self.sparse_ else len(self.columns_)

    @property
    def field_names(self) -> list[str]:
        return [column.name for column in self.columns_]

    @property
    def is_single(self) -> bool:
        """Whether every field always has exactly one entry."""
        return all(column.is_single for column in self.columns_)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the column types and the vocabulary from `X`, a table or a sparse matrix. `y` is ignored."""
        return self.fit_chunks([X])

    def fit_chunks(self, chunks: Iterable[Any]) -> Self:
        """As `fit`, in one pass over `chunks`, an iterable of tables or of sparse matrices."""
        self._check_settings()
        self._reset()
        chunks = iter(chunks)
        if (first := next(chunks, None)) is None:
            raise ValueError("there are no rows to train on")
        if not sparse.issparse(first):
            first = Table(first)
            self._fit_table(first.names, chain([first], chunks))
        elif used := [role for role in COLUMN_ROLES if to_name_list(getattr(self, role))]:
            raise ValueError(f"`{used[0]}` names columns of a table, but the data is sparse rows")
        else:
            empty = SparseEncoder(has_fields=bool(first.shape[-1] == FIELDED_WIDTH))
            self.sparse_ = empty.update_vocabulary(chain([first], chunks), self.hash_buckets and int(self.hash_buckets))
        record_input_columns(self, first)
        return self

    def _check_settings(self) -> None:
        buckets = 1 if self.hash_buckets is None else self.hash_buckets
        for name, value in ("min_count", self.min_count), ("hash_buckets", buckets):
            if not (isinstance(value, int | np.integer) and 1 <= value < 2**31):
                raise ValueError(f"`{name}` must be an integer from 1 to {2**31 - 1}, not {value!r}")

    def _get_declared_roles(self) -> dict[str, str]:
        """For each column that a parameter names, that parameter."""
        roles: dict[str, str] = {}
        for role in COLUMN_ROLES:
            for name in to_name_list(getattr(self, role)):
                if name not in self.input_names_:
                    hint = suggest_name(name, self.input_names_)
                    raise ValueError(f"`{role}` names {name!r}, which is not a column{hint}")
                if roles.setdefault(name, role) != role:
                    raise ValueError(f"column {name!r} is named in both `{roles[name]}` and `{role}`")
        return roles

    def _fit_columns(
        self, previous: dict[str, ColumnEncoder | None], chunks: Iterable[Any]
    ) -> tuple[list[ColumnEncoder], dict[str, ValueCounter]]:
        """Fit the columns named in `previous`, which holds their encoders from earlier rows, if any."""
        roles, buckets, counters = self._get_declared_roles(), self.hash_buckets and int(self.hash_buckets), {}
        for name, column in previous.items():
            syntax, is_list = _get_list_syntax(column), isinstance(column, ListEncoder)
            role = "categorical" if name in self.dropped_ else roles.get(name)
            counters[name] = ValueCounter(name, role, int(self.min_count), buckets, syntax, is_list)
        if not count_values(list(counters.values()), chunks, self.input_names_) and not self.columns_:
            raise ValueError("there are no rows to train on")
        return [fit_column(counters[name], column, bool(self.blend)) for name, column in previous.items()], counters

    def _fit_table(self, names: list[str], chunks: Iterable[Any]) -> None:
        self.input_names_ = names
        ignored = [name for name, role in self._get_declared_roles().items() if role == "ignore"]
        used = [name for name in names if name not in ignored]
        if not 0 < len(used) <= MAX_FIELDS:
            raise ValueError(f"the data has {len(used)} columns to learn from; it needs from 1 to {MAX_FIELDS}")
        columns, counters = self._fit_columns(dict.fromkeys(used), chunks)
        dropped = {c.name: reason for c in columns if (reason := find_drop_reason(c, counters[c.name]))}
        self.dropped_ = dropped if len(dropped) < len(columns) else {}
        for name, reason in self.dropped_.items():
            hint = "name it in `ignore` to silence this warning, or in `categorical` or `numeric` to keep it"
            warnings.warn(f"column {name!r} is left out, as {reason}: {hint}", stacklevel=4)
        self._dropped_columns |= {c.name: c for c in columns if c.name in self.dropped_ and type(c) is CategoryEncoder}
        self._assign_features([column for column in columns if column.name not in self.dropped_], counters)

    def extend(self, chunks: Iterable[Any]) -> Self:
        """Update the counts, ranges and types from `chunks`. New features are appended; old ones keep their indices."""
        check_is_fitted(self)
        if self.sparse_:
            self.sparse_ = self.sparse_.update_vocabulary(chunks, self.hash_buckets)
            return self
        chunks = iter(chunks)
        if (first := next(chunks, None)) is None:
            return self
        table = Table(first, len(self.input_names_))
        dropped = {
            name: self._dropped_columns.get(name)
            for name, reason in self.dropped_.items()
            if reason == UNIQUE_VALUES_REASON and (name in table.names or not table.has_text_names)
        }
        columns, counters = self._fit_columns({c.name: c for c in self.columns_} | dropped, chain([table], chunks))
        restored = [c for c in columns[self.field_size :] if self._restore_dropped_column(c, counters[c.name])]
        self._assign_features(columns[: self.field_size] + restored, counters)
        return self

    def _restore_dropped_column(self, column: ColumnEncoder, counter: ValueCounter) -> bool:
        """Make a left-out column a field if its values have begun to repeat. Return whether it became one."""
        assert isinstance(column, CategoryEncoder)
        previous, keys = self._dropped_columns.get(column.name), counter.keys.to_numpy(zero_copy_only=False)
        if previous and count_rare_values(keys, previous.rare_value_hashes).all():
            return False  # the same rows again, so even row ids repeat
        max_collision_count = 0 if counter.profile.cell_counts["repeated"] else 2 + len(column.rare_value_hashes) / 100
        self._dropped_columns[column.name] = column
        if is_restored := len(column.keys) > max_collision_count:
            del self.dropped_[column.name], self._dropped_columns[column.name]
        return is_restored

    def _assign_features(self, columns: list[ColumnEncoder], counters: dict[str, ValueCounter]) -> None:
        self._feature_initializers, field_features = [], []
        for field, column in enumerate(columns):
            previous = self.columns_[field] if field < self.field_size else None
            is_new, features = np.ones(column.size, bool), np.empty(column.size, np.int32)
            if previous and len(previous.feature_ids) == len(column.feature_ids) and not is_empty(previous):
                is_new = ~np.hstack(list(map(np.isin, column.feature_ids, previous.feature_ids, strict=True)))
                features[~is_new] = self.features_[field]
            elif previous:  # the type has changed, so only the missing and rare features are reused
                reused = slice(FIRST_KEY if is_empty(previous) and isinstance(column, CategoryEncoder) else 1)
                is_new[reused], features[reused] = False, self.features_[field][reused]
            features[is_new] = self.feature_size + np.arange(is_new.sum())
            self._owners = np.append(self._owners, np.full(is_new.sum(), field, np.uint8))
            field_features.append(features)
            if previous and is_new.any() and not is_empty(previous):
                new_features, previous_entries = _encode_new_features(previous, column, is_new)
                rows = Rows(
                    compute_offsets(previous_entries.lengths),
                    self.features_[field][previous_entries.index],
                    previous_entries.value,
                )
                self._feature_initializers.append((features[new_features], rows))
        self.columns_, self.features_, self._cell_cache = columns, field_features, CellCache(len(columns))
        if not self.blend:
            self._is_trained = np.append(self._is_trained, np.zeros(self.feature_size - len(self._is_trained), bool))
            for column, features in zip(columns, field_features, strict=True):
                self._is_trained[features[_find_used_features(column, counters[column.name])]] = True

    def initialize_new_features(self, table: np.ndarray) -> None:
        """Initialize the last update's features in the weight matrix `table`, so that their cells keep their sums."""
        for new_features, previous_entries in self._feature_initializers:
            entries = sparse.csr_array(
                (previous_entries.value, previous_entries.index, previous_entries.start),
                (len(new_features), len(table)),
            )
            table[new_features] += entries @ table

    @property
    def columns_to_smooth(self) -> list[tuple[NumericEncoder, np.ndarray]]:
        """The columns that `smooth_table` can change, with their feature indices."""
        pairs = zip(self.columns_, self.features_, strict=True)
        return [(c, ids) for c, ids in pairs if isinstance(c, NumericEncoder) and (c.has_trend or len(c.exact_values))]

    def smooth_table(self, table: np.ndarray) -> np.ndarray:
        """A copy of the trained weight matrix `table` that interpolates unseen numbers and extrapolates dates."""
        table = table.copy()
        for column, features in self.columns_to_smooth:
            table[features] = column.smooth_table(table[features])
        return table

    def encode(self, X: Any, unseen: Counter[str] | None = None) -> Rows:
        """Encode the rows of `X`. Each column's count of unseen cells is added to `unseen`, if given."""
        check_is_fitted(self)
        if self.sparse_:
            rows, unseen_count = self.sparse_.encode(X)
            if unseen is not None and unseen_count:
                unseen["sparse ids"] += unseen_count
            return rows
        if unseen is None and is_records(X) and (cached := self._cell_cache.encode_records(self, X)):
            return cached
        rows = self.encode_cells(X, unseen).to_rows()
        return rows if self.is_single else replace(rows, field=self._owners.take(rows.index))

    def encode_columns(self, X: Any, names: Iterable[str | int], unseen: Counter[str] | None = None) -> Rows:
        """As `encode`, for the columns in `names` only. The result always has field indices."""
        if unknown := (requested := set(map(str, names))) - set(self.field_names):
            raise ValueError(f"the model has no field {min(unknown)!r}")
        fields = sorted(map(self.field_names.index, requested))
        if not fields:
            empty = np.zeros((len(X), 0))
            return Rows.from_padded(empty, empty, empty)
        rows = self.encode_cells(X, unseen, fields).to_rows()
        return replace(rows, field=self._owners.take(rows.index))

    def encode_cells(self, X: Any, unseen: Counter[str] | None = None, fields: Sequence[int] = ()) -> CodedRows:
        """As `encode`, with each distinct cell stored once. `fields` selects field indices; the default is all."""
        table, fields = Table(X, len(self.input_names_)).cache_single_row(), fields or range(self.field_size)
        codes = np.empty((len(fields), len(table)), np.int32)  # each cell's row in the table of distinct values
        parts, distinct_count = [], 0
        selected = table.select([self.columns_[field].name for field in fields], self.input_names_)
        for field, cells, field_codes in zip(fields, selected, codes, strict=True):
            entries = self.columns_[field].encode(cells)
            np.add(cells.codes, distinct_count, out=field_codes, casting="unsafe")
            distinct_count += len(entries.lengths)
            parts.append((entries.lengths, self.features_[field][entries.index], entries.value))
            if unseen is not None:
                is_missing = entries.index[compute_offsets(entries.lengths)[:-1]] == MISSING_FEATURE
                if (is_unseen := entries.unseen | is_missing & (not self.columns_[field].has_missing)).any():
                    unseen[cells.name] += int(cells.count_rows()[is_unseen].sum())
        lengths, index, value = map(np.concatenate, zip(*parts, strict=True))
        return CodedRows(Rows(compute_offsets(lengths), index, value), codes)

    def transform(self, X: Any) -> Any:
        """Encode the rows of `X` as `Xi` and `Xv` for the AFM class, or as one CSR matrix with `sparse_output`.

        Both are N x F, or N x F x L if a field can hold several features.
        """
        rows = self.encode(X)
        if self.sparse_output:
            entries = rows.value.astype(float), rows.index, rows.start.astype(np.int32)
            return self._convert_output(sparse.csr_array(entries, (len(rows), self.feature_size)), X)
        if self.sparse_:
            return rows.to_padded(int(rows.lengths.max(initial=self.field_size)))[:2]
        value = rows.value if self.blend else rows.value * self._is_trained[rows.index]
        shape = (len(rows), self.field_size)
        if rows.field is None:
            return tuple(self._convert_output(entries.reshape(shape), X) for entries in (rows.index, value))
        cell = np.repeat(np.arange(len(rows)) * self.field_size, rows.lengths) + rows.field
        lengths = np.bincount(cell)
        max_length = int(lengths.max(initial=1))
        index, value, _ = Rows(compute_offsets(lengths), rows.index, value).to_padded(max_length)
        return index.reshape(*shape, max_length), value.reshape(*shape, max_length)

    def feature_names(self) -> list[str]:
        """The name of each feature, by index."""
        if self.sparse_:
            return self.sparse_.feature_names()
        names = np.full(self.feature_size, "(unused)", object)
        for column, features in zip(self.columns_, self.features_, strict=True):
            names[features] = np.array(column.feature_names(), object)
        return names.tolist()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The column names of the output of `transform`. `input_features` names the columns of a dense array."""
        check_is_fitted(self)
        encoder = self if input_features is None or self.sparse_ else self._rename_inputs(to_name_list(input_features))
        return make_unique(encoder.feature_names() if self.sparse_output or self.sparse_ else encoder.field_names)

    def _rename_inputs(self, names: list[str]) -> Self:
        if len(names) != (column_count := len(self.input_names_)):
            raise ValueError(f"input_features should have length equal to {column_count}, not {len(names)}")
        if hasattr(self, "feature_names_in_") and names != self.input_names_:
            raise ValueError(f"input_features is not equal to feature_names_in_, {self.input_names_}")
        renamed, new_names = copy.copy(self), dict(zip(self.input_names_, names, strict=True))
        renamed.columns_ = [replace(column, name=new_names[column.name]) for column in self.columns_]
        return renamed

    def describe(self) -> list[str]:
        """One line for each input column, with its type and its range or vocabulary size."""
        if self.sparse_:
            return [self.sparse_.describe()]
        lines = {name: f"left out, as {reason}" for name, reason in self.dropped_.items()}
        lines |= {column.name: column.describe() for column in self.columns_}
        return [f"{escape_controls(name)}: {lines.get(name, 'ignored')}" for name in self.input_names_]

    def get_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Everything that `from_state` needs, as JSON values and numeric arrays."""
        check_is_fitted(self)
        arrays = {"owners": self._owners, "trained": self._is_trained.view(np.uint8)}
        arrays["feature_indices"] = np.concatenate([np.empty(0, np.int32), *self.features_])
        columns: list[Any] = [self.sparse_] if self.sparse_ else self.columns_
        settings = {role: to_name_list(getattr(self, role)) or None for role in COLUMN_ROLES} | {
            "min_count": int(self.min_count),
            "hash_buckets": self.hash_buckets and int(self.hash_buckets),
            "blend": bool(self.blend),
            "sparse_output": bool(self.sparse_output),
        }
        meta = {"settings": settings, "input_names": self.input_names_, "dropped": self.dropped_}
        return meta | {"columns": [state.serialize_column(c, index, arrays) for index, c in enumerate(columns)]}, arrays

    @classmethod
    def from_state(cls, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Restore an encoder from the `meta` and `arrays` of `get_state`. Raise ValueError if they are invalid."""
        try:
            encoder = cls(**meta["settings"])
            encoder._check_settings()
            encoder._reset()
            encoder._restore(meta, arrays)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"the encoder's saved state is damaged ({error})") from error
        return encoder

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        state.require_valid(0 < len(meta["columns"]) <= MAX_FIELDS, "number of fields")
        parts = [state.deserialize_column(column, index, arrays) for index, column in enumerate(meta["columns"])]
        if isinstance(parts[0], SparseEncoder):
            (self.sparse_,) = parts
            return
        self.input_names_, self.dropped_ = list(meta["input_names"]), dict(meta["dropped"])
        self.n_features_in_ = len(self.input_names_)
        if not all(map(str.isdecimal, self.input_names_)):  # an array's columns are named by index
            self.feature_names_in_ = np.array(self.input_names_, object)
        self.columns_, self._cell_cache = parts, CellCache(len(parts))
        self._owners = state.read_array(arrays, "owners", np.uint8)
        self._is_trained = state.read_array(arrays, "trained", np.uint8) > 0
        features, sizes = state.read_array(arrays, "feature_indices", np.int32), [c.size for c in self.columns_]
        state.require_valid(sum(sizes) == len(features) == len(np.unique(features[features >= 0])), "feature count")
        state.require_valid((self._owners[features] == np.repeat(np.arange(len(sizes)), sizes)).all(), "feature owners")
        self.features_ = np.split(features, np.cumsum(sizes)[:-1])
        state.require_valid(len(self._is_trained) == (0 if self.blend else self.feature_size), "feature count")
        state.require_valid(all(isinstance(name, str) for name in self.input_names_), "column names")
        state.require_valid(len({part.name for part in parts} & set(self.input_names_)) == len(parts), "column names")


def _encode_new_features(
    previous: ColumnEncoder, column: ColumnEncoder, is_new: np.ndarray
) -> tuple[np.ndarray, Entries]:
    """The new features of `column` that represent a value which `previous` can encode, and its entries for each."""
    if isinstance(previous, NumericEncoder) and isinstance(column, NumericEncoder):
        knots = np.flatnonzero(is_new[FIRST_KNOT : column.first_exact_feature])
        slots = previous.encode_curve(column.knots[knots])[:2] + previous.encode_trend(column.knots[knots])
        return FIRST_KNOT + knots, Entries.from_slots(slots, knots)
    assert isinstance(column, CategoryEncoder)
    key_count = len(previous.values if isinstance(previous, NumberEncoder) else column.keys)
    new_features = np.flatnonzero(is_new[FIRST_KEY : FIRST_KEY + key_count])
    keys = pa.array([column.keys[index] for index in new_features], TEXT)
    previous_entries = previous.encode(Cells(previous.name, np.arange(len(keys)), keys, str))
    previous_entries.value *= np.repeat(~previous_entries.unseen, previous_entries.lengths)
    return FIRST_KEY + new_features, previous_entries


def _get_list_syntax(column: ColumnEncoder | None) -> str:
    if type(column) is CategoryEncoder and (column.buckets or set("|^[") & set("".join(column.keys))):
        return ""  # such cells were single values in earlier rows, and must remain so
    return getattr(column, "list_syntax", "[")


def _find_used_features(column: ColumnEncoder, counter: ValueCounter) -> np.ndarray:
    """A mask of the column's features that occur in the counted rows. After an eviction, all are assumed to."""
    is_used = np.full(column.size, counter.has_evicted or isinstance(column, VectorEncoder))
    is_used[MISSING_FEATURE] = False
    keys = pa.concat_arrays([counter.keys, pa.array([""] * counter.has_blank, TEXT)])
    if not isinstance(column, VectorEncoder):
        cells = Cells(column.name, np.arange(len(keys)), keys, str)
        is_used[column.lookup(keys) if isinstance(column, CategoryEncoder) else column.encode(cells).index] = True
    return is_used


def to_name_list(names: Names) -> list[str]:
    if names is None:
        return []
    return [str(name) for name in names] if isinstance(names, Iterable) and not isinstance(names, str) else [str(names)]
