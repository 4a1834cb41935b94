"""Labels, weights and raw columns, through `fit` and `predict`."""

from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from afm_tf1 import AFMClassifier, AFMRegressor, load
from data_utils import demo_clicks

FAST_PARAMS = {"epoch": 4, "validation_fraction": 0}
NO_SEARCH = {"l2_reg": 4, "l2_linear": 1, "temperature": 1}


@pytest.fixture(scope="module")
def clicks():
    log = demo_clicks(2000)
    return log.drop(columns="click"), log["click"].to_numpy()


@pytest.fixture(scope="module")
def fitted(clicks):
    return AFMClassifier(**FAST_PARAMS).fit(*clicks)


@pytest.mark.parametrize("classes", [(-1, 1), (1, 2), (False, True), ("no", "yes")])
def test_any_two_labels_give_the_same_probabilities(clicks, fitted, classes, tmp_path):
    X, y = clicks
    AFMClassifier(**FAST_PARAMS).fit(X, np.array(classes)[y]).save(tmp_path / "m.afm")
    model = load(tmp_path / "m.afm")
    np.testing.assert_array_equal(model.predict_proba(X), fitted.predict_proba(X))
    assert model.predict(X).tolist() == [classes[i] for i in fitted.predict(X)]
    assert model.predict(X).dtype.kind == np.array(classes).dtype.kind


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        ([1, 1, 1, 1], "only one class"),
        (["a", None, "b", "a"], "row 1: the label is missing"),
        (["a", "b", np.nan, "a"], "row 2: the label is missing"),
        ([0, 1, 0], "4 rows and y has 3"),
    ],
)
def test_invalid_labels_are_rejected(clicks, y, cause):
    with pytest.raises(ValueError, match=cause):
        AFMClassifier().fit(clicks[0][:4], y)


def test_a_label_that_the_model_does_not_know(clicks, fitted):
    with pytest.raises(ValueError, match="row 2: the label '7' is neither of the model's classes, 0 and 1"):
        fitted.evaluate(clicks[0][:3], [0, 1, 7])


def test_an_error_cites_the_callers_row_whichever_side_of_the_split_it_is_on(clicks):
    X = clicks[0].copy()
    X.loc[1500, "price"] = np.inf
    with pytest.raises(ValueError, match="row 1500, column 'price'"):
        AFMClassifier().fit(X, clicks[1])


def test_without_positives_in_validation_auc_does_not_pick_the_epoch(clicks):
    X, y = clicks
    model = AFMClassifier(eval_metric="auc", epoch=5, **NO_SEARCH).fit(X, y, X_val=X[y == 0][:50], y_val=y[y == 0][:50])
    assert np.isfinite(model.model_.valid_result).all()
    assert model.valid_scores_["logloss"] == pytest.approx(min(model.model_.valid_result))


def test_the_vocabulary_comes_from_the_training_part_alone():
    X = pd.DataFrame({"code": [f"c{i}" for i in range(100)], "kind": ["a", "b"] * 50})
    model = AFMClassifier(categorical=["code"], min_count=1, validation_fraction=0.2, epoch=1, **NO_SEARCH).fit(
        X, [0, 1] * 50
    )
    assert model.unseen(X) == {"code": 20}


def test_weights_set_the_probability():
    X = pd.DataFrame({"user": ["u", "u", "v", "v"], "item": ["i", "i", "i", "i"]})
    model = AFMClassifier().fit(X, [1, 0, 1, 0], sample_weight=[2000, 98000, 50000, 50000])
    assert model.predict_proba(X)[0, 1] < 0.2 < model.predict_proba(X)[2, 1]
    assert AFMClassifier().fit(X[:2], [1, 0], sample_weight=[2, 98]).predict_proba(X)[0, 1] == pytest.approx(
        0.02, abs=0.003
    )


def test_negative_sampling_rate_restores_the_true_rate():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(4, size=(60_000, 3)))
    y = rng.random(len(X)) < np.where(X[0] < 2, 0.01, 0.03)
    kept = y | (rng.random(len(X)) < 0.1)
    model = AFMClassifier(negative_sampling_rate=0.1, **FAST_PARAMS).fit(X[kept], y[kept])
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.02, abs=0.003)


def test_extreme_and_constant_columns_train_with_defaults():
    rng = np.random.default_rng(0)
    income = rng.uniform(10_000, 900_000, 900).round()
    X = pd.DataFrame({"income": income, "time": 1.7e9 + rng.uniform(0, 3e7, 900), "same": 1, "empty": np.nan})
    y = 1e6 + 2 * income + rng.normal(0, 50_000, 900)
    assert AFMRegressor().fit(X[:450], y[:450]).score(X[450:], y[450:]) > 0.95


def test_a_fallback_that_never_trained_is_neutral(clicks, fitted):
    row = clicks[0][:1].assign(city="Atlantis")
    explained = fitted.explain(row)
    assert explained.linear["city"].item() == 0 and explained.interaction["age", "city"].item() == 0
    assert fitted.unseen(row)["city"] == 1


def test_columns_are_matched_by_name(clicks, fitted):
    X = clicks[0]
    np.testing.assert_array_equal(fitted.predict_proba(X[X.columns[::-1]].assign(more=1)), fitted.predict_proba(X))
    with pytest.raises(ValueError, match="no column 'device'"):
        fitted.predict(X.drop(columns="device"))


def test_polars_trains_to_the_same_model(clicks):
    X, y = clicks
    model = AFMClassifier(epoch=2, validation_fraction=0.04, **NO_SEARCH)
    expected = model.fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(model.fit(pl.from_pandas(X), pl.Series(y)).predict_proba(pl.from_pandas(X)), expected)


def test_integer_ids_are_as_good_as_declared_categories():
    rng = np.random.default_rng(0)
    user, item = rng.integers(100, size=16_000), rng.integers(80, size=16_000)
    y = (rng.normal(size=(100, 2))[user] * rng.normal(size=(80, 2))[item]).sum(axis=1) + rng.normal(0, 0.5, 16_000)
    X = pd.DataFrame({"user": user, "item": item})
    plain, declared = (
        AFMRegressor(categorical=names, l2_reg=1, validation_fraction=0)
        .fit(X[:12_000], y[:12_000])
        .score(X[12_000:], y[12_000:])
        for names in (None, ["user", "item"])
    )
    assert plain > declared - 0.01 > 0.8


def test_a_sparse_row_scores_the_same_in_any_batch_and_is_not_truncated():
    rng = np.random.default_rng(0)
    X = sparse.random_array((400, 40), density=0.1, format="csr", random_state=rng)
    model = AFMRegressor(l2_reg=0.1, **FAST_PARAMS).fit(X, X @ rng.normal(size=40))
    rows = np.zeros((4, 40))
    rows[1, :1], rows[2, :3], rows[3, :30] = 1, 1, 1  # the last is longer than any in training
    batch_predictions = model.predict(sparse.csr_array(rows))
    np.testing.assert_allclose(
        [model.predict(sparse.csr_array(row[None]))[0] for row in rows], batch_predictions, atol=1e-6
    )
    rows[3, 29] = 0
    assert abs(model.predict(sparse.csr_array(rows))[3] - batch_predictions[3]) > 1e-4


def test_a_long_row_does_not_widen_the_network_of_short_ones():
    X = sparse.lil_array((300, 40))
    X[:, :3], X[0] = 1, 1
    engine = AFMClassifier(epoch=1, validation_fraction=0).fit(X, np.arange(300) % 2).model_.engine
    parts = engine.split_rows(
        AFMClassifier(epoch=1, **NO_SEARCH).fit(X, np.arange(300) % 2).encoder_.encode(X), engine.get_spec(True)
    )
    assert sorted((len(part.rows), part.field_size) for part, _ in parts) == [(1, 48), (299, 4)]


def test_clip_keeps_predictions_in_the_label_range():
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(400, 4)))
    y = (X.sum(axis=1) > 1) * 4.0 + 1
    free, clipped = (AFMRegressor(clip=clip, **FAST_PARAMS).fit(X, y).predict(X) for clip in (False, True))
    assert free.max() > 5
    np.testing.assert_array_equal(clipped, free.clip(1, 5))


def test_a_failed_fit_keeps_the_previous_model(clicks):
    X, y = clicks
    model = AFMClassifier(**FAST_PARAMS).fit(X, y)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match="lower learning_rate"):
        model.set_params(learning_rate=1e6).partial_fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_evaluate_agrees_with_scikit_learn(clicks, fitted):
    X, y = clicks
    weight, probability = np.arange(len(y)) % 3, expit(fitted.decision_function(X))
    expected = {
        "auc": roc_auc_score(y, probability, sample_weight=weight),
        "logloss": log_loss(y, probability, sample_weight=weight),
        "mean_prediction": np.average(probability, weights=weight),
        "mean_label": np.average(y, weights=weight),
    }
    assert fitted.evaluate(X, y, weight) == pytest.approx(expected, abs=1e-6)


def test_three_daily_batches_learn_new_ids(tmp_path):
    rng = np.random.default_rng(0)
    user_effects = rng.normal(0, 2, 150)

    def simulate_day(number):
        user = rng.integers(50 * number, 50 * number + 50, 4000)
        X = pd.DataFrame({"user": [f"u{u}" for u in user], "shop": user + 1000, "item": rng.choice(list("abc"), 4000)})
        return X, rng.logistic(size=4000) < user_effects[user]

    AFMClassifier(**FAST_PARAMS).fit(*simulate_day(0)).save(tmp_path / "m.afm")
    for number in (1, 2):
        model = load(tmp_path / "m.afm")
        names, table = model.encoder_.feature_names(), model.model_.get_weights()["feature_embedding"]
        before = model.evaluate(*simulate_day(number))["auc"]
        model.partial_fit(*simulate_day(number)).save(tmp_path / "m.afm")
        assert before < 0.6 and model.evaluate(*simulate_day(number))["auc"] > 0.8
        assert model.encoder_.feature_names()[: len(names)] == names
        old_user = names.index("user=u7")
        np.testing.assert_array_equal(model.model_.get_weights()["feature_embedding"][old_user], table[old_user])
    assert load(tmp_path / "m.afm").evaluate(*simulate_day(0))["auc"] > 0.8


def test_a_long_table_scores_in_chunks_as_its_encoded_rows_do(clicks, fitted, monkeypatch):
    X, unseen = clicks[0].assign(city=["Oslo", "Lima"] * 1000), Counter()
    monkeypatch.setattr("afm_tf1.tuning.fitted_model.CHUNK_ROWS", 300)
    expected = fitted.model_.raw_scores(fitted.encoder_.encode(X))
    np.testing.assert_allclose(fitted.raw_scores(X, unseen), expected, atol=1e-6)
    assert unseen == {"city": 1000}
    with pytest.raises(ValueError, match="row 1999, column 'price'"):
        fitted.predict(X.assign(price=[1.0] * 1999 + [np.inf]))
