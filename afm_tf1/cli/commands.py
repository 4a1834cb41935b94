"""The small commands: predict, evaluate, drift, export, serve and demo."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import afm_tf1
from afm_tf1.cli import recommend
from afm_tf1.cli.inputs import InputReader
from afm_tf1.cli.outputs import (
    check_kept_names,
    check_paths,
    format_metrics,
    log_unseen_counts,
    logger,
    print_json,
    write_table,
)
from afm_tf1.demo import demo_clicks, demo_plays
from afm_tf1.training.metrics import to_prediction

if TYPE_CHECKING:
    from afm_tf1.estimators import AFMEstimator
    from afm_tf1.explanation.drift import DriftMonitor

MAX_DRIFT_ROWS = 50_000  # `afm drift` samples longer input


def run_predict(args: Namespace) -> None:
    check_paths(args, args.output)
    check_kept_names(args, ["prediction"])
    model = afm_tf1.load(args.model)
    if isinstance(model, afm_tf1.AFMRecommender):
        recommend.predict(args, model)
        return
    reader, unseen = InputReader.from_arguments(args, model, is_scoring_only=True), Counter[str]()
    monitor = _create_drift_monitor(model)

    def generate_tables() -> Iterator[pd.DataFrame]:
        for chunk in reader.read_chunks(args.data, keep=args.keep):
            X = reader.select_features(chunk)
            scores = to_prediction(model.raw_scores(X, unseen), model.target_.loss_type)
            monitor.add(X)
            columns = {"prediction": scores}
            if scores.ndim == 2:
                classes = np.asarray(model.target_.classes)
                columns = {"prediction": classes[scores.argmax(axis=1)]}
                columns |= {f"probability_{name}": column for name, column in zip(classes, scores.T, strict=True)}
                check_kept_names(args, columns)
            kept = pd.DataFrame() if chunk.typed is None else chunk.typed.reset_index(drop=True)
            yield pd.concat([kept, pd.DataFrame(columns)], axis=1)

    write_table(generate_tables(), args.output)
    _log_input_changes(unseen, monitor)


def run_evaluate(args: Namespace) -> None:
    check_paths(args, None)
    model = afm_tf1.load(args.model)
    reader = InputReader.from_arguments(args, model, is_scoring_only=True)
    if isinstance(model, afm_tf1.AFMRecommender):
        metrics = model.evaluate_chunks(recommend.read_log(reader, model, args.data), args.top)
    else:
        unseen, monitor = Counter[str](), _create_drift_monitor(model)
        chunks = reader.read_labeled_chunks(args.data, requires_weight=bool(args.weight))
        metrics = model.evaluate_chunks(monitor.observe(chunks), unseen)
        _log_input_changes(unseen, monitor)
    if args.json:
        print_json(metrics)
    else:
        print(format_metrics(metrics))


def _create_drift_monitor(model: AFMEstimator) -> DriftMonitor:
    from afm_tf1.explanation.drift import DriftMonitor  # imports TensorFlow, which would delay errors about paths

    return DriftMonitor(model.fitted_model_)


def _log_input_changes(unseen: Counter[str], monitor: DriftMonitor) -> None:
    log_unseen_counts(unseen)
    if message := monitor.format_warning():
        logger.warning(f"warning: {message}")


def run_drift(args: Namespace) -> None:
    check_paths(args, args.output)
    model = afm_tf1.load(args.model)
    if isinstance(model, afm_tf1.AFMRecommender):
        raise ValueError(f"drift is for a classifier or a regressor, and {args.model} is a recommender")
    from afm_tf1.tuning.background import RowSampler  # imports TensorFlow

    reader, sampler = InputReader.from_arguments(args, model), RowSampler(MAX_DRIFT_ROWS)
    for chunk in reader.read_chunks(args.data):
        sampler.add(reader.select_features(chunk))
    write_table([model.drift(sampler.X).reset_index()], args.output)


def run_export(args: Namespace) -> None:
    if is_onnx := Path(args.output).suffix.lower() == ".onnx":
        check_paths(args, args.output)
    model = afm_tf1.load(args.model)
    inputs, class_count = model.export(args.output), model.fitted_model_.target.output_size
    subject, shape = (
        "It" if is_onnx else "Its signature serving_default",
        f"N, {class_count}" if class_count > 1 else "N",
    )
    print(f"Wrote {args.output}. {subject} returns prediction, float64 [{shape}], from:")
    for column, spec in inputs.items():
        shape = "[N]" if spec.shape.rank == 1 else f"[N, {spec.shape[1] or 'length'}]"
        print(f"  {spec.name}: {spec.dtype.name} {shape}" + (f", the column {column!r}" if spec.name != column else ""))
    if not (model.encoder_.is_sparse or is_onnx):
        print("Its signature text takes the same inputs, all as strings.")


def run_serve(args: Namespace) -> None:
    from afm_tf1.serving.server import serve_model  # needs an optional extra

    serve_model(Path(args.model), args.host, args.port)


def run_demo(args: Namespace) -> None:
    check_paths(args, args.output)
    write_table([demo_plays()[0] if args.plays else demo_clicks()], args.output)
