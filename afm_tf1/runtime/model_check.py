"""Checks of a model's graph, which a subclass or an edit to graph.py may have changed, on a small copy of it."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.datasets import Examples
from afm_tf1.encoding.rows import Rows
from afm_tf1.graph import Network
from afm_tf1.parameters import GraphParameters, get_parameter_values
from afm_tf1.runtime.builder import GraphBuilder, GraphSpec, feed_examples, get_members

if TYPE_CHECKING:
    from afm_tf1.runtime.engine import Engine

TEST_SIZES = {"feature_size": 12, "field_size": 4, "embedding_size": 5, "attention_size": 3}
TEST_PARAMETERS = {"temperature": 2.0, "dropout_keep": 0.5, "optimizer_type": "gd"}
BUILT_IN_CLASSES = ("afm_tf1.model.AFM", "afm_tf1.extensions.ExtendedAFM", "afm_tf1.recommendation.sequence.TiedAFM")
GRAPH_ERRORS = (ValueError, TypeError, LookupError, AttributeError, tf.errors.InvalidArgumentError)
# Of the class Network as it is released. After a change that is meant for all users, a test prints the new value.
RELEASED_GRAPH_DIGEST = "0efb51c1495eaae5"
# Comments and formatting do not count. It is read at import, since graph.py may be edited while a process runs.
GRAPH_DIGEST = hashlib.sha256(ast.unparse(ast.parse(inspect.getsource(Network))).encode()).hexdigest()[:16]
_results: dict[tuple, Any] = {}


def is_edited(model_class: type[Network] | None) -> bool:
    """Whether the user has changed the graph, with a `model_class` or in graph.py."""
    return model_class is not None or GRAPH_DIGEST != RELEASED_GRAPH_DIGEST


def is_engine_edited(engine: Engine) -> bool:
    model_class = engine.builder.model_class
    return is_edited(None if f"{model_class.__module__}.{model_class.__name__}" in BUILT_IN_CLASSES else model_class)


def run_once_per_class(engine: Engine, check: Callable[..., Any], *arguments: Any) -> Any:
    """The cached result of `check(engine, *arguments)`, which must depend on no parameter of `AFM`."""
    standard_names = get_parameter_values(engine.model, GraphParameters)
    own_attributes = {name: value for name, value in engine.builder.attributes.items() if name not in standard_names}
    if (key := (check, *arguments, engine.builder.model_class, repr(own_attributes))) not in _results:
        _results[key] = check(engine, *arguments)
    return _results[key]


def create_test_engine(engine: Engine, sizes: dict[str, int] = TEST_SIZES, **parameters: Any) -> Engine:
    """For a model of the same class, with large random weights, since small ones would hide a wrong term."""
    attributes: dict[str, Any] = engine.builder.attributes | sizes | TEST_PARAMETERS | parameters
    attributes |= {"members": min(2, attributes["members"])} if "members" in attributes else {}
    test_engine, rng = type(engine)(GraphBuilder(engine.builder.model_class, attributes)), np.random.default_rng(0)
    # A weight that is not trainable may be a variance, so it stays positive.
    distributions = {name: rng.normal if v.trainable else rng.lognormal for name, v in test_engine.weights.items()}
    test_engine.set_state({name: draw(size=test_engine.variables.shapes[name]) for name, draw in distributions.items()})
    return test_engine


def check_model(engine: Engine, attention: bool) -> bool:
    """Raise if a row's score is random or depends on other rows, or if the loss is not N x 1.

    Returns whether a batch may be split into microbatches. It may not if, in training, the rows interact or the graph
    has state of its own, as with batch normalization.
    """
    try:
        return _check_test_engine(create_test_engine(engine), attention)
    except GRAPH_ERRORS:  # the class may assume its sizes; a real fault is raised again
        return _check_test_engine(create_test_engine(engine, {}), attention)


def _check_test_engine(test_engine: Engine, attention: bool) -> bool:
    network = test_engine.get_network(GraphSpec(test_engine.model.field_size, attention))
    class_name, rng, shape = type(network).__name__, np.random.default_rng(0), (48, network.field_size)
    rows = Rows.from_padded(rng.integers(network.feature_size, size=shape), rng.uniform(0.5, 1, shape))
    examples = Examples(rows, np.arange(48) % 2, np.arange(48) < 8)  # only the first 8 rows count in the loss

    def run(fetches: Any, indices: np.ndarray, is_training: bool = False) -> Any:
        feed = feed_examples(network, examples.take(indices), 8) | {network.dropoutSeed: [0, 0]}
        return test_engine.sess.run(fetches, feed | {network.trainPhrase: is_training})

    batch, other_batch = np.r_[:16], np.r_[:8, 24:32]
    scores, row_losses = run([network.out, get_members(network)[0].rowLoss], batch)
    if np.shape(row_losses) != (16, 1):
        raise ValueError(
            f"{class_name}._loss must return N x 1 losses, but for 16 rows its shape is {np.shape(row_losses)}: "
            "`label` and `out` are both N x 1, so keep that axis and do not average"
        )
    if not np.array_equal(scores, run([network.out, get_members(network)[0].rowLoss], batch)[0], equal_nan=True):
        raise ValueError(
            f"{class_name} gives random scores: use self._dropout(tensor, keep_probability), or apply random ops only "
            "where self.trainPhrase is true"
        )
    if not _are_close(scores[:8], run(network.out, np.r_[24:48, :8])[-8:]):
        raise ValueError(
            f"in {class_name}, a row's score depends on the other rows of its batch: use batch statistics only where "
            "self.trainPhrase is true, and moving averages otherwise"
        )
    losses = [run(network.loss, indices, is_training=True) for indices in (batch, other_batch)]
    return _are_close(*losses) and not network.updates.op.control_inputs


def _are_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    return np.allclose(actual, expected, rtol=0, atol=1e-4 * np.nan_to_num(np.abs(expected)).max(), equal_nan=True)
