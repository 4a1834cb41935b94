"""The train command."""

import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

import afm_tf1
from afm_tf1.cli import recommend
from afm_tf1.cli.arguments import PARAMETERS
from afm_tf1.cli.inputs import InputReader
from afm_tf1.cli.outputs import check_paths, format_metrics, logger, print_json
from afm_tf1.datasets import DiskList
from afm_tf1.demo import PLANTED_PAIRS, demo_clicks
from afm_tf1.encoding.encoder import COLUMN_ROLES, to_name_list
from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.log import get_logger
from afm_tf1.tuning import targets
from afm_tf1.tuning.chunks import LabeledChunk, split_into_chunks

if TYPE_CHECKING:
    from afm_tf1.estimator_base import PipelineRunner
    from afm_tf1.estimators import AFMEstimator
    from afm_tf1.recommender import AFMRecommender

type Model = AFMEstimator | AFMRecommender
type Chunks = Iterable[LabeledChunk]
RECOMMENDER_FLAGS = ("user", "item", "users", "items")
FLAGS_REQUIRING_TRAIN = ("valid", "test", "label", "weight", *RECOMMENDER_FLAGS)
MAX_MISTYPED_LABELS = 8  # distinct ones, beside two classes
NEGATION_PREFIX = re.compile(r"(no|non|not)([ _-]|$)|un|未|不|无|没")


def run(args: Namespace) -> None:
    if not args.train and (flags := [flag for flag in FLAGS_REQUIRING_TRAIN if getattr(args, flag)]):
        raise ValueError(f"--{flags[0]} needs --train")
    if any(getattr(args, flag) for flag in RECOMMENDER_FLAGS) and not args.warm_start:
        check_paths(args, args.model)
        return _train_recommender(args, None)
    if not args.distributed:
        return _train_model(args, None)
    from afm_tf1.tuning import distributed

    with distributed.join_cluster() as run_pipeline:
        return _train_model(args, run_pipeline)


def _train_model(args: Namespace, run_pipeline: PipelineRunner | None) -> None:
    check_paths(args, args.model)
    progress_logger = get_logger(args.verbose is not False)
    previous = afm_tf1.load(args.warm_start) if args.warm_start else None
    if previous and isinstance(previous, afm_tf1.AFMRecommender):
        _train_recommender(args, previous)
        return
    if args.users or args.items:
        raise ValueError(f"--users and --items are for a recommender, and {args.warm_start} is not one")
    if args.train:
        reader = InputReader.from_arguments(args, previous)
    else:
        reader = replace(InputReader.from_arguments(args), label="click")
        progress_logger.info(
            "Demo: training on a simulated click log. To use your own, pass --train FILE --label COLUMN."
        )
    train, valid, test = _read_datasets(args, reader) if args.train else _create_demo_datasets()

    if previous and (args.positive or args.loss_type not in (None, previous.target_.loss_type)):
        raise ValueError("an update cannot change --loss_type or --positive")
    target = previous.target_ if previous else _infer_target(args, train)
    model = previous or (afm_tf1.AFMRegressor() if target.classes is None else afm_tf1.AFMClassifier())
    model = _apply_flags(args, model)
    for chunk in test or ():  # validate the test labels before training
        target.encode_labels(chunk.y)
    if not previous:
        progress_logger.info(_describe_target(target))
    _fit_and_save(args, model, reader, chunks=train, valid_chunks=valid, classes=target, run=run_pipeline)
    _print_results(args, model, model.evaluate_chunks(test) if test else None)
    if not args.train and test:
        _print_demo_summary(model, test, logger.info if args.json else print)


def _train_recommender(args: Namespace, previous: AFMRecommender | None) -> None:
    if not args.train:
        raise ValueError("--warm_start needs --train")
    model, reader = _apply_flags(args, previous or afm_tf1.AFMRecommender()), InputReader.from_arguments(args, previous)
    inputs, test = recommend.read_training(args, reader, model)
    _fit_and_save(args, model, reader, **inputs)
    _print_results(args, model, model.evaluate_chunks(test, with_popular=True) if test else None)


def _fit_and_save(args: Namespace, model: Model, reader: InputReader, **inputs: Any) -> None:
    previous = getattr(model, "fitted_model_", None)
    try:
        model.fit_chunks(**inputs, update=bool(args.warm_start), checkpoint_dir=args.checkpoint_dir)
    except KeyboardInterrupt:
        if not args.model or getattr(model, "fitted_model_", None) is previous:
            raise
        path = _find_unused_path(Path(args.model))
        _save_model(model, reader, path)
        raise KeyboardInterrupt(f"The best model so far is in {path}") from None

    if args.model:
        _save_model(model, reader, Path(args.model))
    message = f"Saved {args.model}" if args.model else "The model was not saved: pass --model FILE to keep it."
    get_logger(args.verbose is not False).info(message)


def _read_datasets(args: Namespace, reader: InputReader) -> tuple[DiskList, DiskList | None, DiskList | None]:
    """Parse each file once, before TensorFlow is imported, so that invalid input fails fast."""
    declared = [*(args.categorical or ()), *(args.numeric or ()), *(args.multi_value or ()), *(args.ignore or ())]
    if conflicts := {reader.label, reader.weight} & set(declared):
        raise ValueError(f"column {conflicts.pop()!r} is the label or the weight, so it cannot also be a feature")
    train = DiskList()
    for chunk in reader.read_labeled_chunks(args.train, requires_weight=True, skip=declared):
        if not sparse.issparse(chunk.X) and (field_count := chunk.X.shape[1] - len(args.ignore or ())) > MAX_FIELDS:
            raise ValueError(
                f"the data has {field_count} fields, and the limit is {MAX_FIELDS}: exclude some with --ignore"
            )
        train.append(chunk)
    if not len(train):
        raise ValueError("every training row has a weight of zero")
    reader = replace(reader, is_sparse=sparse.issparse(X := train[0].X))
    if not reader.is_sparse:
        reader = replace(reader, columns=getattr(X, "names", None) or list(X.columns))
    valid, test = (DiskList(reader.read_labeled_chunks(files)) if files else None for files in (args.valid, args.test))
    return train, valid, test


def _create_demo_datasets() -> tuple[list[LabeledChunk], None, list[LabeledChunk]]:
    train, test = (
        split_into_chunks(log.drop(columns="click"), log["click"]) for log in (demo_clicks(), demo_clicks(5000, 1))
    )
    return train, None, test


def _infer_target(args: Namespace, train: Chunks) -> targets.Target:
    """The classes, or none for regression."""
    if args.loss_type == "mse":
        return targets.Target()
    labels = targets.find_distinct_labels(chunk.y for chunk in train)
    if len(labels) > 2 and args.loss_type is None:
        may_be_regression = args.positive is None and targets.are_numeric(list(labels.values()))
        has_few_labels = len(labels) <= 2 + MAX_MISTYPED_LABELS
        if has_few_labels and targets.are_nearly_binary(counts := targets.count_labels(chunk.y for chunk in train)):
            hint = "mse for regression" if may_be_regression else "logloss if it is a class"
            rare_keys = [key for key, _ in counts.most_common()[2:]]
            if args.positive is None or targets.normalize_labels([args.positive])[0] not in rare_keys:
                targets.reject_extra_labels((x.y for x in train), counts, f"Correct it, or pass --loss_type {hint}")
        if may_be_regression:
            return targets.Target()
    is_numeric = all(isinstance(key, float) for key in labels)
    keys = sorted(labels, key=lambda key: key if is_numeric else (not NEGATION_PREFIX.match(str(key)), str(key)))
    if args.positive is not None:
        (positive,) = targets.normalize_labels([args.positive])
        if positive not in keys:
            raise ValueError(
                f"--positive {args.positive} is not a label: they are {targets.format_labels(labels.values())}"
            )
        keys.sort(key=lambda key: key == positive)
    classes = [_cast_label(labels[key], key) if is_numeric else str(labels[key]) for key in keys]
    target = targets.create_class_target(classes)
    if args.positive is None or len(classes) == 2:
        return target
    *others, name = map(str, classes)
    return targets.Target(np.array([f"not {name}", name]), negative_labels=others)


def _describe_target(target: targets.Target) -> str:
    if target.classes is None:
        return "Regression: predicting the label's value"
    if len(classes := target.classes.tolist()) > 2:
        return (
            f"Classification: predicting the probabilities of {len(classes)} classes, {targets.format_labels(classes)}"
        )
    return f"Classification: predicting the probability of {classes[1]!r} against {classes[0]!r}"


def _cast_label(label: Any, key: Any) -> bool | int | float:
    """To the type that pandas would parse, which is the type that `load(...).predict` returns."""
    return bool(key) if str(label).lower() in ("true", "false") else int(key) if key.is_integer() else key


def _apply_flags[Estimator: Model](args: Namespace, model: Estimator) -> Estimator:
    parameters = {name: getattr(args, name) for name in PARAMETERS if getattr(args, name) is not None}
    if unsupported := parameters.keys() - model.get_params().keys():
        raise ValueError(f"--{unsupported.pop()} does not apply to an {type(model).__name__}")
    for role in COLUMN_ROLES:
        if args.warm_start and role in parameters and set(parameters[role]) != set(to_name_list(getattr(model, role))):
            raise ValueError(f"an update cannot change --{role}: omit it, or train without --warm_start")
    return model.set_params(**{"verbose": True} | parameters)


def _find_unused_path(path: Path) -> Path:
    """An interrupted model must not overwrite a file."""
    paths = (path.with_stem(f"{path.stem}.interrupted{n if n > 1 else ''}") if n else path for n in range(10**6))
    return next(candidate for candidate in paths if not candidate.exists())


def _save_model(model: Model, reader: InputReader, path: Path) -> None:
    model.file_format_ = reader.serialize_format()
    model.save(path)


def _print_results(args: Namespace, model: Model, test_metrics: dict[str, float] | None) -> None:
    results = {name: metrics for name, metrics in [("valid", model.valid_scores_), ("test", test_metrics)] if metrics}
    write_line = logger.info if args.json else print
    write_line(f"best epoch {model.best_epoch_}")
    for name, metrics in results.items():
        write_line(f"{name:5}  {format_metrics(metrics)}")
    if args.json:
        print_json({**results, "best_epoch": model.best_epoch_, "params": model.params_})


def _print_demo_summary(model: AFMEstimator, test: Chunks, write_line: Callable[[str], None]) -> None:
    write_line("\nThe pairs whose interaction moves the score most:")
    for pair, importance in model.explain(next(iter(test)).X).pair_importance().head(4).items():
        write_line(f"  {' x '.join(pair):24}{importance:.3f}" + ("  (planted)" if pair in PLANTED_PAIRS else ""))
    python, script = shlex.quote(sys.orig_argv[0]), sys.argv[0]
    programs = {"run_afm.py": f"{python} {shlex.quote(script)}", "__main__.py": f"{python} -m afm_tf1"}
    program = programs.get(Path(script).name, "afm")
    write_line("\nNext, the same from a file, with a report:")
    write_line(f"  {program} demo --output clicks.csv")
    write_line(f"  {program} --train clicks.csv --label click --model clicks.afm")
    write_line(f"  {program} explain --model clicks.afm --data clicks.csv --output report.html")
