import copy
import datetime as dt
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.rows import concatenate_rows

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)
CELLS = {
    "城市": st.sampled_from(["Paris", "北京", "NA", "a b", "x,y"]),
    "count": st.integers(-3, 30),
    "id": st.sampled_from([2**60, 2**60 + 1]),
    "amount": st.floats(-1e6, 1e6, allow_subnormal=False),
    "flag": st.booleans(),
    "day": st.dates(dt.date(1950, 1, 1), dt.date(2050, 1, 1)),
    "time": st.datetimes(dt.datetime(1950, 1, 1), dt.datetime(2050, 1, 1)),
    "tags": st.lists(st.sampled_from("abcde"), max_size=4),
}
tables = st.lists(st.fixed_dictionaries({k: v | st.none() for k, v in CELLS.items()}), min_size=2, max_size=30)


def create_encoder(blend=True):
    return FeatureEncoder(multi_value="tags", blend=blend)


def as_text(cell):
    return None if cell is None else "|".join(cell) if isinstance(cell, list) else str(cell)


def assert_rows_equal(one, other):
    for part in "start", "index", "value", "field":
        np.testing.assert_array_equal(getattr(one, part), getattr(other, part), strict=True)


@seeded
@given(tables, st.booleans())
def test_encoding_is_independent_of_the_container(records, blend):
    objects = pd.DataFrame(records, dtype=object)
    expected = create_encoder(blend).fit(objects).encode(objects)
    polars = pl.DataFrame(records)
    for X in polars, polars.to_pandas(use_pyarrow_extension_array=True), objects.map(as_text).astype("category"):
        encoder = create_encoder(blend).fit(X)
        assert_rows_equal(encoder.encode(X), expected)
        assert_rows_equal(encoder.encode(objects), expected)


@seeded
@given(tables, st.integers(1, 9), st.integers(0, 99))
def test_encoding_is_independent_of_chunking_and_row_order(records, size, seed):
    X = pd.DataFrame(records, dtype=object)
    encoder = create_encoder().fit(X)
    shuffled = X.sample(frac=1, random_state=seed)
    chunks = [shuffled[start : start + size] for start in range(0, len(X), size)]
    other = create_encoder().fit_chunks(iter(chunks))
    assert other.feature_names() == encoder.feature_names()
    assert_rows_equal(
        concatenate_rows([other.encode(chunk) for chunk in chunks]), encoder.encode(X).take(shuffled.index.values)
    )


@seeded
@given(tables, st.booleans())
def test_copies_of_an_extended_encoder_agree(records, blend):
    X = pd.DataFrame(records, dtype=object)
    encoder = create_encoder(blend).fit(X[: len(X) // 2]).extend([X, X])
    meta, arrays = encoder.get_state()
    assert all(array.dtype.kind in "iuf" for array in arrays.values())
    restored = FeatureEncoder.from_state(json.loads(json.dumps(meta)), arrays)
    for other in restored, copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder)):
        assert_rows_equal(other.encode(X), encoder.encode(X))
        np.testing.assert_array_equal(other.transform(X), encoder.transform(X))
        assert other.describe() == encoder.describe()


@seeded
@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from(["csr", "csc", "coo", "lil", "dok"]))
def test_sparse_rows_are_the_matrix_scaled_by_column(seed, size, layout):
    rng = np.random.default_rng(seed)
    dense = rng.normal(0, 2, (12, 20)) * (rng.random((12, 20)) < 0.2)
    chunks = (sparse.csr_array(dense[start : start + size]).asformat(layout) for start in range(0, 12, size))
    encoder = FeatureEncoder.from_state(*FeatureEncoder().fit_chunks(chunks).get_state())
    rows = encoder.encode(sparse.csr_array(dense).asformat(layout))
    values = sparse.csr_array((rows.value, rows.index, rows.start)).toarray()
    expected = dense[:, dense.any(axis=0)] / FeatureEncoder().fit(sparse.csr_array(dense)).sparse_.scales
    np.testing.assert_allclose(values.clip(-3, 3), expected.clip(-3, 3), rtol=1e-6)


PLAIN_CELLS = {  # equal values of different types, and spellings of a missing value
    "city": st.sampled_from(["Paris", "paris", "", "NA", "1", 1, 1.0, True, 0.0, -0.0, None, float("nan")]),
    "id": st.sampled_from([2**60, 2**60 + 1, 7, 7.5, "7", None]),
    "amount": st.floats(-1e6, 1e6) | st.integers(-3, 3) | st.sampled_from(["1.5", "", float("nan")]),
    "day": st.dates(dt.date(2000, 1, 1), dt.date(2030, 1, 1)).map(str) | st.none(),
    "tags": st.lists(st.sampled_from("abcde"), max_size=4).map("|".join),
}
plain_tables = st.lists(st.fixed_dictionaries(PLAIN_CELLS), min_size=5, max_size=30)


@seeded
@given(plain_tables, plain_tables, st.integers(1, 4), st.booleans())
def test_cached_cells_equal_those_of_a_frame_also_after_an_update(first, second, size, blend):
    encoder, records = create_encoder(blend).set_params(categorical=["city", "id"]), first + second
    for update, table in (encoder.fit_chunks, first), (encoder.extend, second):
        update([pd.DataFrame(table, dtype=object)])
        requests = [records[start : start + size] for start in range(0, len(records), size)]
        rows = concatenate_rows([encoder.encode(request) for request in requests * 2])
        assert_rows_equal(rows, encoder.encode(pd.DataFrame(records * 2, dtype=object)))


def test_the_cell_cache_is_used_bounded_and_not_pickled(monkeypatch):
    monkeypatch.setattr("afm_tf1.encoding.cell_cache.MAX_CACHED_CELLS", 5)
    encoder, calls = FeatureEncoder().fit(pd.DataFrame({"city": ["a", "b"] * 9})), []
    for index in range(20):
        encoder.encode([{"city": f"secret {index}"}])
    assert b"secret" not in pickle.dumps(encoder)
    encode_cells = encoder.encode_cells
    encoder.encode_cells = lambda X, **options: calls.append(X[0]["city"]) or encode_cells(X, **options)
    for city in "secret 19", "secret 0", "x" * 201, "x" * 201:
        encoder.encode([{"city": city}])
    assert calls == ["secret 0", "x" * 201, "x" * 201]
