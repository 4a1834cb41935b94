"""scikit-learn's conventions, invalid labels, updates, and TensorBoard's log directory."""

import threading

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier

from afm_tf1 import AFMClassifier, AFMRegressor, load
from afm_tf1.backend import tf
from afm_tf1.cli.arguments import format_parameters_as_flags
from afm_tf1.runtime import parallel
from data_utils import demo_clicks

LOG = demo_clicks(1000)
X, Y = LOG[["device", "ad_format", "position"]], LOG["click"].to_numpy()
FAST_PARAMS = {"epoch": 2, "validation_fraction": 0}
NO_SEARCH = {"l2_reg": 4, "l2_linear": 1, "temperature": 1, "epoch": 2, "refit": False}


@pytest.mark.parametrize(
    ("class_weight", "weights"),
    [({np.int64(1): 3}, [1, 3]), ("balanced", 500 / np.bincount(Y))],
)
def test_class_weight_is_a_weight_on_each_row(class_weight, weights, tmp_path):
    AFMClassifier(class_weight=class_weight, **FAST_PARAMS).fit(X, Y).save(tmp_path / "m.afm")
    model, weighted_model = load(tmp_path / "m.afm"), AFMClassifier(**FAST_PARAMS).fit(X, Y, np.take(weights, Y))
    np.testing.assert_allclose(model.predict_log_proba(X), np.log(weighted_model.predict_proba(X)), atol=1e-5)


def test_class_weight_names_a_class():
    with pytest.raises(ValueError, match=r"names \['yes'\], but the classes are \[0, 1\]"):
        AFMClassifier(class_weight={"yes": 2}).fit(X, Y)


def test_validation_takes_weights_and_groups():
    weight, valid = 1 + np.arange(300) % 5, LOG[:300]
    model = AFMClassifier(group_column="position", **NO_SEARCH).fit(X, Y, None, X[:300], Y[:300], weight)
    valid = valid.assign(p=model.predict_proba(valid)[:, 1], w=weight)
    groups = [
        (roc_auc_score(g["click"], g["p"], sample_weight=g["w"]), g["w"].sum()) for _, g in valid.groupby("position")
    ]
    aucs, rows = zip(*groups, strict=True)
    assert model.valid_scores_["gauc"] == pytest.approx(np.average(aucs, weights=rows))
    assert min(model.model_.valid_result) == pytest.approx(log_loss(Y[:300], valid["p"], sample_weight=weight))
    assert model.evaluate(valid, Y[:300], weight) == pytest.approx(model.valid_scores_)


@pytest.mark.parametrize("kind", [AFMClassifier, AFMRegressor])
def test_gauc_selects_the_epoch(kind):
    model = kind(group_column="position", eval_metric="gauc", **NO_SEARCH).fit(X, Y, X_val=X[:300], y_val=Y[:300])
    assert max(model.model_.valid_result) == pytest.approx(model.evaluate(X[:300], Y[:300])["gauc"], abs=0.005)
    assert model.best_epoch_ == 1 + np.argmax(model.model_.valid_result) and model.params_["eval_metric"] == "gauc"


def test_a_metric_function_only_ever_gets_the_validation_rows_in_order(monkeypatch):
    def metric(label, prediction):
        np.testing.assert_array_equal(label, Y[:300])
        return roc_auc_score(label, prediction)

    monkeypatch.setattr("afm_tf1.datasets.WINDOW_ENTRIES", 1000)  # more go to disk, and are shuffled
    model = AFMClassifier(eval_metric=metric, l2_reg=4, l2_linear=1, epoch=2).fit(X, Y, X_val=X[:300], y_val=Y[:300])
    assert model.valid_scores_["auc"] == pytest.approx(max(model.model_.valid_result))


def test_one_job_uses_one_thread(monkeypatch):
    threads, run = set(), tf.Session.run
    monkeypatch.setattr(tf.Session, "run", lambda *a, **k: threads.add(threading.get_ident()) or run(*a, **k))
    AFMClassifier(n_jobs=1, epoch=1, l2_reg=1, temperature=1).fit(X, Y).predict(pd.concat([X] * 70))
    assert threads == {threading.get_ident()}
    assert (
        len(set(parallel.run_parallel([threading.Barrier(parallel.CORE_COUNT).wait] * parallel.CORE_COUNT)))
        == parallel.CORE_COUNT
    )


def test_one_against_the_rest_works_as_a_wrapper():
    assert OneVsRestClassifier(AFMClassifier(**FAST_PARAMS)).fit(X, X["device"]).score(X, X["device"]) == 1


def test_the_command_line_spells_parameters_as_flags():
    python = "lower `l2_reg`, or pass `decimal=','` or `no_header=True`, not `other`"
    assert format_parameters_as_flags(python) == "lower --l2_reg, or pass --decimal , or --no_header, not `other`"


@pytest.mark.parametrize(("rows", "extra_label"), [([0], -1), ([7, 400, 900], 99)])
def test_a_few_extra_labels_do_not_make_a_regression(afm, rows, extra_label):
    LOG.assign(click=LOG["click"].mask(LOG.index.isin(rows), extra_label)).to_csv("log.csv", index=False)
    error = afm.error("--train", "log.csv", "--label", "click")
    assert f"line {rows[0] + 2}: the label '{extra_label}'" in error and "--loss_type mse" in error


def test_count_labels_select_regression(afm):
    X.assign(y=np.random.default_rng(0).poisson(0.4, 1000)).to_csv("log.csv", index=False)
    assert "rmse" in afm("--train", "log.csv", "--label", "y", "--epoch", 1, "--validation_fraction", 0.04)


@pytest.mark.parametrize(("train", "test"), [(["no", "yes"], ["no.", "yes."]), ([1.5, 2], ["1.5", "two"])])
def test_a_test_files_labels_are_checked_before_training(afm, train, test, monkeypatch):
    monkeypatch.delattr("afm_tf1.tuning.pipeline.Pipeline.run")
    for name, labels in ("train.csv", train), ("test.csv", test):
        X.assign(y=np.take(labels, Y)).to_csv(name, index=False)
    kind = ["--loss_type", "mse"] * (train[0] == 1.5)
    assert "test.csv line" in afm.error("--train", "train.csv", "--test", "test.csv", "--label", "y", *kind)


def test_a_constant_label_is_rejected_except_by_partial_fit():
    with pytest.raises(ValueError, match="the label is constant .3."):
        AFMRegressor().fit(X, Y * 2 + 3, sample_weight=1 - Y)
    assert AFMRegressor().partial_fit(X, 0 * Y + 3).predict(X) == pytest.approx(3, abs=0.1)


def test_the_clipped_range_grows_with_updates():
    model = AFMRegressor(clip=True).partial_fit(X, Y)
    for _ in range(4):
        model.partial_fit(X, np.where(X["device"] == "phone", 3, -2))
    assert -2 <= model.predict(X).min() < -1 and 2 < model.predict(X).max() <= 3


def test_no_prediction_is_negative_until_a_label_is(tmp_path):
    y = 100.0 * ((X["device"] == "phone") & (X["position"] == "top"))
    AFMRegressor(l2_reg=1e4, **FAST_PARAMS).fit(X, y).save(tmp_path / "m.afm")
    model = load(tmp_path / "m.afm")
    assert model.predict(X).min() == 0
    assert model.partial_fit(X, y - 1).predict(X).min() < 0


def test_an_update_keeps_the_graph_until_the_tables_grow():
    model = AFMClassifier(**FAST_PARAMS).fit(X, Y)
    graph, before = model.model_.graph, model.predict_proba(X)
    assert model.partial_fit(X[:300], Y[:300]).model_.graph is graph
    assert (model.predict_proba(X) != before).all() and len(model.model_.train_result) == 1
    assert model.partial_fit(X.assign(device="watch"), Y).model_.graph is not graph


def test_an_update_that_fails_half_way_leaves_the_model_as_it_was(monkeypatch, tmp_path):
    def fail(is_finite):
        raise MemoryError

    model = AFMClassifier(**FAST_PARAMS).fit(X, Y)
    model.save(tmp_path / "before.afm")
    monkeypatch.setattr("afm_tf1.training.trainer.raise_if_diverged", fail)
    with pytest.raises(MemoryError):
        model.partial_fit(X[:300], Y[:300])
    model.save(tmp_path / "after.afm")
    assert (tmp_path / "after.afm").read_bytes() == (tmp_path / "before.afm").read_bytes()


def test_each_fit_is_a_run_of_its_own(tmp_path):
    for epochs in 1, 2, 3:
        AFMClassifier(logdir=tmp_path, validation_fraction=0, epoch=epochs).fit(X, Y)
    steps = {
        file.parent: [event.step for event in tf.train.summary_iterator(str(file)) if event.summary.value]
        for file in tmp_path.rglob("*tfevents*")
    }
    assert steps == {tmp_path: [1], tmp_path / "run2": [1, 2], tmp_path / "run3": [1, 2, 3]}


@pytest.mark.parametrize("logdir", ["log.csv", "log.csv/curves"])
def test_an_invalid_logdir_is_rejected_before_training(afm, logdir, monkeypatch):
    monkeypatch.delattr("afm_tf1.tuning.pipeline.Pipeline.run")
    LOG.to_csv("log.csv", index=False)
    error = afm.error("--train", "log.csv", "--label", "click", "--logdir", logdir)
    assert f"cannot write {logdir}: log.csv is not a writable directory" in error
    with pytest.raises(ValueError, match=f"`logdir` {logdir} is not a writable directory"):
        AFMClassifier(logdir=logdir).fit(X, Y)


def test_training_continues_when_logdir_is_full(tmp_path, monkeypatch):
    def raise_disk_full(writer):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr(tf.io.TFRecordWriter, "flush", raise_disk_full)
    with pytest.warns(UserWarning, match="goes on without curves") as caught:
        model = AFMClassifier(logdir=tmp_path, **FAST_PARAMS).fit(X, Y)
    assert len(caught) == 1 and model.best_epoch_ == 2
