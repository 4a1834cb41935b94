"""ONNX exports of models with large random weights, run in a process that cannot import TensorFlow."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from test_serving_inputs import simulate_rows

from afm_tf1 import AFM, AFMClassifier, AFMRegressor
from afm_tf1.backend import tf
from afm_tf1.serving import onnx_export

RUNNER = """
import json, sys
sys.modules["tensorflow"] = sys.modules["afm_tf1"] = None
import numpy as np, onnxruntime

def predict(path, columns):
    session = onnxruntime.InferenceSession(path)
    types = {x.name: object if x.type == "tensor(string)" else float for x in session.get_inputs()}
    return session.run(["prediction"], {name: np.array(columns[name], types[name]) for name in types})[0].tolist()

print(json.dumps({name: predict(*request) for name, request in json.load(sys.stdin).items()}))
"""
SPELLINGS = [" Lima", "Oslo\u00a0", "TRUE", "7.0", "New\u00a0York"]


def simulate_table(seed, row_count):
    rng, table = np.random.default_rng(seed), simulate_rows(seed, row_count).drop(columns=["same", "day"])
    stamps = rng.integers(1_600_000_000, 1_700_000_000, row_count)
    vectors = rng.normal(size=(row_count, 3)).tolist()
    table = table.assign(_0=rng.choice(SPELLINGS, row_count), created_at=stamps, vector=vectors)
    return table.assign(time=pd.to_datetime(table["time"]), tags=[x.split("|") for x in table["tags"]])


TRAIN, TEST = simulate_table(0, 300), simulate_table(1, 40)
TEST.loc[0, ["user", "price", "time", "created_at", "_0", "城市 name"]] = None
TEST.loc[1, ["user", "price", "_0"]] = -0.0, 1e9, "LIMA"
TEST["tags"] = [[], ["a", "a", "new", "new", "newer"], *TEST["tags"][2:]]
TEST["vector"] = [[np.nan] * 3, [np.nan, 1.0, 50.0], *TEST["vector"][2:]]


class SquaredAFM(AFM):
    def _output(self):
        return super()._output() + tf.square(self.attention_x_product[:, :1])


SMALL = ["城市 name", "user", "price"]
CASES = {
    "table": (AFMClassifier(multi_value="tags", temperature=2.0, negative_sampling_rate=0.5), list(TRAIN), 2),
    "additions": (AFMRegressor(row_attention=True, use_target_statistics=True, members=2, clip=True), SMALL, 5),
    "classes": (AFMClassifier(use_attention=False, use_frequency=True), SMALL, 4),
    "subclass": (AFMRegressor(model_class=SquaredAFM, dropout_keep=0.5), ["城市 name", "_0"], 2),
}


def to_onnx_input(column):
    if column.dtype.kind == "M":
        return ((column - pd.Timestamp(0)).dt.total_seconds()).tolist()
    if column.name == "tags":
        return [[*tags, *[""] * (5 - len(tags))] for tags in column]
    return column.fillna("").tolist() if column.dtype == "str" else column.tolist()


@pytest.fixture(scope="module")
def responses(tmp_path_factory):
    directory, rng, requests = tmp_path_factory.mktemp("onnx"), np.random.default_rng(0), {}
    for name, (model, columns, label_count) in CASES.items():
        model.set_params(validation_fraction=0, epoch=1).fit(TRAIN[columns], np.arange(len(TRAIN)) % label_count)
        trained = {key: x for key, x in model.model_.get_weights().items() if not key.startswith("statistics/")}
        model.model_.set_weights(
            {key: rng.normal(0, 0.1 if "target" in key else 0.3, x.shape) for key, x in trained.items()}
        )
        model.export(path := directory / f"{name}.onnx")
        onnx.checker.check_model(path, full_check=True)
        requests[name] = str(path), {column: to_onnx_input(TEST[column]) for column in columns}
    process = subprocess.run([sys.executable, "-c", RUNNER], input=json.dumps(requests), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_process_without_tensorflow_gets_the_same_scores(responses, name):
    model, columns, label_count = CASES[name]
    expected = model.predict_proba(TEST[columns]) if hasattr(model, "classes_") else model.predict(TEST[columns])
    expected = expected[:, 1] if expected.ndim == 2 and label_count == 2 else expected
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(responses[name], expected, rtol=0, atol=1e-5)


class UnusualAFM(AFM):
    def _output(self):
        return tf.math.bessel_i0e(super()._output())


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"hash_buckets": 3}, "the hashed column '城市 name'"), ({"model_class": UnusualAFM}, "no op for BesselI0e")],
)
def test_what_cannot_be_converted_is_refused_by_name(parameters, message, tmp_path):
    model = AFMRegressor(epoch=1, validation_fraction=0, use_attention=False, **parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(TRAIN[["城市 name"]], np.arange(len(TRAIN))).export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command_keeps_the_old_file_if_the_scores_differ(responses, afm, monkeypatch):
    CASES["classes"][0].save("m.afm")
    printed = afm("export", "--model", "m.afm", "--output", "m.onnx")
    assert "float64 [N, 4]" in printed and "price: float64 [N]" in printed and not afm.err
    assert onnx.load("m.onnx").metadata_props[0].value == "[0, 1, 2, 3]"
    expected, build = Path("m.onnx").read_bytes(), onnx_export.build_prediction
    monkeypatch.setattr(onnx_export, "build_prediction", lambda *arguments: build(*arguments) * 1.01)
    assert "differs from the estimator" in afm.error("export", "--model", "m.afm", "--output", "m.onnx")
    assert Path("m.onnx").read_bytes() == expected
