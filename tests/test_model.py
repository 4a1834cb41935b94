"""The graph class, through its public interface."""

import gc
import pickle
import platform
import random
import resource
import subprocess
import sys
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import assert_same_weights, compute_scores, random_rows, randomize
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score, root_mean_squared_error

from afm_tf1 import AFM, EarlyStopping
from afm_tf1.backend import tf

FEATURES, F = 12, 3
ATTENTION = ("attention_w", "attention_b", "attention_h", "attention_p")


def simulate_rows(row_count, seed):
    """The label says whether the first two fields agree in parity, which no linear model can learn."""
    Xi = np.random.default_rng(seed).integers(4, size=(row_count, F)) + 4 * np.arange(F)
    return Xi, np.ones((row_count, F), np.float32), (Xi[:, 0] + Xi[:, 1]) % 2


TRAIN, VALID = simulate_rows(200, seed=0), simulate_rows(60, seed=1)


def create_model(**parameters):
    return AFM(FEATURES, F, **{"embedding_size": 4, "attention_size": 5, "epoch": 2, "batch_size": 50} | parameters)


@pytest.fixture(scope="module")
def fitted():
    return create_model(epoch=20, dropout_keep=0.8).fit(*TRAIN, *VALID)


def test_it_learns_an_interaction_and_reports_a_metric_per_epoch(fitted):
    assert len(fitted.train_result) == len(fitted.valid_result) == fitted.best_epoch == 20
    assert fitted.train_result[0] < 0.8 < 0.99 < fitted.train_result[-1]
    assert fitted.valid_result[-1] == fitted.evaluate(*VALID) > 0.99


def test_dropout_is_off_when_predicting(fitted):
    Xi, Xv, _ = VALID
    assert_array_equal(fitted.predict(Xi, Xv), fitted.predict(Xi, Xv))
    assert fitted.predict(Xi, Xv) == pytest.approx(
        1 / (1 + np.exp(-compute_scores(fitted.get_weights(), Xi, Xv))), abs=1e-5
    )
    assert fitted.predict([], []).shape == (0,)


@pytest.mark.parametrize(
    ("parameters", "metric"),
    [
        ({}, roc_auc_score),
        ({"eval_metric": "logloss"}, log_loss),
        ({"loss_type": "mse"}, root_mean_squared_error),
        ({"eval_metric": mean_absolute_error}, mean_absolute_error),
    ],
)
def test_evaluate_gives_the_metric_of_the_predictions(parameters, metric):
    model = create_model(**parameters)
    randomize(model, scale=0.7)
    Xi, Xv, y = random_rows((50, F), FEATURES)
    assert model.evaluate(Xi, Xv, y) == pytest.approx(metric(y, model.predict(Xi, Xv)), rel=1e-5)


def test_lists_and_minus_one_labels_train_like_arrays():
    Xi, Xv, y = TRAIN
    from_lists = create_model().fit(Xi.tolist(), Xv.tolist(), (2 * y[:, None] - 1).tolist())
    assert_same_weights(from_lists.get_weights(), fit_expected_weights(average_weights=False))


def fit_seeded_weights(seed):
    model = AFM(100, 10, epoch=2, dropout_keep=0.8, random_seed=seed)  # wide enough to split a step among cores
    return model.fit(*random_rows((2000, 10), 100)).get_weights()


HOST_PROGRAM = """
import os, sys
os.environ.pop("TF_CPP_MIN_LOG_LEVEL", None)
import numpy as np, pandas as pd
from afm_tf1 import AFMRegressor
assert os.environ["TF_CPP_MIN_LOG_LEVEL"] < "2", "TensorFlow's errors are hidden"

from test_model import fit_seeded_weights
np.savez("weights.npz", **fit_seeded_weights(3))
assert "keras" not in sys.modules, "Keras is loaded"

X = pd.DataFrame({"a": [*"abc"] * 100, "b": [*"de"] * 150})
model = AFMRegressor(hash_buckets=2, epoch=1, batch_size=10, validation_fraction=0).fit(X, range(300))
model.recommend(X[["a"]], X[["b"]])
model.export("serving")
import tensorflow as tf
tf.config.threading.set_intra_op_parallelism_threads(3)  # raises if the eager runtime has started

from tensorflow.keras import optimizers
optimizers.Adam()
"""


@pytest.fixture(scope="module")
def host_process(tmp_path_factory):
    """The finished process and its directory. Two tests share it, since importing TensorFlow takes seconds."""
    directory, program = tmp_path_factory.mktemp("host"), f"import sys; sys.path[:] = {sys.path!r}{HOST_PROGRAM}"
    return subprocess.run([sys.executable, "-c", program], cwd=directory, capture_output=True, text=True), directory


def test_the_host_keeps_tensorflows_errors_and_controls_keras_and_the_eager_runtime(host_process):
    process, _ = host_process
    assert process.returncode == 0, process.stderr


def test_one_seed_gives_one_model_in_any_process(host_process):
    _, directory = host_process
    expected = fit_seeded_weights(3)
    with np.load(directory / "weights.npz") as actual:
        assert_same_weights(dict(actual), expected)
    assert not np.allclose(fit_seeded_weights(4)["feature_embedding"], expected["feature_embedding"])


def test_the_callers_data_and_global_random_state_are_untouched():
    Xi, Xv, y = TRAIN
    arguments = [Xi.astype(np.int32), Xv.copy(), (2 * y - 1).astype(np.float32), *(part.tolist() for part in VALID)]
    before = pickle.dumps((arguments, np.random.get_state(), random.getstate()))
    create_model(dropout_keep=0.5).fit(*arguments, early_stopping=True, refit=True)
    assert pickle.dumps((arguments, np.random.get_state(), random.getstate())) == before


@pytest.mark.parametrize("batch_size", [256, 199, 64])
def test_every_row_trains(batch_size):
    model = AFM(200, 1, epoch=1, batch_size=batch_size).fit(np.arange(200)[:, None], np.ones((200, 1)), TRAIN[2])
    assert_array_equal(np.sign(model.get_weights()["feature_bias"][:, 0]), 2 * TRAIN[2] - 1)


@cache
def fit_expected_weights(**parameters):
    """The weights after a plain `fit` on the training rows, which several tests compare with."""
    return create_model(**parameters).fit(*TRAIN).get_weights()


def script_best_epoch_two(greater_is_better=True):
    """Parameters under which the validation metric is scripted to be best at epoch 2."""
    metric_values = iter(np.array([0.5, 0.9, 0.7, 0.8, 0.6, 0.6]) * (1 if greater_is_better else -1))
    return {
        "eval_metric": lambda y, _: next(metric_values) if len(y) == len(VALID[2]) else 0.0,
        "greater_is_better": greater_is_better,
    }


@pytest.mark.parametrize(
    ("epoch", "patience", "greater_is_better", "average_weights", "epochs_run"),
    [(10, 2, True, False, 4), (5, 10, True, False, 5), (10, 1, False, True, 3)],
)
def test_the_best_epoch_is_kept(epoch, patience, greater_is_better, average_weights, epochs_run):
    model = create_model(
        epoch=epoch, patience=patience, average_weights=average_weights, **script_best_epoch_two(greater_is_better)
    )
    model.fit(*TRAIN, *VALID, early_stopping=True)
    assert (model.best_epoch, len(model.valid_result)) == (2, epochs_run)
    assert_same_weights(model.get_weights(), fit_expected_weights(average_weights=average_weights))


def test_without_early_stopping_the_last_epoch_is_kept():
    model = create_model(epoch=5, patience=1, **script_best_epoch_two()).fit(*TRAIN, *VALID)
    assert_same_weights(model.get_weights(), create_model(epoch=5).fit(*TRAIN).get_weights())


def test_refit_restarts_on_all_rows_for_the_best_number_of_epochs():
    parameters = {
        "batch_size": 1000,
        "optimizer_type": "momentum",
        "l2_reg": 1.0,
    }  # one batch, so row order is irrelevant
    model = create_model(epoch=6, **parameters, **script_best_epoch_two()).fit(
        *TRAIN, *VALID, early_stopping=True, refit=True
    )
    direct = create_model(epoch=2, **parameters).fit(*map(np.concatenate, zip(TRAIN, VALID, strict=True)))
    assert (model.best_epoch, len(model.valid_result)) == (2, 5)
    assert_same_weights(model.get_weights(), direct.get_weights(), 1e-6)


@pytest.mark.parametrize("label", [0, 1])
def test_with_one_class_to_validate_on_log_loss_picks_the_epoch(label):
    Xi, Xv, y = (part[VALID[2] == label] for part in VALID)
    model = create_model(epoch=5).fit(*TRAIN, Xi, Xv, y, early_stopping=True)
    assert model.best_epoch == np.argmin(model.valid_result) + 1
    assert min(model.valid_result) == pytest.approx(log_loss(y, model.predict(Xi, Xv), labels=[0, 1]), rel=1e-5)


def test_pretraining_is_a_plain_fm_that_leaves_the_attention_weights_unchanged():
    snapshots = []

    def record_weights(y, _):
        if len(y) == len(VALID[2]):
            snapshots.append(model.get_weights())
        return 0.0

    parameters = {"batch_size": 1000, "optimizer_type": "gd", "l2_attention": 1.0, "init": "blog"}
    model = create_model(pretrain_epoch=2, epoch=1, eval_metric=record_weights, greater_is_better=True, **parameters)
    initial = model.get_weights()
    model.fit(*TRAIN, *VALID)
    _, pretrained, trained = snapshots
    assert (len(model.pretrain_result), len(model.valid_result)) == (2, 1)
    assert_same_weights(pretrained, create_model(use_attention=False, **parameters).fit(*TRAIN).get_weights(), 1e-6)
    for name in ATTENTION:
        assert_array_equal(pretrained[name], initial[name])
        assert (trained[name] != initial[name]).any()


def test_average_weights_keeps_a_mean_of_the_last_epoch_and_continues_from_the_last_weights():
    row = [[0, 4, 8]], [[1, 1, 1]], [1]  # the same in every batch, so that single steps can reproduce the fit
    stepped, trajectory = create_model(optimizer_type="gd"), []
    for _ in range(8):
        stepped.fit_on_batch(*row)
        trajectory.append(stepped.get_weights())
    model = create_model(optimizer_type="gd", batch_size=5, average_weights=True).fit(*(part * 20 for part in row))
    mean = {
        name: np.average([step[name] for step in trajectory[4:]], axis=0, weights=[1, 2, 3, 4])
        for name in trajectory[0]
    }
    assert_same_weights(model.get_weights(), mean, 1e-5)


def test_a_pickled_model_scores_and_continues_training_like_the_original():
    model = create_model(optimizer_type="adam", dropout_keep=0.8, l2_reg=1.0).fit(*TRAIN, *VALID)
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.train_result, copy.valid_result, copy.best_epoch) == (model.train_result, model.valid_result, 2)
    assert_array_equal(copy.predict(*VALID[:2]), model.predict(*VALID[:2]))
    assert_same_weights(copy.fit(*TRAIN).get_weights(), model.fit(*TRAIN).get_weights())


def test_get_weights_and_set_weights_copy_the_arrays():
    model = create_model()
    arguments = {"feature_bias": np.ones((FEATURES, 1), np.float32)}
    model.set_weights(arguments)
    returned = model.get_weights()
    model.fit_on_batch(*TRAIN)
    assert (arguments["feature_bias"] == 1).all() and (returned["feature_bias"] == 1).all()
    model.get_weights()["feature_bias"][:] = 9
    assert (model.get_weights()["feature_bias"] < 2).all()


def test_logdir_gets_the_curves_and_the_graph(tmp_path):
    model = create_model(epoch=3, logdir=tmp_path).fit(*TRAIN, *VALID)
    events = [event for file in tmp_path.iterdir() for event in tf.train.summary_iterator(str(file))]
    points = [(value.tag, event.step, value.simple_value) for event in events for value in event.summary.value]
    for tag, metric_values in ("training/train_auc", model.train_result), ("training/valid_auc", model.valid_result):
        assert {step: x for name, step, x in points if name == tag} == pytest.approx(dict(enumerate(metric_values, 1)))
    (graph,) = [tf.GraphDef.FromString(event.graph_def) for event in events if event.graph_def]
    assert {"featureIndex", "elementWiseProduct", "out_afm"} <= {node.name for node in graph.node}


@pytest.mark.parametrize("verbose", [False, True])
def test_progress_goes_to_standard_error_and_only_on_request(verbose, capsys):
    create_model(verbose=verbose).fit(*TRAIN, *VALID)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("valid auc")) == ("", 2 * verbose)


def test_models_are_independent_and_the_host_stays_eager():
    first = create_model(embedding_size=16).fit(*TRAIN)
    before = first.predict(*VALID[:2])
    create_model(embedding_size=32).fit(*TRAIN)
    assert_array_equal(first.predict(*VALID[:2]), before)
    assert tf.executing_eagerly() and not tf.get_default_graph().get_operations()


def test_a_deleted_model_closes_its_session_and_frees_its_graph():
    model = create_model().fit(*TRAIN, *VALID, early_stopping=True)
    sess, graph = model.sess, weakref.ref(model.graph)
    del model
    with pytest.raises(RuntimeError, match="closed Session"):
        sess.run([])
    del sess
    gc.collect()
    assert graph() is None


def test_fitting_again_adds_nothing_to_the_graph():
    model = create_model().fit(*TRAIN, *VALID, early_stopping=True, refit=True)
    model.fit_on_batch(*TRAIN)  # a single step has its own ops
    model.graph.finalize()  # any new op is now an error
    model.set_weights(model.get_weights())
    model.fit(*TRAIN, *VALID, early_stopping=True, refit=True).fit_on_batch(*TRAIN)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_stays_flat_over_thirty_fits():
    resident = []
    for _ in range(30):
        AFM(100_000, F, epoch=1, optimizer_type="gd", use_attention=False).fit(*TRAIN)  # 7 MB of weights
        resident.append(int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024)
    assert resident[-1] - resident[4] < 80


@pytest.mark.parametrize("loss_type", ["logloss", "mse"])
@pytest.mark.parametrize("optimizer_type", ["adagrad", "gd"])
def test_divergence_is_an_error_that_says_what_to_change(optimizer_type, loss_type):
    with pytest.raises(ValueError, match="diverged: lower learning_rate"):
        create_model(learning_rate=1e4, optimizer_type=optimizer_type, loss_type=loss_type).fit(*TRAIN)


@pytest.mark.parametrize(
    ("part", "row", "message"),
    [
        (0, [0, -1, 2], "Xi, row 2: -1 is not an index"),
        (0, [0, FEATURES, 2], "Xi, row 2: 12 is not an index from 0 to 11"),
        (0, [0, 2**32, 2], "Xi, row 2: 4294967296 is not an index"),
        (0, [0, 0.9, 2], "Xi, row 2: 0.9 is not an integer"),
        (0, [0, None, 2], "Xi, row 2: nan"),
        (0, [0, 1], "Xi, row 2: 2 entries, where field_size is 3"),
        (1, [1, 1, 1, 1], "Xv, row 2: 4 entries, where field_size is 3"),
        (1, [1, np.nan, 1], "Xv, row 2: nan is not a finite"),
        (1, [1, 1e300, 1], "Xv, row 2: 1e.300 is not a finite"),
        (2, 2, "y, row 2: 2.0 is not a class"),
        (2, np.nan, "y, row 2: nan is not a finite"),
    ],
)
def test_an_invalid_row_is_named_and_changes_nothing(fitted, part, row, message):
    data, before = [array[:4].tolist() for array in TRAIN], fitted.get_weights()
    data[part][2] = row
    calls = [fitted.fit, fitted.fit_on_batch, fitted.evaluate, lambda *valid: fitted.fit(*TRAIN, *valid)]
    for call in calls + [lambda Xi, Xv, _: fitted.predict(Xi, Xv)] * (part < 2):
        with pytest.raises(ValueError, match=message):
            call(*data)
    assert_same_weights(fitted.get_weights(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict(TRAIN[0][:, :2], TRAIN[1][:, :2]), "row 0: 2 entries, where field_size is 3"),
        (lambda model: model.predict(TRAIN[0], VALID[1]), "Xi has shape .* but Xv has shape"),
        (lambda model: model.fit(*TRAIN[:2], VALID[2]), "each with a label"),
        (lambda model: model.fit([], [], []), "one or more rows"),
        (lambda model: model.fit(*TRAIN, *VALID[:2]), "all of Xi_valid, Xv_valid and y_valid"),
        (lambda model: model.fit(*TRAIN, sample_weight=-np.ones(200)), "sample_weight, row 0: -1.0 is negative"),
        (lambda model: model.set_weights({"attention_b": np.ones(2)}), r"attention_b must have shape \(5,\)"),
        (lambda model: model.set_weights({"attention": np.ones(2)}), "no weight named 'attention'"),
        (lambda _: create_model(dropout_keep=0), "dropout_keep must be"),
        (lambda _: create_model(optimizer_type="sgd"), "optimizer_type must be one of"),
        (lambda _: create_model(loss_type="mse", eval_metric="auc"), "auc does not apply to mse"),
        (lambda _: AFM(10, 100_000), "the limit is"),
    ],
)
def test_an_invalid_call_names_the_cause(fitted, call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted)


@pytest.mark.parametrize(
    ("metric_values", "greater_is_better", "best_epoch"),
    [
        ([1, 3, 2, 2], True, 2),
        ([3, 4, 1, 2, 2], False, 3),
        ([1, 1, 1], True, 1),  # a tie is no gain
        ([np.nan, np.nan, np.nan, 1, np.nan, 0], True, 4),
    ],
)
def test_early_stopping_without_a_model(metric_values, greater_is_better, best_epoch):
    stopper, restored = EarlyStopping(patience=2, greater_is_better=greater_is_better), []
    stop_flags = [stopper.update(x, lambda epoch=epoch: f"weights {epoch}") for epoch, x in enumerate(metric_values, 1)]
    stopper.restore(restored.append)
    assert stop_flags == [False] * (len(metric_values) - 1) + [True]
    assert (stopper.best_epoch, stopper.best_score) == (best_epoch, metric_values[best_epoch - 1])
    assert restored == [f"weights {best_epoch}"]


def test_a_parameter_changed_later_takes_effect_or_is_rejected():
    model = create_model()
    model.learning_rate, model.epoch = 0.3, 3
    for name, value in {"l2_reg": 1.0, "temperature": 2.0, "use_attention": False, "loss_type": "mse"}.items():
        with pytest.raises(AttributeError, match=f"{name} is built into the graph"):
            setattr(model, name, value)
    with pytest.raises(ValueError, match="epoch.* must be"):
        model.epoch = 0
    copy, expected = (
        pickle.loads(pickle.dumps(model)),
        create_model(learning_rate=0.3, epoch=3).fit(*TRAIN).get_weights(),
    )
    for instance in model, copy:
        assert_same_weights(instance.fit(*TRAIN).get_weights(), expected)


def test_a_metric_function_receives_only_the_validation_rows():
    sizes = []
    create_model(eval_metric=lambda y, _: sizes.append(len(y)) or 0.0, greater_is_better=True).fit(*TRAIN, *VALID)
    assert sizes == [len(VALID[2])] * 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_wide_model_makes_malloc_reuse_freed_memory_also_after_a_narrow_one():
    def count_page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        blocks = [b"x" * 25 * 2**20 for _ in range(8)]
        del blocks
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    for field_size in 3, 49:
        AFM(10, field_size)
    count_page_faults()
    assert count_page_faults() < 50
