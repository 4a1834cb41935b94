"""Splits rows into microbatches of one width, whose tensors fit in a core's cache.

F is the fields of a row, S its features, and `depth` the floats that the graph holds for each feature or pair.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import comb

import numpy as np

from afm_tf1.datasets import split_range
from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.encoding.rows import Rows
from afm_tf1.runtime.parallel import CORE_COUNT

MICROBATCH_FLOATS = 400_000  # in a microbatch's largest tensor
MIN_PAIR_FLOATS = 1024  # in one pair's product; with fewer, dispatching the op costs more than its arithmetic
MIN_THREAD_FLOATS = 150_000  # the least work for another Python thread
MIN_CALL_FLOATS = 20_000  # the least work for another thread within a run
MAX_MICROBATCHES_PER_RUN = 64  # when scoring
MAX_MICROBATCHES_PER_STEP = 64  # in one run; more would hold too many gradients in memory
NETWORK_WIDTHS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 140, MAX_FIELDS)  # that ragged rows are padded to


@dataclass(frozen=True)
class Microbatch:
    """The rows of one `Session.run`, which scores them in `count` consecutive microbatches."""

    rows: slice | np.ndarray
    field_size: int
    count: int = 1


def _group_by_length(rows: Rows, field_size: int) -> Iterator[tuple[np.ndarray | None, int, int]]:
    """Row indices (None for all), F and S of each group, so that short rows are not padded to a long one."""
    if rows.field is None and rows.common_length == field_size:
        yield None, field_size, field_size
    elif rows.field is None:
        choices = {field_size, *(width for width in NETWORK_WIDTHS if not 0.75 * field_size <= width <= field_size)}
        widths = np.array(sorted(choices))[np.searchsorted(sorted(choices), rows.lengths)]
        yield from ((np.flatnonzero(widths == width), int(width), int(width)) for width in np.unique(widths))
    else:
        lengths = rows.lengths
        if (is_long := lengths > 2 * lengths.mean() + 8).any():
            yield from ((np.flatnonzero(mask), field_size, int(lengths[mask].max())) for mask in (~is_long, is_long))
        else:
            yield None, field_size, int(lengths.max())


def _count_row_floats(F: int, S: int, depth: int, builds_pairs: bool) -> int:
    return depth * max(S, comb(F, 2) * builds_pairs, 1)


def _get_microbatch_size(row_floats: int, depth: int) -> int:
    return max(MICROBATCH_FLOATS // row_floats, MIN_PAIR_FLOATS // depth, 1)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def split_evenly(row_count: int, F: int, S: int, depth: int, builds_pairs: bool, max_per_run: int) -> list[Microbatch]:
    row_floats = _count_row_floats(F, S, depth, builds_pairs)
    thread_count = max(1, min(CORE_COUNT, row_count * row_floats // MIN_THREAD_FLOATS))
    microbatch_count = -(-row_count // _get_microbatch_size(row_floats, depth))
    run_count = min(row_count, _round_up(-(-microbatch_count // max_per_run), thread_count))
    return [Microbatch(rows, F, -(-microbatch_count // run_count)) for rows in split_range(row_count, run_count)]


def split_rows(
    rows: Rows, field_size: int, depth: int, builds_pairs: bool, max_per_run: int = 1
) -> Iterator[Microbatch]:
    for indices, F, S in _group_by_length(rows, field_size) if len(rows) else ():
        for part in split_evenly(len(rows if indices is None else indices), F, S, depth, builds_pairs, max_per_run):
            yield part if indices is None else replace(part, rows=indices[part.rows])


def count_microbatches(
    rows: Rows, step_count: int, field_size: int, depth: int, builds_pairs: bool, core_count: int
) -> int:
    """The microbatches in each training step of one run, or 0 if the rows differ in width or are too many.

    Gradients double the tensors, so a training microbatch has half the rows of a scoring one.
    """
    (_, F, S), *other_groups = _group_by_length(rows, field_size)
    batch_size, row_floats = len(rows) // step_count, _count_row_floats(F, S, depth, builds_pairs)
    thread_count = max(1, min(core_count, batch_size * row_floats // MIN_CALL_FLOATS))
    count = min(batch_size, _round_up(-(-2 * batch_size // _get_microbatch_size(row_floats, depth)), thread_count))
    return count if count <= MAX_MICROBATCHES_PER_STEP and not other_groups and field_size == F else 0
