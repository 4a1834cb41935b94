import logging
import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

from afm_tf1 import AFMClassifier, AFMRegressor
from data_utils import demo_clicks

FAST_PARAMS = {"epoch": 3, "validation_fraction": 0}
SEARCH = {"epoch": 3, "validation_fraction": 0.4}  # a search needs 20 validation rows, and these checks have 100 rows
NO_SEARCH = {"epoch": 5, "l2_reg": 4, "l2_linear": 1, "use_attention": False}  # the checks with a search have attention


@parametrize_with_checks([AFMClassifier(**NO_SEARCH), AFMRegressor(**NO_SEARCH)])
def test_estimator_checks(estimator, check):
    if check.func.__name__.startswith("check_sample_weight_equivalence"):
        pytest.skip("weighted and repeated rows differ in mini-batches and vocabulary; see the full-batch test")
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        (AFMClassifier(**SEARCH), estimator_checks.check_fit_idempotent),
        (AFMClassifier(**SEARCH), estimator_checks.check_fit_check_is_fitted),
        (AFMRegressor(**SEARCH), estimator_checks.check_n_features_in),
    ],
)
def test_estimator_checks_with_the_search(estimator, check, caplog):
    with caplog.at_level(logging.INFO, "afm_tf1"):
        check(type(estimator).__name__, estimator)
    assert any(message.startswith("trial ") for message in caplog.messages)


@pytest.fixture(scope="module")
def clicks():
    log = demo_clicks(3000)
    return log[["city", "device", "position", "ad_format", "price"]], log["click"]


@pytest.mark.parametrize("estimator_class", [AFMClassifier, AFMRegressor])
def test_in_one_batch_a_weight_equals_repeating_the_row(estimator_class, clicks):
    X, y = clicks[0][["city", "device", "ad_format"]][:300], clicks[1][:300]
    weight = np.random.default_rng(0).integers(4, size=300)
    repeated = np.repeat(np.arange(300), weight)
    model = estimator_class(batch_size=2000, epoch=20, validation_fraction=0, l2_reg=2, l2_linear=1, l2_attention=1)
    weighted_scores = clone(model).fit(X, y, sample_weight=weight).raw_scores(X)
    np.testing.assert_allclose(
        clone(model).fit(X.iloc[repeated], y.iloc[repeated]).raw_scores(X), weighted_scores, atol=1e-4
    )
    assert np.abs(model.fit(X, y).raw_scores(X) - weighted_scores).max() > 0.05


def test_grid_search_over_a_pipeline_in_two_processes(clicks):
    pipeline = make_pipeline(FunctionTransformer(), AFMClassifier(**FAST_PARAMS))
    grid = {"afmclassifier__learning_rate": [1e-7, 0.1]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, scoring="roc_auc").fit(*clicks)
    assert search.best_params_ == {"afmclassifier__learning_rate": 0.1}
    assert search.best_score_ > 0.7


def test_calibration(clicks):
    X, y = clicks
    probability = CalibratedClassifierCV(AFMClassifier(**FAST_PARAMS), cv=2).fit(X, y).predict_proba(X)[:, 1]
    assert roc_auc_score(y, probability) > 0.7
    assert probability.mean() == pytest.approx(y.mean(), abs=0.02)


def test_a_pickle_scores_and_updates_like_the_original(clicks):
    X, y = clicks
    model = AFMClassifier(**FAST_PARAMS).fit(X, y)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(copy.partial_fit(X, y).predict_proba(X), model.partial_fit(X, y).predict_proba(X))
