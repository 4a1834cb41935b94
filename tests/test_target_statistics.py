"""`use_target_statistics` on simulated rows: against pandas, and through every interface."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import roc_auc_score

from afm_tf1 import AFMClassifier, AFMRegressor, datasets, load
from afm_tf1.backend import tf
from afm_tf1.training.objective import Objective
from afm_tf1.tuning import chunks, cross_fitting
from afm_tf1.tuning.checkpoint import Checkpoint

# L2 keeps the embeddings near zero, so only the statistics can fit the labels.
PARAMS = {"use_target_statistics": True, "l2_reg": 1e3, "l2_linear": 1e3, "embedding_size": 2, "temperature": 1.0}
PARAMS |= {"learning_rate": 0.1, "epoch": 3}
FM_PARAMS = PARAMS | {"use_attention": False, "validation_fraction": 0.0}


def simulate_rows(row_count, seed=0):
    """The label depends on each combination of user and item, with no low-rank structure."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(20, size=(2, row_count))
    X = pd.DataFrame({"user": np.char.mod("u%d", user), "item": np.char.mod("i%d", item)})
    X = X.assign(price=rng.lognormal(size=row_count), tags=rng.choice(["a", "a|b", "b|c|d"], row_count))
    probability = np.random.default_rng(99).choice([0.1, 0.9], (20, 20))[user, item]
    return X, (rng.random(row_count) < probability).astype(int)


X, Y = simulate_rows(2000)
X_NEW, Y_NEW = simulate_rows(600, seed=1)


def fetch_inputs(engine, network):
    return network.statisticsInput


def read_pair_statistics(model, X):
    """The row count and the mean label that the graph reads for each row's first two columns."""
    graph = model.model_
    weights, parts = graph.get_weights(), graph.engine.fetch(model.encoder_.encode(X), fetch_inputs)
    cell = graph.field_size + weights["statistics/pairs"].tolist().index([0, 1])
    shrunken_mean, prior_share = np.concatenate([inputs[:, cell, :2] for _, inputs in parts]).T
    mean, deviation = weights["statistics/label_moments"]
    return (1 / prior_share - 1).round(), mean + deviation * shrunken_mean / np.maximum(1 - prior_share, 1e-9)


def assert_table_holds(model, X, y, weight=1.0):
    groups = X.assign(weight=weight, total=weight * y).groupby(["user", "item"])
    expected_count = groups["weight"].transform("size").to_numpy()
    expected_mean = (groups["total"].transform("sum") / groups["weight"].transform("sum")).to_numpy()
    (count, mean), is_stored = read_pair_statistics(model, X), expected_count >= model.min_count
    assert_array_equal(count, expected_count * is_stored)
    assert_allclose(mean[is_stored], expected_mean[is_stored], atol=1e-4)


@pytest.fixture
def training_sets(monkeypatch):
    """The training rows of each trainer, with their `statistics`."""
    recorded, count_rows = [], Objective.count_rows

    def record(objective, is_update):
        recorded.extend(objective.train.windows())
        return count_rows(objective, is_update)

    monkeypatch.setattr(Objective, "count_rows", record)
    return recorded


@pytest.fixture(scope="module")
def ensemble():
    return AFMClassifier(**PARAMS, row_attention=True, use_frequency=True, members=2, multi_value="tags").fit(X, Y)


def test_pair_effects_are_learned(ensemble):
    assert ensemble.evaluate(X_NEW, Y_NEW)["auc"] > 0.8
    assert AFMClassifier(**FM_PARAMS | {"use_target_statistics": False}).fit(X, Y).evaluate(X_NEW, Y_NEW)["auc"] < 0.65


def test_no_row_reads_its_own_label_or_that_of_a_copy():
    rng = np.random.default_rng(0)
    noise = pd.DataFrame({name: np.char.mod("v%d", rng.integers(400, size=2000)) for name in "abc"})
    noise, y = noise.assign(id=np.char.mod("r%d", range(2000))), rng.integers(2, size=2000)
    copies = np.tile(np.arange(1500), 3)
    rows = noise.iloc[copies].assign(row_id=10**6 + rng.permutation(len(copies)))  # which the copies do not share
    model = AFMClassifier(**PARAMS, use_attention=False, eval_metric="auc").fit(rows, y[copies])
    assert max(model.model_.train_result) < 0.65 and abs(max(model.model_.valid_result) - 0.5) < 0.1
    assert abs(roc_auc_score(y[1500:], model.raw_scores(noise[1500:].assign(row_id=0))) - 0.5) < 0.1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_table_holds_weighted_means_of_cells_with_min_count_rows(is_streamed, monkeypatch):
    if is_streamed:
        monkeypatch.setattr(datasets, "WINDOW_ENTRIES", 5000)
        monkeypatch.setattr(chunks, "CHUNK_ROWS", 700)
    weight = np.random.default_rng(0).uniform(0.1, 5, len(X))
    model = AFMClassifier(**FM_PARAMS, min_count=3).fit(X, Y, weight)
    assert_table_holds(model, X, Y, weight)
    row_counts = model.model_.get_weights()["statistics/table"][..., 3]
    assert row_counts[row_counts > 0].min() == 3 and model.evaluate(X_NEW, Y_NEW)["auc"] > 0.75


def test_counting_keeps_the_largest_cells_within_its_memory_limit(monkeypatch):
    monkeypatch.setattr(cross_fitting, "MAX_COUNTED_CELLS", 100)
    row_counts = AFMClassifier(**FM_PARAMS).fit(X, Y).model_.get_weights()["statistics/table"][..., 3]
    assert 90 < np.count_nonzero(row_counts) <= 100 and row_counts[row_counts > 0].min() > 10


@pytest.mark.parametrize("refit", [False, True])
def test_validation_rows_enter_the_table_only_in_a_refit(refit):
    model = AFMClassifier(**PARAMS, use_attention=False, refit=refit).fit(X, Y, None, X_NEW, Y_NEW)
    assert_table_holds(model, *((pd.concat([X, X_NEW]), np.append(Y, Y_NEW)) if refit else (X, Y)))


def test_an_update_never_counts_a_row_twice_or_trains_the_statistics_weights(training_sets):
    model = AFMClassifier(**FM_PARAMS).fit(X, Y)
    expected_weights = model.model_.get_weights()["target_pair"]
    assert_table_holds(model.partial_fit(X[:300], Y[:300]), X, Y)
    # A single repeated row reads stored cells alone. Its pair has under 20 rows, so it gets their count, but no label.
    model.partial_fit(X[:1], Y[:1])
    pair_cell = 4 + model.model_.get_weights()["statistics/pairs"].tolist().index([0, 1])
    shrunken_mean, prior_share = training_sets[-1].statistics[0, pair_cell, :2]
    assert shrunken_mean == 0 and prior_share < 1
    new_users = X_NEW.assign(user="new " + X_NEW["user"])
    assert_table_holds(model.partial_fit(new_users, Y_NEW), pd.concat([X, new_users]), np.append(Y, Y_NEW))
    assert_array_equal(model.model_.get_weights()["target_pair"], expected_weights)


def test_an_update_with_ambiguous_dates_and_a_wider_range_keeps_each_number_in_its_bin():
    model = AFMRegressor(**FM_PARAMS, time_column="day", ignore="day")
    model.fit(X.assign(day=[f"{1 + i % 28:02}/03/2024" for i in range(len(X))]), np.log(X["price"]))

    def compute_positions():
        rows, positions = model.encoder_.encode(X[:50]), model.model_.get_weights()["statistics/positions"]
        return np.add.reduceat(positions[rows.index] * rows.value, rows.start[:-1])

    expected, knot_count = compute_positions(), len(model.encoder_.columns_[2].knots)
    model.partial_fit(X_NEW.assign(day="03/04/2024", price=1 + X_NEW["price"] / 100), np.zeros(len(X_NEW)))
    assert len(model.encoder_.columns_[2].knots) > knot_count and expected.min() > 1
    assert_allclose(compute_positions(), expected, atol=1e-3)


def test_the_search_selects_statistics_of_a_binned_number():
    """Each route has its own few departure times with delays, which are narrower than the encoder's intervals."""
    rng = np.random.default_rng(0)
    route, minute = rng.integers(10, size=8000), rng.integers(1280, size=8000)
    is_delayed = rng.random(8000) < rng.choice([0.1, 0.9], (10, 32))[route, minute // 40]
    flights = pd.DataFrame({"route": np.char.mod("r%d", route), "minute": minute})
    model = AFMClassifier(use_attention=False, members=1, embedding_size=2, epoch=5, refit=False)
    model.fit(flights[:6500], is_delayed[:6500])
    assert model.params_["use_target_statistics"] and model.evaluate(flights[6500:], is_delayed[6500:])["auc"] > 0.8


def test_with_time_column_a_row_reads_only_earlier_rows(training_sets):
    time = np.random.default_rng(5).integers(50, size=len(X))
    model = AFMClassifier(**FM_PARAMS, time_column="time", ignore="time")
    model.fit(X.assign(time=time), Y).fit(X.assign(time=time), np.where(time >= 25, 1 - Y, Y))
    # The pairs and the label mean differ between the fits, so compare the users' unstandardized mean labels.
    first, second = (rows.statistics[:, 0] for rows in training_sets)
    means = [
        y.mean() + y.std() * x[:, 0] / np.maximum(1 - x[:, 1], 1e-9)
        for x, y in zip((first, second), (rows.label for rows in training_sets), strict=True)
    ]
    has_history = first[:, 1] < 1
    assert not has_history[time == 0].any() and has_history[time == 49].all()
    assert_allclose(*(mean[has_history & (time <= 25)] for mean in means), atol=1e-4)
    assert not np.allclose(*(mean[time == 49] for mean in means), atol=1e-2)


def test_saved_pickled_and_exported_models_predict_alike(ensemble, tmp_path):
    expected = ensemble.predict_proba(X_NEW)[:, 1]
    ensemble.save(tmp_path / "m.afm")
    assert (tmp_path / "m.afm").stat().st_size < 9_000_000  # the members share one table
    for restored in load(tmp_path / "m.afm"), pickle.loads(pickle.dumps(ensemble)):
        assert_array_equal(restored.predict_proba(X_NEW)[:, 1], expected)
    ensemble.export(tmp_path / "export")
    with tf.Session(graph=tf.Graph()) as sess:
        signature = tf.saved_model.load(sess, ["serve"], str(tmp_path / "export")).signature_def["serving_default"]
        feed = {tensor.name: X_NEW[name].to_numpy() for name, tensor in signature.inputs.items()}
        assert_allclose(sess.run(signature.outputs["prediction"].name, feed), expected, atol=1e-5)


def test_explanation_assigns_the_effect_to_its_pair(ensemble):
    explanation, scores = ensemble.explain(X_NEW), ensemble.raw_scores(X_NEW)
    assert_allclose(
        explanation.bias + explanation.linear.sum(axis=1) + explanation.interaction.sum(axis=1), scores, atol=1e-4
    )
    assert_allclose(explanation.baseline + explanation.contributions.sum(axis=1), scores, atol=1e-4)
    assert explanation.interaction.std().idxmax() == ("user", "item")
    importance = explanation.pair_importance()
    assert importance.index[0] == ("user", "item") and importance.iloc[0] > 0.8 * scores.std()
    assert set(explanation.contributions.std().nlargest(2).index) == {"user", "item"}


@pytest.mark.parametrize("use_attention", [False, True])
@pytest.mark.parametrize("columns", [["user", "item"], ["user", "item", "price"]])
def test_recommendations_have_the_scores_of_the_joined_rows(columns, use_attention):
    model = AFMRegressor(**FM_PARAMS | {"use_attention": use_attention, "epoch": 1}).fit(X[columns], Y)
    contexts, candidates = X_NEW[columns[:1]][:4], X_NEW[columns[1:]][:10]
    result = model.recommend(contexts, candidates, top=10)
    joined = (
        contexts.iloc[result["context"]].reset_index().join(candidates.iloc[result["candidate"]].reset_index(drop=True))
    )
    assert_allclose(result["prediction"], model.predict(joined[columns]), atol=1e-5)


def test_sparse_rows_of_several_lengths_score_alike_alone_and_together():
    rng = np.random.default_rng(0)
    matrix, y = sparse.csr_array(rng.random((400, 12)) < 0.3, dtype=float), rng.integers(2, size=400)
    model = AFMClassifier(**PARAMS, row_attention=True, validation_fraction=0.0).fit(matrix, y)
    explanation, scores = model.explain(matrix), model.raw_scores(matrix)
    assert_allclose([model.raw_scores(matrix[[i]])[0] for i in range(10)], scores[:10], atol=1e-5)
    assert_allclose(explanation.baseline + explanation.contributions.sum(axis=1), scores, atol=1e-4)


@pytest.mark.parametrize("interrupted_stage", [1, 3])  # training, and the refit
def test_a_resumed_run_gives_the_same_model(interrupted_stage, afm, monkeypatch):
    X.assign(y=Y).to_csv("log.csv", index=False)
    flags = ["--train", "log.csv", "--label", "y", "--use_target_statistics"]
    flags += [f"--{name}={value}" for name, value in PARAMS.items() if name != "use_target_statistics"]
    afm(*flags, "--model", "expected.afm")
    save = Checkpoint.on_epoch_end

    def save_and_interrupt(checkpoint, trainer, stage, seconds):
        save(checkpoint, trainer, stage, seconds)
        if stage.index == interrupted_stage:
            raise ValueError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "on_epoch_end", save_and_interrupt)
        assert "interrupted" in afm.error(*flags, "--model", "m.afm", "--checkpoint_dir", "saved")
    afm(*flags, "--model", "m.afm", "--checkpoint_dir", "saved")
    assert_allclose(load("m.afm").raw_scores(X_NEW), load("expected.afm").raw_scores(X_NEW), atol=1e-6)
