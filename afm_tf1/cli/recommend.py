"""The recommend and similar commands, and how the other commands read a recommender's files."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import afm_tf1
from afm_tf1.cli.inputs import InputReader
from afm_tf1.cli.outputs import check_kept_names, check_paths, log_unseen_counts, write_table
from afm_tf1.datasets import DiskList
from afm_tf1.encoding.table import Table
from afm_tf1.readers import expand_paths
from afm_tf1.tuning import targets
from afm_tf1.tuning.chunks import LabeledChunk

if TYPE_CHECKING:
    from afm_tf1.estimators import AFMEstimator
    from afm_tf1.recommender import AFMRecommender

RESULT_COLUMNS = ("context", "candidate", "rank", "prediction")


def run(args: Namespace) -> None:
    check_paths(args, args.output)
    model = afm_tf1.load(args.model)
    if isinstance(model, afm_tf1.AFMRecommender):
        _recommend_items(args, model)
    else:
        _rank_tables(args, model)


def _rank_tables(args: Namespace, model: AFMEstimator) -> None:
    from afm_tf1.recommendation.table_ranking import TableRanker, require_columns  # loads TensorFlow

    if not (args.contexts and args.candidates):
        raise ValueError("a classifier or a regressor needs both --contexts and --candidates")
    if args.history:
        raise ValueError("--history is for a recommender")
    check_kept_names(args, RESULT_COLUMNS)
    if args.no_header:
        raise ValueError("recommend needs headers, to tell which table has which column; numeric names are allowed")
    if args.keep and not all(path.is_file() for path in expand_paths(args.candidates)):
        raise ValueError("with --keep the candidates are read twice, so they must be a file, not a pipe")
    require_columns(model.fitted_model_)
    reader = InputReader.from_arguments(args, model)
    reader = replace(reader, fields=(), target=None, file_format=replace(reader.file_format, no_header=False))
    keep = list(dict.fromkeys(args.keep))

    def read_tables(files: Sequence[str], kept: Sequence[str] = (), known: Sequence[str] = keep) -> Iterator[tuple]:
        """Each chunk's columns, with `known` ones in that spelling, and its `kept` columns as typed."""
        for chunk in reader.read_chunks(files, keep=kept, skip=known):
            if chunk.typed is None:
                raise ValueError(f"{files[0]} is sparse text, but recommend needs tables")
            yield reader.select_features(chunk), chunk.typed

    header = next(reader.read_chunks(args.candidates, skip=keep)).features if keep else None
    candidate_names = [name for name in keep if name in getattr(header, "columns", ())]
    candidates, kept_candidates = map(pd.concat, zip(*read_tables(args.candidates, candidate_names), strict=True))
    chunks = read_tables(args.contexts, [name for name in keep if name not in candidate_names])
    first = next(chunks)
    names = list(first[0])
    if both := [name for name in candidate_names if name in names]:
        raise ValueError(f"--keep {both[0]} is a column of both the contexts and the candidates: rename one")
    exclude = args.exclude and pd.concat(frame for frame, _ in read_tables(args.exclude, known=[*names, *candidates]))
    ranker = TableRanker(model.fitted_model_, names, candidates, args.top, exclude)

    def generate_results() -> Iterator[pd.DataFrame]:
        for contexts, kept_contexts in chain([first], chunks):
            start = ranker.context_count
            for ranking in ranker.rank(Table(contexts)):
                copies = kept_contexts.iloc[ranking["context"] - start], kept_candidates.iloc[ranking["candidate"]]
                yield pd.concat([*(x.reset_index(drop=True) for x in copies), ranking], axis=1)[[*keep, *ranking]]
        ranker.finish()

    write_table(generate_results(), args.output)
    log_unseen_counts(ranker.unseen)


def _read_frames(
    reader: InputReader, files: Sequence[str], need: Sequence[str] = (), keep: Sequence[str] = ()
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Each chunk's columns, and its `keep` columns as typed."""
    for chunk in reader.read_chunks(files, need, keep):
        if chunk.typed is None:
            raise ValueError(f"{files[0]} is sparse text, but a recommender needs tables")
        yield chunk.features, chunk.typed


def _read_table(reader: InputReader, files: Sequence[str] | None, need: Sequence[str] = ()) -> pd.DataFrame | None:
    if not files:
        return None
    frames = [frame for frame, _ in _read_frames(reader, files, need)]
    return pd.concat(frames).rename_axis(frames[0].index.name if len(files) == 1 else f"{' or '.join(files)} line")


def read_log(reader: InputReader, model: AFMRecommender, files: Sequence[str], weight: str | None = None) -> DiskList:
    log = DiskList()
    for frame, _ in _read_frames(reader, files, [str(model.user), str(model.item), *filter(None, [weight])]):
        weights = targets.parse_numeric_column(frame[weight], "weight") if weight else np.ones(len(frame))
        rows = frame.drop(columns=[reader.weight], errors="ignore")
        log.append(LabeledChunk(rows, pd.Series(1, frame.index, np.int8), weights.astype(np.float32)))
    return log


def read_training(
    args: Namespace, reader: InputReader, model: AFMRecommender
) -> tuple[dict[str, Any], DiskList | None]:
    """The arguments of `fit_chunks`, and the test rows."""
    for flag in "label", "positive", "loss_type", "distributed":
        if getattr(args, flag):
            raise ValueError(
                f"--{flag} does not apply to a recommender, which learns on one machine from positives alone"
            )
    valid, test = (read_log(reader, model, files) if files else None for files in (args.valid, args.test))
    users, items = (
        _read_table(reader, args.users, [str(model.user)]),
        _read_table(reader, args.items, [str(model.item)]),
    )
    train = read_log(reader, model, args.train, reader.weight)
    return {"chunks": train, "valid_chunks": valid, "users": users, "items": items}, test


def _recommend_items(args: Namespace, model: AFMRecommender) -> None:
    if args.keep and not args.contexts:
        raise ValueError("with a recommender, --keep copies columns of --contexts")
    reader, kept = InputReader.from_arguments(args, model), pd.DataFrame()

    def read_contexts() -> Iterator[pd.DataFrame]:
        nonlocal kept
        for users, kept in _read_frames(reader, args.contexts, keep=args.keep):  # noqa: B007
            yield users

    def add_kept_columns(result: pd.DataFrame) -> pd.DataFrame:
        return result.assign(**{name: kept[name].array[result.index] for name in kept if name not in result})

    contexts = read_contexts() if args.contexts else None
    history, exclude = (
        _read_table(reader, x, [str(model.user), str(model.item)]) for x in (args.history, args.exclude)
    )
    candidates = _read_table(reader, args.candidates)
    results = model.recommend_chunks(contexts, args.top, candidates, history=history, exclude=exclude)
    _write_ids(map(add_kept_columns, results), model, args.output)


def run_similar(args: Namespace) -> None:
    check_paths(args, args.output)
    if not isinstance(model := afm_tf1.load(args.model), afm_tf1.AFMRecommender):
        raise ValueError(f"{args.model} is not a recommender: train one with --user and --item")
    items, candidates = (
        _read_table(InputReader.from_arguments(args, model), files) for files in (args.items, args.candidates)
    )
    _write_ids([model.similar_items(items, args.top, candidates)], model, args.output)


def _write_ids(frames: Iterable[pd.DataFrame], model: AFMRecommender, output: str | None) -> None:
    """Ids that are not all integers become text, since a Parquet column has one type."""
    names = "query", str(model.user), str(model.item)
    write_table(
        (x.astype({name: str for name in names if name in x and x[name].dtype == object}) for x in frames), output
    )


def predict(args: Namespace, model: AFMRecommender) -> None:
    chunks = _read_frames(
        InputReader.from_arguments(args, model), args.data, [str(model.user), str(model.item)], args.keep
    )
    write_table((kept.assign(prediction=model.predict(frame)) for frame, kept in chunks), args.output)
