"""Sources of labeled batches, in memory or on disk. Both implement `Dataset`."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from afm_tf1.encoding.rows import Rows, concatenate_rows

WINDOW_ENTRIES = 3_000_000  # the number that is read from disk and shuffled together
STATISTICS_PER_ENTRY = 24  # floats that count as one entry, so that a window holds under 300 MB of them
BLOCK_ROWS = 256  # rows are read from disk in blocks of this size


@dataclass(frozen=True)
class Examples:
    rows: Rows
    label: np.ndarray  # N, float32
    weight: np.ndarray  # N, float32
    statistics: np.ndarray | None = field(default=None, kw_only=True)  # N x cells x inputs: out-of-fold, if used

    def __len__(self) -> int:
        return len(self.label)

    def take(self, indices: np.ndarray | slice) -> Examples:
        statistics = None if self.statistics is None else self.statistics[indices]
        return Examples(self.rows.take(indices), self.label[indices], self.weight[indices], statistics=statistics)

    def windows(self, rng: np.random.Generator | None = None) -> Iterator[Examples]:
        yield self


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def windows(self, rng: np.random.Generator | None = None) -> Iterator[Examples]:
        """All rows, in windows that fit in memory. With `rng`, each window is a uniform sample of the dataset."""


def concatenate_examples(parts: Sequence[Examples]) -> Examples:
    label, weight = (np.concatenate([getattr(part, name) for part in parts]) for name in ("label", "weight"))
    statistics = [part.statistics for part in parts if part.statistics is not None]
    rows = concatenate_rows([part.rows for part in parts])
    return Examples(rows, label, weight, statistics=np.concatenate(statistics) if statistics else None)


def split_range(length: int, part_count: int) -> list[slice]:
    """Ranges of nearly equal size."""
    return [slice(length * i // part_count, length * (i + 1) // part_count) for i in range(part_count)]


def shuffle_batches(
    dataset: Dataset, batch_size: int, rng: np.random.Generator, batches_per_run: int = 1
) -> Iterator[Examples]:
    """Yield every row once, `batches_per_run` batches at a time. Batch sizes differ by at most one row."""
    for window in dataset.windows(rng):
        order, batches = rng.permutation(len(window)), split_range(len(window), -(-len(window) // batch_size))
        for run in split_range(len(batches), -(-len(batches) // batches_per_run)):
            yield window.take(order[batches[run.start].start : batches[run.stop - 1].stop])


def sample_examples(dataset: Dataset, max_rows: int | None = None) -> Examples:
    """The first window, or a uniform sample of `max_rows` of its rows."""
    window = next(dataset.windows())
    if max_rows is None or len(window) <= max_rows:
        return window
    return window.take(np.random.default_rng(0).choice(len(window), max_rows, replace=False))


class DiskList:
    """A list on disk. The file is unlinked, so the system deletes it however the process ends."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []
        self._read_lock = threading.Lock()  # models that train in parallel share the file position
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        try:
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            with suppress(OSError):  # closing flushes again, which would otherwise fail in the finalizer
                self._file.close()
            hint = "free some space, or set TMPDIR to another directory"
            raise OSError(
                error.errno, f"cannot write temporary data ({error.strerror}): {hint}", tempfile.gettempdir()
            ) from None

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        with self._read_lock:
            self._file.seek(self._offsets[index])
            return pickle.load(self._file)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class DiskDataset:
    """Each chunk is shuffled and split into blocks, and a window takes an equal fraction of every chunk's blocks.

    So a file sorted by label or time gives windows with the distribution of the whole file.
    """

    def __init__(self, chunks: Iterable[Examples]) -> None:
        self._blocks, self._block_counts, self._row_count, self._entry_count = DiskList(), [], 0, 0
        rng = np.random.default_rng(0)
        for chunk in filter(len, chunks):
            previous_count = len(self._blocks)
            for block in shuffle_batches(chunk, BLOCK_ROWS, rng):
                self._blocks.append(block)
            self._block_counts.append(len(self._blocks) - previous_count)
            self._row_count += len(chunk)
            self._entry_count += count_entries(chunk)

    def __len__(self) -> int:
        return self._row_count

    def windows(self, rng: np.random.Generator | None = None) -> Iterator[Examples]:
        rng = rng or np.random.default_rng(0)
        sort_keys = np.concatenate([(rng.permutation(count) + rng.random()) / count for count in self._block_counts])
        for blocks in np.array_split(np.argsort(sort_keys), -(-self._entry_count // WINDOW_ENTRIES)):
            if len(blocks):
                yield concatenate_examples([self._blocks[block] for block in np.sort(blocks)])


def count_entries(examples: Examples) -> int:
    statistics_size = 0 if examples.statistics is None else examples.statistics.size
    return len(examples.rows.index) + len(examples) + statistics_size // STATISTICS_PER_ENTRY


def collect_dataset(chunks: Iterable[Examples]) -> Dataset | None:
    """In memory if the rows fit in two windows, and otherwise on disk. None if there are no chunks."""
    buffered: list[Examples] = []
    remaining = iter(chunks)
    for chunk in remaining:
        buffered.append(chunk)
        if sum(map(count_entries, buffered)) > 2 * WINDOW_ENTRIES:
            return DiskDataset(part for parts in (_pop_items(buffered), remaining) for part in parts)
    return concatenate_examples(buffered) if buffered else None


def _pop_items(items: list[Examples]) -> Iterator[Examples]:
    while items:
        yield items.pop(0)


def concatenate_datasets(first: Dataset, second: Dataset) -> Dataset:
    return collect_dataset(window for dataset in (first, second) for window in dataset.windows()) or first
