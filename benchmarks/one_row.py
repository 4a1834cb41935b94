"""Milliseconds to score one raw row, beside LightGBM (pip install lightgbm). No row is scored twice by a call."""

import sys

import lightgbm
import numpy as np
import sets
from timing import measure_best_seconds

from afm_tf1 import AFMClassifier


def measure_row_seconds(model, row):
    return measure_best_seconds(lambda: model.predict_proba(row), 1)


for set_name in sys.argv[2:] or ["coupon", "criteo"]:  # the cells of coupon repeat, and many of criteo's are new
    (X, y), (X_test, _) = (sets.read(sys.argv[1], set_name, part) for part in ("train", "test"))
    categories = X.astype(dict.fromkeys(X.select_dtypes("str"), "category"))
    trees, default = lightgbm.LGBMClassifier(verbose=-1).fit(categories, y), AFMClassifier().fit(X, y)
    test_categories, records = (
        X_test.astype(dict.fromkeys(X.select_dtypes("str"), "category")),
        X_test.to_dict("records"),
    )
    calls = {
        "LightGBM, a frame": (trees, test_categories),
        "default, a frame": (default, X_test),
        "default, a dict": (default, records),
    }
    seconds = [[measure_row_seconds(model, rows[i : i + 1]) for model, rows in calls.values()] for i in range(1000)]
    medians = np.median(seconds, axis=0)
    for name, median in zip(calls, medians, strict=True):
        print(f"{set_name}: {name:18} {median * 1e3:.2f} ms, {medians[0] / median:.1f}x")
