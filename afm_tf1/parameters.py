"""Every parameter, with its default, description and constraint. The command line's flags are generated from them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from inspect import cleandoc
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np

LEARNING_RATES = {"adagrad": 0.1, "adam": 0.01, "momentum": 0.05, "gd": 0.1}


@dataclass(frozen=True)
class Constraint:
    """The valid values of a parameter."""

    kind: type  # parses the text of a command-line flag
    description: str
    allows: Callable[[Any], bool]


def require_number(description: str, allows: Callable[[float], bool]) -> Constraint:
    return Constraint(float, description, lambda x: isinstance(x, Real) and math.isfinite(x) and allows(float(x)))


def require_integer(minimum: int, maximum: float = math.inf) -> Constraint:
    description = f"an integer, {minimum} or more" if maximum == math.inf else f"an integer from {minimum} to {maximum}"
    return Constraint(int, description, lambda x: isinstance(x, Integral) and minimum <= int(x) <= maximum)


def require_choice(*choices: str) -> Constraint:
    return Constraint(str, "one of " + ", ".join(choices), lambda x: x in choices)


POSITIVE = require_number("a number above 0", lambda x: x > 0)
NON_NEGATIVE = require_number("a number, 0 or more", lambda x: x >= 0)
FRACTION = require_number("a number above 0 and at most 1", lambda x: 0 < x <= 1)
FRACTION_BELOW_ONE = require_number("a number from 0 to below 1", lambda x: 0 <= x < 1)
BOOLEAN = Constraint(bool, "true or false", lambda x: isinstance(x, bool | np.bool_ | Integral))
COLUMNS = Constraint(list, "column names", lambda x: np.iterable(x) or isinstance(x, Integral))
COLUMN = Constraint(str, "a column name", lambda x: isinstance(x, str | Integral))
JOBS = Constraint(int, "an integer other than 0", lambda x: isinstance(x, Integral) and x != 0)
CLASS_WEIGHT = Constraint(
    str,
    "balanced, or in Python a dict of weights above 0",
    lambda x: all(map(POSITIVE.allows, x.values())) if isinstance(x, Mapping) else x == "balanced",
)
NAME = Constraint(str, "a name", lambda x: isinstance(x, str))
CLASS = Constraint(type, "a subclass of AFM", lambda x: isinstance(x, type) and hasattr(x, "_initWeights"))
PATH = Constraint(str, "a path", lambda x: isinstance(x, str | PathLike))
SEED = Constraint(
    int,
    require_integer(0).description,
    lambda x: isinstance(x, np.random.RandomState | np.random.Generator) or require_integer(0).allows(x),
)
LOSS = require_choice("logloss", "mse")
_NAMED_METRIC = require_choice("auc", "gauc", "logloss", "rmse", "mae")
METRIC = Constraint(
    str, _NAMED_METRIC.description + ", or a function", lambda x: callable(x) or _NAMED_METRIC.allows(x)
)


def define_parameter(default: Any, rule: Constraint, meaning: str) -> Any:
    return field(default=default, metadata={"rule": rule, "meaning": meaning})


@dataclass(eq=False, repr=False)
class Parameters:
    """The parameters of both `AFM` and the estimators."""

    embedding_size: int = define_parameter(16, require_integer(1, 2048), "K, the length of a feature's vector")
    attention_size: int = define_parameter(16, require_integer(1, 2048), "A, the width of the attention network")
    epoch: int = define_parameter(10, require_integer(1), "the maximum number of passes over the training rows")
    batch_size: int = define_parameter(1024, require_integer(1), "the maximum number of rows per step")
    learning_rate: float | None = define_parameter(None, POSITIVE, "step size; the default depends on optimizer_type")
    optimizer_type: str = define_parameter("adagrad", require_choice(*LEARNING_RATES), "the optimizer")
    l2_reg: float = define_parameter(
        0.0, NON_NEGATIVE, "L2 on the embeddings, relative to the loss summed over all rows"
    )
    l2_linear: float = define_parameter(0.0, NON_NEGATIVE, "L2 on the first-order weights, on the same scale")
    l2_attention: float = define_parameter(0.0, NON_NEGATIVE, "L2 on attention_w, on the same scale")
    dropout_keep: float = define_parameter(1.0, FRACTION, "keep probability of dropout on the pooled vector")
    temperature: float | None = define_parameter(
        None, POSITIVE, "divides the attention scores, instead of their adaptive scale"
    )
    use_attention: bool = define_parameter(True, BOOLEAN, "false gives a plain FM")
    pretrain_epoch: int = define_parameter(
        0, require_integer(0), "the maximum number of epochs as a plain FM, before attention starts"
    )
    average_weights: bool = define_parameter(
        False, BOOLEAN, "validate and keep each epoch's mean weights, not its last"
    )
    init: str = define_parameter("small", require_choice("small", "blog"), "weight initialization; blog is N(0, 1)")
    patience: int = define_parameter(
        3, require_integer(1), "epochs without a better validation score before training stops"
    )
    tolerance: float = define_parameter(
        0.0, NON_NEGATIVE, "the relative gain below which an epoch counts as no improvement"
    )
    eval_metric: str | Callable[..., float] | None = define_parameter(
        None, METRIC, "the metric that selects the best epoch"
    )
    greater_is_better: bool | None = define_parameter(
        None, BOOLEAN, "the direction of eval_metric; by default inferred"
    )
    logdir: str | None = define_parameter(None, PATH, "a directory for TensorBoard's curves and graph")
    verbose: bool = define_parameter(False, BOOLEAN, "report progress on standard error")


# Only the epoch loop reads these parameters, so they can change after the graph is built.
TRAINER_PARAMETERS = (
    *("epoch", "batch_size", "learning_rate", "patience", "tolerance", "pretrain_epoch", "average_weights"),
    *("eval_metric", "greater_is_better", "logdir", "verbose", "random_seed"),
)
L2_PARAMETERS = {"feature_embedding": "l2_reg", "feature_bias": "l2_linear", "attention_w": "l2_attention"}  # by weight


@dataclass(eq=False, repr=False, kw_only=True)
class ExtensionParameters:
    """The additions to the paper, which `ExtendedAFM` implements."""

    row_attention: bool = define_parameter(False, BOOLEAN, "condition attention on the whole row")
    use_frequency: bool = define_parameter(False, BOOLEAN, "use each value's training frequency as an input")
    use_target_statistics: bool = define_parameter(
        False, BOOLEAN, "use the mean label of each value, and of some pairs of values, as inputs"
    )
    members: int = define_parameter(1, require_integer(1, 100), "the number of models in the ensemble")


def define_tuned_parameter(name: str, base_class: Any = Parameters) -> Any:
    """Redefine a parameter of `base_class` with the default None, which means that `fit` chooses it."""
    return field(default=None, metadata={**base_class.__dataclass_fields__[name].metadata, "automatic": True})


ENCODER_PARAMETERS = ("categorical", "numeric", "multi_value", "ignore", "min_count", "hash_buckets")
type Columns = Sequence[str | int] | None


@dataclass(eq=False, repr=False, kw_only=True)
class FitParameters(Parameters):
    """The parameters of the classifier, the regressor and the recommender."""

    embedding_size: int = define_tuned_parameter("embedding_size")
    temperature: float | None = define_tuned_parameter("temperature")
    patience: int = define_tuned_parameter("patience")
    tolerance: float = define_tuned_parameter("tolerance")
    epoch: int = define_tuned_parameter("epoch")
    batch_size: int = define_tuned_parameter("batch_size")
    l2_reg: float = define_tuned_parameter("l2_reg")
    l2_linear: float = define_tuned_parameter("l2_linear")
    pretrain_epoch: int = define_tuned_parameter("pretrain_epoch")
    average_weights: bool = define_tuned_parameter("average_weights")
    model_class: Any = define_parameter(None, CLASS, "a subclass of AFM to train instead of AFM")
    categorical: Columns = define_parameter(None, COLUMNS, "columns to read as categories")
    numeric: Columns = define_parameter(None, COLUMNS, "columns to read as numbers")
    multi_value: Columns = define_parameter(None, COLUMNS, "columns that hold lists, such as a|b|c")
    ignore: Columns = define_parameter(None, COLUMNS, "columns to exclude")
    min_count: int = define_parameter(2, require_integer(1), "the minimum count for a value to get its own feature")
    validation_fraction: float | None = define_parameter(
        None, FRACTION_BELOW_ONE, "fraction of rows held out; the default depends on the row count"
    )
    time_column: str | int | None = define_parameter(
        None, COLUMN, "hold out the latest rows by this column, not random ones"
    )
    early_stopping: bool = define_parameter(True, BOOLEAN, "stop by patience and keep the best epoch")
    refit: bool | None = define_parameter(
        None, BOOLEAN, "train again with the validation rows; by default if few were held out"
    )
    random_state: Any = define_parameter(0, SEED, "seed")
    n_jobs: int | None = define_parameter(
        None, JOBS, "the maximum number of cores to use; by default all, and -2 is all but one"
    )


@dataclass(eq=False, repr=False, kw_only=True)
class SupervisedParameters(FitParameters):
    row_attention: bool | None = define_tuned_parameter("row_attention", ExtensionParameters)
    use_frequency: bool | None = define_tuned_parameter("use_frequency", ExtensionParameters)
    use_target_statistics: bool | None = define_tuned_parameter("use_target_statistics", ExtensionParameters)
    members: int | None = define_tuned_parameter("members", ExtensionParameters)
    hash_buckets: int | None = define_parameter(
        None, require_integer(1), "hash columns with more distinct values into this many"
    )
    group_column: str | int | None = define_parameter(
        None, COLUMN, "also report gauc, the AUC within this column's groups"
    )


@dataclass(eq=False, repr=False, kw_only=True)
class ClassifierParameters(SupervisedParameters):
    negative_sampling_rate: float = define_parameter(
        1.0, FRACTION, "fraction of the negative rows that were sampled into the training data"
    )
    class_weight: Any = define_parameter(
        None, CLASS_WEIGHT, "a weight for each class; balanced equalizes the class totals"
    )


@dataclass(eq=False, repr=False, kw_only=True)
class RegressorParameters(SupervisedParameters):
    clip: bool = define_parameter(False, BOOLEAN, "clip regression predictions to the range of the training labels")


@dataclass(eq=False, repr=False, kw_only=True)
class RecommenderParameters(FitParameters):
    user: str | int = define_parameter("user", COLUMN, "the log's column of user ids")
    item: str | int = define_parameter("item", COLUMN, "the log's column of item ids")
    exclude_seen: bool = define_parameter(True, BOOLEAN, "recommend only items that are new to the user")
    unplayed_weight: float | None = define_parameter(
        None, POSITIVE, "weight of a pair without an interaction; by default tuned"
    )
    l2_side: float | None = define_parameter(None, POSITIVE, "factor on the L2 of the side columns; by default tuned")
    use_attention: bool = define_tuned_parameter("use_attention")
    context: Columns = define_parameter(None, COLUMNS, "columns of a log to keep as context, whatever they look like")
    use_history: bool | None = define_parameter(
        None, BOOLEAN, "score by the user's last items, which needs times; by default tuned"
    )
    popularity_weight: float | None = define_parameter(
        None, NON_NEGATIVE, "factor on an item's log popularity in its score; by default tuned"
    )
    popularity_half_life: float | None = define_parameter(
        None, NON_NEGATIVE, "of that popularity, as a fraction of the log, or 0 for no decay; by default tuned"
    )


def validate_parameters(parameters: Any) -> None:
    for item in fields(parameters):
        value, rule = getattr(parameters, item.name), item.metadata.get("rule")
        is_unset = value is None and (item.default is None or item.name.startswith("random_"))
        if rule and not is_unset and not rule.allows(value):
            raise ValueError(f"{item.name} must be {rule.description}, not {value!r}")


NO_OUTPUT = {"verbose": False, "logdir": None}  # never stored, so that loading a file cannot cause output


def serialize_parameters(parameters: Any) -> dict[str, Any]:
    """Return the parameters as JSON values, without functions, random generators and NO_OUTPUT."""
    values = {name: value for name, value in get_parameter_values(parameters).items() if name not in NO_OUTPUT}
    if callable(values["eval_metric"]):
        values |= {"eval_metric": None, "greater_is_better": None}
    if values.get("model_class"):
        values["model_class"] = values["model_class"].__name__
    if not isinstance(values.get("random_state", 0), Integral):
        values["random_state"] = None
    if isinstance(values.get("class_weight"), Mapping):
        values["class_weight"] = {str(label): weight for label, weight in values["class_weight"].items()}
    return values


def document_parameters[Class: type](cls: Class) -> Class:
    """Add the parameters to a class's docstring."""
    lines = [
        f"{item.name} = {item.default!r}\n    {describe_parameter(item)}"
        for item in fields(cls)
        if "meaning" in item.metadata
    ]
    cls.__doc__ = "\n".join([cleandoc(cls.__doc__ or ""), "\nParameters\n----------", *lines])
    return cls


def describe_parameter(item: Field) -> str:
    return item.metadata["meaning"] + ("; by default chosen from the data" if item.metadata.get("automatic") else "")


def get_parameter_values(parameters: Any, base_class: Any = None) -> dict[str, Any]:
    """Return all parameters by name, or those of `base_class`. NumPy scalars become Python scalars."""
    values = {item.name: getattr(parameters, item.name) for item in fields(base_class or parameters)}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}


@dataclass(eq=False, repr=False)
class _InputSizes:
    feature_size: int = field(metadata={"rule": require_integer(1)})
    field_size: int = field(metadata={"rule": require_integer(1)})


@dataclass(eq=False, repr=False)
class GraphParameters(Parameters, _InputSizes):
    loss_type: str = define_parameter("logloss", NAME, "logloss for two classes, mse for regression")
    random_seed: int | None = define_parameter(
        0, require_integer(0), "seed of the initial weights, the row order and dropout"
    )
