"""Console and file output of the commands."""

import csv
import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from fsspec.compression import compr
from fsspec.utils import infer_compression

from afm_tf1.log import get_logger
from afm_tf1.persistence import archive
from afm_tf1.persistence.atomic_write import atomic_write, check_directory_writable, check_file_writable
from afm_tf1.readers import expand_paths

INPUT_FLAGS = (
    "train",
    "valid",
    "test",
    "data",
    "contexts",
    "candidates",
    "exclude",
    "history",
    "users",
    "items",
    "flag_files",
)
# A spreadsheet evaluates a cell with this prefix as a formula, unless the whole cell is a number such as -1,200.50 €.
FORMULA_PREFIX, SIGNED_NUMBER = r"\s*[-+=@]", r"\s*[-+][\d.,\s%$€£¥]*(?:\d[eE][-+]?\d+)?"
MIN_ARROW_EXPONENT_NOTATION = 1e10

logger = get_logger(verbose=True)


def check_paths(args: Namespace, output: str | None) -> None:
    """Check that every input exists, and that every destination is writable and would overwrite no user data."""
    inputs = [path for flag in INPUT_FLAGS for path in expand_paths(getattr(args, flag, None) or [])]
    for flag in "checkpoint_dir", "logdir":
        if directory := getattr(args, flag, None):
            check_directory_writable(directory)
    if output is not None:
        check_file_writable(output)
    destination = Path(output or "/dev/stdout")
    if not destination.is_file():
        return
    if any(destination.samefile(path) for path in inputs):
        raise ValueError(f"{destination} is one of the inputs: write to another file")
    if output and destination.stat().st_size:
        kind = archive.detect_kind(destination)
        if args.command == "train" and kind != "model":
            raise ValueError(f"{output} is not a model, so it will not be replaced: delete it, or name another file")
        if args.command != "train" and kind:
            raise ValueError(f"{output} is a {kind}, so it will not be replaced: write to another file")


def check_kept_names(args: Namespace, output_names: Iterable[str]) -> None:
    for name in set(args.keep).intersection(output_names):
        raise ValueError(f"--keep {name} conflicts with the output column of that name: rename it")


def write_table(frames: Iterable[pd.DataFrame], output: str | None) -> None:
    """Write Parquet or UTF-8 CSV according to the suffix of `output`, with floats at full precision."""
    is_terminal = sys.stdout and sys.stdout.isatty()  # then only `sys.stdout` escapes control characters
    if output is None or (is_terminal and Path(output).resolve() == Path("/dev/stdout").resolve()):
        stream = getattr(sys.stdout, "buffer", None)  # None in a notebook or on a terminal
        for text in _format_csv(frames, ","):
            stream.write(text.encode()) if stream else sys.stdout.write(text)
        sys.stdout.flush()
        return
    name = Path(output.lower())
    compression = infer_compression(name.name)
    suffix = Path(name.stem).suffix if compression else name.suffix
    is_parquet = suffix in (".parquet", ".pq")
    if suffix == ".xlsx" or compression == "zip" or (is_parquet and compression):
        raise ValueError(f"cannot write {output}: end the name in .csv, .tsv, .csv.gz or .parquet")
    with atomic_write(output) as file, ExitStack() as stack:
        if is_parquet:
            _write_parquet(frames, file)
            return
        sink = stack.enter_context(compr[compression](file, mode="wb")) if compression else file
        for text in _format_csv(frames, "\t" if suffix == ".tsv" else ","):
            sink.write(text.encode())


def _write_parquet(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    tables = (pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata() for frame in frames)
    first = next(tables)
    # A dictionary's type depends on the number of values in its chunk.
    schema = pa.schema(
        [(x.name, x.type.value_type if pa.types.is_dictionary(x.type) else x.type) for x in first.schema]
    )
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for table in chain([first], tables):
            try:
                writer.write_table(table.cast(schema))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise ValueError(f"a --keep column changes its type among the rows ({error}): write CSV") from None


def _format_csv(frames: Iterable[pd.DataFrame], sep: str) -> Iterator[str]:
    has_escaped_cells = False
    for index, frame in enumerate(frames):
        text_columns = {name: _escape_formulas(frame[name]) for name in frame if frame[name].dtype.kind in "OSU"}
        has_escaped_cells |= any(cells.str.match("'" + FORMULA_PREFIX).any() for cells in text_columns.values())
        header = not index and list(_escape_formulas(frame.columns.to_series()))
        # A bare carriage return would start a new row.
        has_carriage_return = any(cells.str.contains("\r", regex=False).any() for cells in text_columns.values())
        options = {
            "sep": sep,
            "header": header,
            "quoting": csv.QUOTE_NONNUMERIC if has_carriage_return else csv.QUOTE_MINIMAL,
        }
        float_names = [] if has_carriage_return else frame.select_dtypes("float64")  # as text, they would be quoted
        float_columns = {name: _format_floats(frame[name]) for name in float_names}
        yield pd.DataFrame(dict(frame) | text_columns | float_columns).to_csv(
            index=False, lineterminator="\n", **options
        )
    if has_escaped_cells:
        logger.info(
            "Cells that a spreadsheet would run as formulas start with an apostrophe. Parquet keeps them unchanged."
        )


def _format_floats(numbers: pd.Series) -> pd.Series:
    """The shortest text that reads back as the same float. Arrow writes it ten times as fast as pandas."""
    if (numbers.abs() >= MIN_ARROW_EXPONENT_NOTATION).any():  # a --keep column of long ids must keep its digits
        return numbers
    text = pa.array(numbers, from_pandas=True).cast(pa.string())
    return pc.replace_substring_regex(text, r"^(-?\d+)$", r"\1.0").to_pandas().set_axis(numbers.index)


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Convert to text, and prefix each formula with an apostrophe so that a spreadsheet does not evaluate it."""
    text = pd.Series(cells.tolist(), cells.index, object).astype("string[pyarrow]").fillna("")
    return text.mask(text.str.match(FORMULA_PREFIX) & ~text.str.fullmatch(SIGNED_NUMBER), "'" + text)


def print_json(result: Mapping[str, Any]) -> None:
    """An undefined metric is null, since JSON has no NaN."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), ensure_ascii=False))


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} undefined" if math.isnan(x) else f"{name} {x:.4f}" for name, x in metrics.items())


def log_unseen_counts(unseen: Mapping[str, int]) -> None:
    if unseen:
        counts = ", ".join(f"{name} {count:,}" for name, count in unseen.items())
        logger.info(f"Cells that were unseen or rare in training, and use a fallback feature: {counts}")
