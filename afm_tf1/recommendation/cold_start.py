"""Embeddings for ids that were not trained: from their side columns, or from a new history.

Training keeps side columns under strong L2, since they would otherwise cost accuracy, so their embeddings stay small.
A plain FM depends only on the sum of an id's embedding and its side columns' embeddings. After training, the part of
that sum that the side columns predict is moved into them. No trained id's score changes, and a new id gets the
embedding that its side columns predict.
"""

import numpy as np
from scipy import sparse
from sklearn.linear_model import ridge_regression

from afm_tf1.encoding.rows import Rows
from afm_tf1.explanation.embeddings import sum_embeddings, to_sparse_matrix
from afm_tf1.model import AFM
from afm_tf1.recommendation.cross_scoring import FactorScorer, select_cross_scorer
from afm_tf1.recommendation.history import InteractionHistory
from afm_tf1.recommendation.interactions import FieldLayout

RIDGE = 400.0  # with the scale below, a value that 50 ids have gets half of their mean
MAX_REGRESSION_IDS = 50_000


def fit_side_embeddings(model: AFM, layout: FieldLayout, history: InteractionHistory, undo: bool = False) -> None:
    """With `undo`, the whole sum moves back into the ids, from where an update continues."""
    if not isinstance(scorer := select_cross_scorer(model.engine, model.use_attention, True), FactorScorer):
        return
    sides = [(layout.items, layout.item_rows, history.popularity)]
    if not layout.history_fields:  # otherwise a user's id has no embedding, and the side columns train in its place
        sides.insert(0, (layout.users, layout.user_rows, np.diff(history.positives.indptr)))
    for entities, rows, counts in sides:
        if len(side_features := layout.get_features(entities.side_names)):
            ids = layout.get_features([entities.name])
            _transfer_embeddings(model, scorer, rows.take(np.flatnonzero(counts)), ids, side_features, undo)


def _fit_ridge(X: sparse.csr_array, vectors: np.ndarray) -> np.ndarray:
    """A ridge regression that penalizes frequent features less, whatever the scale of their values."""
    count = np.maximum((X != 0).sum(axis=0), 1)
    scale = count**0.25 / np.maximum(abs(X).sum(axis=0) / count, 0.01)
    return (ridge_regression(X @ sparse.diags_array(scale), vectors, RIDGE, solver="sparse_cg") * scale).T


def _transfer_embeddings(
    model: AFM, scorer: FactorScorer, rows: Rows, ids: np.ndarray, side_features: np.ndarray, undo: bool
) -> None:
    state = model.engine.get_state(["feature_embedding", "feature_bias"])
    vectors, biases = state["feature_embedding"].copy(), state["feature_bias"].copy()
    factors, id_features = scorer.compute_factors(rows), rows.index[np.isin(rows.index, ids)]
    side_matrix: sparse.csr_array = to_sparse_matrix(rows, len(vectors))[:, side_features]
    sums, sample = factors[:, :-2], slice(None, None, -(-len(rows) // MAX_REGRESSION_IDS))
    vectors[side_features] = 0 if undo else _fit_ridge(side_matrix[sample], sums[sample])
    vectors[id_features] = sums - side_matrix @ vectors[side_features]
    model.set_weights({"feature_embedding": vectors})
    biases[id_features, 0] += (
        factors[:, -2] - scorer.compute_factors(rows)[:, -2]
    )  # the pairs within a row have changed
    model.set_weights({"feature_bias": biases})


class HistoryRegression:
    """For a model without history fields: a linear estimate of a user's embedding from those of the user's items.

    The graph takes the estimate as a linear combination of known users, so any model can score it.
    """

    def __init__(self, model: AFM, layout: FieldLayout, history: InteractionHistory) -> None:
        counts, item_vectors = np.diff(history.positives.indptr), sum_embeddings(model, layout.item_rows)
        users = np.flatnonzero(counts)[:: -(-len(counts) // MAX_REGRESSION_IDS)]
        X = normalize_counts(history.positives[users]) @ item_vectors
        penalty = 0.01 * np.square(X).sum() / X.shape[1] + 1e-12
        coefficients = ridge_regression(X, sum_embeddings(model, layout.user_rows.take(users)), penalty)
        self.item_effects = item_vectors @ np.atleast_2d(coefficients).T  # items x K
        basis_ids = layout.users.to_frame(np.argsort(-counts, kind="stable")[: 2 * model.embedding_size])
        self._basis = layout.encoder.encode_columns(basis_ids, [layout.users.name])
        self._inverse = np.linalg.pinv(sum_embeddings(model, self._basis), rtol=1e-3)

    def encode_change(self, before: InteractionHistory, after: InteractionHistory) -> Rows:
        """For each user, the entries to add to the user's field."""
        change = (normalize_counts(after.positives) - normalize_counts(before.positives)) @ self.item_effects
        values = change @ self._inverse
        return Rows.from_padded(np.broadcast_to(self._basis.index, values.shape), values, self._basis.field)


def normalize_counts(positives: sparse.csr_array) -> sparse.csr_array:
    """Each of a user's n items gets the value 1 / sqrt(n)."""
    counts = np.diff(positives.indptr)
    values = np.repeat(np.maximum(counts, 1) ** -0.5, counts)
    return sparse.csr_array((values, positives.indices, positives.indptr), positives.shape)
