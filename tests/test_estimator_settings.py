"""Parameter values as users and scikit-learn's tools pass them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_percentage_error, root_mean_squared_error

from afm_tf1 import AFMClassifier, AFMRegressor
from data_utils import demo_clicks

X = demo_clicks(3000)
Y = X.pop("click").to_numpy()
ONE_PASS = {"epoch": 1, "validation_fraction": 0}
NO_SEARCH = {"l2_reg": 4, "l2_linear": 1, "temperature": 1, "epoch": 3}


def test_a_regressors_metric_function_sees_the_labels_own_unit(capsys):
    y = 1000 + 100 * Y
    model = AFMRegressor(eval_metric=mean_absolute_percentage_error, verbose=True, **NO_SEARCH)
    model.fit(X[:2000], y[:2000], X_val=X[2000:], y_val=y[2000:])
    expected = mean_absolute_percentage_error(y[2000:], pickle.loads(pickle.dumps(model)).predict(X[2000:]))
    assert model.model_.valid_result[model.best_epoch_ - 1] == min(model.model_.valid_result) == pytest.approx(expected)
    assert f"valid mean_absolute_percentage_error {expected:.4f}" in capsys.readouterr().err


@pytest.mark.slow
def test_without_interactions_the_defaults_come_close_to_ridge():
    rng = np.random.default_rng(0)
    codes = rng.integers(15, size=(6000, 6))
    y = rng.normal(size=(15, 6))[codes, range(6)].sum(axis=1) + rng.normal(size=len(codes))
    columns, one_hot = pd.DataFrame(codes).astype(str).radd("v"), np.eye(15)[codes].reshape(len(codes), -1)
    model = AFMRegressor(random_state=0).fit(columns[:1500], y[:1500])
    ridge = Ridge().fit(one_hot[:1500], y[:1500])
    actual, ridge_predictions = model.predict(columns[1500:]), ridge.predict(one_hot[1500:])
    assert root_mean_squared_error(y[1500:], actual) < 1.01 * root_mean_squared_error(y[1500:], ridge_predictions)


def test_clip_does_not_modify_the_validation_labels():
    model = AFMRegressor(clip=True, **NO_SEARCH).fit(X, Y, X_val=X[:200], y_val=5 * Y[:200])
    assert model.valid_scores_["rmse"] == pytest.approx(root_mean_squared_error(5 * Y[:200], model.predict(X[:200])))


@pytest.mark.parametrize("optimizer_type", ["adagrad", "adam", "momentum", "gd"])
@pytest.mark.parametrize("estimator", [AFMClassifier, AFMRegressor])
def test_each_optimizer_learns_at_its_default_rate(estimator, optimizer_type):
    model = estimator(optimizer_type=optimizer_type, validation_fraction=0).fit(X[:2000], Y[:2000])
    predicted = model.predict_proba(X[2000:])[:, 1] if estimator is AFMClassifier else model.predict(X[2000:])
    assert root_mean_squared_error(Y[2000:], predicted) < 0.98 * Y[2000:].std()


def test_numpy_scalars_train_as_python_numbers_do():
    plain = {"embedding_size": 4, "batch_size": 64, "hash_buckets": 5, "dropout_keep": 0.75, "use_attention": True}
    scalars = {name: np.array(value)[()] for name, value in plain.items()}
    np.testing.assert_array_equal(
        *(AFMClassifier(**parameters, **ONE_PASS).fit(X, Y).predict_proba(X) for parameters in (plain, scalars))
    )


@pytest.mark.parametrize("generator", [np.random.RandomState, np.random.default_rng])
def test_a_generator_seeds_the_fit(generator):
    first, same_seed, other = (
        AFMClassifier(random_state=generator(seed), **ONE_PASS).fit(X[:99], Y[:99]).predict_proba(X[:9])
        for seed in (1, 1, 2)
    )
    assert (first == same_seed).all() and (first != other).any()


@pytest.mark.parametrize("seed", [1.5, "1", -1])
def test_an_invalid_seed_is_rejected(seed):
    with pytest.raises(ValueError, match="random_state must be"):
        AFMClassifier(random_state=seed).fit(X, Y)


def test_partial_fit_sorts_the_classes_and_recovers_from_a_first_batch_of_one():
    model = AFMClassifier().partial_fit(X[Y == 0][:200], Y[Y == 0][:200], classes=[1, 0]).partial_fit(X, Y)
    assert model.classes_.tolist() == [0, 1]
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(Y.mean(), abs=0.04)


def test_an_update_cannot_change_the_sampling_rate():
    model = AFMClassifier(negative_sampling_rate=0.1).partial_fit(X[:99], Y[:99]).partial_fit(X[:99], Y[:99])
    with pytest.raises(ValueError, match=r"negative_sampling_rate is 0\.1 in the previous model"):
        model.set_params(negative_sampling_rate=0.5).partial_fit(X, Y)
