"""The losses that `loss_type` names. Each gives a loss for every row, from the labels and `out`, both N x 1."""

from collections.abc import Callable
from typing import NamedTuple

from afm_tf1.backend import tf


def logloss(label: tf.Tensor, out: tf.Tensor) -> tf.Tensor:
    """The cross-entropy of sigmoid(out), in a form that cannot overflow. With C scores, of their softmax."""
    if out.shape.rank == 2 and (class_count := out.shape[1] or 1) > 1:
        is_label = tf.one_hot(tf.cast(label[:, 0], tf.int32), class_count)
        return -tf.reduce_sum(is_label * tf.nn.log_softmax(out), axis=1, keepdims=True)
    return tf.nn.softplus(out) - label * out


def mse(label: tf.Tensor, out: tf.Tensor) -> tf.Tensor:
    return tf.square(out - label)


class Loss(NamedTuple):
    function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    like: str  # the built-in loss whose labels, predictions and metrics apply: "logloss" or "mse"


LOSSES = {"logloss": Loss(logloss, like="logloss"), "mse": Loss(mse, like="mse")}
