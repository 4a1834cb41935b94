"""Copies a graph with some patterns of ops replaced.

A rule matches ops, not methods. After an edit to the model, it either still holds or no longer matches.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from graphlib import TopologicalSorter

from afm_tf1.backend import tf
from afm_tf1.runtime.functions import find_upstream_ops, has_control_flow

type Resolver = Callable[[tf.Tensor], tf.Tensor]  # from an original tensor to its replacement
type Rule = Callable[[tf.Operation, Resolver], tf.Tensor | list[tf.Tensor] | None]  # None if the op does not match


def rewrite_tensors(tensors: Sequence[tf.Tensor], *rule_sets: Mapping[str, Rule]) -> list[tf.Tensor]:
    """Equivalent tensors in the same graph. Ops downstream of a replacement are copied; the originals stay.

    A rule set has a rule for each op type. The first rule that matches an op replaces it.
    """
    ops = find_upstream_ops(tensors, [])
    if has_control_flow(ops):
        return list(tensors)
    replacements: dict[tf.Tensor | tf.Operation, tf.Tensor | tf.Operation] = {}

    def resolve(original: tf.Tensor) -> tf.Tensor:
        return replacements.get(original, original)

    dependencies = {op: [*(tensor.op for tensor in op.inputs), *op.control_inputs] for op in ops}
    for op in TopologicalSorter(dependencies).static_order():
        results = (rules[op.type](op, resolve) for rules in rule_sets if op.type in rules and not op.control_inputs)
        if (outputs := next((result for result in results if result is not None), None)) is None:
            if not any(source in replacements for source in (*op.inputs, *op.control_inputs)):
                continue
            replacements[op] = copy = copy_op(op, resolve)
            outputs = copy.outputs
        for original, output in zip(op.outputs, tf.nest.flatten(outputs), strict=True):
            output.set_shape(original.shape)
            replacements[original] = output
    return [resolve(tensor) for tensor in tensors]


def copy_op(op: tf.Operation, resolve: Resolver) -> tf.Operation:
    inputs, dtypes = [resolve(tensor) for tensor in op.inputs], [tensor.dtype for tensor in op.outputs]
    with tf.control_dependencies([resolve(control_input) for control_input in op.control_inputs]):
        return op.graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=op.node_def.attr)


def register_gradient(gradient: Callable[..., Sequence[tf.Tensor | None]]) -> Callable[..., tf.Tensor]:
    """Returns `attach(output, *inputs)`, which makes `gradient(d_output, *inputs)` the gradient of `output`.

    tf.custom_gradient would keep every graph that it has seen in memory.
    """

    @tf.RegisterGradient(name := f"{gradient.__name__}_{uuid.uuid4().hex}")
    def _(op: tf.Operation, d_output: tf.Tensor, *unused: tf.Tensor) -> list[tf.Tensor | None]:
        return [None, *gradient(d_output, *op.inputs[1:])]

    def attach(output: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
        with tf.get_default_graph().gradient_override_map({"IdentityN": name}):
            return tf.identity_n([output, *inputs])[0]

    return attach


def get_shape(tensor: tf.Tensor) -> list[int | None]:
    return [] if tensor.shape.rank is None else tensor.shape.as_list()
