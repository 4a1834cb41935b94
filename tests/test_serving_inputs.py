import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from afm_tf1.backend import tf
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.rows import Rows
from afm_tf1.serving.text_graph import build_raw_inputs


def run_export_inputs(encoder, columns, as_text=False):
    with tf.Graph().as_default(), tf.Session() as session:
        typed, text, *outputs = build_raw_inputs(encoder)
        session.run(tf.tables_initializer())
        feed = {placeholder: columns[name] for name, placeholder in (text if as_text else typed).items()}
        return session.run([output for output in outputs if output is not None], feed)


def assert_same_entries(encoder, served, X):
    def to_dense(rows):
        matrix = np.zeros((len(rows), encoder.field_size, encoder.feature_size))
        fields = 0 if rows.field is None else rows.field
        np.add.at(matrix, (np.repeat(np.arange(len(rows)), rows.lengths), fields, rows.index), rows.value)
        return matrix

    assert served[0].dtype == np.int32 and served[1].dtype == np.float32
    assert served[0].min() >= 0 and served[0].max() < encoder.feature_size
    np.testing.assert_allclose(to_dense(Rows.from_padded(*served)), to_dense(encoder.encode(X)), atol=1e-6)


def simulate_rows(seed, rows):
    rng = np.random.default_rng(seed)
    times = pd.to_datetime(rng.integers(-(10**9), 2 * 10**9, rows), unit="s")
    return pd.DataFrame(
        {
            "城市 name": rng.choice(["北京", "7", "true", "NA", *(f"c{seed}{n}" for n in range(9))], rows),
            "user": rng.integers(-5, 30 + 30 * seed, rows).astype(float),
            "price": np.where(rng.random(rows) < 0.4, 9.99, rng.normal(0, 50, rows)),
            "same": 1.0,
            "tags": ["|".join(rng.choice(list("abcdefgh" + "xy" * seed), rng.integers(4))) for _ in range(rows)],
            "day": times.strftime("%Y-%m-%d"),
            "time": times.strftime("%Y-%m-%dT%H:%M:%S"),
        }
    )


EDGE_CASES = pd.DataFrame(
    {
        "城市 name": ["", "\u3000北京 ", "7.0", "TRUE", "new"],
        "user": [np.nan, 1e18, 2.5, -0.0, 999],
        "price": [np.nan, -1e9, 1e9, 9.99, 0],
        "same": [np.nan, 0, 1, 2, 1],
        "tags": ["", " | ", "b| a|a", "a|b|c|d|e|f|new|newer", "new"],
        "day": ["", "NA", "2000-02-29", "1900-03-01", "2100-12-31 23:59"],
        "time": ["", "2024-01-01T01:30:00+05:30", "1969-12-31 23:59:59.5", "2024-01-01T22:00:00-0330", "2024-01-01"],
    }
)


@pytest.mark.parametrize("hash_buckets", [None, 5])
def test_raw_columns_give_the_encoders_entries(hash_buckets):
    encoder = FeatureEncoder(multi_value="tags", hash_buckets=hash_buckets, blend=True).fit(simulate_rows(0, 100))
    encoder.extend([simulate_rows(1, 100)])
    for X in pd.concat([simulate_rows(1, 30), simulate_rows(2, 30), EDGE_CASES]), EDGE_CASES[:1]:
        assert_same_entries(encoder, run_export_inputs(encoder, X), X)


TEXT_CELLS = pd.DataFrame(
    {
        "code": ["00501", "Café", "true", "한글", "us", "US"],
        "amount": ["$1,200.50", "(7)", "12%", "N/A", "1 200", "3e2"],
        "hour": ["24030118", "24031200", "", "24120923", "24022905", "24030118"],
        "stamp": ["1709316000123", "1719316000456", "0", "1729316000789", "", "1709316000123"],
        "carets": ["3^17", "New York^3", "", "17", "3|17", "[3, 17]"],
        "brackets": ["['a, b', 'c']", "[]", "[3 17]", '["c","a, b"]', "[New York, c]", "c"],
        "date": ["13/02/2024", "01/02/2024 6:30 PM", "5 Jan 2024 12:05 am", "2024年2月20日", "", "Feb 3rd, 2024"],
        "vector": ["[0.5, 1]", "[1.5 -2.25]", "", "[nan, 3]", "1e9|0", "[]"],
    }
)


def test_text_inputs_are_parsed_as_in_training():
    encoder = FeatureEncoder(multi_value="carets", blend=True).fit(pd.concat([TEXT_CELLS, TEXT_CELLS]))
    kinds = [line.split()[1].strip(",") for line in encoder.describe()]
    assert kinds == ["category", "number", "time", "time", "list", "list", "date", "vector"]
    X = pd.concat(
        [TEXT_CELLS, TEXT_CELLS.assign(code=["501", "CAFE\u0301", "１", "\u1112\u1161\u11ab글", "Us", "new"])]
    )
    assert_same_entries(encoder, run_export_inputs(encoder, X, as_text=True), X)


def test_a_small_float_category_matches_in_another_notation():
    train = pd.DataFrame({"rate": ["0.00001", "2.5e-7", "3e-05"] * 5, "city": "Lima"})
    encoder = FeatureEncoder(categorical="rate", blend=True).fit(train)
    X = train[:3].assign(rate=["1e-05", "2.5e-07", "0.00003"])
    assert_same_entries(encoder, run_export_inputs(encoder, X, as_text=True), train[:3])
    assert set(X["rate"]) <= encoder.columns_[0].map_spellings().keys()  # the ONNX export's table


@pytest.mark.parametrize("hash_buckets", [None, 2])
def test_blanks_spaces_and_numeric_times_match_the_encoder(hash_buckets):
    days = np.arange(60) * 3.25
    train = pd.DataFrame(
        {
            "city": ["New York", "new york", "None"] * 20,
            "tags": ["a b|c", "NA", "A B|c"] * 20,
            "order_date": (45_300 + days).astype(str),
            "ts": (1.7e9 + 0.5 + 86400 * days).astype(str),
            "day": pd.to_datetime(19_000 + days, unit="D").strftime("%Y%m%dT%H%M%SZ"),
        }
    )
    X = pd.DataFrame(
        {
            "city": ["New\u00a0York", "", "\u200b"],
            "tags": ["", "a\u202fb|c", "c"],
            "order_date": ["45600.75", "", "45000"],
            "ts": ["1720000000.25", "0", "1690000000"],
            "day": ["20221001T183000Z", "", "2021-12-01 07:00 PST"],
        }
    )
    encoder = FeatureEncoder(blend=True, hash_buckets=hash_buckets).fit(train)
    assert sum(name.endswith("(trend)") for name in encoder.feature_names()) == 3
    assert_same_entries(encoder, run_export_inputs(encoder, X, as_text=True), X)


def test_a_time_that_only_pandas_parses_is_refused():
    X = pd.DataFrame({"t": ["Mon Jan 08 07:44:10 +0000 2024", "Tue Jan 09 07:44:10 +0000 2024"]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="takes dates such as 2024-01-31"):
        run_export_inputs(FeatureEncoder(blend=True).fit(X), X)


@pytest.mark.parametrize("invalid_text", ["many", "1,5", "1,500", "inf"])
def test_invalid_number_text_is_refused(invalid_text):
    with pytest.raises(tf.errors.InvalidArgumentError, match="column .?'n"):
        run_export_inputs(
            FeatureEncoder(blend=True).fit(pd.DataFrame({"n": [1, 2]})), {"n": [invalid_text]}, as_text=True
        )


def test_categories_alone_need_no_field():
    X = pd.DataFrame({"a": ["p", "p", "q"], "b": ["r", "", "r"]})
    encoder = FeatureEncoder(blend=True).fit(X)
    index, value = run_export_inputs(encoder, X)
    assert np.array(encoder.feature_names())[index].tolist() == [
        ["a=p", "b=r"],
        ["a=p", "b=(missing)"],
        ["a=(rare)", "b=r"],
    ]
    assert (value == 1).all()


@pytest.mark.parametrize(("name", "invalid_text"), [("price", np.inf), ("day", "2023-02-29"), ("day", "01/02/2024")])
def test_invalid_cells_are_refused(name, invalid_text):
    encoder = FeatureEncoder(blend=True).fit(simulate_rows(0, 50)[[name]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"column .?'{name}"):
        run_export_inputs(encoder, {name: [invalid_text]})


@pytest.mark.parametrize("hash_buckets", [None, 2])
def test_sparse_rows_are_packed_to_the_left(hash_buckets):
    def make_matrix(ids, values):
        return sparse.csr_array((np.ravel(values), np.ravel(ids), np.arange(len(ids) + 1) * 3), (len(ids), 2**63 - 1))

    encoder = FeatureEncoder(hash_buckets=hash_buckets).fit(make_matrix([[0, 5, 4_000_000_000]], [[1, 0.5, -8]]))
    ids, values = [[9, 4_000_000_000, 0], [0, 0, 0], [5, 0, 5]], [[1.0, -900, 0], [0, 0, 0], [1, 3, 2]]
    served = run_export_inputs(encoder, {"ids": ids, "values": values})
    assert_same_entries(encoder, served, make_matrix(ids, values))
    assert (np.diff((served[1] != 0).astype(int)) <= 0).all()
