"""Builds a model's graph for each kind of row. Each build is a new instance of the model's class, with its tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.datasets import Examples
from afm_tf1.encoding.rows import Rows
from afm_tf1.graph import Network, Weights
from afm_tf1.runtime.functions import find_upstream_ops, has_control_flow
from afm_tf1.runtime.rewriter import rewrite_tensors
from afm_tf1.runtime.rewrites import RULE_SETS

type Feed = dict[tf.Tensor, Any]
type RowInputs = tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]  # featureIndex, featureValue, featureField
SIMD_WIDTH = 16  # floats in a vector register


class GraphSpec(NamedTuple):
    field_size: int
    attention: bool
    builds_pairs: bool = True  # if not, a plain FM sums its pairs without building them
    multi_valued: bool = False  # a field is the sum of several features
    one_hot: bool = False  # every value is 1, so none is fed
    is_transposed: bool = False  # see transposed.py


@dataclass(frozen=True)
class GraphBuilder:
    """`attributes` are what the constructor of `model_class` set: its parameters, and a subclass's own attributes."""

    model_class: type[Network]
    attributes: dict[str, Any]

    def create_network(self, **overrides: Any) -> Any:
        """An instance that has no tensors yet. Its constructor is skipped, since that would create an engine."""
        network = self.model_class.__new__(self.model_class)
        for name, value in (self.attributes | overrides).items():
            setattr(network, name, value)
        return network

    def build_inputs(self, spec: GraphSpec, weights: Weights) -> Network:
        """A network that has its placeholders and nothing downstream of them."""
        sizes = {"field_size": spec.field_size, "use_attention": spec.attention, "builds_pairs": spec.builds_pairs}
        network = self.create_network(weights=weights, is_transposed=spec.is_transposed, **sizes)
        network._initInputs()
        if spec.multi_valued:
            network.featureIndex = tf.placeholder(tf.int32, [None, None], "featureIndex")
            network.featureValue = tf.placeholder(tf.float32, [None, None], "featureValue")
            network.featureField = tf.placeholder(tf.int32, [None, None], "featureField")
        if spec.one_hot:
            network.featureValue = tf.raw_ops.OnesLike(x=tf.zeros(tf.shape(network.featureIndex)))
        return network

    def build_network(self, spec: GraphSpec, weights: Weights, inputs: RowInputs | None = None) -> Network:
        """`inputs` replace the placeholders for the rows."""
        network = self.build_inputs(spec, weights)
        if inputs:
            network.featureIndex, network.featureValue, network.featureField = inputs
        build_outputs(network)
        return network


def build_outputs(network: Network) -> None:
    """Run `_initGraph`, and check what a subclass has built."""
    class_name, variable_count = type(network).__name__, len(tf.global_variables())
    update_count = len(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    network._initGraph()
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)[update_count:]):
        network.updates = tf.constant(0.0, name="updates")
    if created := tf.global_variables()[variable_count:]:
        raise ValueError(f"{class_name} must create its Variable {created[0].op.name!r} in _initWeights")
    if network.out.shape.rank != 2 or network.out.shape[1] not in (1, None, getattr(network, "output_size", 1)):
        raise ValueError(f"{class_name}._output must return N x 1 scores, not the shape {network.out.shape}")
    if has_control_flow(find_upstream_ops([network.loss], [])):
        # Differentiating such an op modifies it, and a Session ignores modifications after its first run.
        tf.gradients(network.loss, tf.trainable_variables())


def optimize_network(network: Network) -> Network:
    """Point the tensor attributes of `network` and of its members to their rewritten equivalents."""
    networks = [network, *getattr(network, "member_networks", ())]
    tensors = [value for each in networks for value in vars(each).values() if isinstance(value, tf.Tensor)]
    tensors += [fields for *_, fields in network.lookups]
    rewritten = dict(zip(tensors, rewrite_tensors(tensors, *RULE_SETS), strict=True))
    for each in networks:
        for name in [name for name, value in vars(each).items() if isinstance(value, tf.Tensor)]:
            setattr(each, name, rewritten[getattr(each, name)])
        each.lookups = [(table, rows, rewritten[fields]) for table, rows, fields in each.lookups]
    return network


def get_members(network: Network) -> list[Any]:
    """The networks that `network` is the mean of, or itself alone."""
    return getattr(network, "member_networks", [network])


def get_row_placeholders(network: Network) -> list[tf.Tensor]:
    inputs = network.featureIndex, network.featureValue, network.featureField
    return [tensor for tensor in inputs if tensor is not None and tensor.op.type == "Placeholder"]


def feed_rows(network: Network, rows: Rows) -> Feed:
    matrices = rows.to_padded(network.fieldSize if network.featureField is None else None)
    return dict(zip(get_row_placeholders(network), matrices, strict=False))


def feed_examples(network: Network, examples: Examples, total_weight: float) -> Feed:
    labels = {network.label: examples.label[:, None], network.sampleWeight: examples.weight[:, None]}
    if examples.statistics is not None:
        labels[network.statisticsInput] = examples.statistics  # type: ignore[attr-defined]
    return feed_rows(network, examples.rows) | labels | {network.totalWeight: total_weight}


def pad_to_simd_width(rows: np.ndarray) -> np.ndarray:
    """Append zero rows. Kernels round the remainder rows differently, so a score would depend on its row index."""
    padding = -len(rows) % SIMD_WIDTH
    return np.concatenate([rows, np.zeros((padding, *rows.shape[1:]), rows.dtype)]) if padding else rows
