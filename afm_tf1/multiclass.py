"""Three or more classes in one model. N is rows, C classes and K the embedding size.

The classes share the embeddings and the attention. Each has its own first-order weights, bias, and gains on the pooled
vector. `out` is N x C, and each row of it sums to 0.
"""

from dataclasses import dataclass

from afm_tf1.backend import tf
from afm_tf1.graph import Network, Weights
from afm_tf1.model import AFM
from afm_tf1.runtime.builder import GraphBuilder

OUTPUT_TENSORS = ("attentionPartSum", "yFirstOrder", "yBias")
CLASS_GAIN_DEVIATION = 0.7  # with equal gains the pair terms would cancel in the softmax, and get no gradient


class ClassRowNetwork(Network):
    """A copy of `source` that has C x N rows, by class, so that graph.py's own `_output` scores every class."""

    source: MulticlassAFM

    def _lookup(self, table: str) -> tf.Tensor:
        if table != "feature_bias":
            return self.source.repeat_rows(self.source._lookup(table))
        return tf.reshape(tf.transpose(self.source._lookup(table), [2, 0, 1]), [-1, self.fieldSize, 1])


@dataclass(eq=False, repr=False, kw_only=True)
class MulticlassAFM(AFM):
    """With an `output_size` of 1, this is `AFM`. With `selects_class`, `out` is the column at `class_index` alone."""

    output_size: int = 1
    selects_class: bool = False

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.output_size,) if self.output_size > 1 and not self.selects_class else ()

    def _initWeights(self) -> Weights:
        weights, C = super()._initWeights(), self.output_size
        if C > 1:
            table = weights["feature_bias"]
            tf.get_collection_ref(tf.GraphKeys.GLOBAL_VARIABLES).remove(table)  # it is replaced by a wider one
            weights["feature_bias"] = tf.Variable(tf.tile(table.initial_value, [1, C]))
            weights["class_gain"] = tf.Variable(tf.random.normal([C, 1, self.embeddingSize], 0, CLASS_GAIN_DEVIATION))
            weights["class_bias"] = tf.Variable(tf.zeros([C]))
        return weights | ({"class_index": tf.Variable(0.0, trainable=False)} if self.selects_class else {})

    def repeat_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.tile(tensor, [self.output_size] + [1] * (tensor.shape.rank - 1))

    def _output(self) -> tf.Tensor:
        if self.output_size == 1:
            return super()._output()
        # A repeated tensor is computed only if an edit to `_output` uses it.
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, tf.Tensor)}
        repeated = {name: self.repeat_rows(x) for name, x in tensors.items() if x.shape.rank > 1}
        pooled = tf.reshape(self.weights["class_gain"] * self.attention_x_product, [-1, self.embeddingSize])
        builder = GraphBuilder(ClassRowNetwork, vars(self) | repeated)
        rows = builder.create_network(source=self, attention_x_product=pooled)
        out = rows._output()
        bias = tf.reshape(self.weights["class_bias"][:, None] * tf.ones([tf.shape(self.embedding)[0]]), [-1, 1])
        rows.yBias += bias
        for name in OUTPUT_TENSORS:
            setattr(self, name, self._center_classes(getattr(rows, name)))
        return self._center_classes(out + bias)

    def _center_classes(self, tensor: tf.Tensor) -> tf.Tensor:
        """From (C x N) x width to N x (width x C), or with `selects_class` to N x width."""
        C, width = self.output_size, tensor.shape[1]
        by_class = tf.reshape(tensor, [C, -1, width])
        by_class -= tf.reduce_mean(by_class, axis=0)
        if self.selects_class:
            return tf.gather(by_class, tf.cast(self.weights["class_index"], tf.int32))
        return tf.reshape(tf.transpose(by_class, [1, 2, 0]), [-1, width * C])
