"""Translates the JSON of a request into a call of the estimator. An invalid request raises ValueError."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from afm_tf1.encoding.categories import CategoryEncoder, ListEncoder
from afm_tf1.encoding.limits import FIELD_STEP, FIELDED_WIDTH
from afm_tf1.encoding.quantities import DateEncoder, NumberEncoder, VectorEncoder
from afm_tf1.encoding.rows import compute_offsets
from afm_tf1.encoding.table import suggest_name
from afm_tf1.runtime.microbatch import NETWORK_WIDTHS
from afm_tf1.serving.batching import Job
from afm_tf1.training.metrics import to_prediction

if TYPE_CHECKING:
    from afm_tf1.estimators import AFMEstimator
    from afm_tf1.recommender import AFMRecommender

MAX_ROWS = 10_000  # in a request: instances, and each list of a recommendation
ANONYMOUS_USER = "(anonymous visitor)"
RECOMMEND_KEYS = ("user", "history", "top", "context", "candidates", "exclude", "exclude_seen")
COLUMN_TYPES = {
    CategoryEncoder: "category",
    ListEncoder: "list",
    NumberEncoder: "number",
    DateEncoder: "date",
    VectorEncoder: "vector",
}

type Instance = dict[str, Any]


class TooLargeError(ValueError):
    pass


def read_instances(body: dict[str, Any]) -> list[Instance]:
    """From TensorFlow Serving's row format, `instances`, or its column format, `inputs`."""
    if ("instances" in body) == ("inputs" in body):
        raise ValueError('the body needs either "instances" or "inputs"')
    if "instances" in body:
        instances = _read_list(body["instances"], "instances")
    elif isinstance(body["inputs"], dict):
        columns = {name: _read_list(cells, name) for name, cells in body["inputs"].items()}
        if len(set(map(len, columns.values()))) > 1:
            raise ValueError('the columns of "inputs" differ in length')
        instances = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    else:
        raise ValueError('"inputs" must be an object with an array for each column')
    if not instances or not all(isinstance(instance, dict) for instance in instances):
        raise ValueError("the request needs one or more instances, each an object with a value for each column")
    return instances


def _read_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{name!r} must be an array")
    if len(value) > MAX_ROWS:
        raise TooLargeError(f"{name!r} has {len(value):,} rows; the limit is {MAX_ROWS:,}")
    return value


def _check_scalar(value: Any, name: str) -> Any:
    if isinstance(value, list | dict):
        raise ValueError(f"column {name!r} takes text, a number or null, not an array or an object")
    return value


def _check_equal_keys(rows: list[Instance], name: str) -> list[Instance]:
    """A recommender takes an absent column from the model, but an absent cell as blank."""
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError(f"all entries of {name!r} must have the same keys")
    return rows


class TableService:
    """For a classifier or a regressor that was trained on a table."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @cached_property
    def input_types(self) -> dict[str, str]:
        return {column.name: COLUMN_TYPES[type(column)] for column in self.model.encoder_.columns_}

    def describe_model(self) -> dict[str, Any]:
        classes = self.model.fitted_model_.target.classes
        return {"inputs": self.input_types} | ({} if classes is None else {"classes": classes.tolist()})

    def create_warm_up_job(self) -> Job:
        """It builds the graph that requests use."""
        return self.create_predict_job([{}])

    def create_predict_job(self, instances: list[Instance]) -> Job:
        array_columns, blank = self._check_instances(instances), dict.fromkeys(self.input_types)
        return Job(self.predict_rows, [blank | instance for instance in instances], array_columns)

    def _check_instances(self, instances: list[Instance]) -> frozenset[str]:
        """Remove the keys that the model does not use, and return the columns that hold arrays.

        Those group the jobs, since an array changes how the text in its column is split.
        """
        types, array_columns = self.input_types, set()
        for instance in instances:
            # Other keys are ignored, unless one of them could be a misspelling of an absent column.
            if (unknown := instance.keys() - types.keys()) and (absent := types.keys() - instance.keys()):
                for name in unknown.difference(self.model.encoder_.input_names_):
                    raise ValueError(f"the model has no column {name!r}{suggest_name(name, list(absent))}")
            for name in unknown:
                del instance[name]
            for name, cell in instance.items():
                if isinstance(cell, list | dict):
                    is_array = isinstance(cell, list) and types[name] in ("list", "vector")
                    for item in cell if is_array else [cell]:
                        _check_scalar(item, name)
                    array_columns.add(name)
        return frozenset(array_columns)

    def predict_rows(self, rows: Any) -> list[Any]:
        return to_prediction(self.model.raw_scores(rows), self.model.target_.loss_type).tolist()

    def create_recommend_job(self, body: dict[str, Any]) -> Job:
        raise ValueError(":recommend needs a recommender, and this model is a classifier or a regressor")


class SparseService(TableService):
    """An instance has the arrays `ids` and `values`, and for libFFM rows `fields`."""

    @cached_property
    def input_types(self) -> dict[str, str]:
        fields = {"fields": "list"} if self.model.encoder_.sparse_.has_fields else {}
        return {"ids": "list", "values": "vector"} | fields

    def create_warm_up_job(self) -> Job:
        """Rows of each width have their own graph."""
        encoder = self.model.encoder_
        ids = encoder.sparse_.ids.tolist()[: encoder.field_size] or list(range(encoder.field_size))
        rows = [ids[:width] for width in NETWORK_WIDTHS]
        return Job(self.predict_rows, [(row, [np.pi] * len(row)) for row in rows])

    def create_predict_job(self, instances: list[Instance]) -> Job:
        return Job(self.predict_rows, list(map(self._read_row, instances)))

    def _read_row(self, instance: Instance) -> tuple[list[int], list[float]]:
        arrays = {name: _read_list(instance.get(name), name) for name in self.input_types}
        limits = {"ids": FIELD_STEP, "fields": FIELDED_WIDTH // FIELD_STEP}
        for name, array in arrays.items():
            if len(array) != len(arrays["ids"]):
                raise ValueError(f"{name!r} and 'ids' differ in length")
            if name in limits and not all(type(x) is int and 0 <= x < limits[name] for x in array):
                raise ValueError(f"{name!r} must hold integers from 0 to {limits[name] - 1}")
        if not all(type(x) in (int, float) and abs(x) < 1e300 for x in arrays["values"]):
            raise ValueError("'values' must hold finite numbers")
        fields = arrays.get("fields", [0] * len(arrays["ids"]))
        return [id + field * FIELD_STEP for id, field in zip(arrays["ids"], fields, strict=True)], arrays["values"]

    def predict_rows(self, rows: Any) -> list[Any]:
        ids, values = (
            np.array([x for row in rows for x in row[i]], dtype) for i, dtype in enumerate((np.int64, float))
        )
        start = compute_offsets(np.array([len(row_ids) for row_ids, _ in rows]))
        width = FIELDED_WIDTH if "fields" in self.input_types else FIELD_STEP
        return super().predict_rows(sparse.csr_array((values, ids, start), (len(rows), width)))


class RecommenderService(TableService):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.user, self.item = str(model.user), str(model.item)

    def create_warm_up_job(self) -> Job:
        return self.create_recommend_job({"history": self.model.catalog_.items.keys[:1].tolist()})

    def create_predict_job(self, instances: list[Instance]) -> Job:
        """An absent side column is taken from the model, so all instances of a batch must have the same keys."""
        array_columns = self._check_instances(instances)
        _check_equal_keys(instances, "instances")
        return Job(self.predict_rows, instances, (array_columns, frozenset(instances[0])))

    def predict_rows(self, rows: Any) -> list[Any]:
        return self.model.predict(pd.DataFrame(rows, dtype=object)).tolist()

    def create_recommend_job(self, body: dict[str, Any]) -> Job:
        body = {key: value for key, value in body.items() if value not in (None, "") and value == value}  # NaN too
        for key in body.keys() - RECOMMEND_KEYS:
            raise ValueError(f"unknown key {key!r}{suggest_name(key, RECOMMEND_KEYS)}")
        for key, value_type, name in (
            ("top", int, "an integer"),
            ("context", dict, "an object"),
            ("exclude_seen", bool, "true or false"),
        ):
            if key in body and type(body[key]) is not value_type:
                raise ValueError(f"{key!r} must be {name}")
        if (top := body.get("top", 10)) > MAX_ROWS:
            raise TooLargeError(f"'top' is {top:,}; the limit is {MAX_ROWS:,}")
        user, context = {self.user: _check_scalar(body.get("user", ANONYMOUS_USER), "user")}, body.get("context", {})
        self._check_instances([context])
        arguments = {"users": [context | user], "candidates": self._read_items(body, "candidates", {})}
        arguments |= {key: self._read_items(body, key, user) or None for key in ("history", "exclude")}
        return Job(partial(self._recommend_items, top=top, exclude_seen=body.get("exclude_seen")), [arguments])

    def _read_items(self, body: dict[str, Any], key: str, user: Instance) -> Any:
        """An entry is an item's id, or an object with that id and further columns, such as the time."""
        if key not in body:
            return None
        entries = _read_list(body[key], key)
        rows = [(x if isinstance(x, dict) else {self.item: _check_scalar(x, key)}) | user for x in entries]
        return _check_equal_keys(rows, key)

    def _recommend_items(self, rows: list[dict[str, Any]], **options: Any) -> list[Any]:
        (arguments,) = rows
        if arguments["candidates"] == []:
            return [{"items": [], "scores": []}]
        frames = {key: records and pd.DataFrame(records, dtype=object) for key, records in arguments.items()}
        best = self.model.recommend(**frames, **options)
        items = [item if isinstance(item, int | None) else str(item) for item in best[self.item].tolist()]
        return [{"items": items, "scores": best["score"].tolist()}]


def create_service(model: AFMEstimator | AFMRecommender) -> TableService:
    if hasattr(model, "catalog_"):
        return RecommenderService(model)
    return (SparseService if model.encoder_.is_sparse else TableService)(model)
