"""Test results of the default AFM, beside a plain FM, a linear model, LightGBM and CatBoost (both from PyPI)."""

import argparse
import time

import catboost
import lightgbm
import numpy as np
import pandas as pd
import sets
from scipy.sparse import csr_array, issparse
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

from afm_tf1 import AFMClassifier, AFMRegressor, FeatureEncoder


def score_afm(is_regression, train, valid, X_test, seed, **settings):
    model = (AFMRegressor if is_regression else AFMClassifier)(random_state=seed, **settings)
    return model.fit(*train, None, *(valid or ())).raw_scores(X_test)


def score_fm(*data):
    return score_afm(*data, use_attention=False)


def ensure_validation_split(train, valid, seed):
    X, X_valid, y, y_valid = train_test_split(*train, test_size=0.1, random_state=seed)
    return (train, valid) if valid else ((X, y), (X_valid, y_valid))


def encode_one_hot(encoder, X):
    rows = encoder.encode(X)
    return csr_array((rows.value, rows.index, rows.start.astype(np.int32)), (len(rows), encoder.feature_size), float)


def score_linear(is_regression, train, valid, X_test, seed):
    """On `FeatureEncoder`'s features, with L2 tuned on validation rows, and refitted if those were held out."""
    encoder = FeatureEncoder(blend=True).fit(train[0])

    def fit_and_score(l2, fit_split, X):
        model = Ridge(l2) if is_regression else LogisticRegression(C=1 / l2, max_iter=500)
        model.fit(encode_one_hot(encoder, fit_split[0]), fit_split[1])
        return (model.predict if is_regression else model.decision_function)(encode_one_hot(encoder, X))

    fit_part, (X_valid, y_valid) = ensure_validation_split(train, valid, seed)
    sign = 1 if is_regression or y_valid.max() > 1 else -1
    best_l2 = min(
        4.0 ** np.arange(-1, 5),
        key=lambda l2: sign * compute_metric(is_regression, y_valid, fit_and_score(l2, fit_part, X_valid)),
    )
    return fit_and_score(best_l2, train, X_test)


def create_tree_converter(X_train):
    """A function that converts text and id columns to the category dtype, for the tree models."""
    encoder = FeatureEncoder().fit(X_train) if issparse(X_train) else None

    def convert(X):
        if encoder and np.ptp(np.diff(X_train.indptr)):
            return encode_one_hot(encoder, X)
        if encoder:  # rows of one length hold one id for each field
            return pd.DataFrame(X.indices.reshape(X.shape[0], -1)).astype("category")
        names = [*X.select_dtypes("str"), *{"user", "item"} & set(X)]
        return X.fillna(dict.fromkeys(X.select_dtypes("str"), "")).astype(dict.fromkeys(names, "category"))

    return convert


def score_catboost(is_regression, train, valid, X_test, seed):
    """CatBoost with its defaults."""
    convert = create_tree_converter(train[0])
    X = convert(train[0])
    columns = [] if issparse(X) else [i for i, dtype in enumerate(X.dtypes) if dtype == "category"]
    model_class = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
    model = model_class(cat_features=columns, random_seed=seed, verbose=False, allow_writing_files=False)
    model.fit(X, train[1], eval_set=valid and (convert(valid[0]), valid[1]))
    return model.predict(convert(X_test), prediction_type="RawFormulaVal")


def score_lightgbm(is_regression, train, valid, X_test, seed):
    """LightGBM at a learning rate of 0.05, with early stopping."""
    convert = create_tree_converter(train[0])
    (X, y), (X_valid, y_valid) = ensure_validation_split(train, valid, seed)
    settings = {"objective": "l2" if is_regression else "binary", "learning_rate": 0.05, "seed": seed, "verbose": -1}
    if not is_regression and y.max() > 1:
        settings |= {"objective": "multiclass", "num_class": y.max() + 1}
    data = lightgbm.Dataset(convert(X), y)
    callbacks = [lightgbm.early_stopping(50, verbose=False)]
    model = lightgbm.train(settings, data, 3000, [data.create_valid(convert(X_valid), y_valid)], callbacks=callbacks)
    return model.predict(convert(X_test), raw_score=True)


def compute_metric(is_regression, y, scores):
    """RMSE, AUC, or for more than two classes log loss."""
    if scores.ndim == 2:
        return log_loss(y, softmax(scores, 1))
    return (root_mean_squared_error if is_regression else roc_auc_score)(y, scores)


if __name__ == "__main__":
    models = {
        "afm": score_afm,
        "fm": score_fm,
        "linear": score_linear,
        "lightgbm": score_lightgbm,
        "catboost": score_catboost,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory")
    parser.add_argument("--sets", nargs="+", default=["frappe", *sets.TABLES, "a9a", "criteo-ffm"])
    parser.add_argument("--models", nargs="+", default=list(models))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for name in args.sets:
        is_regression = name == "ml-100k"
        train, (X_test, y_test) = (
            sets.read(args.data_directory, name, "train"),
            sets.read(args.data_directory, name, "test"),
        )
        valid = sets.read(args.data_directory, name, "validation") if name == "frappe" else None
        for model in args.models:
            start = time.perf_counter()
            scores = [models[model](is_regression, train, valid, X_test, seed) for seed in args.seeds]
            seconds = (time.perf_counter() - start) / len(args.seeds)
            metric_values = [compute_metric(is_regression, y_test, seed_scores) for seed_scores in scores]
            print(
                f"{name:11}{model:9}{np.mean(metric_values):.4f}  {np.round(metric_values, 4)}  {seconds:.1f} s",
                flush=True,
            )
