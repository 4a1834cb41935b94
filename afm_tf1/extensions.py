"""Additions to the paper's model. Each is optional, and leaves the score a sum of field and pair terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from typing import Any

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.datasets import Dataset
from afm_tf1.encoding.rows import get_entry_fields
from afm_tf1.fields import get_pair_indices
from afm_tf1.graph import Weights
from afm_tf1.model import AFM
from afm_tf1.multiclass import MulticlassAFM
from afm_tf1.parameters import ExtensionParameters, get_parameter_values
from afm_tf1.runtime.builder import GraphBuilder
from afm_tf1.runtime.variables import State, add_member_suffix, strip_member_suffix
from afm_tf1.target_statistics import (
    INPUT_COUNT,
    PAIR_COUNT,
    build_statistics_lookup,
    create_statistics_weights,
    get_pair_fields,
)

FIELD_KEEP_PROBABILITY = 0.9  # of field dropout, with row attention
MAX_FREQUENCY_COUNT = 500  # rows; a value with more has enough data for its own embedding
ROW_UNITS = 64
ROW_GAIN = 2.0  # multiplies both layers of the row network, and so their effective learning rate
MAX_ROW_SCORE = 1.5  # bounds what the row network adds to an attention score, so that attention cannot collapse
STATISTICS_GAIN = 6.0  # multiplies the target statistics, and so the effective learning rate of their weights
SHARED_INPUTS = (
    *("featureIndex", "featureValue", "featureField", "label", "sampleWeight", "totalWeight", "trainPhrase"),
    *("dropoutSeed", "_dropout_offsets", "builds_pairs", "is_transposed", "statisticsInput"),
)
AVERAGED_TENSORS = ("attentionOut", "attentionPartSum", "yFirstOrder", "yBias", "out")
CONCATENATED_TENSORS = ("embedding", "elementWiseProduct", "wxPlusB", "attention_x_product")


@dataclass(eq=False, repr=False, kw_only=True)
class ExtendedAFM(MulticlassAFM, ExtensionParameters):
    """Per-field weights cover `weight_field_count` fields. A wider row is truncated for them, a narrower one padded."""

    weight_field_count: int

    # An ensemble computes these for all of its members at once.
    _precomputed_embedding = None
    _precomputed_pairs = None

    def _initWeights(self) -> Weights:
        members = [self._create_member_weights() for _ in range(self.members)]
        weights = {add_member_suffix(name, i): v for i, member in enumerate(members) for name, v in member.items()}
        return weights | (create_statistics_weights(self.featureSize) if self.use_target_statistics else {})

    def _create_member_weights(self) -> Weights:
        weights, F, K = super()._initWeights(), self.weight_field_count, self.embeddingSize
        if self.row_attention:
            weights["row_w"] = tf.Variable(tf.random.normal([F * K, ROW_UNITS], 0, (2 / F / K) ** 0.5 / ROW_GAIN))
            weights["row_b"] = tf.Variable(tf.zeros([ROW_UNITS]))
            weights["row_h"] = tf.Variable(tf.zeros([ROW_UNITS, comb(F, 2)]))
        if self.use_frequency:
            weights["feature_frequency"] = tf.Variable(tf.zeros([self.featureSize, 1]), trainable=False)
            weights["slope_embedding"] = tf.Variable(tf.zeros([F, K]))
            weights["slope_bias"] = tf.Variable(tf.zeros([F, self.output_size]))
        if self.use_target_statistics:
            shapes = {"embedding": [F, INPUT_COUNT, K], "bias": [F, INPUT_COUNT, 1], "pair": [PAIR_COUNT, INPUT_COUNT]}
            shapes |= {"row": [(F + PAIR_COUNT) * INPUT_COUNT, ROW_UNITS]} if self.row_attention else {}
            weights |= {f"target_{name}": tf.Variable(tf.zeros(shape)) for name, shape in shapes.items()}
        return weights

    def _lookup(self, table: str) -> tf.Tensor:
        if table == "feature_embedding" and self._precomputed_embedding is not None:
            return self._precomputed_embedding
        fields = super()._lookup(table)
        if self.use_frequency:  # adds a learned vector for each field, scaled by the frequency of the field's value
            if table == "feature_embedding":
                self.frequency = super()._lookup("feature_frequency")  # N x F x 1
            fields += self.frequency * _resize(self.weights[table.replace("feature", "slope")], self.fieldSize, axis=0)
        if self.use_target_statistics:  # likewise for each statistic of the field's value
            inputs = tf.transpose(self.statisticsInput[:, : self.weight_field_count], [1, 0, 2])
            shift = tf.transpose(inputs @ self.weights[table.replace("feature", "target")], [1, 0, 2])
            fields += STATISTICS_GAIN * _resize(shift, self.fieldSize, axis=1)
        if self.row_attention and table == "feature_embedding":  # without field dropout, the row network overfits
            fields *= self._dropout(tf.ones([tf.shape(fields)[0], self.fieldSize, 1]), FIELD_KEEP_PROBABILITY)
        return fields

    def _pairs(self, embedding: tf.Tensor) -> tf.Tensor:
        return super()._pairs(embedding) if self._precomputed_pairs is None else self._precomputed_pairs

    def _score(self, product: tf.Tensor) -> tf.Tensor:
        """With `row_attention`, a network on all of the row's embeddings adds to each pair's score."""
        score, offsets = super()._score(product), self.compute_score_offsets()
        return score if offsets is None else score + tf.expand_dims(offsets, 2)

    def compute_score_offsets(self) -> tf.Tensor | None:
        return self.score_row(*self.project_row()) if self.row_attention else None

    def project_row(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The first layer's product, N x units, and the row's mean square, N x 1. Both are sums over the fields."""
        F = self.weight_field_count
        row = tf.reshape(_resize(self.embedding, F, axis=1), [-1, F * self.embeddingSize])
        return tf.matmul(row, self.weights["row_w"]), tf.reduce_mean(row * row, axis=1, keepdims=True)

    def score_row(self, product: tf.Tensor, mean_square: tf.Tensor) -> tf.Tensor:
        """N x P. The input is RMS-normalized, so that `l2_reg` cannot shrink the activations to zero."""
        weights, F = self.weights, self.weight_field_count
        product *= ROW_GAIN * tf.rsqrt(mean_square + 1e-4)
        if self.use_target_statistics:
            product += tf.reshape(self.statisticsInput, [-1, weights["target_row"].shape[0]]) @ weights["target_row"]
        hidden = tf.nn.relu(tf.nn.bias_add(product, weights["row_b"]))
        score = MAX_ROW_SCORE * tf.tanh(tf.matmul(hidden, weights["row_h"] * (ROW_GAIN / MAX_ROW_SCORE)))
        if self.fieldSize == F:
            return score
        # A pair that has no weights takes an appended column of zeros.
        columns = np.pad(get_pair_indices(F), (0, self.fieldSize + 1), constant_values=comb(F, 2))
        return tf.gather(tf.pad(score, [[0, 0], [0, 1]]), columns[np.triu_indices(max(2, self.fieldSize), 1)], axis=1)

    def _output(self) -> tf.Tensor:
        """With `use_target_statistics`, each selected pair has a further term, which its attention weighs."""
        out, F = super()._output(), self.fieldSize
        if not self.use_target_statistics:
            return out
        terms = tf.reduce_sum(self.statisticsInput[:, self.weight_field_count :] * self.weights["target_pair"], axis=2)
        # A pair that this network lacks has only zeros as inputs, so its index does not matter.
        pair_indices = tf.gather_nd(get_pair_indices(F), tf.minimum(get_pair_fields(self), F - 1))
        attention = self.attentionOut[..., 0] @ tf.one_hot(pair_indices, max(1, self.numPairs), axis=0)
        attention = attention if self.builds_pairs else 1.0  # a plain FM's, without a tensor of all pairs
        scale = STATISTICS_GAIN * (comb(self.weight_field_count, 2) if self.use_attention else 1)
        self.statisticsTerms = scale * attention * terms  # N x PAIR_COUNT
        pair_sum = tf.reduce_sum(self.statisticsTerms, axis=1, keepdims=True)
        self.attentionPartSum += pair_sum
        return out + pair_sum

    def _initGraph(self) -> None:
        """With several `members`, `out` is the mean of theirs. Each continues to train on its own loss."""
        if self.use_target_statistics and not hasattr(self, "statisticsInput"):  # a member has its ensemble's
            self.statisticsInput = build_statistics_lookup(self, self.weight_field_count)
        if self.members == 1:
            super()._initGraph()
            return
        self.member_networks = members = [self._create_member(index) for index in range(self.members)]
        for member in members:
            member._precomputed_embedding = member._lookup("feature_embedding")
        if self.builds_pairs and not self.is_transposed:  # one pair loop serves all members, as further rows
            products = self._pairs(tf.concat([member._precomputed_embedding for member in members], 0))
            for member, product in zip(members, tf.split(products, self.members), strict=True):
                member._precomputed_pairs = product
        for index, member in enumerate(members):
            member._initGraph()
            self.lookups += [(add_member_suffix(table, index), rows, sums) for table, rows, sums in member.lookups]
        for name in AVERAGED_TENSORS + ("statisticsTerms",) * self.use_target_statistics:
            setattr(self, name, tf.add_n([getattr(member, name) for member in members]) / self.members)
        for name in CONCATENATED_TENSORS:
            if getattr(members[0], name, None) is not None:
                setattr(self, name, tf.concat([getattr(member, name) for member in members], -1))
        self.loss = tf.add_n([member.loss for member in members])

    def _create_member(self, index: int) -> ExtendedAFM:
        names = [name for name in self.weights if strip_member_suffix(name) == name]
        weights = {name: self.weights[add_member_suffix(name, index)] for name in names}
        inputs = {name: getattr(self, name) for name in SHARED_INPUTS if hasattr(self, name)}
        builder = GraphBuilder(type(self), get_parameter_values(self))
        return builder.create_network(members=1, weights=weights, lookups=[], **inputs)


def _resize(tensor: tf.Tensor, length: int, axis: int) -> tf.Tensor:
    """Truncate `axis` to `length`, or pad it with zeros."""
    if (padding := length - tensor.shape.as_list()[axis]) == 0:
        return tensor
    padded = tf.pad(tensor, [[0, max(padding, 0) * (each == axis)] for each in range(tensor.shape.rank)])
    return tf.gather(padded, np.arange(length), axis=axis)


def get_extensions(model: AFM | None) -> dict[str, Any]:
    return get_parameter_values(model if isinstance(model, ExtendedAFM) else ExtensionParameters(), ExtensionParameters)


def build_ensemble(first: AFM, states: Sequence[State]) -> ExtendedAFM:
    """The mean of separately trained members, with the parameters and results of `first` and the last's counters."""
    joined = {}
    for index, state in enumerate(states):
        for key, array in state.items():
            name, slash, slot = key.partition("/")
            joined[add_member_suffix(name, index) + slash + slot if name in first.weights else key] = array
    parameters: dict[str, Any] = (
        {"weight_field_count": first.field_size} | get_parameter_values(first) | {"members": len(states)}
    )
    ensemble = ExtendedAFM(**parameters)
    ensemble.engine.set_state(joined)
    ensemble.set_results(first.get_results())
    return ensemble


def compute_frequencies(train: Dataset, feature_size: int) -> np.ndarray:
    """`feature_frequency`: each feature's log count, centered on the mean log count over its field's entries."""
    counts, fields = np.zeros(feature_size), np.zeros(feature_size, np.intp)
    for rows in (window.rows for window in train.windows()):
        counts += np.bincount(rows.index, minlength=feature_size)
        fields[rows.index] = get_entry_fields(rows)
    log_counts = np.log1p(np.minimum(counts, MAX_FREQUENCY_COUNT))
    field_means = np.bincount(fields, counts * log_counts) / np.maximum(np.bincount(fields, counts), 1)
    return np.where(counts > 0, log_counts - field_means[fields], 0)[:, None]
