"""Faults in an edited graph, and model files that other code wrote."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import forward, random_rows, randomize
from test_changing import CLASSES

from afm_tf1 import AFM, AFMClassifier, load
from afm_tf1.backend import tf
from afm_tf1.demo import demo_clicks
from afm_tf1.runtime.model_check import GRAPH_DIGEST, RELEASED_GRAPH_DIGEST

FEATURE_SIZE, FIELD_SIZE = 20, 3
ROWS = random_rows((60, FIELD_SIZE), FEATURE_SIZE)
NO_SEARCH = {"epoch": 2, "validation_fraction": 0, "l2_reg": 1, "l2_linear": 1}


class RandomAttention(AFM):
    def _attention(self):
        return tf.nn.dropout(super()._attention(), rate=0.3)


class NoisyOutput(AFM):
    def _output(self):
        out = super()._output()
        return out + tf.random.normal(tf.shape(out), stddev=1e-3)


class CenteredOutput(AFM):
    def _output(self):
        out = super()._output()
        return out - tf.reduce_mean(out)


class SoftmaxOverRows(AFM):
    def _attention(self):
        return tf.nn.softmax(self._score(self.elementWiseProduct), axis=0)


class BroadcastLoss(AFM):
    def _loss(self):
        return tf.square(self.label - self.out[:, 0])


class AveragedLoss(AFM):
    def _loss(self):
        return tf.reduce_mean(super()._loss())


class MisnamedTable(AFM):
    def _initWeights(self):
        return super()._initWeights() | {"feature_gain": tf.Variable(1.0)}


@pytest.mark.parametrize(
    ("model_class", "message"),
    [
        (RandomAttention, "RandomAttention gives random scores.*trainPhrase"),
        (NoisyOutput, "NoisyOutput gives random scores"),
        (CenteredOutput, "CenteredOutput, a row's score depends on the other rows"),
        (SoftmaxOverRows, "SoftmaxOverRows, a row's score depends on the other rows"),
        (BroadcastLoss, r"BroadcastLoss._loss must return N x 1.*\(16, 16\)"),
        (AveragedLoss, "AveragedLoss._loss must return N x 1"),
        (MisnamedTable, "'feature_gain' marks a table"),
    ],
)
def test_a_faulty_graph_is_refused_before_training(model_class, message):
    with pytest.raises(ValueError, match=message):
        model_class(FEATURE_SIZE, FIELD_SIZE).fit(*ROWS)


def test_a_class_that_assumes_its_sizes_trains_and_is_still_checked():
    class FixedSizes(AFM):
        noise = 0.0

        def _output(self):
            row_sum = tf.reshape(self.embedding, [-1, FIELD_SIZE * 16]) @ tf.ones([FIELD_SIZE * 16, 1])
            return super()._output() + row_sum + self.noise * tf.random.normal([])

    assert FixedSizes(FEATURE_SIZE, FIELD_SIZE).fit(*ROWS).evaluate(*ROWS) > 0.7
    with pytest.raises(ValueError, match="random scores"):
        type("Noisy", (FixedSizes,), {"noise": 1.0})(FEATURE_SIZE, FIELD_SIZE).fit_on_batch(*ROWS)


def test_update_ops_run_once_a_step_and_a_weight_may_have_a_counters_name():
    class CountingAFM(AFM):
        def _initWeights(self):
            return super()._initWeights() | {"step_count": tf.Variable(100.0, trainable=False)}

        def _output(self):
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, self.weights["step_count"].assign_add(1.0))
            return super()._output()

    Xi, Xv, y = random_rows((3000, 12), FEATURE_SIZE)  # a batch of this size is usually split
    model = CountingAFM(FEATURE_SIZE, 12, epoch=2, batch_size=1000).fit(Xi, Xv, y)
    model.predict(Xi, Xv)
    model.sess.run(model.optimizer, {model.featureIndex: Xi, model.featureValue: Xv, model.label: y[:, None]})
    assert model.get_weights()["step_count"] == 100 + 2 * 3 + 1


def test_batch_normalization_uses_the_statistics_of_the_whole_batch():
    model, (Xi, Xv, y) = CLASSES.NormalizedAFM(FEATURE_SIZE, 12, temperature=1), random_rows((1000, 12), FEATURE_SIZE)
    randomize(model, 0.5)
    model.set_weights({"moving_mean": np.zeros(16), "moving_variance": np.ones(16)})
    pooled = forward(model.get_weights(), Xi, Xv)["attention_x_product"]
    model.fit_on_batch(Xi, Xv, y)
    assert_allclose(model.get_weights()["moving_mean"], 0.1 * pooled.mean(axis=0), atol=1e-6)
    assert_allclose(model.get_weights()["moving_variance"], 0.9 + 0.1 * pooled.var(axis=0), atol=1e-6)
    assert_allclose(model.predict(Xi[:1], Xv[:1]), model.predict(Xi, Xv)[:1], atol=1e-6)


def define_class(factor=1.0, gain_shape=()):
    class VersionedAFM(AFM):
        def _initWeights(self):
            gain = {} if gain_shape is None else {"gain": tf.Variable(tf.ones(gain_shape))}
            return super()._initWeights() | gain

        def _output(self):
            return factor * super()._output()

    return VersionedAFM


def test_a_file_is_refused_after_its_class_has_changed(tmp_path):
    X = demo_clicks(300)
    y, path = X.pop("click"), tmp_path / "model.afm"
    model = AFMClassifier(model_class=define_class(), **NO_SEARCH).fit(X, y)
    model.save(path)
    changes = {
        "scores differ": {"factor": 1.01},
        r"'gain' has the shape \(\) in the file, and \(2,\)": {"gain_shape": [2]},
        "'gain'.*absent in this code": {"gain_shape": None},
    }
    classes = []  # `load` finds only classes that are still referenced
    for cause, change in changes.items():
        classes.append(define_class(**change))
        with pytest.raises(ValueError, match=f"another version of the class VersionedAFM.*{cause}"):
            load(path)
    classes.append(define_class())
    assert_allclose(load(path).predict_proba(X), model.predict_proba(X))


def test_the_digest_is_that_of_the_released_graph():
    assert GRAPH_DIGEST == RELEASED_GRAPH_DIGEST


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"embedding_size": 10**6}, "embedding_size must be an integer from 1 to 2048"),
        ({"attention_size": 10**6}, "attention_size must be an integer from 1 to 2048"),
        ({"feature_size": 10**8, "embedding_size": 64}, "need 6,400,000,000 floats; the limit"),
        ({"field_size": 200, "attention_size": 2048}, "floats for each row; the limit"),
    ],
)
def test_sizes_past_the_limits_are_refused_before_allocation(sizes, message):
    with pytest.raises(ValueError, match=message):
        AFM(**{"feature_size": 10, "field_size": 3} | sizes)


def test_the_default_search_does_not_flatten_an_edited_attention():
    """The labels are linear in the columns, so the standard search selects a model with uniform attention."""
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(400, 4))
    y = X.sum(axis=1) + rng.normal(size=400) > 6

    def fit(model_class):
        return AFMClassifier(model_class=model_class, categorical=range(4), epoch=4).fit(X, y)

    tanh, standard = fit(CLASSES.TanhAFM), fit(type("Unchanged", (AFM,), {}))
    for model in tanh, standard:
        assert model.params_["temperature"] is None and model.params_["pretrain_epoch"] == 0
        assert model.params_["l2_reg"] <= 128
    assert np.abs(tanh.decision_function(X) - standard.decision_function(X)).max() > 1e-3


def test_training_after_scoring_causes_no_tensorflow_warning(capfd):
    model = AFM(FEATURE_SIZE, FIELD_SIZE, epoch=1)
    model.predict(*ROWS[:2])
    model.fit(*ROWS)
    assert "was changed by" not in capfd.readouterr().err
