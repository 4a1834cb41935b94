"""A fast path for scoring with attention: the rows are the last axis, and the pairs are one product.

Every op then runs along contiguous rows, and the graph has a few ops instead of one for each pair. Training never uses
it. N is rows, F fields, K the embedding size and P the pairs.
"""

from typing import TYPE_CHECKING

import numpy as np

from afm_tf1.backend import tf
from afm_tf1.runtime.builder import GraphSpec, feed_rows
from afm_tf1.runtime.fast_paths import PairlessFMNetwork, create_test_rows, is_fast_path_valid
from afm_tf1.runtime.model_check import is_engine_edited

if TYPE_CHECKING:
    from afm_tf1.runtime.engine import Engine


class TransposedNetwork(PairlessFMNetwork):
    """Unless `is_transposed`, it is its base class."""

    is_transposed = False

    def _pairs(self, embedding: tf.Tensor) -> tf.Tensor:
        return None if self.is_transposed else super()._pairs(embedding)

    def _dropout(self, tensor: tf.Tensor, keep_probability: float) -> tf.Tensor:
        return tensor if self.is_transposed else super()._dropout(tensor, keep_probability)

    def compute_score_offsets(self) -> tf.Tensor | None:
        """N x P: what an addition to the paper adds to the attention scores."""
        return None

    def _attention(self) -> tf.Tensor:
        if not self.is_transposed:
            return super()._attention()
        F, K, P, weights = self.fieldSize, self.embeddingSize, self.numPairs, self.weights
        # A further component of ones carries `attention_b` through the matrix product.
        columns = tf.transpose(tf.reshape(self.embedding, [-1, F * K]))
        columns = tf.concat([columns, tf.ones_like(columns[:1])], 0)
        first, second = (
            tf.gather(columns, np.append(np.arange(K)[:, None] + K * fields, np.full(P, F * K)).astype(np.int32))
            for fields in np.triu_indices(F, 1)
        )
        self._products = tf.reshape(first * second, [K + 1, -1])  # (K + 1) x (P x N)
        layer = tf.transpose(tf.concat([weights["attention_w"], tf.expand_dims(weights["attention_b"], 0)], 0))
        h = tf.expand_dims(weights["attention_h"] / (self.temperature or 1), 0)
        score = tf.reshape(tf.matmul(h, tf.nn.relu(tf.matmul(layer, self._products))), [P, -1])
        if (offsets := self.compute_score_offsets()) is not None:
            score += tf.transpose(offsets)
        is_present = None if self.pairPresent.op.type == "OnesLike" else tf.transpose(tf.squeeze(self.pairPresent, 2))
        score = score if is_present is None else score - 1e30 * (1 - is_present)
        self._exp = tf.exp(score - tf.reduce_max(score, axis=0))
        self._exp_sum = tf.reduce_sum(self._exp, axis=0)
        self._exp = self._exp if is_present is None else self._exp * is_present
        return tf.expand_dims(tf.transpose(self._exp / self._exp_sum), 2)

    def _pool(self) -> tf.Tensor:
        if not self.is_transposed:
            return super()._pool()
        P, products = self.numPairs, self._products
        if getattr(self, "output_size", 1) > 1:  # each class weighs the pooled vector differently
            weighted = tf.reshape(products * tf.reshape(self._exp, [-1]), [self.embeddingSize + 1, P, -1])
            return tf.transpose(tf.reduce_sum(weighted, axis=1)[:-1] / self._exp_sum)
        # With `attention_p` applied first, each pair is one number. `_output` then gets a vector of length 1.
        terms = tf.matmul(tf.transpose(tf.pad(self.weights["attention_p"], [[0, 1], [0, 0]])), products)
        self.weights = self.weights | {"attention_p": tf.ones([1, 1])}
        return tf.expand_dims(tf.reduce_sum(tf.reshape(terms, [P, -1]) * self._exp, axis=0) / self._exp_sum, 1)


def can_transpose(engine: Engine) -> bool:
    """Never for an edited model, since this path replaces the attention methods that an edit usually changes."""
    is_applicable = engine.model.field_size > 1 and not is_engine_edited(engine)
    return is_applicable and is_fast_path_valid(engine, _compare_transposed)


def _compare_transposed(engine: Engine) -> tuple[np.ndarray, np.ndarray]:
    rows, F = create_test_rows(engine), engine.model.field_size
    networks = [engine.get_network(GraphSpec(F, True, is_transposed=x)) for x in (True, False)]
    transposed, full = (engine.sess.run(network.out, feed_rows(network, rows)) for network in networks)
    return transposed, full
