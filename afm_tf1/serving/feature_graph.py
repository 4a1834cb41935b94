"""The encoder's arithmetic as TensorFlow ops, from parsed cells to features. Both export formats contain it.

A format parses the cells and supplies the lookups. It uses only ops that tf2onnx converts, so integer division of
numbers that may be negative is done in float64. N is rows, and S the slots of a row.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.categories import CategoryEncoder, ListEncoder
from afm_tf1.encoding.entries import MISSING_FEATURE
from afm_tf1.encoding.inference import ColumnEncoder
from afm_tf1.encoding.quantities import FIRST_KNOT, NumberEncoder, NumericEncoder, VectorEncoder
from afm_tf1.graph import Weights
from afm_tf1.runtime.builder import RowInputs
from afm_tf1.tuning.fitted_model import FittedModel

type Tensor = Any
type Slots = list[tuple[Tensor, Tensor]]  # an index and a value, each N or N x slots
type NumberLookup = Callable[[NumberEncoder, Tensor], Tensor]  # each number's exact feature, or 0


def encode_fields(encoder: FeatureEncoder, parsed: Sequence[Any], lookup_numbers: NumberLookup) -> RowInputs:
    """The N x S index, value and field that `encoder.encode` gives. A value of zero is padding.

    `parsed` has, for a category, its feature; for a list, N x L features and whether each is a distinct item; for a
    number, a vector or a date in Unix seconds, float64 with NaN if missing.
    """
    if not encoder.blend:
        raise ValueError("only an encoder with blend=True can be exported")
    indices, values, fields = [], [], []
    for field, (column, features, cells) in enumerate(zip(encoder.columns_, encoder.features_, parsed, strict=True)):
        slots = _encode_column(column, cells, lookup_numbers)
        index, value = (
            tf.concat([tf.cast(x if x.shape.rank == 2 else x[:, None], dtype) for x in part], 1)
            for part, dtype in zip(zip(*slots, strict=True), (tf.int32, tf.float32), strict=True)
        )
        indices.append(tf.gather(features, index))
        values.append(value)
        fields.append(index * 0 + field)
    return tf.concat(indices, 1), tf.concat(values, 1), None if encoder.is_single else tf.concat(fields, 1)


def build_prediction(fitted: FittedModel, weights: Weights, rows: RowInputs, field_size: int) -> Tensor:
    """float64: N probabilities or values, or N x C probabilities of more than two classes."""
    target, engine = fitted.target, fitted.model.engine
    spec = engine.get_spec(fitted.model.use_attention)._replace(field_size=field_size)
    out = tf.cast(engine.builder.build_network(spec, weights, rows).out, tf.float64)
    if target.output_size > 1:
        return tf.nn.softmax(out, name="prediction")
    score = out[:, 0] * target.scale + target.offset
    score = score if target.limits is None else _clip(score, *target.limits)
    return tf.identity(score if target.classes is None else tf.sigmoid(score), "prediction")


def _clip(numbers: Tensor, low: float, high: float) -> Tensor:
    return tf.minimum(tf.maximum(numbers, np.float64(low)), np.float64(high))


def _fill_missing(numbers: Tensor, default: Any) -> tuple[Tensor, Tensor]:
    """Also whether each is present. Unless its condition is IsNan itself, tf2onnx turns a selection into products."""
    is_missing = tf.math.is_nan(numbers)
    return tf.where_v2(is_missing, default, numbers), ~is_missing


def _encode_column(column: ColumnEncoder, cells: Any, lookup_numbers: NumberLookup) -> Slots:
    if isinstance(column, ListEncoder):
        return _encode_list(column, *cells)
    if isinstance(column, CategoryEncoder):
        return [(cells, tf.ones_like(cells, tf.float32))]
    if isinstance(column, VectorEncoder):
        return _encode_vector(column, cells)
    quantities, is_present = _fill_missing(cells, column.knots[0])
    slots = _encode_curve(column, quantities, is_present)
    if not isinstance(column, NumberEncoder):
        return slots + _encode_time(column, quantities, is_present)
    if column.time_format:
        seconds, is_time = column.convert_to_seconds(quantities)
        slots += _encode_time(column, seconds, is_time & is_present)
    if column.exact_feature_count:
        exact = lookup_numbers(column, quantities)
        slots.append((exact, (exact > 0) & is_present))
    return slots


def _encode_list(column: ListEncoder, index: Tensor, is_item: Tensor) -> Slots:
    """An empty list has the feature of a blank cell."""
    is_item = tf.cast(is_item, tf.float32)
    length = tf.reduce_sum(is_item, 1, keepdims=True)
    blank = tf.fill(tf.shape(length), column.features[""]), tf.equal(length, 0)
    return [(index, is_item / tf.maximum(length, 1)), blank]


def _encode_curve(column: NumericEncoder, quantities: Tensor, is_present: Tensor) -> Slots:
    knots = column.knots
    clipped = _clip(quantities, knots[0], knots[-1])
    below = tf.reduce_sum(tf.cast(clipped[:, None] >= knots, tf.int32), 1) - 1
    weight = tf.cast((clipped - tf.gather(knots, below)) / tf.gather(np.append(np.diff(knots), 1), below), tf.float32)
    above = FIRST_KNOT + tf.minimum(below + 1, len(knots) - 1)
    slots = [(tf.where_v2(is_present, FIRST_KNOT + below, MISSING_FEATURE), 1 - weight), (above, weight)]
    if len(column.line):
        low, high, first, last = column.line
        line = first + (last - first) * _clip((quantities - low) / (high - low), 0, 1)
        slots.append((below * 0 + (column.size - 1), tf.where_v2(is_present, line, 0)))
    return slots


def _encode_time(column: NumericEncoder, seconds: Tensor, is_time: Tensor) -> Slots:
    seconds = tf.where_v2(is_time, seconds, 0)
    slots = [(first + seconds // step % steps, is_time) for first, step, steps in column.cycles]
    if column.has_trend:
        start, end = column.knot_times[1][[0, -1]]
        distance = _clip((seconds - _clip(seconds, start, end)) / (end - start), -1, 1)
        slots.append((tf.fill(tf.shape(seconds), column.trend_feature), tf.where_v2(is_time, distance, 0)))
    return slots


def _encode_vector(column: VectorEncoder, numbers: Tensor) -> Slots:
    numbers, is_known = _fill_missing(numbers, column.centers)
    scaled = _clip((numbers - column.centers) / column.scales, *column.limits)
    is_present = tf.cast(tf.reduce_any(is_known, 1, keepdims=True), tf.float64)
    value = tf.concat([1 - is_present, is_present, scaled], 1)
    return [(tf.zeros_like(value, tf.int32) + tf.range(column.size), value)]
