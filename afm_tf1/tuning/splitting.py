"""Selects the validation rows: the latest, or a stratified sample that keeps duplicate rows together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from afm_tf1.encoding.cells import Cells
from afm_tf1.encoding.parsing import parse_numbers
from afm_tf1.encoding.table import Table
from afm_tf1.encoding.times import parse_dates
from afm_tf1.tuning.chunks import LabeledChunk, hash_rows, hash_values, select_column
from afm_tf1.tuning.targets import Target

MIN_ROWS_TO_SPLIT = 100
MAX_HOLDOUT_ROWS = 100_000
SAMPLE_ROWS = 300_000  # statistics of more rows are estimated from a sample
MAX_CONFLICT_RATE = 0.2  # where more of the repeated rows have several labels, repeats are separate events
MAX_DUPLICATES = 20  # more repeats than this, on average or with several labels, are separate events too

type Masks = Iterator[np.ndarray]  # for each chunk, whether each row is held out


def get_default_fraction(row_count: int, target_rows: int) -> float:
    """The fraction from 0.1 to 0.2 that is closest to `target_rows`, limited to MAX_HOLDOUT_ROWS."""
    if row_count < MIN_ROWS_TO_SPLIT:
        return 0.0
    return min(0.2, max(0.1, target_rows / row_count), MAX_HOLDOUT_ROWS / row_count)


@dataclass(frozen=True)
class HoldoutSplit:
    bits: np.ndarray  # one for each row, set if it is held out; empty if none is

    @classmethod
    def from_masks(cls, masks: Iterable[np.ndarray]) -> HoldoutSplit:
        return cls(np.packbits(np.concatenate([np.empty(0, bool), *masks])))

    def get_mask(self, start: int, count: int) -> np.ndarray:
        return np.unpackbits(self.bits[start // 8 :], count=start % 8 + count)[start % 8 :].astype(bool)

    def select(self, chunks: Iterable[LabeledChunk], holdout: bool) -> Iterator[LabeledChunk]:
        if not len(self.bits):
            yield from [] if holdout else chunks
            return
        start = 0
        for chunk in chunks:
            mask = self.get_mask(start, len(chunk))
            start += len(chunk)
            if len(rows := np.flatnonzero(mask == holdout)):
                yield chunk.take(rows)


def split_by_time(chunks: Iterable[LabeledChunk], name: str | int, fraction: float, row_count: int) -> Masks:
    """Rows with equal times stay together. A row without a time is a training row."""
    times, read_times = sample_times(chunks, name, row_count)
    if not len(times) or times[0] == times[-1]:
        raise ValueError(f"`time_column` {name!r} needs at least two different times")
    cutoff = max(times[-max(1, round(fraction * len(times)))], times[times > times[0]][0])
    return (read_times(chunk) >= cutoff for chunk in chunks)


def sample_times(
    chunks: Iterable[LabeledChunk], name: str | int, row_count: int, may_guess_order: bool = False
) -> tuple[np.ndarray, Callable[[LabeledChunk], np.ndarray]]:
    """A sorted sample of the times, and a function that reads a chunk's times in the same format, NaN if missing."""
    parts, failure_counts = [], np.zeros(3)
    for chunk in chunks:
        cells = select_column(chunk.X, name, "time_column")
        parsed = _parse_times(cells)
        is_present = cells.keys.to_numpy(zero_copy_only=False) != ""
        cells.reject_values(
            np.isnan(parsed).all(axis=0) & is_present, "is neither a number nor a date, as `time_column` needs"
        )
        failure_counts += np.isnan(parsed[:, is_present]).sum(axis=1)
        parts.append(parsed[:, cells.codes[:: -(-row_count // SAMPLE_ROWS)]])
    sample, best_format = np.hstack(parts), int(failure_counts.argmin())
    is_ambiguous = best_format == 1 and not failure_counts[2] and (np.abs(sample[1] - sample[2]) > 0).any()
    if failure_counts[best_format] or (is_ambiguous and not may_guess_order):
        raise ValueError(f"the dates in `time_column` {name!r} can be parsed in several ways: write them as YYYY-MM-DD")

    def read_times(chunk: LabeledChunk) -> np.ndarray:
        cells = select_column(chunk.X, name, "time_column")
        return _parse_times(cells)[best_format][cells.codes]

    return np.sort(sample[best_format][~np.isnan(sample[best_format])]), read_times


def _parse_times(cells: Cells) -> np.ndarray:
    """3 x values: each read as a number, as a date with the day first, and with the month first."""
    return np.vstack([parse_numbers(cells.keys)[0], parse_dates(cells.keys)])


def split_stratified(
    chunks: Iterable[LabeledChunk], target: Target, ignore: Sequence[str], fraction: float, row_count: int, seed: int
) -> Masks:
    """Duplicates stay together, since a copy on each side of the split would reward memorization."""
    ignore = [*ignore, *find_row_id_columns(next(iter(chunks)).X)]

    def create_key_frame(chunk: LabeledChunk) -> pd.DataFrame:
        key = hash_values(hash_rows(chunk.X, ignore) + np.uint64(seed))
        return pd.DataFrame({"key": key, "label": target.encode_labels(chunk.y)})

    # Sampling by key keeps or drops all of a row's repeats.
    stride = np.uint64(-(-row_count // SAMPLE_ROWS))
    samples = [frame[frame["key"] % stride == 0].value_counts(sort=False) for frame in map(create_key_frame, chunks)]
    counts = pd.concat(samples).groupby(["key", "label"]).sum().reset_index()
    by_key = counts.groupby("key")["count"]
    counts = counts.assign(repeats=by_key.transform("sum"), has_conflict=by_key.transform("size") > 1)
    duplicate_splitter = _create_duplicate_splitter(counts, target, fraction) if _has_duplicates(counts) else None

    rng = np.random.default_rng(seed)
    for chunk in chunks:
        mask = _sample_systematically(target.encode_labels(chunk.y), fraction, rng)
        yield duplicate_splitter(create_key_frame(chunk), mask) if duplicate_splitter else mask


def _sample_systematically(label: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """In order of label, with ties at random."""
    order = rng.permutation(len(label))
    mask = np.empty(len(label), bool)
    mask[order[np.argsort(label[order], kind="stable")]] = np.diff(np.floor(np.arange(len(label) + 1) * fraction + 0.5))
    return mask


def find_row_id_columns(X: Any) -> list[str]:
    """The columns of ids that differ in every row, as they would between copies too."""
    if sparse.issparse(X):
        return []
    table = Table(X)
    unique = (cells for cells in table.select(table.names, table.names) if len(cells.values) == len(table))
    return [
        cells.name for cells in unique if not cells.holds_lists and not (parse_numbers(cells.keys)[0] % 1 > 0).any()
    ]


def _has_duplicates(counts: pd.DataFrame) -> bool:
    """Duplicates share their label, while separate events often differ. The majority label is no evidence of either."""
    distinct = counts["key"].nunique()
    if distinct < MIN_ROWS_TO_SPLIT or counts["count"].sum() > MAX_DUPLICATES * distinct:
        return False
    repeated = counts[counts["repeats"] > 1]
    minority = repeated[repeated["label"] != counts["label"].mode()[0]]
    return len(repeated) > 0 and not minority["has_conflict"].mean() > MAX_CONFLICT_RATE


def _create_duplicate_splitter(
    counts: pd.DataFrame, target: Target, fraction: float
) -> Callable[[pd.DataFrame, np.ndarray], np.ndarray]:
    """Hold out the lowest keys of each class."""
    event_keys = counts.loc[counts["has_conflict"] & (counts["repeats"] > MAX_DUPLICATES), "key"]

    def get_strata(rows: pd.DataFrame) -> np.ndarray:
        return np.zeros(len(rows), np.intp) if target.classes is None else rows["label"].to_numpy(np.intp)

    strata = [counts["key"][get_strata(counts) == index] for index in range(max(2, target.output_size))]
    thresholds = np.array([np.sort(keys)[int(fraction * len(keys))] if len(keys) else 0 for keys in strata], np.uint64)

    def select_holdout(rows: pd.DataFrame, row_mask: np.ndarray) -> np.ndarray:
        return np.where(rows["key"].isin(event_keys), row_mask, rows["key"] < thresholds[get_strata(rows)])

    return select_holdout
