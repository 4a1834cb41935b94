import contextlib
import gzip
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score, root_mean_squared_error

from afm_tf1 import AFMClassifier, load
from afm_tf1.cli import main
from data_utils import demo_clicks

ROOT = Path(__file__).parents[1]
LOG = demo_clicks(400)
FAST_FLAGS = ("--epoch", 2, "--l2_reg", 4, "--l2_linear", 1, "--temperature", 1, "--model", "m.afm")
TRAIN = ("--train", "log.csv", "--label", "click", *FAST_FLAGS)


@pytest.fixture(autouse=True)
def log_file(afm):
    LOG.to_csv("log.csv", index=False)


def run_predict(afm, data, *flags):
    return pd.read_csv(io.StringIO(afm("predict", "--model", "m.afm", "--data", data, *flags)))["prediction"].to_numpy()


@pytest.fixture(scope="module")
def model_bytes(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("model")):
        LOG.to_csv("log.csv", index=False)
        assert main(list(map(str, TRAIN))) == 0
        return Path("m.afm").read_bytes()


@pytest.fixture
def model_file(afm, model_bytes):
    Path("m.afm").write_bytes(model_bytes)


@pytest.fixture(scope="module")
def clean_result():
    X = LOG.drop(columns="click")
    return AFMClassifier(epoch=2, l2_reg=4, l2_linear=1, temperature=1).fit(X, LOG["click"]).predict_proba(X)[:, 1]


def test_the_demo_finds_its_pairs_quietly(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")  # this process has set it, and a user's shell has not
    run = subprocess.run([sys.executable, ROOT / "run_afm.py"], capture_output=True, text=True, check=True)
    test_line = next(line for line in run.stdout.splitlines() if line.startswith("test"))
    assert float(test_line.split()[2]) > 0.78
    ranked = [line for line in run.stdout.splitlines() if " x " in line]
    assert ["planted" in line for line in ranked[:3]] == [True, True, False]
    assert not any(word in run.stderr.lower() for word in ("warning", "tensorflow", "onednn", "cuda", "deprecat"))


@pytest.mark.parametrize("argv", [["--help"], ["predict", "--help"], ["--epoch", "0"], ["--train", "none.csv"]])
def test_help_and_flag_errors_do_not_import_tensorflow(argv):
    command = [sys.executable, "-X", "importtime", ROOT / "run_afm.py", *argv]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode == 0) == ("--help" in argv)
    assert "afm_tf1.cli" in run.stderr and " tensorflow" not in run.stderr


def test_a_moved_model_scores_in_a_new_process(clean_result, model_file):
    Path("m.afm").rename("moved.afm")
    Path("log.csv").unlink()
    LOG.drop(columns="click").to_csv("new.csv", index=False)
    command = [sys.executable, ROOT / "run_afm.py", "predict", "--model", "moved.afm", "--data", "new.csv"]
    scores = pd.read_csv(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    np.testing.assert_allclose(scores["prediction"], clean_result, atol=1e-12)


FILE_WRITERS = {
    "semicolons.csv": (
        lambda path: LOG.to_csv(path, index=False, sep=";", lineterminator="\r\n", encoding="utf-8-sig"),
        (),
    ),
    "commas.csv": (lambda path: LOG.to_csv(path, index=False, sep=";", decimal=","), ("--decimal", ",")),
    "titled.tsv.gz": (
        lambda path: Path(path).write_bytes(gzip.compress(b"Clicks\n\n" + LOG.to_csv(index=False, sep="\t").encode())),
        (),
    ),
    "numbered.csv": (LOG.to_csv, ()),
    "log.parquet": (LOG.to_parquet, ()),
    "words.csv": (lambda path: LOG.replace({"click": {0: "not clicked", 1: "clicked"}}).to_csv(path, index=False), ()),
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_a_resaved_file_trains_to_the_frames_model(afm, clean_result, name):
    save, flags = FILE_WRITERS[name]
    save(name)
    afm("--train", name, "--label", "click", *FAST_FLAGS, *flags)
    np.testing.assert_allclose(run_predict(afm, name), clean_result, atol=1e-12)


def test_gbk_with_chinese_names(afm):
    LOG.rename(columns={"click": "点击", "city": "城市"}).to_csv("gbk.csv", index=False, encoding="gbk")
    assert "--encoding" in afm.error("--train", "gbk.csv", "--label", "点击")
    afm("--train", "gbk.csv", "--label", "点击", "--encoding", "gbk", *FAST_FLAGS)
    written = afm("predict", "--model", "m.afm", "--data", "gbk.csv", "--keep", "城市")
    assert written.startswith("城市,prediction\n")


def test_without_a_header_the_label_may_be_left_out(afm):
    columns = ["age", "click", "city", "device", "price"]
    LOG[columns].to_csv("with.tsv", sep="\t", header=False, index=False)
    LOG[columns].drop(columns="click").to_csv("without.tsv", sep="\t", header=False, index=False)
    afm("--train", "with.tsv", "--no-header", "--label", 1, "--ignore", 3, *FAST_FLAGS)
    assert load("m.afm").encoder_.field_names == ["0", "2", "4"]
    np.testing.assert_array_equal(run_predict(afm, "with.tsv"), run_predict(afm, "without.tsv"))
    assert "has 9 columns" in afm.error("predict", "--model", "m.afm", "--data", "log.csv", "--no_header")


def test_sparse_text_with_and_without_labels(afm):
    rows = [f"5:1 {4_000_000_000 + i % 3}:0.5" + " 9:2" * (i % 2) for i in range(60)]
    Path("a.libfm").write_text("".join(f"{'+1' if i % 2 else '-1'} {row}\n" for i, row in enumerate(rows)))
    Path("b.libfm").write_text("\n".join(rows))
    assert afm.json("--train", "a.libfm", "--test", "a.libfm", "--model", "m.afm")["test"]["auc"] == 1
    assert load("m.afm").model_.feature_size == 5
    np.testing.assert_array_equal(run_predict(afm, "a.libfm"), run_predict(afm, "b.libfm"))
    assert set(afm.json("--train", "a.libfm", "--test", "a.libfm", "--loss_type", "mse")["test"]) > {"rmse", "mae"}


def test_evaluate_equals_the_metrics_of_the_predictions(afm):
    trained = afm.json(*TRAIN, "--valid", "log.csv", "--test", "log.csv", "--l2_reg", 1)
    assert "Classification" in afm.err and "age: number" in afm.err and "epoch 1 " in afm.err
    y, scores = LOG["click"], run_predict(afm, "log.csv")
    means = {"mean_prediction": scores.mean(), "mean_label": y.mean()}
    expected = pytest.approx({"auc": roc_auc_score(y, scores), "logloss": log_loss(y, scores)} | means, abs=1e-7)
    assert afm.json("evaluate", "--model", "m.afm", "--data", "log.csv") == expected
    assert trained["test"] == expected and trained["valid"] == expected and trained["params"]["l2_reg"] == 1

    afm("--train", "log.csv", "--label", "price", *FAST_FLAGS)
    assert "Regression" in afm.err
    y, scores = LOG["price"], run_predict(afm, "log.csv")
    expected = pytest.approx({"rmse": root_mean_squared_error(y, scores), "mae": mean_absolute_error(y, scores)})
    metrics = afm.json("evaluate", "--model", "m.afm", "--data", "log.csv")
    assert {name: metrics[name] for name in ("rmse", "mae")} == expected


def test_keep_copies_cells_as_typed_and_unseen_cells_are_counted(afm, model_file):
    typed = ["007", "1.50", "NA", "a,b", ""]
    LOG[:5].assign(id=typed, city="Atlantis").to_csv("new.csv", index=False)
    afm("predict", "--model", "m.afm", "--data", "new.csv", "--keep", "id", "--output", "out.csv")
    assert pd.read_csv("out.csv", dtype=str, keep_default_na=False)["id"].tolist() == typed
    assert "city 5" in afm.err


def test_weight_column(afm):
    Path("w.csv").write_text("user,item,y,n\nu,i,1,2\nu,i,0,98\n")
    afm("--train", "w.csv", "--label", "y", "--weight", "n", "--model", "m.afm")
    assert run_predict(afm, "w.csv") == pytest.approx([0.02, 0.02], abs=0.003)


def test_flags_from_a_file(afm):
    Path("recipe.args").write_text("# a recipe\n--embedding-size 4  # small\n--use_attention false\n--no_refit\n")
    afm(*TRAIN, "@recipe.args", "--positive", 0)
    model = load("m.afm")
    assert (model.embedding_size, model.use_attention, model.refit, model.positive_class_) == (4, False, False, 0)


def test_warm_start_learns_a_new_city(afm, model_file):
    demo_clicks(1500, 1).assign(city="Oslo", click=1).to_csv("day2.csv", index=False)
    before = run_predict(afm, "day2.csv").mean()
    afm("--train", "day2.csv", "--warm_start", "m.afm", "--model", "m.afm")
    assert "city=Oslo" in load("m.afm").encoder_.feature_names() and run_predict(afm, "day2.csv").mean() > before + 0.3
    assert "cannot change" in afm.error("--train", "day2.csv", "--warm_start", "m.afm", "--embedding_size", 3)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--train", "log.csv", "--label", "clik"], "the nearest is 'click'"),
        (["--train", "log.csv"], "--label"),
        (["--train", "log.csv", "--label", "price", "--loss_type", "logloss"], "more than 100 classes"),
        ([*TRAIN, "--learning_rat", 1], "did you mean --learning_rate?"),
        ([*TRAIN, "--ignore", "prise"], "did you mean 'price'"),
        ([*TRAIN, "--dropout_keep", 0], "above 0"),
        ([*TRAIN, "--clip"], "does not apply"),
        ([*TRAIN, "--learning_rate", 1e6], "lower learning_rate"),
        ([*TRAIN, "--model", "./log.csv"], "one of the inputs"),
        ([*TRAIN, "--model", "nowhere/m.afm"], "not a writable directory"),
        ([*TRAIN, "--distributed"], "TF_CONFIG"),
        (["--test", "log.csv"], "needs --train"),
        (["predict", "--model", "log.csv", "--data", "log.csv"], "not an afm-tf1 model file"),
        (["predict", "--model", "none.afm", "--data", "log.csv"], "none.afm: No such file"),
        (["predict", "--model", "m.afm", "--data", "log.csv", "--output", "log.csv"], "one of the inputs"),
    ],
)
def test_bad_input_gets_one_error_and_writes_nothing(afm, argv, cause, monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    assert cause in afm.error(*argv)
    assert [path.name for path in Path().iterdir()] == ["log.csv"]
    assert Path("log.csv").read_text() == LOG.to_csv(index=False)


def test_an_invalid_number_or_label_is_reported_with_its_line(afm):
    for column, cell in ("price", "free"), ("click", ""):
        invalid_log = LOG.astype(str)
        invalid_log.loc[100, column] = cell
        invalid_log.to_csv("log.csv", index=False)
        assert "log.csv line 102" in afm.error(*TRAIN)


def test_an_error_while_scoring_leaves_the_previous_output(afm, model_file):
    Path("out.csv").write_text("previous")
    LOG.assign(price="free").to_csv("bad.csv", index=False)
    assert "bad.csv line 2" in afm.error("predict", "--model", "m.afm", "--data", "bad.csv", "--output", "out.csv")
    assert Path("out.csv").read_text() == "previous"


def test_too_many_fields(afm):
    pd.DataFrame(np.eye(2, 202)).add_prefix("c").to_csv("wide.csv", index=False)
    assert "201 fields, and the limit is 200" in afm.error("--train", "wide.csv", "--label", "c0")
