"""The public data sets, from a directory laid out as docs/benchmarks.md describes."""

from pathlib import Path

import pandas as pd

from afm_tf1.readers import read_sparse

TABLES = {  # file name pattern, label, ignored columns, read_csv options
    "coupon": ("{}.csv", "Y", [], {}),
    "criteo": ("{}.tsv", 0, [], {"sep": "\t", "header": None}),
    "bank": ("{}.csv.gz", "y", ["duration"], {"sep": ";"}),
    "ml-100k": ("{}.csv.gz", "rating", ["genres"], {}),
    "flights": ("{}.csv.gz", "target", [], {}),
    "kick": ("{}.csv.gz", "IsBadBuy", [], {"na_values": "?"}),
    "diabetes": ("{}.csv.gz", "readmitted", [], {"na_values": "?", "keep_default_na": False, "low_memory": False}),
}
SPARSE = {"frappe": "frappe.{}.libfm.gz", "a9a": "{}.libsvm.gz", "criteo-ffm": "{}.ffm"}


def read(data_directory, name, split):
    """X and y of `split`: train, test or, for Frappe, validation."""
    if name in SPARSE:
        X, y = read_sparse(Path(data_directory, name, SPARSE[name].format(split)))
        return X, (y > 0).astype(int)
    pattern, label, ignored_columns, options = TABLES[name]
    X = pd.read_csv(Path(data_directory, name, pattern.format(split)), **options).drop(columns=ignored_columns)
    y = X.pop(label)
    return X, y.to_numpy(int) if y.dtype.kind == "i" else pd.factorize(y, sort=True)[0]
