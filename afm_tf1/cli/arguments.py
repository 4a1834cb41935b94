"""The commands and their flags."""

import argparse
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from afm_tf1.parameters import (
    COLUMN,
    LOSS,
    PATH,
    ClassifierParameters,
    Constraint,
    RecommenderParameters,
    RegressorParameters,
    describe_parameter,
    require_integer,
)

PARAMETER_CLASSES = RecommenderParameters, ClassifierParameters, RegressorParameters
# The last class that has a parameter supplies its description.
PARAMETERS = {item.name: item for parameter_class in PARAMETER_CLASSES for item in fields(parameter_class)}
del PARAMETERS["model_class"]  # a class cannot be passed as a flag
BOOLEAN_VALUES = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
WINDOWS_PATH = re.compile(r"\S*(?<!\\)\\[\w.*]\S*")  # a word with a lone backslash that escapes nothing


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def _create_value_parser(rule: Constraint) -> Callable[[str], Any]:
    def parse_value(text: str) -> Any:
        try:
            value = BOOLEAN_VALUES[text.lower()] if rule.kind is bool else rule.kind(text.lower())
            if rule.allows(value):
                return value
        except ValueError, KeyError:
            pass
        raise argparse.ArgumentTypeError(f"must be {rule.description}, not {text!r}")

    return parse_value


def _add_format_flags(parser: Parser) -> None:
    group = parser.add_argument_group("reading files", "A model stores these from its training.")
    group.add_argument("--sep", help="the separator, such as ; :: tab space or \\x01 (default: detected)")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    group.add_argument("--encoding", help="such as gbk, cp1252 or utf-16 (default: utf-8)")
    group.add_argument("--no_header", action="store_true", default=None, help="name columns by position, from 0")
    group.add_argument(
        "--header", action="store_false", default=None, dest="no_header", help="override a stored --no_header"
    )


def _add_label_flags(parser: Parser) -> None:
    parser.add_argument("--label", metavar="COLUMN", help="the column to predict")
    parser.add_argument("--weight", metavar="COLUMN", help="a column of row weights")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")


def _add_file_flag(parser: Parser, flag: str, help_text: str, required: bool = True) -> None:
    parser.add_argument(flag, nargs="+", action="extend", metavar="FILE", required=required, help=help_text)


def _add_parameter_flags(parser: Parser) -> None:
    group = parser.add_argument_group(
        "parameters", "Each has its Python name. Disable a boolean with false, as in --refit false."
    )
    group.add_argument(
        "--loss_type",
        type=_create_value_parser(LOSS),
        help="logloss or mse; by default logloss for two labels or for text",
    )
    for name, item in PARAMETERS.items():
        rule, default = item.metadata["rule"], True if name == "verbose" else item.default
        options: dict[str, Any] = {
            "type": _create_value_parser(rule),
            "metavar": {int: "N", float: "X"}.get(rule.kind, "NAME"),
        }
        if rule.kind is list:
            options = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
        elif rule.kind is bool:
            options |= {"nargs": "?", "const": True, "metavar": "true|false"}
            group.add_argument(f"--no_{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS)
        elif rule in (PATH, COLUMN):
            options = {"metavar": "DIR" if rule is PATH else "COLUMN"}
        choices = (
            f": {rule.description.removesuffix(', or a function')}" if rule.description.startswith("one of") else ""
        )
        text = describe_parameter(item) + choices + ("" if default is None else f" (default: {default})")
        group.add_argument(f"--{name}", *["--random_seed"] * (name == "random_state"), help=text, **options)


def _add_train_flags(parser: Parser) -> None:
    """Train a model; with --user and --item, a recommender. Without --train, on a simulated click log."""
    _add_file_flag(
        parser, "--train", "tables, JSON Lines, Parquet or libFM text: files, directories or globs", required=False
    )
    _add_file_flag(parser, "--valid", "validation rows; by default some training rows are held out", required=False)
    _add_file_flag(parser, "--test", "rows to evaluate after training", required=False)
    _add_file_flag(parser, "--users", "for a recommender: side columns, a row for each user", required=False)
    _add_file_flag(parser, "--items", "for a recommender: side columns, a row for each item", required=False)
    parser.add_argument("--model", metavar="FILE", help="where to save the model")
    _add_label_flags(parser)
    parser.add_argument(
        "--positive",
        metavar="LABEL",
        help="the class to predict against the rest; of two, by default the later in sorted order",
    )
    parser.add_argument("--warm_start", metavar="FILE", help="continue training this model")
    parser.add_argument("--checkpoint_dir", metavar="DIR", help="save every epoch here, and resume from it")
    parser.add_argument("--distributed", action="store_true", help="join the cluster in TF_CONFIG (opens a port)")
    _add_format_flags(parser)
    _add_parameter_flags(parser)


def _add_predict_flags(parser: Parser) -> None:
    """Write a prediction for each row."""
    _add_file_flag(parser, "--data", "the input rows")
    parser.add_argument("--output", metavar="FILE", help="a CSV or Parquet file (default: standard output)")
    parser.add_argument("--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="columns to copy")
    _add_format_flags(parser)


def _add_evaluate_flags(parser: Parser) -> None:
    """Print a model's metrics on labeled rows."""
    _add_file_flag(parser, "--data", "the input rows")
    _add_label_flags(parser)
    parser.add_argument("--top", type=int, default=10, metavar="N", help="a recommender's list length (default: 10)")
    _add_format_flags(parser)


def _add_drift_flags(parser: Parser) -> None:
    """Write how each column has changed since training, and how that shifts the score."""
    _add_file_flag(parser, "--data", "the new rows; no labels are needed")
    parser.add_argument("--output", metavar="FILE", help="a CSV or Parquet file (default: standard output)")
    _add_format_flags(parser)


def _add_explain_flags(parser: Parser) -> None:
    """Write an HTML report on what a model has learned, or a table of each row's reasons."""
    _add_file_flag(parser, "--data", "rows to explain")
    parser.add_argument("--output", metavar="FILE", required=True, help="an HTML file, or for reasons CSV or Parquet")
    parser.add_argument("--rows", nargs="+", type=int, metavar="ROW", help="positions, from 0, of rows to break down")
    parser.add_argument("--label", metavar="COLUMN", help="the label column, for the report's metrics")
    parser.add_argument("--target", metavar="CLASS", help="of more than two classes, the one to explain")
    parser.add_argument("--top", type=int, metavar="N", help="reasons for each row of a table (default: 3)")
    parser.add_argument("--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="columns to copy")
    _add_format_flags(parser)


def _add_recommend_flags(parser: Parser) -> None:
    """Write the best candidates for each context."""
    _add_file_flag(parser, "--contexts", "one row for each user or situation; a recommender needs none", required=False)
    _add_file_flag(parser, "--candidates", "one row for each item; a recommender needs none", required=False)
    _add_file_flag(parser, "--exclude", "pairs to exclude, such as the training log", required=False)
    _add_file_flag(parser, "--history", "for a recommender: further interactions, for this run only", required=False)
    parser.add_argument("--top", type=int, default=10, metavar="N", help="candidates for each context (default: 10)")
    parser.add_argument("--output", metavar="FILE", help="a CSV or Parquet file (default: standard output)")
    parser.add_argument("--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="columns to copy")
    _add_format_flags(parser)


def _add_similar_flags(parser: Parser) -> None:
    """Write the most similar items for each item of a recommender."""
    _add_file_flag(parser, "--items", "one row for each query item (default: every known item)", required=False)
    _add_file_flag(parser, "--candidates", "the items to choose from (default: every known item)", required=False)
    parser.add_argument("--top", type=int, default=10, metavar="N", help="items for each query (default: 10)")
    parser.add_argument("--output", metavar="FILE", help="a CSV or Parquet file (default: standard output)")
    _add_format_flags(parser)


def _add_export_flags(parser: Parser) -> None:
    """Write an ONNX file, or a SavedModel for TensorFlow Serving."""
    parser.add_argument(
        "--output", metavar="PATH", required=True, help="NAME.onnx, or a new directory such as serving/1"
    )


def _add_serve_flags(parser: Parser) -> None:
    """Answer HTTP requests with a model, and load it again when its file is replaced."""
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    port = _create_value_parser(require_integer(0, 65535))
    parser.add_argument("--port", type=port, default=8501, metavar="N", help="0 picks a free port (default: 8501)")


def _add_demo_flags(parser: Parser) -> None:
    """Write the demo's simulated click log."""
    parser.add_argument(
        "--plays", action="store_true", help="write a simulated interaction log instead, for a recommender"
    )
    parser.add_argument("--output", metavar="FILE", help="a CSV or Parquet file (default: standard output)")


class Command(NamedTuple):
    add_flags: Callable[[Parser], None]  # its docstring is the command's description
    handler: str  # module:function, in this package


COMMANDS = {
    "train": Command(_add_train_flags, "train:run"),
    "predict": Command(_add_predict_flags, "commands:run_predict"),
    "evaluate": Command(_add_evaluate_flags, "commands:run_evaluate"),
    "drift": Command(_add_drift_flags, "commands:run_drift"),
    "explain": Command(_add_explain_flags, "explain:run"),
    "recommend": Command(_add_recommend_flags, "recommend:run"),
    "similar": Command(_add_similar_flags, "recommend:run_similar"),
    "export": Command(_add_export_flags, "commands:run_export"),
    "serve": Command(_add_serve_flags, "commands:run_serve"),
    "demo": Command(_add_demo_flags, "commands:run_demo"),
}


def format_parameters_as_flags(message: str) -> str:
    """Rewrite the Python parameters in `message` as flags: `refit` as --refit, and `sep='|'` as --sep '|'."""
    parsers = [Parser() for _ in COMMANDS]
    for parser, command in zip(parsers, COMMANDS.values(), strict=True):
        command.add_flags(parser)
    flags = {flag for parser in parsers for flag in re.findall(r"--(\w+)", parser.format_usage())}

    def format_flag(match: re.Match) -> str:
        name, value = match[1], (match[2] or "").strip("'").removesuffix("True")
        return f"--{name} {value and shlex.quote(value)}".rstrip() if name in flags else match[0]

    return re.sub(r"`(\w+)(?:=([^`]*))?`", format_flag, message)


def _is_flag_file(argument: str) -> bool:
    """The file must exist, since a column may be named @id."""
    return argument.startswith("@") and len(argument) > 1 and Path(argument[1:]).exists()


def _read_flags(path: str) -> list[str]:
    """Split with shell syntax. The backslashes of a Windows path are preserved by substituting NUL for them."""
    try:
        text = WINDOWS_PATH.sub(lambda word: word[0].replace("\\", "\0"), Path(path).read_text("utf-8-sig"))
        return [word.replace("\0", "\\") for word in shlex.split(text, comments=True)]
    except ValueError as error:
        raise ValueError(f"cannot read the flags in {path}: {error}") from None


def _expand_arguments(argv: Sequence[str]) -> Iterator[str]:
    """Replace each @file by its contents, and hyphens in flag names by underscores."""
    for argument in argv:
        for word in _read_flags(argument[1:]) if _is_flag_file(argument) else [argument]:
            name, equals, value = word.partition("=")
            yield f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    words = list(_expand_arguments(argv))
    command = words.pop(0) if words and words[0] in COMMANDS else "train"
    command_list = "".join(f"\n  {name:10} {each.add_flags.__doc__}" for name, each in COMMANDS.items())
    add_flags = COMMANDS[command].add_flags
    parser = Parser(
        usage="%(prog)s " + ("[COMMAND]" if command == "train" else command) + " [flags] [@file of flags]",
        description=f"Commands, each with its own --help:{command_list}" if command == "train" else add_flags.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if command not in ("train", "demo"):
        parser.add_argument("--model", metavar="FILE", required=True, help="the trained model")
    add_flags(parser)
    args, unknown = parser.parse_known_args(words)
    if unknown and unknown[0].startswith("@"):
        parser.error(f"no such file of flags: {unknown[0][1:]}")
    if unknown:
        suggestions = get_close_matches(unknown[0], [*COMMANDS, *(f"--{name}" for name in vars(args))], n=1)
        parser.error(f"unknown argument {unknown[0]}" + (f"; did you mean {suggestions[0]}?" if suggestions else ""))
    args.command, args.flag_files = command, [argument[1:] for argument in argv if _is_flag_file(argument)]
    return args
