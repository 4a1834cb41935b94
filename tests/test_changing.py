"""The four changes of docs/changing-the-model.md, in the source and as subclasses, against formulas in NumPy."""

import importlib
import pickle
import re
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import compute_gradients, forward, random_rows, randomize
from scipy.special import expit, softmax

import afm_tf1
from afm_tf1 import AFM, load
from afm_tf1.backend import tf
from afm_tf1.demo import demo_clicks
from afm_tf1.graph import Network

PAGE = (Path(__file__).parents[1] / "docs/changing-the-model.md").read_text(encoding="utf-8")
NAMES = ["TanhAFM", "LinearAFM", "NFM", "HingeAFM"]
DIFFS = dict(zip(NAMES, re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL), strict=True))
CLASSES = sys.modules["changed_models"] = types.ModuleType("changed_models")
vars(CLASSES).update(AFM=AFM, tf=tf)
exec("".join(re.findall(r"```python\n(class .*?)```", PAGE, re.DOTALL)), vars(CLASSES))
FEATURES, N, F, K, A = 8, 6, 4, 3, 2
SIZES = {"embedding_size": K, "attention_size": A, "temperature": 1}


def changed_scores(name, w, Xi, Xv, use_attention=True):
    t = forward(w, Xi, Xv, use_attention=use_attention)
    out, linear = t["out"][:, 0], t["yFirstOrder"].sum(axis=1) + w["bias"]
    if name == "TanhAFM":
        attention = softmax(np.tanh(t["wxPlusB"]) @ w["attention_h"], axis=1)
        return linear + np.einsum("np,npk,k->n", attention, t["elementWiseProduct"], w["attention_p"][:, 0])
    if name == "NFM":
        return out + np.maximum(t["attention_x_product"] @ w["mlp_w"] + w["mlp_b"], 0) @ w["mlp_out"][:, 0]
    return linear if name == "LinearAFM" else out


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports a copy of the package with a diff applied."""

    def load(diff):
        shutil.copytree(Path(afm_tf1.__file__).parent, tmp_path / "afm_tf1", ignore=shutil.ignore_patterns("*.pyc"))
        for old, new in re.findall(r"^-(.*\n)((?:\+.*\n)+)", diff, re.MULTILINE):
            (path,) = [path for path in tmp_path.glob("afm_tf1/*.py") if old in path.read_text("utf-8")]
            path.write_text(path.read_text("utf-8").replace(old, re.sub(r"(?m)^\+", "", new)), "utf-8")
        for name in originals:
            del sys.modules[name]
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("afm_tf1")

    def get_package_modules():
        return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "afm_tf1"}

    originals = get_package_modules()
    yield load
    for name in get_package_modules():
        del sys.modules[name]
    sys.modules.update(originals)


def assert_step_follows(model, objective, rows):
    """One step of gradient descent moves each weight along the slope of the objective."""
    start = {name: array.astype(float) for name, array in model.get_weights().items()}
    assert model.fit_on_batch(*rows) == pytest.approx(objective(start), rel=1e-4)
    scales = {"bias": 1, "attention_b": 0.01, "attention_p": 0.1 * 6}
    for name, slope in compute_gradients(objective, start).items():
        scale = 1 if name.startswith("feature_") else scales.get(name, 0.1)
        assert_allclose(start[name] - model.get_weights()[name], 0.1 * scale * slope, 5e-3, 1e-6, err_msg=name)


@pytest.mark.parametrize("edit_method", ["source", "subclass"])
@pytest.mark.parametrize("name", NAMES)
def test_a_change_takes_effect_everywhere(name, edit_method, edited, tmp_path):
    package = edited(DIFFS[name]) if edit_method == "source" else afm_tf1
    kind = package.AFM if edit_method == "source" else getattr(CLASSES, name)
    loss_type = "hinge" if (name, edit_method) == ("HingeAFM", "source") else "logloss"
    model = kind(FEATURES, F, optimizer_type="gd", loss_type=loss_type, **SIZES)
    Xi, Xv, y = random_rows((N, F), FEATURES)

    def objective(w):
        margin = (2 * y - 1) * changed_scores(name, w, Xi, Xv)
        return np.mean(np.maximum(1 - margin, 0) if name == "HingeAFM" else np.logaddexp(0, -margin))

    randomize(model, 0.7)
    assert_step_follows(model, objective, (Xi, Xv, y))
    expected = expit(changed_scores(name, model.get_weights(), Xi, Xv))
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(Xi, Xv), expected, atol=1e-5)
    if name != "HingeAFM":
        assert_estimator_follows(package, kind, name, tmp_path)


def assert_estimator_follows(package, kind, name, directory):
    log = demo_clicks(100)
    X = log[["city", "device", "ad_format", "price"]]
    fitted = package.AFMClassifier(model_class=kind, epoch=1, validation_fraction=0, **SIZES).fit(X, log["click"])
    weights = randomize(fitted.model_, 0.7)
    fitted.save(directory / "changed.afm")
    model = package.load(directory / "changed.afm")
    expected = changed_scores(name, weights, *model.encoder_.transform(X))
    assert_allclose(model.decision_function(X), expected, atol=1e-4)

    best = model.recommend(X.iloc[:1, :2], X.iloc[:, 2:], top=100).sort_values("candidate")
    joined = X.assign(city=X["city"][0], device=X["device"][0])
    assert_allclose(best["prediction"], model.predict_proba(joined)[:, 1], atol=1e-5)
    if name != "NFM":
        e = model.explain(X)
        assert_allclose(e.bias + e.linear.sum(axis=1) + e.interaction.sum(axis=1), expected, atol=1e-4)
        return
    with pytest.raises(ValueError, match=f"{kind.__name__}'s score is not a sum"):
        model.explain(X)
    model.export(directory / "serving")
    serve = tf.saved_model.load_v2(str(directory / "serving")).signatures["serving_default"]
    served = serve(**{column: tf.constant(X[column].to_numpy()) for column in X})["prediction"]
    assert_allclose(served, expit(expected), atol=1e-5)


def zero_all_but_ten_largest(values):
    """Along the pairs. It has no effect on 4 fields, which have 6 pairs."""
    by_pair = tf.transpose(values, [0, 2, 1])
    threshold = tf.math.top_k(by_pair, min(10, by_pair.shape[2])).values[..., -1:]
    return tf.transpose(tf.where_v2(by_pair < threshold, 0.0, by_pair), [0, 2, 1])


class TopTenAttention(AFM):
    def _attention(self):
        return zero_all_but_ten_largest(super()._attention())


class TopTenProducts(AFM):
    def _pairs(self, embedding):
        return zero_all_but_ten_largest(Network._pairs(self, embedding))


def test_recommend_follows_an_edit_that_only_wide_rows_show():
    X = pd.DataFrame(np.random.default_rng(0).integers(3, size=(60, 7))).astype(str).add_prefix("column_")
    model = afm_tf1.AFMClassifier(model_class=TopTenAttention, epoch=1, validation_fraction=0, **SIZES)
    randomize(model.fit(X, np.arange(60) % 2).model_, 0.7)
    best = model.recommend(X.iloc[:1, :3], X.iloc[:, 3:], top=60).sort_values("candidate")
    assert_allclose(best["prediction"], model.predict_proba(X.assign(**X.iloc[0, :3]))[:, 1], atol=1e-5)


def test_a_plain_fm_follows_an_edit_that_only_long_embeddings_show():
    class FirstEightComponents(AFM):
        __module__ = "afm_tf1.variants"  # as in a file that a user has added to the package

        def _pairs(self, embedding):
            return Network._pairs(self, embedding * (np.arange(self.embeddingSize) < 8))

    model = FirstEightComponents(FEATURES, F, 16, use_attention=False, loss_type="mse")
    weights, (Xi, Xv, _) = randomize(model), random_rows((N, F), FEATURES)
    weights["feature_embedding"][:, 8:] = 0
    assert_allclose(model.predict(Xi, Xv), forward(weights, Xi, Xv, use_attention=False)["out"][:, 0], atol=1e-4)


def test_a_long_table_follows_an_edit_to_the_lookup(edited):
    line = "        fields = sum_by_field(rows * tf.expand_dims(self.featureValue, 2), self.featureField, "
    line += "self.fieldSize)\n"
    package = edited(f"-{line}+{line.replace('(self.featureValue,', '(tf.nn.l2_normalize(self.featureValue, 1),')}")
    log = demo_clicks(600)
    X = log[["city", "device", "price"]]
    model = package.AFMClassifier(epoch=1, validation_fraction=0, **SIZES).fit(X, log["click"])
    weights, (Xi, Xv) = randomize(model.model_, 0.7), model.encoder_.transform(X)
    expected = forward(weights, Xi, Xv / np.linalg.norm(Xv, axis=(1, 2), keepdims=True))["out"][:, 0]
    assert_allclose(model.decision_function(X), expected, atol=1e-4)


def test_a_plain_fm_follows_an_edit_that_only_wide_rows_show():
    model = TopTenProducts(FEATURES, 7, use_attention=False, loss_type="mse", **SIZES)
    weights, (Xi, Xv, _) = randomize(model), random_rows((N, 7), FEATURES)
    tensors = forward(weights, Xi, Xv, use_attention=False)
    products = tensors["elementWiseProduct"]
    pair_sum = np.where(products < np.sort(products, axis=1)[:, [-10]], 0, products).sum(axis=(1, 2))
    assert_allclose(model.predict(Xi, Xv), weights["bias"] + tensors["yFirstOrder"].sum(axis=1) + pair_sum, atol=1e-4)


def test_a_plain_fm_follows_an_edit_that_its_shortcut_would_miss(edited):
    model = edited(DIFFS["LinearAFM"]).AFM(FEATURES, F, use_attention=False, **SIZES)
    weights, (Xi, Xv, _) = randomize(model), random_rows((N, F), FEATURES)
    assert_allclose(model.predict(Xi, Xv), expit(changed_scores("LinearAFM", weights, Xi, Xv)), atol=1e-5)
    assert not AFM(FEATURES, F, use_attention=False).engine.get_spec(False).builds_pairs


def test_an_edited_pair_product_does_not_train_on_the_old_ones_gradient(edited):
    line = "            elementWiseProduct.append(tf.multiply(fields[i], fields[j]))\n"
    package = edited(f"-{line}+{line.replace('multiply', 'subtract')}")
    model = package.AFM(FEATURES, F, use_attention=False, optimizer_type="gd", loss_type="mse", **SIZES)
    (Xi, Xv, y), _ = random_rows((N, F), FEATURES), randomize(model, 0.7)

    def objective(w):
        t = forward(w, Xi, Xv)
        differences = t["embedding"].sum(axis=2) @ np.array([3, 1, -1, -3])
        return np.mean((w["bias"] + t["yFirstOrder"].sum(axis=1) + differences - y) ** 2)

    assert_step_follows(model, objective, (Xi, Xv, y))


def test_the_released_graph_refuses_a_model_of_an_edited_one(edited, tmp_path):
    X = demo_clicks(300)
    y = X.pop("click")
    model = edited(DIFFS["TanhAFM"]).AFMClassifier(epoch=1, validation_fraction=0, **SIZES).fit(X, y)
    randomize(model.model_, 0.7)
    model.save(tmp_path / "edited.afm")
    with pytest.raises(ValueError, match="another version of the class AFM or of graph.py: its scores differ"):
        load(tmp_path / "edited.afm")


class Tables(AFM):
    """Has an attribute and a table of its own, and uses the embeddings outside `_lookup` too."""

    def __init__(self, *sizes, strength, **settings):
        self.strength = strength
        super().__init__(*sizes, **settings)

    def _initWeights(self):
        return super()._initWeights() | {"feature_more": tf.Variable(tf.zeros([self.featureSize, 1]))}

    def _output(self):
        first = tf.gather(self.weights["feature_embedding"], self.featureIndex[:, 0])[:, :1]
        return super()._output() + tf.reduce_prod(self._lookup("feature_more"), 1) + self.strength * first


def test_a_subclass_may_have_attributes_and_use_tables_in_any_way():
    model, (Xi, Xv, y) = Tables(FEATURES, F, strength=2.0, optimizer_type="gd", **SIZES), random_rows((N, F), FEATURES)

    def objective(w):
        more = (w["feature_more"][Xi, 0] * Xv).prod(axis=1) + 2 * w["feature_embedding"][Xi[:, 0], 0]
        return np.mean(np.logaddexp(0, (1 - 2 * y) * (forward(w, Xi, Xv)["out"][:, 0] + more)))

    randomize(model, 0.7)
    assert_step_follows(pickle.loads(pickle.dumps(model)), objective, (Xi, Xv, y))


def test_mistakes_in_a_subclass_are_named(tmp_path):
    class Late(AFM):
        def _output(self):
            return super()._output() * tf.Variable(1.0, name="gain")

    class Flat(AFM):
        def _output(self):
            return super()._output()[:, 0]

    Xi, Xv, y = random_rows((N, F), FEATURES)
    for kind, message in (Late, "Variable 'gain' in _initWeights"), (Flat, "must return N x 1"):
        with pytest.raises(ValueError, match=message):
            kind(FEATURES, F).fit(Xi, Xv, y)
    with pytest.raises(ValueError, match="must be one of logloss, mse, not 'hinge'"):
        AFM(FEATURES, F, loss_type="hinge")

    missing_class = type("Gone", (AFM,), {})
    afm_tf1.AFMClassifier(model_class=missing_class, epoch=1).fit(Xi, y).save(tmp_path / "gone.afm")
    missing_class.__name__ = "Renamed"
    with pytest.raises(ValueError, match="class Gone: define or import"):
        afm_tf1.load(tmp_path / "gone.afm")
