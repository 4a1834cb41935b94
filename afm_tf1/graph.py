"""The model, in the blog's order and under its names: weights, inputs, embedding, pairs, attention, output, loss.

This is the graph that trains and is exported. An edit here takes effect everywhere, also in scoring.
N is rows, F fields, K the embedding size, A the attention size and P = F (F - 1) / 2 the pairs.
"""

from itertools import count

from afm_tf1.backend import tf
from afm_tf1.fields import find_present_pairs, sum_by_field
from afm_tf1.losses import LOSSES
from afm_tf1.parameters import GraphParameters

type Weights = dict[str, tf.Variable]


class Network(GraphParameters):
    """`AFM`'s graph. A subclass may override `_initWeights`, `_attention`, `_output` and `_loss`."""

    weights: Weights
    updates: tf.Tensor  # runs the UPDATE_OPS that building this network added

    def _initWeights(self) -> Weights:
        """A weight whose name starts with `feature_` is a table, with a row for each feature."""
        K, A, is_blog_init = self.embeddingSize, self.attentionSize, self.init == "blog"

        def normal(shape: list[int], stddev: float, mean: float = 0.0) -> tf.Tensor:
            return tf.random.normal(shape) if is_blog_init else tf.random.normal(shape, mean, stddev)

        initial_values = {
            "feature_embedding": normal([self.featureSize, K], 0.01),
            "feature_bias": normal([self.featureSize, 1], 0.0),
            "bias": tf.constant(0.1 if is_blog_init else 0.0),
            "attention_w": normal([K, A], (2 / K) ** 0.5),
            "attention_b": normal([A], 0.0),
            "attention_h": normal([A], 0.1 * self.attentionGain),
            # Uniform attention gives each pair the weight 1 / P, so with p = P the model starts as an FM.
            "attention_p": normal([K, 1], 0.0, mean=float(self.numPairs)),
        }
        return {name: tf.Variable(value, name=name) for name, value in initial_values.items()}

    def _initInputs(self) -> None:
        self.featureIndex = tf.placeholder(tf.int32, [None, self.fieldSize], name="featureIndex")
        self.featureValue = tf.placeholder(tf.float32, [None, self.fieldSize], name="featureValue")  # 0 is absent
        self.featureField = None  # the field of each feature, if a field is the sum of several
        self.label = tf.placeholder(tf.float32, [None, 1], name="label")
        self.sampleWeight = tf.placeholder_with_default(tf.ones_like(self.label), [None, 1], name="sampleWeight")
        self.totalWeight = tf.reduce_sum(self.sampleWeight)
        self.trainPhrase = tf.placeholder_with_default(False, [], name="trainPhrase")
        self.dropoutSeed = tf.placeholder_with_default(tf.random.uniform([2], 0, 2**30, tf.int32), [2])
        self.lookups: list[tuple[str, tf.Tensor, tf.Tensor]] = []
        self._dropout_offsets = count()

    def _lookup(self, table: str) -> tf.Tensor:
        """The embedding: each feature's row of a table, times the feature's value. N x F x K."""
        rows = tf.nn.embedding_lookup(self.weights[table], self.featureIndex)
        fields = sum_by_field(rows * tf.expand_dims(self.featureValue, 2), self.featureField, self.fieldSize)
        self.lookups.append((table, rows, fields))  # a training step updates only these rows
        return fields

    def _pairs(self, embedding: tf.Tensor) -> tf.Tensor:
        """The element-wise product of every two fields, N x P x K. A single field gets one pair of zeros."""
        fields = tf.unstack(embedding, axis=1)
        elementWiseProduct = []
        for i in range(len(fields) - 1):
            for j in range(i + 1, len(fields)):
                elementWiseProduct.append(tf.multiply(fields[i], fields[j]))
        return tf.stack(elementWiseProduct or [0 * fields[0]], axis=1, name="elementWiseProduct")

    def _score(self, product: tf.Tensor) -> tf.Tensor:
        """The attention network, N x P x 1."""
        self.wxPlusB = product @ self.weights["attention_w"] + self.weights["attention_b"]  # N x P x A
        hidden = tf.nn.relu(self.wxPlusB)
        return hidden @ tf.expand_dims(self.weights["attention_h"] / (self.temperature or 1), 1)

    def _attention(self) -> tf.Tensor:
        """The softmax over a row's pairs, N x P x 1. A pair with an absent field gets 0."""
        self.attentionScore = score = self._score(self.elementWiseProduct) - 1e30 * (1 - self.pairPresent)
        # Subtracting the row's maximum leaves the softmax unchanged, and exp cannot overflow.
        self.attentionExp = tf.exp(score - tf.stop_gradient(tf.reduce_max(score, axis=1, keepdims=True)))
        self.attentionExpSum = tf.reduce_sum(self.attentionExp, axis=1, keepdims=True)  # N x 1 x 1
        return self.attentionExp / self.attentionExpSum * self.pairPresent

    def _pool(self) -> tf.Tensor:
        """The attention-weighted sum of the pairs, N x K."""
        return tf.reduce_sum(self.attentionOut * self.elementWiseProduct, axis=1)

    def _output(self) -> tf.Tensor:
        """The raw score, before any sigmoid. N x 1."""
        p = self.weights["attention_p"] if self.use_attention else tf.ones([self.embeddingSize, 1])
        self.attentionPartSum = self._dropout(self.attention_x_product, self.dropout_keep) @ p  # N x 1
        self.yFirstOrder = tf.squeeze(self._lookup("feature_bias"), 2)  # N x F
        self.yBias = self.weights["bias"] * tf.ones_like(self.attentionPartSum)  # N x 1
        return tf.add_n([tf.reduce_sum(self.yFirstOrder, axis=1, keepdims=True), self.attentionPartSum, self.yBias])

    def _loss(self) -> tf.Tensor:
        """Each row's loss, N x 1."""
        return LOSSES[self.loss_type].function(self.label, self.out)

    def _initGraph(self) -> None:
        """The steps above, in order."""
        self.pairPresent = find_present_pairs(self.featureValue, self.featureField, self.fieldSize)  # N x P x 1
        self.embedding = self._lookup("feature_embedding")
        self.elementWiseProduct = self._pairs(self.embedding)
        self.attentionOut = self._attention() if self.use_attention else tf.identity(self.pairPresent)
        self.attention_x_product = self._pool()
        self.out = tf.identity(self._output(), name="out_afm")
        self.rowLoss = self._loss()
        self.loss = tf.reduce_sum(self.rowLoss * (self.sampleWeight / self.totalWeight), name="loss")

    def _dropout(self, tensor: tf.Tensor, keep_probability: float) -> tf.Tensor:
        """Inverted dropout, only while `trainPhrase` is true. Each call has its own seed."""
        if keep_probability == 1:
            return tensor
        keep = tf.where(self.trainPhrase, float(keep_probability), 1.0)
        noise = tf.random.stateless_uniform(tf.shape(tensor), self.dropoutSeed + next(self._dropout_offsets))
        return tensor * (tf.cast(noise < keep, tf.float32) / keep)

    featureSize = property(lambda self: self.feature_size)
    fieldSize = property(lambda self: self.field_size)
    embeddingSize = property(lambda self: self.embedding_size)
    attentionSize = property(lambda self: self.attention_size)
    numPairs = property(lambda self: self.field_size * (self.field_size - 1) // 2)

    @property
    def attentionGain(self) -> float:
        """The scale of `attention_h`. With more pairs, each product is smaller and needs a larger gain."""
        return 4.0 * self.numPairs if self.temperature is None and self.init == "small" else 1.0
