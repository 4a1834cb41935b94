"""A classifier's or a regressor's best candidates for each context, from two raw tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from afm_tf1.encoding.table import Table, suggest_name
from afm_tf1.recommendation.entities import to_named_table
from afm_tf1.recommendation.top_k import Ranker, Ranking, check_top, concatenate_rankings, to_exclusion_offsets
from afm_tf1.training.metrics import to_prediction
from afm_tf1.tuning.fitted_model import FittedModel


def recommend(fitted: FittedModel, contexts: Any, candidates: Any, top: int = 10, exclude: Any = None) -> pd.DataFrame:
    require_columns(fitted)
    contexts = to_named_table(contexts, "contexts")
    ranker = TableRanker(fitted, contexts.names, candidates, top, exclude)
    result = pd.concat(ranker.rank(contexts), ignore_index=True)
    ranker.finish()
    return result


def require_columns(fitted: FittedModel) -> None:
    if fitted.encoder.is_sparse:
        raise ValueError("recommend needs a model trained on a table: sparse rows have no columns to split in two")
    if fitted.target.output_size > 1:
        raise ValueError("recommend ranks by one prediction: train on one class against the rest, as with `positive`")


def _split_fields(fields: list[str], contexts: Sequence[str], candidates: Sequence[str]) -> tuple[list[str], list[str]]:
    for name in fields:
        if name in contexts and name in candidates:
            raise ValueError(f"column {name!r} is in both the contexts and the candidates: keep it in one")
        if name not in contexts and name not in candidates:
            others = [other for other in (*contexts, *candidates) if other not in fields]
            raise ValueError(
                f"column {name!r} is in neither the contexts nor the candidates{suggest_name(name, others)}"
            )
    return [name for name in fields if name in contexts], [name for name in fields if name in candidates]


class TableRanker:
    """Prepares the candidates once. The contexts may then come in any number of chunks."""

    def __init__(
        self, fitted: FittedModel, context_names: Sequence[str], candidates: Any, top: int, exclude: Any
    ) -> None:
        self.top, table = check_top(top), to_named_table(candidates, "candidates")
        if not len(table):
            raise ValueError("there are no candidates")
        self.fitted, self.context_count, self.unseen = fitted, 0, Counter[str]()
        self.context_fields, fields = _split_fields(fitted.encoder.field_names, context_names, table.names)
        self.exclusion = (
            None if exclude is None else Exclusion(to_named_table(exclude, "exclude"), context_names, table)
        )
        if self.exclusion:
            self.exclusion.check_indices("candidate", len(table))
        rows, model = fitted.encoder.encode_columns(table, fields, self.unseen), fitted.model
        self.ranker = Ranker(model.engine, rows, model.use_attention, bool(self.context_fields and fields))

    def rank(self, contexts: Table) -> Iterator[pd.DataFrame]:
        """The result for the next contexts, by block."""
        if not len(contexts):
            yield self._to_frame(concatenate_rankings([]))
            return
        rows = self.fitted.encoder.encode_columns(contexts, self.context_fields, self.unseen)
        seen = self.exclusion.get_excluded(contexts, self.context_count) if self.exclusion else None
        groups = self.exclusion.candidate_groups if self.exclusion else None
        yield from map(self._to_frame, self.ranker.rank(rows, self.top, seen, groups))
        self.context_count += len(rows)

    def finish(self) -> None:
        """Check the indices in `exclude`, which needs the total number of contexts."""
        if self.exclusion:
            self.exclusion.check_indices("context", self.context_count)

    def _to_frame(self, ranking: Ranking) -> pd.DataFrame:
        target = self.fitted.target
        indices = {
            "context": self.context_count + ranking.context,
            "candidate": ranking.candidate,
            "rank": ranking.rank + 1,
        }
        return pd.DataFrame(indices | {"prediction": to_prediction(target.to_raw_score(ranking.out), target.loss_type)})


INDEX_COLUMNS = ("context", "candidate")


def _select_keys(table: Table, names: Sequence[str]) -> pd.MultiIndex:
    """The rows as normalized keys, so that 7, 7.0 and "7" are equal."""
    levels, codes = [], []
    for cells in table.select(names, table.names):
        renumbered, level = pd.factorize(cells.keys.to_pandas())
        levels.append(level)
        codes.append(renumbered[cells.codes])
    return pd.MultiIndex(levels, codes, names=names, verify_integrity=False)


def _create_index_keys(first: int, count: int, name: str) -> pd.MultiIndex:
    return _select_keys(Table(pd.DataFrame({name: np.arange(first, first + count)})), [name])


def _find_id_column(seen: pd.MultiIndex, table: pd.MultiIndex) -> int:
    """The most varied column whose values occur in the table too. An amount is no id."""
    sizes = [0 if level.str.fullmatch(r"-?\d*\.\d+").any() else len(level) for level in seen.levels]
    order = sorted(range(seen.nlevels), key=lambda column: -sizes[column])
    for column in order:
        determines_others = seen.nunique() == sizes[column] <= len(seen) / 2  # as a user id does
        if determines_others or table.levels[column].isin(seen.levels[column]).any():
            return column
    return order[0]


def _to_seen_codes(seen: pd.MultiIndex, table: pd.MultiIndex) -> pd.DataFrame:
    """The table's cells as their codes in `seen`, or -1."""
    parts = zip(seen.levels, table.levels, table.codes, strict=True)
    return pd.DataFrame(np.column_stack([seen_level.get_indexer(level)[codes] for seen_level, level, codes in parts]))


class Exclusion:
    """Rows that agree on the columns shared with the seen pairs form a group. Group -1 was never seen."""

    def __init__(self, seen: Table, context_names: Sequence[str], candidates: Table) -> None:
        self.seen, sides = seen, (set(context_names), set(candidates.names))
        self.is_by_index = set(INDEX_COLUMNS) <= set(seen.names) - sides[0] - sides[1]
        # A name that both tables use, such as "id", identifies neither.
        shared = [[name for name in seen.names if name in own - other] for own, other in (sides, sides[::-1])]
        self.names = [[name] for name in INDEX_COLUMNS] if self.is_by_index else shared
        for side, names in zip(INDEX_COLUMNS, self.names, strict=True):
            if not names:
                raise ValueError(f"exclude has no column of the {side}s: it needs one from each table, such as its id")
        self.keys = [_select_keys(seen, names) for names in self.names]
        self.groups = [keys.unique() for keys in self.keys]
        pairs = tuple(groups.get_indexer(keys) for groups, keys in zip(self.groups, self.keys, strict=True))
        shape = [len(groups) + 1 for groups in self.groups]
        self.pairs = to_exclusion_offsets(sparse.csr_array((np.ones(len(seen), bool), pairs), shape))
        self.candidate_keys = self._get_table_keys(1, candidates, 0)
        self.candidate_groups = self.groups[1].get_indexer(self.candidate_keys)

    def _get_table_keys(self, side: int, table: Table, first: int) -> pd.MultiIndex:
        return (
            _create_index_keys(first, len(table), INDEX_COLUMNS[side])
            if self.is_by_index
            else _select_keys(table, self.names[side])
        )

    def get_excluded(self, contexts: Table, first: int) -> sparse.csr_array:
        """Contexts x candidate groups: the offsets that exclude seen pairs. `first` is the first context's index."""
        keys = self._get_table_keys(0, contexts, first)
        if max(map(len, self.names)) > 1 and len(self.seen):
            self._reject_partial_matches([keys, self.candidate_keys])
        return self.pairs[self.groups[0].get_indexer(keys)]

    def _reject_partial_matches(self, tables: list[pd.MultiIndex]) -> None:
        """A user who saw an item on another weekday, or at another price, may or may not count as having seen it."""
        ids = [_find_id_column(seen, table) for seen, table in zip(self.keys, tables, strict=True)]
        coded = [_to_seen_codes(seen, table) for seen, table in zip(self.keys, tables, strict=True)]
        sides = list(zip(self.keys, coded, ids, strict=True))
        known = np.flatnonzero(np.all([np.isin(seen.codes[key], table[key]) for seen, table, key in sides], axis=0))
        for seen, table, key in sides:
            for column, name in enumerate(seen.names):
                span = table[column].groupby(table[key]).agg(["min", "max"]).loc[seen.codes[key][known]].to_numpy()
                if (differs := (span != seen.codes[column][known, None]).any(axis=1)).any():
                    first, second = (keys.names[key] for keys, _, key in sides)
                    location = self.seen.format_location(known[differs.argmax()])
                    raise ValueError(
                        f"`exclude`, {location}: {first!r} and {second!r} match a pair "
                        f"but {name!r} differs; pass `exclude` only one id column of each table"
                    )

    def check_indices(self, name: str, count: int) -> None:
        if self.is_by_index:
            (cells,) = self.seen.select([name], self.seen.names)
            rows = pd.to_numeric(cells.keys.to_pandas(), errors="coerce")
            is_valid = (rows >= 0) & (rows < count) & (rows % 1 == 0)
            cells.reject_values(
                ~is_valid.to_numpy(), f"in exclude is not the position, from 0, of one of the {count:,} {name}s"
            )
