import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from test_serving_inputs import EDGE_CASES, simulate_rows

from afm_tf1 import AFMClassifier, AFMRegressor
from afm_tf1.backend import tf
from afm_tf1.cli import main
from afm_tf1.demo import demo_clicks

SERVER = """
import json, sys
sys.modules["afm_tf1"] = None
import tensorflow as tf

def predict(directory, columns, signature="serving_default"):
    serve = tf.saved_model.load(directory).signatures[signature]
    specs = serve.structured_input_signature[1]
    try:
        return serve(**{k: tf.constant(x, specs[k].dtype) for k, x in columns.items()})["prediction"].numpy().tolist()
    except tf.errors.InvalidArgumentError as error:
        return error.message

print(json.dumps({name: predict(*request) for name, request in json.load(sys.stdin).items()}))
"""
NAMES = {"user": "User ID", "same": "7"}
TRAIN = simulate_rows(0, 200).rename(columns=NAMES)
TEST = pd.concat([simulate_rows(1, 30), EDGE_CASES]).rename(columns=NAMES)
IDS = np.array([[0, 3, 5, 7, 9, 11], [2, 99, 4, 0, 0, 0], [1, 0, 0, 0, 0, 0], [0] * 6])
VALUES = np.array([[1, 0.5, -2, 1, 1, 1], [1, 1, 3, 0, 0, 0], [2, 0, 0, 0, 0, 0], [0] * 6])
SPARSE_TEST = sparse.csr_array((VALUES.ravel(), IDS.ravel(), np.arange(5) * 6), (4, 100))
SPARSE_TRAIN = sparse.csr_array((np.ones(60), np.arange(60) % 12, np.arange(21) * 3), (20, 100))
CASES = {
    "table": (AFMClassifier(multi_value="tags", temperature=2.0, negative_sampling_rate=0.5), TRAIN, TEST),
    "hashed regressor": (AFMRegressor(multi_value="tags", hash_buckets=5, clip=True), TRAIN, TEST),
    "fm": (AFMRegressor(use_attention=False, clip=False), TRAIN[["User ID", "day"]], TEST),
    "one column": (AFMClassifier(), TRAIN[["城市 name"]], TEST),
    "sparse": (AFMClassifier(), SPARSE_TRAIN, SPARSE_TEST),
    "sparse additions": (AFMClassifier(use_attention=False, use_target_statistics=True), SPARSE_TRAIN, SPARSE_TEST),
    "sparse fm": (AFMClassifier(use_attention=False), SPARSE_TRAIN, SPARSE_TEST),
}


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    export_directory, rng = tmp_path_factory.mktemp("serving"), np.random.default_rng(0)
    for name, (model, X, _) in CASES.items():
        model.set_params(validation_fraction=0, epoch=1).fit(X, 1000 + 3 * (np.arange(X.shape[0]) % 2))
        trained = {key: x for key, x in model.model_.get_weights().items() if not key.startswith("statistics/")}
        model.model_.set_weights(
            {key: rng.normal(0, 0.01 if "target" in key else 0.4, x.shape) for key, x in trained.items()}
        )
        model.export(export_directory / name / "1")
    return export_directory


@pytest.fixture(scope="module")
def responses(export_directory):
    requests = {"too long": (str(export_directory / "sparse" / "1"), {"ids": [list(range(8))], "values": [[1] * 8]})}
    for name, (model, _, X) in CASES.items():
        columns = {"ids": IDS, "values": VALUES} if X is SPARSE_TEST else X[model.encoder_.field_names]
        requests[name] = str(export_directory / name / "1"), {key: x.tolist() for key, x in columns.items()}
    text_columns = {key: ["" if pd.isna(x) else str(x) for x in values] for key, values in requests["table"][1].items()}
    requests["text"] = requests["table"][0], text_columns, "text"
    process = subprocess.run([sys.executable, "-c", SERVER], input=json.dumps(requests), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_process_without_the_package_gets_the_same_scores(responses, name):
    model, _, X = CASES[name]
    expected = model.predict_proba(X)[:, 1] if hasattr(model, "classes_") else model.predict(X)
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(responses[name], expected, rtol=0, atol=1e-5)


def test_the_text_signature_gives_the_same_scores(responses):
    np.testing.assert_allclose(responses["text"], responses["table"], rtol=0, atol=1e-9)


def test_a_sparse_row_past_the_width_limit_is_rejected(responses):
    assert "a row has more than 7 features" in responses["too long"]


def test_the_saved_model_holds_the_weights_and_plain_ops_only(export_directory):
    saved = export_directory / "table" / "1"
    stored = dict(tf.train.list_variables(str(saved / "variables" / "variables")))
    assert set(stored) == set(CASES["table"][0].model_.weights)
    graph = SavedModel.FromString((saved / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    assert not [node.op for node in graph.node if "PyFunc" in node.op or node.op.startswith("_")]
    input_count = sum(node.op == "Placeholder" and node.name.startswith("column") for node in graph.node)
    assert input_count == len(CASES["table"][0].encoder_.field_names)


def test_a_failed_write_leaves_nothing(export_directory, tmp_path, monkeypatch):
    def raise_disk_full(self):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr(tf.saved_model.Builder, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        CASES["one column"][0].export(tmp_path / "1")
    assert not list(tmp_path.iterdir())


def test_command_lists_the_inputs_and_never_overwrites(export_directory, tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    CASES["fm"][0].save("m.afm")
    (tmp_path / "serving" / "1").mkdir(parents=True)
    (tmp_path / "serving" / "4").mkdir()
    command = ["export", "--model", "m.afm", "--output", "serving/1"]
    assert main(command) == 0
    printed = capfd.readouterr()
    assert "User ID: float64 [N]\n  day: string [N]" in printed.out
    assert not printed.err and not caplog.records
    file_status = (tmp_path / "serving/1/saved_model.pb").stat()
    assert main(command) == 1
    assert "such as serving/5" in capfd.readouterr().err
    assert (tmp_path / "serving/1/saved_model.pb").stat() == file_status


def test_names_that_are_not_identifiers_are_changed_and_an_empty_directory_is_used(afm):
    names = {"class": "class__", "class_": "class_", "a b": "a b_", "a_b": "a_b", "m²": "m_", "self": "self_"}
    X = pd.DataFrame(np.random.default_rng(0).choice(["u", "v"], (20, len(names))), columns=list(names))
    model = AFMRegressor(validation_fraction=0, epoch=1, use_attention=False).fit(X, np.arange(20))
    model.save("m.afm")
    assert "m.afm is not a writable directory" in afm.error("export", "--model", "m.afm", "--output", "m.afm/1")

    Path("empty").mkdir()
    inode = Path("empty").stat().st_ino
    assert "class__: string [N], the column 'class'" in afm("export", "--model", "m.afm", "--output", "empty")
    assert Path("empty").stat().st_ino == inode and not list(Path("empty").glob(".*"))
    serve = tf.saved_model.load_v2("empty").signatures["serving_default"]
    served = serve(**{name: tf.constant(X[column].tolist()) for column, name in names.items()})
    np.testing.assert_allclose(served["prediction"], model.predict(X), atol=1e-5)


def test_the_manuals_first_request_follows_tensorflow_servings_rest_rules(tmp_path):
    """Each instance names every input and no other, with a JSON string for a string and a JSON number for a number."""
    X = demo_clicks(200)
    model = AFMClassifier(epoch=1, validation_fraction=0, use_attention=False).fit(X.drop(columns="click"), X["click"])
    model.export(tmp_path / "1")
    signatures = tf.saved_model.load_v2(str(tmp_path / "1")).signatures
    page = (Path(__file__).parent.parent / "docs/serving.md").read_text(encoding="utf-8")
    rows = json.loads(re.search(r"(?s):predict -d '(.*?)'", page)[1])["instances"]
    specs = (serve := signatures["serving_default"]).structured_input_signature[1]
    for row in rows:
        assert row.keys() == specs.keys()
        assert all(type(row[k]) in ((str,) if specs[k].dtype == tf.string else (int, float)) for k in row)
    response = serve(**{k: tf.constant([row[k] for row in rows], specs[k].dtype) for k in specs})
    np.testing.assert_allclose(response["prediction"], model.predict_proba(rows)[:, 1], atol=1e-5)
