"""Process-wide state: a broken TensorFlow, a fork, TF1 behaviour and op determinism. Each test has its own process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from afm_tf1.backend import tf

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released/version_2"
DISABLE_V2 = "import tensorflow.compat.v1 as tf; tf.disable_v2_behavior()\n"


@pytest.fixture
def run_python(tmp_path):
    """Modules in the working directory `tmp_path` shadow installed ones."""

    def run_cli(*arguments, expected_status=0):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT]))}
        environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 300}
        result = subprocess.run([sys.executable, *map(str, arguments)], **options)
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result

    return run_cli


def test_a_failed_tensorflow_import_shows_its_cause(run_python, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('incompatible NumPy')")
    expected = "cannot import TensorFlow: AttributeError: incompatible NumPy\n"
    assert run_python("-c", "from afm_tf1 import AFMClassifier", expected_status=1).stderr.endswith(expected)
    assert run_python("-m", "afm_tf1", "--verbose", "false", expected_status=1).stderr == f"error: {expected}"


def test_the_command_line_shows_the_output_of_an_import_that_ends_the_process(run_python, tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; os.write(2, b'AVX is not available'); os._exit(134)")
    assert run_python("-m", "afm_tf1", "--verbose", "false", expected_status=134).stderr == "AVX is not available"


FORKING_PROGRAM = """
import gc, os, signal, sys
import numpy as np
from afm_tf1 import AFMClassifier, load
from afm_tf1.demo import demo_clicks
from afm_tf1.backend import tf

X = demo_clicks(3000)
y = X.pop("click")
model = AFMClassifier(epoch=2, l2_reg=4, l2_linear=1, temperature=1, hash_buckets=4).fit(X, y)
model.save("model.afm")
model.export("parent_export")
expected = model.predict_proba(X)
for action in "exit", "reload", "refit", "parent":
    if action != "parent" and (process_id := os.fork()):
        assert os.waitpid(process_id, 0)[1] == 0, action
        continue
    signal.alarm(60)
    if action == "reload":
        model = load("model.afm")
    elif action == "refit":
        model.fit(X, y).export("export")
    gc.collect()
    sess, bias = model.model_.sess, model.model_.weights["bias"]
    assert sess.run(bias, options=tf.RunOptions(trace_level=3)) == sess.make_callable(bias)()
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)
    print(action)
    os.retained_model = model  # so that its Session is still alive at interpreter shutdown
    sys.exit()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs os.fork")
@pytest.mark.slow
def test_a_forked_child_exits_reloads_and_refits(run_python):
    result = run_python("-c", FORKING_PROGRAM)
    assert result.stdout.split() == ["exit", "reload", "refit", "parent"] and "Exception" not in result.stderr


@pytest.mark.slow
def test_the_tutorial_and_the_subclasses_work_after_disable_v2_behavior(run_python):
    pages = "test_the_blocks_run and (tutorial or changing)"
    program = f"import pytest; pytest.main(['-q', {str(ROOT / 'tests/test_docs.py')!r}, '-k', {pages!r}])"
    assert "\n2 passed" in run_python("-c", DISABLE_V2 + program).stdout


ESTIMATOR_PROGRAM = """
import sys
import numpy as np, pandas as pd
from afm_tf1 import AFM, load
from afm_tf1.readers import read_table

directory = sys.argv[1]
model, rows = load(f"{directory}/mean.afm"), read_table(f"{directory}/rows.csv")
model.export("export")
explanation = model.explain(rows)
np.save("raw_scores.npy", explanation.baseline + explanation.contributions.sum(axis=1))
assert len(model.partial_fit(rows, rows["bought"]).recommend(rows[["city", "user"]], rows[["price", "tags"]])) == 300
interaction = pd.DataFrame({"user": [61], "item": 1, "device": "tv"})
assert len(load(f"{directory}/recommender.afm").partial_fit(interaction).recommend([61])) == 10
starts = [AFM(9, 2, random_seed=None).get_weights()["attention_w"] for _ in range(2)]
assert not np.allclose(*starts)
"""


@pytest.mark.slow
def test_the_estimators_and_their_export_work_under_tf1_behaviour_and_op_determinism(run_python, tmp_path):
    determinism = "import tensorflow; tensorflow.config.experimental.enable_op_determinism()"
    run_python("-c", DISABLE_V2 + determinism + ESTIMATOR_PROGRAM, RELEASED)
    expected = pd.read_csv(RELEASED / "mean.expected.csv")["prediction"]
    np.testing.assert_allclose(expit(np.load(tmp_path / "raw_scores.npy")), expected, atol=1e-5)
    rows = pd.read_csv(RELEASED / "rows.csv", dtype=str, keep_default_na=False)
    serve = tf.saved_model.load_v2(str(tmp_path / "export")).signatures["text"]
    served = serve(**{name: tf.constant(rows[name].tolist()) for name in ("city", "user", "price", "tags")})
    np.testing.assert_allclose(served["prediction"], expected, atol=1e-5)
