"""Files that differ from the training file, and models that were not trained on a file."""

import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from afm_tf1 import AFMClassifier, load
from afm_tf1.demo import demo_clicks
from afm_tf1.readers import read_table

FAST_FLAGS = ("--epoch", 1, "--validation_fraction", 0, "--model", "m.afm")
PREDICT = ("predict", "--model", "m.afm", "--data")
EVALUATE = ("evaluate", "--model", "m.afm", "--data")
TABLE = pd.DataFrame({"y": [0, 1] * 6, "city": ["Zürich", "Bern", "Genf"] * 4, "size": [1.234, 2.5, 800, 1500.25] * 3})


def write_csv(text):
    Path("a.csv").write_text(text, "utf-8")
    return "a.csv"


def run_predict(afm, *argv):
    return pd.read_csv(io.StringIO(afm(*PREDICT, *argv)))["prediction"].to_numpy()


def test_stored_formats_never_misread_a_plain_file(afm):
    TABLE.to_csv("de.csv", index=False, sep=":", decimal=",", encoding="cp1252")
    afm("--train", "de.csv", "--label", "y", "--sep", ":", "--decimal", ",", "--encoding", "cp1252", *FAST_FLAGS)
    expected = pytest.approx(load("m.afm").predict_proba(TABLE)[:, 1])
    assert run_predict(afm, "de.csv") == expected
    assert "--encoding utf-8" in afm.error(*PREDICT, write_csv(TABLE.to_csv(index=False, sep=":", decimal=",")))
    assert "line 2, column 'size': '1.234'" in afm.error(
        *PREDICT, write_csv(TABLE.to_csv(index=False)), "--encoding", "utf-8"
    )
    assert run_predict(afm, "a.csv", "--decimal", ".", "--encoding", "utf-8") == expected


def test_a_point_among_semicolons_needs_another_number_to_settle_it(afm):
    with pytest.raises(ValueError, match="line 3, column 'n': '1.234'.*`decimal="):
        read_table(write_csv("n;m\n987;1\n1.234;2\n"))
    with pytest.raises(ValueError, match="'1.234'.*`decimal="):
        read_table(write_csv("n;m;version\n1.234;2,5;1.2\n"))
    assert list(read_table(write_csv("n;m\n987;0.5\n1.234;2\n"))["n"]) == ["987", "1.234"]


def test_the_decimal_mark_applies_beside_a_currency(afm):
    table = read_table(write_csv("n;m\n1.234 €;1\n-1.234,50 EUR;1\n12,5 %;1\nA 1.234;1\n"), decimal=",")
    assert list(table["n"]) == ["1234€", "-1234.50EUR", "12.5%", "A 1.234"]


def test_amounts_as_labels(afm):
    afm("--train", write_csv('x,y\na,"$1,200.50"\nb,$300\na,"$2,000"\n'), "--label", "y", *FAST_FLAGS)
    assert load("m.afm").target_.offset == pytest.approx(3500.5 / 3)
    for cell in "1,200", "1,5":
        error = afm.error("--train", write_csv(f'x,y\na,7\nb,300\na,"{cell}"\n'), "--label", "y")
        assert "line 4" in error and "--decimal" in error


@pytest.mark.parametrize("pair", [("0", "1"), ("no", "yes")])
def test_a_third_label_is_reported_with_its_line(afm, pair):
    text = "x,y\n" + "".join(f"a,{label}\n" for label in (pair[0], "maybe", *pair * 5))
    assert "line 3: the label 'maybe' makes more than two" in afm.error("--train", write_csv(text), "--label", "y")


def test_tables_and_sparse_text_do_not_mix(afm):
    Path("a.libfm").write_text("1 0:1 1:1\n0 1:1 2:1\n")
    afm("--train", "a.libfm", *FAST_FLAGS)
    assert "a.csv is a table" in afm.error(*PREDICT, write_csv("a,b\n1,2\n"))
    assert "a.libfm is sparse" in afm.error("--train", "a.csv", "--label", "a", "--test", "a.libfm")


@pytest.mark.parametrize("as_array", [True, False])
def test_a_model_from_python(afm, as_array):
    X = TABLE.drop(columns="y")
    X = X.to_numpy() if as_array else X
    model = AFMClassifier(epoch=1, validation_fraction=0).fit(X, TABLE["y"])
    model.save("m.afm")
    metrics, expected = pytest.approx(model.evaluate(X, TABLE["y"])), pytest.approx(model.predict_proba(X)[:, 1])
    assert afm.json(*EVALUATE, write_csv(TABLE.to_csv(index=False)), "--label", "y") == metrics
    if as_array:
        assert "an array of 2" in afm.error(*PREDICT, "a.csv")
    assert (
        afm.json(*EVALUATE, write_csv(TABLE.to_csv(index=False, header=False)), "--no_header", "--label", 0) == metrics
    )
    assert "--no_header" in afm.error(*PREDICT, write_csv(TABLE.drop(columns="y").to_csv(index=False, header=False)))
    assert run_predict(afm, "a.csv", "--no_header") == expected


def test_without_a_header_other_columns_are_not_taken_for_the_label(afm):
    table = TABLE.assign(weight=2)
    afm(
        "--train",
        write_csv(table.to_csv(index=False, header=False)),
        "--no_header",
        "--label",
        0,
        "--weight",
        3,
        *FAST_FLAGS,
    )
    metrics = afm.json(*EVALUATE, "a.csv")
    afm("--train", "a.csv", "--warm_start", "m.afm", "--model", "next.afm")
    assert load("next.afm").encoder_.field_names == ["1", "2"]
    assert "read as the label" in afm.error(*PREDICT, write_csv(table.assign(y="id").to_csv(index=False, header=False)))
    assert "expects 2 or 4" in afm.error(*PREDICT, write_csv(TABLE.to_csv(index=False, header=False)))
    assert afm.json(*EVALUATE, "a.csv") == pytest.approx(metrics)


def test_a_header_is_not_scored_as_a_row(afm):
    afm("--train", write_csv("a,u,1\nb,v,0\n" * 3), "--no_header", "--label", 2, *FAST_FLAGS)
    assert "line 1 looks like a header" in afm.error(*PREDICT, write_csv("city,user\n" + "a,u\nb,v\n" * 2))
    assert len(run_predict(afm, "a.csv", "--no_header")) == 5


def test_recommend_refuses_candidates_that_it_cannot_read_twice(afm):
    afm("--train", write_csv(TABLE.to_csv(index=False)), "--label", "y", *FAST_FLAGS)
    files = ("--contexts", write_csv("x\n1\n"), "--candidates", os.devnull)
    assert "not a pipe" in afm.error("recommend", "--model", "m.afm", *files, "--keep", "x")


def test_a_column_may_start_with_an_at_sign(afm):
    afm("--train", write_csv(TABLE.rename(columns={"y": "@y"}).to_csv(index=False)), "--label", "@y", *FAST_FLAGS)
    assert afm(*PREDICT, "a.csv", "--keep", "@y").startswith("'@y,prediction\n0,")
    assert "no such file of flags: none.args" in afm.error("@none.args")


def test_an_update_cannot_change_how_columns_are_read(afm):
    afm("--train", write_csv(TABLE.to_csv(index=False)), "--label", "y", "--categorical", "city", *FAST_FLAGS)
    update = ("--train", "a.csv", "--warm_start", "m.afm")
    afm(*update, "--categorical", "city")
    for flag in "--ignore", "--categorical", "--numeric", "--multi_value":
        assert "cannot change" in afm.error(*update, flag, "size")


def test_byte_swapped_arrays():
    X, y = np.arange(24.0).reshape(12, 2), TABLE["y"]
    model = AFMClassifier(epoch=1, validation_fraction=0).fit(X, y)
    for swapped in X.astype(X.dtype.newbyteorder()), pd.DataFrame(X.astype(X.dtype.newbyteorder())):
        np.testing.assert_array_equal(model.predict_proba(swapped), model.predict_proba(X))


def test_metrics_without_the_weight_column_are_reported_as_unweighted(afm):
    TABLE.assign(n=2).to_csv("weighted.csv", index=False)
    TABLE.to_csv("plain.csv", index=False)
    warning = "warning: plain.csv lacks the weight column 'n', so its metrics are unweighted"
    afm("--train", "weighted.csv", "--label", "y", "--weight", "n", "--test", "plain.csv", *FAST_FLAGS)
    assert warning in afm.err
    afm(*EVALUATE, "weighted.csv")
    assert "unweighted" not in afm.err
    afm(*EVALUATE, "plain.csv")
    assert afm.err.count(warning) == 1


def test_an_ignored_parquet_column_still_serves_as_the_time_and_group_column(afm):
    table = demo_clicks(600).assign(day=np.arange(600) // 20, notes="unused")
    table.to_csv("log.csv", index=False)
    table.to_parquet("log.parquet")
    flags = ["--label", "click", "--time_column", "day", "--group_column", "city", "--ignore", "day", "city", "notes"]
    flags += ["--epoch", 1, "--l2_reg", 1, "--l2_linear", 1, "--temperature", 1, "--refit", "false"]
    results = {}
    for path in "log.csv", "log.parquet":
        afm("--train", path, "--model", "m.afm", *flags)
        results[path] = afm.json("evaluate", "--model", "m.afm", "--data", path)
    assert results["log.csv"]["gauc"] != results["log.csv"]["auc"]
    assert results["log.parquet"] == pytest.approx(results["log.csv"])
