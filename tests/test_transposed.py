"""Transposed scoring equals the graph with the pair loop, and is used only for the released model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compute_scores, forward, random_rows, randomize
from scipy.special import softmax

from afm_tf1 import AFM
from afm_tf1.backend import tf
from afm_tf1.extensions import ExtendedAFM
from afm_tf1.training.inputs import to_rows

FEATURES, F = 30, 6
PARAMETERS = {"embedding_size": 3, "attention_size": 2, "loss_type": "mse"}


def count_pair_loops(graph):
    return sum(op.type == "Pack" and "elementWiseProduct" in op.name for op in graph.get_operations())


@pytest.mark.parametrize(("field_count", "absent", "temperature"), [(2, 0, 1), (F, 0.5, 0.5), (11, 0.1, 3)])
def test_scores_follow_the_formula_without_a_pair_loop(field_count, absent, temperature):
    model = AFM(FEATURES, field_count, temperature=temperature, dropout_keep=0.5, **PARAMETERS)
    weights, (Xi, Xv, y) = randomize(model), random_rows((50, field_count), FEATURES, absent)
    assert_allclose(model.predict(Xi, Xv), compute_scores(weights, Xi, Xv, temperature=temperature), atol=1e-4)
    assert count_pair_loops(model.engine.graph) == 0
    model.fit_on_batch(Xi, Xv, y)
    assert count_pair_loops(model.engine.graph) > 0


@pytest.mark.parametrize("output_size", [1, 3])
def test_the_extensions_equal_their_public_graph(output_size):
    extensions = {"row_attention": True, "use_frequency": True, "members": 2, "output_size": output_size}
    model = ExtendedAFM(FEATURES, F, weight_field_count=F, **extensions, **PARAMETERS)
    _, (Xi, Xv, _) = randomize(model, 0.5), random_rows((50, F), FEATURES, 0.2)
    scores = model.raw_scores(to_rows(Xi, Xv, model))
    assert count_pair_loops(model.engine.graph) == 0
    expected = model.sess.run(model.out, {model.featureIndex: Xi, model.featureValue: Xv})
    assert_allclose(scores, expected.squeeze(), atol=1e-5)


def test_an_edit_that_only_wide_rows_show_takes_effect():
    class TopTen(AFM):
        def _score(self, product):
            score = super()._score(product)[..., 0]
            threshold = tf.math.top_k(score, min(10, self.numPairs)).values[:, -1:]
            return tf.where_v2(score < threshold, -1e30, score)[..., None]

    model, (Xi, Xv, _) = TopTen(FEATURES, F, temperature=1, **PARAMETERS), random_rows((50, F), FEATURES)
    model.set_weights(randomize(model) | {"attention_b": np.full(2, 9.0)})  # no two scores tie at 0
    w = model.get_weights()
    tensors = forward(w, Xi, Xv)
    score = np.maximum(tensors["wxPlusB"], 0) @ w["attention_h"]
    attention = softmax(np.where(score < np.sort(score)[:, [-10]], -np.inf, score), axis=1)
    pair_sum = (attention * (tensors["elementWiseProduct"] @ w["attention_p"])[..., 0]).sum(axis=1)
    assert_allclose(model.predict(Xi, Xv), w["bias"] + tensors["yFirstOrder"].sum(axis=1) + pair_sum, atol=1e-4)
