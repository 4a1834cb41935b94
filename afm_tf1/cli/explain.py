from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from fsspec.utils import infer_compression

import afm_tf1
from afm_tf1 import plots
from afm_tf1.cli.inputs import InputReader
from afm_tf1.cli.outputs import check_kept_names, check_paths, log_unseen_counts, logger, write_table
from afm_tf1.estimators import AFMEstimator
from afm_tf1.explanation.explanation import ClassReasons, compute_reasons
from afm_tf1.explanation.report import Chunk, Report
from afm_tf1.persistence.atomic_write import atomic_write
from afm_tf1.readers import expand_paths
from afm_tf1.runtime.parallel import limit_cores
from afm_tf1.tuning.background import BackgroundSample

REPORT_SUFFIXES = {".html", ".htm", ""}  # /dev/stdout has none
TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq"}
DEFAULT_REASON_COUNT = 3


def run(args: Namespace) -> None:
    check_paths(args, args.output)
    path = Path(args.output.lower())
    is_report = path.suffix in REPORT_SUFFIXES
    is_table = not is_report and Path(path.stem if infer_compression(path.name) else path).suffix in TABLE_SUFFIXES
    if not (is_report or is_table):
        raise ValueError(f"--output {args.output} must end in .html (a report), or .csv or .parquet (reasons)")
    if is_table and args.rows:
        raise ValueError("--rows selects rows for a report, but a table has every row: end --output in .html")
    if not is_table and (args.keep or args.top is not None):
        raise ValueError("--keep and --top apply to a table of reasons: end --output in .csv or .parquet")
    if args.top is not None and args.top < 1:
        raise ValueError(f"--top must be 1 or more, not {args.top}")
    model = afm_tf1.load(args.model)
    if isinstance(model, afm_tf1.AFMRecommender):
        raise ValueError("the report is for a classifier or a regressor: for a recommender, call explain in Python")
    with limit_cores(model.n_jobs):
        (_write_reasons if is_table else _write_report)(args, model, InputReader.from_arguments(args, model))
    logger.info(f"Wrote {args.output}")


def _write_reasons(args: Namespace, model: AFMEstimator, reader: InputReader) -> None:
    def generate_tables() -> Iterator[pd.DataFrame]:
        for chunk in reader.read_chunks(args.data, keep=args.keep):
            X = reader.select_features(chunk)
            # A version 1 model has no background sample. Use the first chunk, so that all rows share one baseline.
            model.background_ = model.background_ or BackgroundSample.from_rows(model.model_, model.encoder_.encode(X))
            top = args.top or DEFAULT_REASON_COUNT
            if class_reasons:
                table = class_reasons.compute_reasons(X, top, unseen)
            else:
                table = compute_reasons(model.fitted_model_.select_target(args.target), X, top, unseen)
            check_kept_names(args, table.columns)
            yield table if chunk.typed is None else pd.concat([chunk.typed.reset_index(drop=True), table], axis=1)

    unseen = Counter[str]()
    class_reasons = ClassReasons(model.fitted_model_, args.target) if model.target_.output_size > 1 else None
    write_table(generate_tables(), args.output)
    log_unseen_counts(unseen)


def _write_report(args: Namespace, model: AFMEstimator, reader: InputReader) -> None:
    def generate_chunks() -> Iterator[Chunk]:
        for chunk in reader.read_chunks(args.data, need=[args.label] if args.label else []):
            table = chunk.features if isinstance(chunk.features, pd.DataFrame) else {}
            yield reader.select_features(chunk), table.get(reader.label, chunk.label), table.get(reader.weight)

    report = Report(model.fitted_model_, generate_chunks(), reader.label, args.rows or [], args.target)
    figures = [plots.plot_learning_curves(model)]
    if len(labeled := report.sample.query("label.notna() and weight > 0", engine="python")):
        figures.append(
            plots.plot_calibration(labeled["outcome"].astype(float), labeled["prediction"], labeled["weight"])
        )
    files = [Path(path).name for path in expand_paths(args.data)]
    page = report.render(Path(args.model).name, files, model.valid_scores_, list(map(plots.svg, figures)))
    with atomic_write(args.output) as file:
        file.write(page.encode())
