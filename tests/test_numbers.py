"""What a model learns from numbers, on simulated rows and scikit-learn's diabetes."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from afm_tf1 import AFMClassifier, AFMRegressor

FAST_PARAMETERS = {"use_attention": False, "l2_reg": 16.0, "l2_linear": 1.0, "epoch": 8, "validation_fraction": 0}


def test_an_unseen_number_is_interpolated():
    a = np.random.default_rng(0).integers(2, 21, 600) * 50
    model = AFMRegressor().fit(pd.DataFrame({"a": a}), 2 * a)
    assert model.predict(pd.DataFrame({"a": [925, 949, 950, 951]})) == pytest.approx([1850, 1898, 1900, 1902], abs=10)


def test_an_unseen_number_is_interpolated_in_an_interaction():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.integers(1, 41, 2000) * 2.5, "shop": rng.choice(["p", "q"], 2000)})
    model = AFMRegressor(**FAST_PARAMETERS).fit(X, X["size"] ** 2 * np.where(X["shop"] == "p", 1, -1))
    below, seen, above = model.predict(pd.DataFrame({"size": [79.9, 80, 80.1], "shop": "p"}))
    assert seen == pytest.approx(6400, rel=0.05) and [below, above] == pytest.approx([seen, seen], rel=0.04)


def test_an_unseen_id_is_not_interpolated():
    rng = np.random.default_rng(0)
    effect, user = rng.normal(size=100), rng.integers(0, 100, 3000)
    model = AFMRegressor(**FAST_PARAMETERS).fit(pd.DataFrame({"user": 10 * user}), effect[user])
    seen, new = (model.predict(pd.DataFrame({"user": 10 * np.arange(100) + step})) for step in (0, 1))
    assert np.corrcoef(seen, effect)[0, 1] > 0.97 and new.std() < 0.4


def simulate_curve(function, noise):
    rng = np.random.default_rng(0)
    X = rng.random((2600, 2))
    return X, function(X[:, 0]) + rng.normal(0, noise, 2600), 600


def simulate_line():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2200, 10))
    return X * 10.0 ** np.arange(-4, 6), X @ rng.normal(size=10) + rng.normal(0, 1.5, 2200), 200


SMALL_DATASETS = {
    "two sine periods": simulate_curve(lambda a: np.sin(4 * np.pi * a), 0.1),
    "an inverse": simulate_curve(lambda a: 5000 / (10 + 990 * a), 0),
    "diabetes": (*load_diabetes(return_X_y=True), 330),
    "a line in columns of any scale": simulate_line(),
}


@pytest.mark.parametrize("name", SMALL_DATASETS)
@pytest.mark.slow
def test_small_datasets_match_the_better_of_ridge_and_boosting(name):
    X, y, rows = SMALL_DATASETS[name]
    baselines = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 3))), HistGradientBoostingRegressor()
    with threadpool_limits(1):
        best = max(baseline.fit(X[:rows], y[:rows]).score(X[rows:], y[rows:]) for baseline in baselines)
    assert AFMRegressor().fit(X[:rows], y[:rows]).score(X[rows:], y[rows:]) > best - 0.02


def test_a_few_rows_without_noise_are_not_shrunk():
    X = pd.DataFrame({"group": ["a", "b"] * 10})
    assert AFMRegressor().fit(X, [100, 200] * 10).predict(X[:2]) == pytest.approx([100, 200], abs=2)


@pytest.mark.parametrize(
    "format_dates",
    [lambda dates: dates, lambda dates: dates.strftime("%Y%m%d").astype(int), lambda dates: dates.as_unit("s").asi8],
)
def test_a_linear_trend_continues_outside_the_training_period(format_dates):
    day = np.arange(700).repeat(3)
    X = pd.DataFrame({"date": format_dates(pd.to_datetime(19_000 + day, unit="D")), "shop": [*"pqr"] * 700})
    expected = 300 + np.where(X["shop"] == "p", 0.3, 0.1) * day
    y, is_train = expected + np.random.default_rng(0).normal(0, 3, len(day)), (day >= 100) & (day < 520)
    errors = AFMRegressor(**FAST_PARAMETERS).fit(X[is_train], y[is_train]).predict(X) - expected
    assert np.sqrt(np.mean(errors[~is_train] ** 2)) < 5  # flat predictions give 17


def test_a_seasonal_curve_is_not_extrapolated():
    dates = pd.date_range("2020-01-01", "2024-12-31")
    X, y = pd.DataFrame({"date": dates}), 100 + 20 * np.sin(2 * np.pi * dates.day_of_year.to_numpy() / 365)
    model = AFMRegressor(**FAST_PARAMETERS).fit(X, y)
    last, later = model.predict(pd.DataFrame({"date": ["2024-12-31", "9999-12-28"]}))  # two Tuesdays
    assert later == pytest.approx(last, abs=1)


def add_outlier(x):
    return np.append(9999, x[1:])


@pytest.mark.parametrize("distort", [add_outlier, lambda x: x / 1000, lambda x: 2000 + 5 * x])
def test_a_sparse_feature_works_in_any_unit_and_beside_an_outlier(distort):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 4)) * (rng.random((2000, 4)) < [0.9, 0.5, 0.5, 0.5])
    y = rng.logistic(size=2000) < 3 * X[:, 0]
    best, X[:, 0] = roc_auc_score(y[1000:], X[1000:, 0]), distort(X[:, 0])
    model = AFMClassifier(**FAST_PARAMETERS).fit(sparse.csr_array(X[:1000]), y[:1000])
    assert model.evaluate(sparse.csr_array(X[1000:]), y[1000:])["auc"] > best - 0.01


def test_a_vector_is_used_as_numbers():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(1500, 4))
    X, y = pd.DataFrame({"v": list(1000 + vectors.astype(np.float32))}), vectors[:, 0] - vectors[:, 2]
    assert AFMRegressor(**FAST_PARAMETERS).fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.98
