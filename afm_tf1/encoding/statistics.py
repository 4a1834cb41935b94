"""Statistics from one pass over the training data, in memory that does not grow with the row count."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from afm_tf1.encoding.cells import TEXT, Cells, create_cell_error, factorize_column
from afm_tf1.encoding.parsing import (
    ALPHANUMERIC_CODE,
    BLANK_VECTOR,
    BRACKETED,
    DOTTED_ID,
    NUMBER_WITH_UNIT,
    QUANTITY_LIKE,
    NumberFormat,
    match_pattern,
    match_where,
    parse_numbers,
)
from afm_tf1.encoding.table import Table
from afm_tf1.encoding.times import DATE_LIKE, DAY, SHORT_YEAR, TIME_ONLY, find_utc_offsets, parse_dates

MAX_SINGLETONS = 500_000  # above this count, values that occurred once are evicted
MAX_SPELLINGS = 100_000  # of a column, for an export that cannot normalize text
MIN_MERGE_SIZE = 200_000  # values between two merges of the counts
HISTOGRAM_BINS = 16384
SAMPLE_SIZE = 2000  # cells from which the list syntax is detected
MIN_FRACTION_COUNT = 20  # occurrences that a non-integer needs for an exact feature
ROWS_PER_SOURCE = 2**40  # a location is one integer: the source's index times this, plus the row number


class Histogram:
    """Numbers and their counts. Above HISTOGRAM_BINS, numbers are binned by their leading bits, in any input order."""

    def __init__(self) -> None:
        self.values = np.empty(0)  # sorted; the minimum of each bin
        self.counts = np.empty(0, np.int64)
        self.maximum = -np.inf
        self.dropped_bits = 0

    def add(self, values: np.ndarray, counts: np.ndarray) -> None:
        finite = np.isfinite(values)
        if not finite.any():
            return
        values = np.concatenate([self.values, values[finite] + 0.0])  # -0.0 + 0.0 is 0.0
        order = np.argsort(values)
        values, counts = values[order], np.concatenate([self.counts, counts[finite]])[order]
        self.maximum = max(self.maximum, values[-1])
        changes = values[1:].view(np.uint64) ^ values[:-1].view(np.uint64)
        while np.count_nonzero(changes >> self.dropped_bits) >= HISTOGRAM_BINS:
            self.dropped_bits += 1
        starts = np.concatenate([[0], np.flatnonzero(changes >> self.dropped_bits) + 1])
        self.values, self.counts = values[starts], np.add.reduceat(counts, starts)

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        ranks = np.cumsum(self.counts)
        return np.where(levels < 1, self.values[ranks.searchsorted(np.minimum(levels, 1) * ranks[-1])], self.maximum)


class ColumnProfile:
    """For each trait, such as "fraction": the number of cells and of distinct values that have it, and an example."""

    def __init__(self) -> None:
        self.cell_counts: Counter[str] = Counter()
        self.value_counts: Counter[str] = Counter()
        self.examples: dict[str, tuple[int, str]] = {}  # the first location, and its key
        self.numbers = Histogram()
        self.dates = (Histogram(), Histogram())  # parsed day first, and month first
        self.utc_offsets: set[int | None] = set()

    def add(self, keys: pa.Array, counts: np.ndarray, locations: np.ndarray) -> None:
        numbers, formats = parse_numbers(keys)
        is_word, is_present = formats == NumberFormat.WORD, formats != NumberFormat.MISSING
        dates = np.full((2, len(keys)), np.nan)
        dates[:, is_word] = parse_dates(keys.filter(is_word))
        day_first, month_first = ~np.isnan(dates)
        is_date = day_first | month_first
        is_text = is_word & ~is_date
        has_digit = match_where(keys, is_text, r"\p{Nd}")  # the next patterns need one, and take 30 ms to compile
        has_short_year = match_where(keys, has_digit, SHORT_YEAR)
        is_quantity = match_where(keys, has_digit, f"{QUANTITY_LIKE}|{DATE_LIKE}") | _match_common_units(
            keys, has_digit
        )
        # More significant digits than the 17 that a float is printed with.
        is_long = pc.binary_length(pc.ascii_rtrim(keys, "0")).to_numpy() > 18
        traits = {
            "any": np.ones(len(keys), bool),
            "present": is_present,
            "repeated": is_present & (counts > 1),
            "padded": formats == NumberFormat.PADDED,
            "long": formats == NumberFormat.LONG,
            "dotted id": match_where(keys, is_long & (numbers >= 1e5), DOTTED_ID),
            "recurring code": match_where(keys, is_text & ~is_quantity & (counts > 1), ALPHANUMERIC_CODE),
            "unparsed quantity": is_quantity,
            "date": is_date,
            "thousands": formats == NumberFormat.THOUSANDS,
            "one comma": formats == NumberFormat.ONE_COMMA,
            "decimal comma": formats == NumberFormat.DECIMAL_COMMA,
            "fraction": numbers > np.floor(numbers),
            "infinite": np.isinf(numbers),
            "not number": is_word,
            "not date": is_present & ~(is_date | has_short_year),
            "short year": has_short_year,
            "day first": day_first & ~month_first,
            "month first": month_first & ~day_first,
            "ambiguous order": day_first & month_first & (dates[0] != dates[1]),
            "time of day": np.nan_to_num(np.fmax(*dates)) % DAY != 0,
            "time only": match_where(keys, is_date, TIME_ONLY),
        }
        for trait, mask in traits.items():
            if len(indices := np.flatnonzero(mask)):
                self.cell_counts[trait] += int(counts[indices].sum())
                self.value_counts[trait] += len(indices)
                first = indices[locations[indices].argmin()]
                example = int(locations[first]), keys[first].as_py()
                self.examples[trait] = min(example, self.examples.get(trait, example))
        self.utc_offsets |= find_utc_offsets(keys.filter(is_date))
        self.numbers.add(numbers, counts)
        for histogram, seconds in zip(self.dates, dates, strict=True):
            histogram.add(seconds, counts)


@dataclass
class ValueCounter:
    """Counts a column's keys. Every key is added to `profile`: on eviction, or otherwise by `finish`."""

    name: str
    declared_role: str | None  # the FeatureEncoder parameter that names the column
    min_count: int
    hash_buckets: int | None
    list_syntax: str = "["  # see `build_list_rules`; "[" alone means that no separator has been detected yet
    is_list: bool = False

    def __post_init__(self) -> None:
        self.is_list |= self.declared_role == "multi_value"
        self.vectors: Cells | None = None  # the first chunk, if the column holds vectors
        self.profile = ColumnProfile()
        self.has_evicted = self.has_blank = False
        self.spellings: dict[str, None] = {}  # the text cells that differ from their keys
        self.utc_offsets: set[int | None] = set()  # in seconds; a timezone-aware column's keys are in UTC and show none
        self.format_location: Callable[[int], str] = str
        # A row for each distinct key. After `finish`, sorted by key and without the blank key.
        self.keys, self.counts, self.locations = pa.array([], TEXT), np.empty(0, np.int64), np.empty(0, np.int64)
        self._pending: list[tuple[pa.Array, np.ndarray, np.ndarray]] = []

    def add(self, cells: Cells, locations: np.ndarray) -> None:
        """Count a chunk. `locations` has an increasing integer for each row."""
        if not self.vectors:
            self._detect_lists(cells)
        if self.vectors:
            if cells.holds_lists:
                self.has_blank |= bool(pc.less(pc.list_value_length(cells.values), 2).true_count)
            else:
                self.has_blank |= bool(match_pattern(cells.keys, BLANK_VECTOR).any())
            return
        counts = cells.count_rows()
        if cells.timezone:
            utc = cells.values.drop_null()
            local = pc.local_timestamp(utc.cast(pa.timestamp(utc.type.unit, cells.timezone)))
            self.utc_offsets.update(pc.seconds_between(utc, local).unique().to_pylist())
        if self.is_list:
            parents, codes, keys = cells.factorize_items(self.list_syntax)
            item_counts = np.bincount(codes, counts[parents], len(keys))
            self._pending.append((keys, item_counts, np.zeros(len(keys), np.int64)))
            if empty_count := counts.sum() - counts[np.unique(parents)].sum():
                self._pending.append((pa.array([""], TEXT), np.array([empty_count]), np.zeros(1, np.int64)))
        else:
            if cells.values.type == TEXT and len(self.spellings) < MAX_SPELLINGS:
                changed = cells.values.filter(pc.not_equal(cells.values, cells.keys))
                self.spellings |= dict.fromkeys(changed[:MAX_SPELLINGS].to_pylist())
            self._pending.append((cells.keys, counts, _find_minimums(cells.codes, locations, len(counts))))
        # Merging when the size has doubled keeps the total time linear.
        if sum(len(keys) for keys, _, _ in self._pending) > max(MIN_MERGE_SIZE, len(self.keys)):
            self._merge_pending()
            self._evict_rare_keys()

    def _detect_lists(self, cells: Cells) -> None:
        role = self.declared_role = self.declared_role or ("categorical" if cells.is_categorical else None)
        is_list = cells.holds_lists
        if cells.values.type == TEXT and self.list_syntax == "[" and role != "categorical":
            separator = _detect_separator(cells.keys[:SAMPLE_SIZE], role == "multi_value")
            self.list_syntax, is_list = "[" + separator, bool(separator)
        if is_list and role in (None, "numeric") and _are_vectors(cells.split_lists(self.list_syntax), bool(role)):
            self.vectors = cells
        self.is_list |= is_list

    def finish(self) -> None:
        self._merge_pending()
        self.profile.add(self.keys, self.counts, self.locations)
        self.utc_offsets = self.utc_offsets or self.profile.utc_offsets
        blank_count = pc.equal(self.keys, "").true_count
        self.has_blank |= bool(blank_count)
        self._select_keys(pc.sort_indices(self.keys).to_numpy()[blank_count:])

    @property
    def buckets(self) -> int:
        """`hash_buckets` if the column has more distinct values than that, otherwise 0."""
        limit = self.hash_buckets
        return limit if limit and (self.has_evicted or len(self.keys) > limit) else 0

    def get_capacity(self, vocabulary_size: int) -> int | None:
        """The number of values that the vocabulary can still take, or None if it is unlimited."""
        return self.hash_buckets and self.hash_buckets - vocabulary_size

    def reject_trait(self, trait: str, problem: str) -> None:
        """Raise ValueError for the first cell that has `trait`, if any."""
        if trait in self.profile.examples:
            location, key = self.profile.examples[trait]
            raise create_cell_error(self.format_location(location), self.name, key, problem)

    def _select_keys(self, indices: np.ndarray) -> None:
        self.keys, self.counts, self.locations = self.keys.take(indices), self.counts[indices], self.locations[indices]

    def _merge_pending(self) -> None:
        """Arrow's `group_by` takes five times as long on large strings."""
        keys, counts, locations = zip((self.keys, self.counts, self.locations), *self._pending, strict=True)
        encoded = pa.concat_arrays(keys).dictionary_encode()
        self.keys, codes, self._pending = encoded.dictionary, encoded.indices.to_numpy(), []
        self.counts = np.bincount(codes, np.concatenate(counts)).astype(np.int64)
        self.locations = _find_minimums(codes, np.concatenate(locations), len(self.keys))

    def _evict_rare_keys(self) -> None:
        if self.hash_buckets is not None:
            evicted, limit = np.ones(len(self.keys), bool), max(self.hash_buckets, MIN_MERGE_SIZE)
        else:
            evicted, limit = self.counts < min(self.min_count, 2), MAX_SINGLETONS
            if len(self.keys) > limit:  # recurring fractions and timestamps would otherwise accumulate
                pattern = r"^-?\d*\.\d+(e-\d+)?$|^[\d/.-]{8,10}[T ]\d\d?:\d\d"
                evicted |= (self.counts < MIN_FRACTION_COUNT) & match_pattern(self.keys, pattern)
        evicted &= pc.not_equal(self.keys, "").to_numpy(zero_copy_only=False)
        if evicted.sum() > limit:
            self.has_evicted = True
            self.profile.add(self.keys.filter(evicted), self.counts[evicted], self.locations[evicted])
            self._select_keys(np.flatnonzero(~evicted))


def count_values(counters: list[ValueCounter], chunks: Iterable[Any], input_names: list[str]) -> int:
    """Fill `counters` in one pass over `chunks`, and return the row count."""
    row_count, sources = 0, dict[str, int]()

    def format_location(location: int) -> str:
        source_index, row_number = divmod(location, ROWS_PER_SOURCE)
        return f"{list(sources)[source_index]} {row_number}"

    for chunk in chunks:
        table = Table(chunk, len(input_names), row_count)
        locations = sources.setdefault(table.source, len(sources)) * ROWS_PER_SOURCE + table.row_numbers
        columns = table.select([counter.name for counter in counters], input_names)
        for counter, cells in zip(counters, columns, strict=True):
            counter.add(cells, locations)
        row_count += len(table)
    for counter in counters:
        counter.format_location = format_location
        counter.finish()
    return row_count


def _match_common_units(keys: pa.Array, mask: np.ndarray) -> np.ndarray:
    """`mask`, restricted to the numbers with a unit that over a quarter of such keys share."""
    matches = match_where(keys, mask, NUMBER_WITH_UNIT)
    units = pc.replace_substring_regex(keys.filter(matches), r"\PL", "").dictionary_encode().indices.to_numpy()
    matches[matches] = np.bincount(units)[units] > len(units) / 4
    return matches


def _find_minimums(codes: np.ndarray, values: np.ndarray, code_count: int) -> np.ndarray:
    minimums = np.full(code_count, np.iinfo(np.int64).max)
    np.minimum.at(minimums, codes, values)
    return minimums


def _detect_separator(keys: pa.Array, is_declared: bool) -> str:
    """The list separator of `keys`, or "" if they are not lists."""
    text = keys.filter(pc.not_equal(keys, ""))
    bracketed = match_pattern(text, BRACKETED)
    bracketed[bracketed] = np.isnan(parse_dates(text.filter(bracketed))).all(axis=0)  # logs put times in brackets
    if bracketed.sum() > len(text) / 2 and (is_declared or match_pattern(text, "[, ]").any()):
        return "|"
    cells = text.filter(~bracketed).to_pylist()
    counts = {char: sum(char in cell for cell in cells) for char in ("|^\x02\t;, " if is_declared else "|^\x02")}
    for separator, count in counts.items():
        if is_declared:
            is_found = count > (0 if separator == "|" else counts[" "] / 10)
        else:  # list items recur in different cells; the parts of a title do not
            items = [item for cell in cells for item in set(cell.split(separator))] if count > len(cells) / 20 else []
            is_found = len(set(items)) < 0.9 * len(items)
        if is_found:
            return separator
    return ""


def _are_vectors(lists: pa.Array, is_declared: bool) -> bool:
    """Whether `lists` are equally long lists of numbers. Integers are ids unless the column is declared numeric."""
    numbers, formats = parse_numbers(Cells("", *factorize_column(lists.flatten()[:SAMPLE_SIZE]), str).keys)
    has_one_length = (np.unique(pc.list_value_length(lists)) > 1).sum() == 1
    is_real = (numbers > np.floor(numbers)).any() or (pa.types.is_floating(lists.type.value_type) and 0 in numbers)
    is_numeric = NumberFormat.WORD not in formats and (is_declared or is_real)
    return bool(has_one_length and is_numeric)
