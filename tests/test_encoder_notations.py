"""Columns as other programs write them give the clean column's features, or one clear error. All data is simulated."""

import io
import tracemalloc
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from test_encoder import encode_to_dicts, fit_encoder, make_column, make_file_column

from afm_tf1 import AFMClassifier, FeatureEncoder

RNG = np.random.default_rng(0)
TIMES = pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(RNG.integers(0, 300 * 86400, 120), "s")
AMOUNTS = RNG.normal(0, 900, 120).round(2).tolist()
INTEGERS = RNG.choice(np.arange(1000, 9999), 120, replace=False).tolist()


@pytest.mark.parametrize(
    ("layout", "zone"),
    [
        ("%a %b %d %H:%M:%S %z %Y", "+05:30"),
        ("%d/%b/%Y:%H:%M:%S %z", "-07:00"),
        ("[%d/%b/%Y:%H:%M:%S %z]", "UTC"),
        ("%Y%m%dT%H%M%SZ", "UTC"),
        ("%Y%m%d_%H%M%S", "UTC"),
        ("%Y:%m:%d %H:%M:%S", "UTC"),
        ("%d%b%Y:%H:%M:%S", "UTC"),
        ("%c", "UTC"),
        ("%a %b %d %H:%M:%S PST %Y", "-08:00"),
        ("%a %b %d %Y %H:%M:%S GMT%z (China Standard Time)", "+08:00"),
        ("%Y-%m-%d %H:%M:%S.%f %z UTC", "UTC"),
        ("%Y-%m-%dT%H:%M:%S%:z[Asia/Tokyo]", "+09:00"),
        ("%B %d, %Y at %I:%M:%S\u202f%p GMT+8", "+08:00"),
        ("%Y-%b-%d %H:%M:%S", "UTC"),
        ("%m/%d/%Y %H:%M:%S EST", "-05:00"),
    ],
)
def test_time_notations_give_the_features_of_timestamps(layout, zone):
    X, clean = make_file_column(TIMES.tz_convert(zone).strftime(layout)), pd.DataFrame({"x": TIMES})
    encoder = fit_encoder(X)
    expected = encode_to_dicts(fit_encoder(clean), clean)
    assert encode_to_dicts(encoder, X) == expected
    assert encode_to_dicts(encoder, X[:1]) == expected[:1]


@pytest.mark.parametrize("text", ["Jan 2024", "Jan 8 07:44:10", "Mon Feb 30 07:44:10 2024", "Mon Jan 8 07:61:10 2024"])
def test_an_incomplete_or_invalid_time_is_not_guessed(text):
    with pytest.raises(ValueError, match="is not a date"):
        fit_encoder(pd.DataFrame({"x": TIMES})).encode(make_column([text]))


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("x", TIMES.as_unit("s").asi8 + 0.25),
        ("x", [f"{second}.123456789" for second in TIMES.as_unit("s").asi8]),
        ("order_date", ((TIMES - pd.Timestamp("1899-12-30", tz="UTC")) / pd.Timedelta(days=1)).round(6)),
    ],
)
def test_fractional_times_have_a_weekday_and_an_hour(name, numbers):
    X = pd.DataFrame({name: numbers})
    for time, features in zip(TIMES, encode_to_dicts(fit_encoder(X), X), strict=True):
        assert features[f"{name}={time:%A}"] == features[f"{name}={time:%H}h"] == 1


def test_a_spreadsheet_serial_number_needs_a_date_name():
    serials = np.arange(45_300, 45_400, 2)
    date, salary = fit_encoder(pd.DataFrame({"ship_date": serials, "salary": serials})).describe()
    assert date.endswith("with weekday") and salary == "salary: number from 45300 to 45398"


@pytest.mark.parametrize(
    "cells",
    [
        [f"{-x:.2f}-" if x < 0 else f"{x:.2f}" for x in AMOUNTS],
        [f"{abs(x):,.2f} {'DR' if x < 0 else 'CR'}" for x in AMOUNTS],
        [f"CA${x:,.2f}" for x in AMOUNTS],
        [f"Rs. {x}" for x in INTEGERS],
        [f"{x} PLN" for x in INTEGERS],
        [f"{x:.2f} zł".replace(".", ",") for x in AMOUNTS],
        [f"{x / 100:.1f}K" if x % 3 else str(x // 10) for x in INTEGERS],
        [f"{x / 100}万" for x in INTEGERS],
        [f"{x} km/h" for x in INTEGERS],
        [f"{x // 60}h {x % 60}m" for x in INTEGERS],
        [f"PT{x // 60}M{x % 60}S" for x in INTEGERS],
        [f"{x // 60}:{x % 60:02}" for x in INTEGERS],
        [str(pd.Timedelta(minutes=x)) for x in INTEGERS],
        TIMES.strftime("%d février %Y").tolist() + TIMES.strftime("%d août %Y").tolist(),
        TIMES.strftime("%Y년 %m월 %d일").tolist(),
        TIMES.strftime("%a %b %d %H:%M:%S CST %Y").tolist(),
        *(TIMES.strftime(layout).tolist() for layout in ["%Y. %m. %d.", "%a %d/%m/%Y", "%d.%m.%Y %H.%M", "%d-%b"]),
        TIMES.strftime("%d-%b-%y %I.%M.%S %p").str.upper().tolist(),
        [f"/Date({x}000)/" for x in TIMES.as_unit("s").asi8],
        *([layout.format(x) for x in AMOUNTS] for layout in ["R {:.2f}", "\u200e{}", '="{}"', "np.float64({})"]),
        *([layout.format(x) for x in INTEGERS] for layout in ["{} THB", "{} sq ft", "${} / month", "{}.–"]),
    ],
    ids=lambda cells: ascii(cells[0]),
)
def test_a_quantity_in_an_unknown_notation_is_refused(cells):
    X = make_file_column(cells * 2)
    with pytest.raises(ValueError, match=r"line \d+, column 'x': '.+' looks like an amount.*`categorical`"):
        fit_encoder(X)
    assert fit_encoder(X, categorical="x").describe() == [f"x: category, {len(set(cells))} values"]


@pytest.mark.parametrize(
    "cells",
    [
        *([layout.format(x) for x in INTEGERS] for layout in ["u{}", "SKU {}", "{}A", "{} AB", "/p/{}", "555-123-{}"]),
        *([layout.format(x) for x in INTEGERS] for layout in ["{} Main St", "1.2.3.{}", "10.0.0.1:{}", "{}x1080"]),
        *([layout.format(x) for x in INTEGERS] for layout in ["{}.jpg", "1.{}-beta", "+49 30 {}", "INV-2024-01-{}"]),
        [f"{x} {'abcdefgh'[x % 8]}ton road" for x in INTEGERS],
        [f"E{x / 100:.1f}" for x in INTEGERS],
        [f"Chrome {x / 10}" for x in INTEGERS],
        [f"{x * 7919:08x}" for x in INTEGERS],
        [f"{months} months" for months in range(12, 72, 6)],
        [*map(str, range(400, 500)), "250.83", *(f"V{code}" for code in range(50, 62))],
        [*map(str, range(400, 500)), "V57", "V58", "E885"],
        [f"{x * 123457}.16123{x}1" for x in INTEGERS],
    ],
    ids=lambda cells: cells[-1],
)
def test_identifiers_are_categories(cells):
    assert fit_encoder(make_file_column(cells * 2)).describe() == [f"x: category, {len(set(cells))} values"]


def test_a_fraction_is_an_id_only_under_an_id_name():
    values = np.tile(np.array(INTEGERS) * 1000 + 1 / 3, 2)
    lines = fit_encoder(pd.DataFrame({"client_id": values, "paid": values.astype(str), "NO": values})).describe()
    assert [line.split()[1] for line in lines] == ["category,", "number", "number"]


@pytest.mark.parametrize("hash_buckets", [None, 2])
@pytest.mark.parametrize("variant", ["New\u00a0York", "New\u202fYork", "\ufeffNew York\u200b"])
def test_unicode_spaces_do_not_split_a_category(variant, hash_buckets):
    X = make_column([variant, "New York", variant, "new york", "new york"])
    encoder = fit_encoder(X, hash_buckets=hash_buckets)
    first, second, *_ = encode_to_dicts(encoder, X)
    assert first == second != {"x=(rare)": 1}


@pytest.mark.parametrize("word", ["None", "NA", "N/A", "null"])
def test_a_blank_is_the_only_category_that_pandas_reads_as_nan(word):
    train = pd.DataFrame({"x": [word, "low", "?"] * 2, "n": 1})
    X, unseen = pd.read_csv(io.StringIO(train.to_csv(index=False))), Counter()
    encoder = FeatureEncoder.from_state(*fit_encoder(train).extend([X]).get_state())
    assert encode_to_dicts(encoder, X) == encode_to_dicts(encoder, train)
    assert encode_to_dicts(encoder, X[:1])[0] == {f"x={word}": 1, "n~1": 1}
    encoder.encode(X, unseen)
    assert not unseen


@pytest.mark.parametrize(
    "cells",
    [["a", "b"], ["None", "NA", "a"], [1.5, 2], ["2024-01-01", "2024-01-02"], [["a"], ["b"]], [[0.5, 1], [1, 2]]],
)
def test_a_blank_is_unseen_until_training_has_one(cells):
    encoder, blank, unseen = fit_encoder(make_column(cells * 2)), make_column([None, cells[0]]), Counter()
    assert encode_to_dicts(encoder, blank)[0] == {"x=(missing)": 1}
    encoder.encode(blank, unseen)
    assert unseen == {"x": 1}
    encoder.extend([blank]).extend([make_column(cells)]).encode(blank, unseen)
    assert unseen == {"x": 1}


def test_a_blank_stays_missing_if_training_had_one():
    X = make_column(["None", None, "a"] * 2)
    assert encode_to_dicts(fit_encoder(X), X[:2]) == [{"x=None": 1}, {"x=(missing)": 1}]


@pytest.mark.parametrize("dtype", ["float32", "int64", "U3", "M8[D]", "object"])
def test_masked_cells_are_missing(dtype):
    X = np.ma.array(np.array([[1], [2], [999]] * 2).astype(dtype), mask=[[False], [False], [True]] * 2)
    for container in X, list(X):
        encoder = fit_encoder(container)
        assert encoder.describe() == fit_encoder(X.data[:2]).describe()
        assert encode_to_dicts(encoder, container)[2] == {"0=(missing)": 1}


def test_an_estimator_reads_masked_cells_as_nan():
    X = np.ma.masked_greater(RNG.random((60, 2)), 0.7)
    model = AFMClassifier(epoch=2, l2_reg=1, l2_linear=1, use_attention=False).fit(X, X.mask[:, 0])
    np.testing.assert_array_equal(model.predict_proba(X), model.predict_proba(X.filled(np.nan)))


def nest(value, wrap, depth):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "create_table",
    [
        lambda: make_column([[1.5], nest(1.5, lambda cell: [cell], 500)]),
        lambda: [{"x": nest(1, lambda cell: {"a": cell}, 5000)}],
        lambda: make_column([nest(1, lambda cell: (cell, cell), 500)]),
        lambda: pa.table({"x": pa.nulls(2, nest(pa.int8(), pa.list_, 500))}),
    ],
)
def test_deeply_nested_cells_are_refused(create_table):
    with pytest.raises(ValueError, match="column 'x': a cell is nested more than 32 levels"):
        fit_encoder(create_table())


def test_a_huge_min_count_does_not_allocate_memory_for_each_row():
    chunk = pd.DataFrame({"x": pd.Categorical(["a", "b"] * 50_000)})
    tracemalloc.start()
    encoder = FeatureEncoder(min_count=2**31 - 1).fit_chunks([chunk] * 100)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert encoder.describe() == ["x: category, 0 values"] and peak_bytes < 30e6  # 4 bytes a row would be 40 MB


def test_control_characters_are_escaped_in_messages():
    name = "\x1b[2J\x9bprice\n"
    X = pd.DataFrame({name: ["1", "2", "\x1b]0;x\x07"]}, pd.RangeIndex(3, name="\x1b[1m.csv line"))
    with pytest.raises(ValueError, match="is not a number") as error:
        fit_encoder(X)
    assert str(error.value).isprintable()
    assert fit_encoder(X[:2]).describe() == [r"\x1b[2J\x9bprice\n: number from 1 to 2"]


def test_a_float_category_matches_in_a_frame_in_dicts_and_as_text():
    rates = [1e-7, 1e-5, 2.5e-5, 1e-3, 12_345_678_901.5]
    numbers, texts = pd.DataFrame({"rate": rates}), pd.DataFrame({"rate": list(map(repr, rates))})
    for training_table in numbers, texts:
        encoder = FeatureEncoder(categorical=["rate"]).fit(pd.concat([training_table] * 20))
        expected = encoder.encode(training_table).index.tolist()
        assert len(set(expected)) == len(rates)
        for X in numbers, texts, numbers.to_dict("records"):
            assert encoder.encode(X).index.tolist() == expected
