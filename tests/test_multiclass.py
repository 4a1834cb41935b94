"""Three or more classes, on simulated rows: against NumPy and scikit-learn, and through every interface."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from afm_tf1 import AFM, AFMClassifier, load
from afm_tf1.backend import tf
from afm_tf1.graph import Network

CLASSES = ["blue", "green", "red"]
PARAMS = {"epoch": 6, "l2_reg": 1, "l2_linear": 1, "temperature": 1}
FLAGS = [f"--{name}={value}" for name, value in PARAMS.items()]


def simulate_rows(row_count, seed=0):
    """The class is (a + b) mod 3, which no single column predicts. A high price makes it red."""
    rng = np.random.default_rng(seed)
    a, b, noise = rng.integers(3, size=(3, row_count))
    X = pd.DataFrame({"a": np.char.mod("a%d", a), "b": np.char.mod("b%d", b), "noise": np.char.mod("n%d", noise)})
    X["price"] = rng.lognormal(size=row_count)
    return X, np.array(CLASSES)[np.where(X["price"] > 4, 2, (a + b) % 3)]


X, Y = simulate_rows(1500)
X_NEW, Y_NEW = simulate_rows(400, seed=1)


@pytest.fixture(scope="module")
def ensemble():
    return AFMClassifier(**PARAMS, row_attention=True, use_frequency=True, members=2).fit(X, Y)


def test_metrics_equal_scikit_learns(ensemble):
    probabilities, weight = ensemble.predict_proba(X_NEW), np.random.default_rng(0).uniform(0.1, 3, len(X_NEW))
    expected = {
        "auc": roc_auc_score(Y_NEW, probabilities, multi_class="ovr", sample_weight=weight),
        "logloss": log_loss(Y_NEW, probabilities, sample_weight=weight),
        "accuracy": accuracy_score(Y_NEW, ensemble.predict(X_NEW), sample_weight=weight),
    }
    assert ensemble.evaluate(X_NEW, Y_NEW, weight) == pytest.approx(expected, abs=1e-5)
    assert expected["accuracy"] > 0.9 and ensemble.valid_scores_.keys() == expected.keys()
    assert ensemble.classes_.tolist() == CLASSES


def test_scores_follow_the_formula(microbatch_mode):
    model = AFMClassifier(**PARAMS | {"epoch": 2}, use_attention=False, validation_fraction=0).fit(X[["a", "b"]], Y)
    weights, (index, _) = model.model_.get_weights(), model.encoder_.transform(X_NEW)
    product = weights["feature_embedding"][index].prod(axis=1)
    scores = (
        product @ weights["class_gain"][:, 0].T + weights["feature_bias"][index].sum(axis=1) + weights["class_bias"]
    )
    assert_allclose(model.decision_function(X_NEW), scores - scores.mean(axis=1, keepdims=True), atol=1e-5)
    assert model.score(X_NEW, Y_NEW) > 0.85


def test_an_edit_to_the_output_takes_effect(ensemble, monkeypatch):
    pickled, output = pickle.dumps(ensemble), Network._output
    monkeypatch.setattr(Network, "_output", lambda self: output(self) * (2 + 0 * self.embedding[:, 0, :1]))
    class_bias = np.mean([ensemble.model_.get_weights()[name] for name in ("class_bias", "class_bias.2")], axis=0)
    expected = 2 * ensemble.decision_function(X_NEW) - (class_bias - class_bias.mean())
    assert_allclose(pickle.loads(pickled).decision_function(X_NEW), expected, atol=1e-4)


def test_explanation_sums_to_the_class_score(ensemble):
    explanation, scores = ensemble.explain(X_NEW, target="Red"), ensemble.decision_function(X_NEW)[:, 2]
    terms = explanation.bias + explanation.linear.sum(axis=1) + explanation.interaction.sum(axis=1)
    assert_allclose(terms, scores, atol=1e-4)
    assert_allclose(explanation.baseline + explanation.contributions.sum(axis=1), scores, atol=1e-4)
    assert explanation.baseline == pytest.approx(ensemble.decision_function(X)[:, 2].mean(), abs=0.2)
    assert explanation.pair_importance().index[0] == ("a", "b")
    assert X.columns[ensemble.feature_importances_.argmin()] == "noise"
    assert ensemble.drift(X_NEW.assign(price=20.0)).index[0] == "price"
    with pytest.raises(ValueError, match="`target` must be one of the model's classes .'blue', 'green', 'red'"):
        ensemble.explain(X_NEW)


def test_saved_and_exported_models_predict_alike(ensemble, tmp_path):
    expected = ensemble.predict_proba(X_NEW)
    ensemble.save(tmp_path / "m.afm")
    assert_array_equal((loaded := load(tmp_path / "m.afm")).predict_proba(X_NEW), expected)
    assert loaded.partial_fit(X[:200], Y[:200]).score(X_NEW, Y_NEW) > 0.9
    ensemble.export(tmp_path / "export")
    with tf.Session(graph=tf.Graph()) as sess:
        signature = tf.saved_model.load(sess, ["serve"], str(tmp_path / "export")).signature_def["serving_default"]
        feed = {tensor.name: X_NEW[name].to_numpy() for name, tensor in signature.inputs.items()}
        assert_allclose(sess.run(signature.outputs["prediction"].name, feed), expected, atol=1e-5)


def test_class_weights_and_a_metric_function():
    y = np.random.default_rng(0).choice(CLASSES, len(X), p=[0.7, 0.2, 0.1])
    model = AFMClassifier(**PARAMS, use_attention=False, class_weight="balanced", eval_metric=log_loss).fit(X, y)
    assert_allclose(model.predict_proba(X_NEW).mean(axis=0), 1 / 3, atol=0.07)
    assert model.best_epoch_ == 1 + np.argmin(model.model_.valid_result)


def test_a_stray_label_gives_a_warning():
    with pytest.warns(UserWarning, match="almost all rows have two of the classes '-1', '0', '1'"):
        AFMClassifier(epoch=1, use_attention=False).fit(X[:61], [-1] + [0, 1] * 30)


def test_a_hundred_classes_in_sparse_rows():
    y = np.arange(1000) % 100
    matrix = sparse.hstack(
        [sparse.csr_array(np.eye(100)[y]), sparse.random_array((1000, 2), density=0.5, rng=0)], "csr"
    )
    model = AFMClassifier(**PARAMS, use_attention=False, validation_fraction=0).fit(matrix, y)
    assert model.score(matrix, y) > 0.95
    with pytest.raises(ValueError, match="more than 100 classes"):
        model.fit(matrix, np.arange(1000) % 101)


@pytest.mark.parametrize(
    "parameter",
    [{"model_class": AFM}, {"group_column": "a"}, {"negative_sampling_rate": 0.5}, {"use_target_statistics": True}],
)
def test_binary_parameters_are_refused(parameter):
    with pytest.raises(ValueError, match=f"`{next(iter(parameter))}` needs two classes"):
        AFMClassifier(**parameter).fit(X, Y)


def test_command_line(afm):
    X.assign(color=Y).to_csv("train.csv", index=False)
    X_NEW.assign(color=Y_NEW).to_csv("new.csv", index=False)
    results = afm.json("--train", "train.csv", "--test", "new.csv", "--label", "color", "--model", "m.afm", *FLAGS)
    model, data = load("m.afm"), ["--model", "m.afm", "--data", "new.csv"]
    assert results["test"] == pytest.approx(model.evaluate(X_NEW, Y_NEW))

    afm("predict", *data, "--keep", "a", "--output", "scores.csv")
    scores = pd.read_csv("scores.csv")
    assert list(scores) == ["a", "prediction", *(f"probability_{name}" for name in CLASSES)]
    assert_array_equal(scores["prediction"], model.predict(X_NEW))
    assert_allclose(scores.iloc[:, 2:], softmax(model.decision_function(X_NEW), 1), atol=1e-6)

    afm("explain", *data, "--output", "reasons.csv")
    reasons = pd.read_csv("reasons.csv")
    assert_array_equal(reasons["class"], scores["prediction"])
    assert_allclose(reasons["prediction"], scores.iloc[:, 2:].max(axis=1), atol=1e-6)
    totals = reasons.filter(regex="baseline|contribution|rest").sum(axis=1)
    assert_allclose(totals, model.decision_function(X_NEW).max(axis=1), atol=1e-4)

    afm("explain", *data, "--target", "green", "--output", "report.html")
    assert "the chance that color is green" in Path("report.html").read_text()


def test_whole_numbers_are_classes_only_on_request(afm):
    X.assign(y=np.searchsorted(CLASSES, Y)).to_csv("train.csv", index=False)
    flags = ["--train", "train.csv", "--label", "y", "--model", "m.afm", "--use_attention", "false", *FLAGS]
    assert "rmse" in afm.json(*flags)["valid"]
    afm(*flags, "--loss_type", "logloss")
    assert load("m.afm").classes_.tolist() == [0, 1, 2]

    afm(*flags, "--positive", 1)
    metrics = afm.json("evaluate", "--model", "m.afm", "--data", "train.csv")
    assert metrics["mean_label"] == pytest.approx(np.mean(Y == "green")) and metrics["auc"] > 0.95
    X.assign(y=7).to_csv("other.csv", index=False)
    assert "'7' is neither" in afm.error("evaluate", "--model", "m.afm", "--data", "other.csv")
