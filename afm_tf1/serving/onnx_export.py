"""An ONNX model of raw columns, converted by tf2onnx from the encoder's arithmetic and the model's own graph."""

import json
import logging
from contextlib import ExitStack
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd

from afm_tf1.backend import build_in_graph, create_graph, tf
from afm_tf1.encoding.categories import RARE_FEATURE, CategoryEncoder, ListEncoder
from afm_tf1.encoding.inference import ColumnEncoder
from afm_tf1.encoding.quantities import DateEncoder, NumberEncoder, VectorEncoder
from afm_tf1.graph import Weights
from afm_tf1.persistence.atomic_write import StrPath, atomic_write, check_file_writable
from afm_tf1.runtime.functions import find_upstream_ops
from afm_tf1.runtime.pair_rewrites import gather_pairs
from afm_tf1.runtime.rewriter import Resolver, Rule, rewrite_tensors
from afm_tf1.runtime.variables import State
from afm_tf1.serving.feature_graph import Tensor, build_prediction, encode_fields
from afm_tf1.training.metrics import to_prediction
from afm_tf1.tuning.fitted_model import FittedModel

try:
    import onnx
    import onnxruntime
    import tf2onnx
except ImportError as error:
    raise ImportError(f'an ONNX export needs {error.name}: in the clone, run pip install ".[onnx]"') from None

CONVERSION_OPSET = 18  # the latest that tf2onnx writes; its ops are unchanged in 19
OPSETS = {"": 19, "ai.onnx.ml": 4}  # the first that compare strings, and that look up doubles
OUTPUT_NAME = "prediction"
MAX_WEIGHT_BYTES = 2_000_000_000  # of a protocol buffer
SAMPLE_ROWS, TOLERANCE = 200, 1e-4  # of the comparison with the estimator; relative to the unit of the labels


def export_onnx(fitted: FittedModel, path: StrPath) -> dict[str, tf.TensorSpec]:
    """Write the file `path`. Return its inputs, by column name."""
    _check_convertible(fitted, arrays := fitted.model.get_weights())
    check_file_writable(path)
    with build_in_graph(create_graph()):
        inputs, weights = OnnxInputs(), fitted.model.engine.builder.create_network()._initWeights()
        rows = encode_fields(
            fitted.encoder, list(map(inputs.add_column, fitted.encoder.columns_)), inputs.lookup_numbers
        )
        prediction = build_prediction(fitted, weights, rows, fitted.encoder.field_size)
        model = inputs.convert_graph(rewrite_tensors([prediction], _create_freezing_rules(weights, arrays))[0])
    if fitted.target.classes is not None:
        onnx.helper.set_model_props(model, {"classes": json.dumps(fitted.target.classes.tolist())})
    _compare_with_estimator(fitted, content := model.SerializeToString())
    with atomic_write(path) as file:
        file.write(content)
    return {name: tf.TensorSpec(tensor.shape, tensor.dtype, name) for name, tensor in inputs.columns.items()}


def _check_convertible(fitted: FittedModel, arrays: State) -> None:
    def refuse(subject: str) -> None:
        raise ValueError(f"{subject} cannot be exported to ONNX: export a SavedModel, or use afm serve")

    if fitted.encoder.is_sparse:
        refuse("a model of sparse rows")
    if sum(array.nbytes for array in arrays.values()) > MAX_WEIGHT_BYTES:
        refuse("a model with over 2 GB of weights")
    for column in fitted.encoder.columns_:
        if getattr(column, "buckets", 0):
            refuse(f"the hashed column {column.name!r}")
        if column.name in ("", OUTPUT_NAME):
            refuse(f"a column named {column.name!r}")


def _create_freezing_rules(weights: Weights, arrays: State) -> dict[str, Rule]:
    """For `rewrite_tensors`: Variables become constants, and training is off. Segment sums get an op that ONNX has."""
    constants = {weight.handle: tf.constant(arrays[name]) for name, weight in weights.items()}

    def scatter_rows(op: tf.Operation, resolve: Resolver) -> tf.Tensor:
        rows, segment_ids, count = map(resolve, op.inputs)
        zeros = tf.zeros([count, *rows.shape[segment_ids.shape.rank :]], rows.dtype)
        return tf.tensor_scatter_nd_add(zeros, segment_ids[..., None], rows)

    return {
        "ReadVariableOp": lambda op, _: constants[op.inputs[0]],
        "ResourceGather": lambda op, resolve: tf.gather(constants[op.inputs[0]], resolve(op.inputs[1])),
        "PlaceholderWithDefault": lambda op, resolve: resolve(op.inputs[0]),
        # Outside training, dropout keeps every element whatever its noise.
        "StatelessRandomUniformV2": lambda op, resolve: tf.zeros(resolve(op.inputs[0]), op.outputs[0].dtype),
        "UnsortedSegmentSum": scatter_rows,
        "Pack": gather_pairs,
    }


class OnnxInputs:
    """The inputs, and the ONNX ops on them that tf2onnx lacks. Those are placeholders until after the conversion."""

    def __init__(self) -> None:
        self.columns: dict[str, Tensor] = {}
        self._nodes: list[onnx.NodeProto] = []

    def _add_node(self, op_type: str, inputs: list[Tensor], result: Tensor, **attributes: Any) -> Tensor:
        names = [tf.identity(tensor).name for tensor in inputs]
        self._nodes.append(onnx.helper.make_node(op_type, names, [result.name], **attributes))
        return result

    def _add_lookup(self, keys: Tensor, default: int, **attributes: Any) -> Tensor:
        result = tf.placeholder(tf.int64, keys.shape)
        return self._add_node("LabelEncoder", [keys], result, domain="ai.onnx.ml", default_int64=default, **attributes)

    def lookup_numbers(self, column: NumberEncoder, numbers: Tensor) -> Tensor:
        values, features = (part[:-1] for part in column.sorted_exact_values)
        return self._add_lookup(
            numbers, 0, keys_tensor=onnx.numpy_helper.from_array(values), values_int64s=features.tolist()
        )

    def add_column(self, column: ColumnEncoder) -> Any:
        """Create the column's input. Returns what `encode_fields` takes for it."""
        if not isinstance(column, CategoryEncoder):
            shape = [None, len(column.scales)] if isinstance(column, VectorEncoder) else [None]
            return self.columns.setdefault(column.name, tf.placeholder(tf.float64, shape))
        is_list, features = isinstance(column, ListEncoder), column.map_spellings()
        text = self.columns[column.name] = tf.placeholder(tf.string, [None, None] if is_list else [None])
        index = self._add_lookup(text, RARE_FEATURE, keys_strings=list(features), values_int64s=list(features.values()))
        if not is_list:
            return index
        # An item counts once. Unseen items share a feature, so only their text tells them apart.
        operands = [tf.expand_dims(text, axis) for axis in (1, 2)]
        has_same_text = self._add_node("Equal", operands, tf.placeholder(tf.bool, [None, None, None]))
        is_same = tf.equal(index[:, :, None], index[:, None]) & (has_same_text | (index[:, None] > RARE_FEATURE))
        position = tf.range(tf.shape(text)[1])
        is_repeat = tf.reduce_any(is_same & (position[:, None] > position), 2)
        blanks = [spelling for spelling in features if not spelling.strip()]
        is_item = self._add_lookup(text, 1, keys_strings=blanks, values_int64s=[0] * len(blanks)) > 0
        return index, is_item & ~is_repeat

    def convert_graph(self, prediction: Tensor) -> onnx.ModelProto:
        prediction = tf.identity(prediction)
        get_tensor = prediction.graph.get_tensor_by_name
        outputs = [prediction, *(get_tensor(name) for node in self._nodes for name in node.input)]
        inputs = [*self.columns.values(), *(get_tensor(node.output[0]) for node in self._nodes)]
        graph_def = tf.GraphDef(node=[op.node_def for op in find_upstream_ops([*outputs, *inputs], [])])
        for node in graph_def.node:
            node.attr.pop("_class", None)  # colocation with a Variable
        model = _run_tf2onnx(graph_def, [x.name for x in inputs], [x.name for x in outputs])
        graph, nodes = model.graph, [*model.graph.node, *self._nodes]
        # Every other tensor gets a prefix that no column has.
        names = {tensor.name: name for name, tensor in self.columns.items()} | {prediction.name: OUTPUT_NAME, "": ""}
        prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in self.columns))
        for node in nodes:
            for tensors in node.input, node.output:
                tensors[:] = [names.get(name, prefix + name) for name in tensors]
        for initializer in graph.initializer:
            initializer.name = prefix + initializer.name
        graph = onnx.helper.make_graph(
            _sort_nodes(nodes),
            "afm",
            [_describe_tensor(name, tensor) for name, tensor in self.columns.items()],
            [_describe_tensor(OUTPUT_NAME, prediction)],
            graph.initializer,
        )
        opsets = [onnx.helper.make_opsetid(*opset) for opset in OPSETS.items()]
        return onnx.helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="afm-tf1")


def _run_tf2onnx(graph_def: tf.GraphDef, input_names: list[str], output_names: list[str]) -> onnx.ModelProto:
    # tf2onnx logs an op that it cannot convert and copies it, and TensorFlow logs that tf2onnx uses deprecated calls.
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("tf2onnx", "tensorflow")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        model, _ = tf2onnx.convert.from_graph_def(graph_def, None, input_names, output_names, CONVERSION_OPSET)
    if unknown := sorted({node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)}):
        raise ValueError(f"ONNX has no op for {', '.join(unknown)}: export a SavedModel, or use afm serve")
    return model


def _sort_nodes(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = {index: [producers[x] for x in node.input if x in producers] for index, node in enumerate(nodes)}
    return [nodes[index] for index in TopologicalSorter(sources).static_order()]


def _describe_tensor(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    element_type = onnx.TensorProto.STRING if tensor.dtype == tf.string else onnx.TensorProto.DOUBLE
    return onnx.helper.make_tensor_value_info(name, element_type, ["N", *tensor.shape.as_list()[1:]])


def _simulate_cells(column: ColumnEncoder, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
    """Known, unseen and missing cells: as the ONNX input, and as the estimator's."""
    if isinstance(column, CategoryEncoder):
        known = np.array(column.keys or [""], object)[rng.integers(len(column.keys) or 1, size=(SAMPLE_ROWS, 3))]
        text = np.choose(rng.choice(3, known.shape, p=[0.8, 0.1, 0.1]), [known, "", "(an unseen value)"])
        return (text, text.tolist()) if isinstance(column, ListEncoder) else (text[:, 0].copy(), text[:, 0])
    if isinstance(column, VectorEncoder):
        vectors = rng.normal(column.centers, column.scales, (SAMPLE_ROWS, len(column.scales)))
        return vectors, vectors.tolist()
    between = rng.choice(column.knots, SAMPLE_ROWS) + rng.normal(0, np.ptp(column.knots) / 20, SAMPLE_ROWS)
    choices: Any = [rng.choice(np.append(column.knots, column.exact_values), SAMPLE_ROWS), between, np.nan]
    numbers = np.choose(rng.choice(3, SAMPLE_ROWS, p=[0.5, 0.4, 0.1]), choices)
    return (
        (numbers.round(), pd.to_datetime(numbers.round(), unit="s"))
        if isinstance(column, DateEncoder)
        else (numbers, numbers)
    )


def _compare_with_estimator(fitted: FittedModel, content: bytes) -> None:
    rng, options = np.random.default_rng(0), onnxruntime.SessionOptions()
    cells = {column.name: _simulate_cells(column, rng) for column in fitted.encoder.columns_}
    frame = pd.DataFrame({name: values for name, (_, values) in cells.items()})
    expected = to_prediction(fitted.raw_scores(frame, None), fitted.target.loss_type)
    options.log_severity_level = 4  # errors are raised
    try:
        session = onnxruntime.InferenceSession(content, options)
        (actual,) = session.run(None, {name: values for name, (values, _) in cells.items()})
    except Exception as error:  # ONNX Runtime's errors have no other base class
        raise ValueError(f"ONNX Runtime cannot run this model, so it was not written: {error}") from None
    if not (error_size := np.abs(actual - expected).max()) <= TOLERANCE * max(fitted.target.scale, np.ptp(expected)):
        raise ValueError(f"the ONNX model differs from the estimator by {error_size:.2g}, so it was not written")
