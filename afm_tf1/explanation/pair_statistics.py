"""The terms that target statistics add for S pairs of fields. N is rows, F fields and K the embedding size.

Such a term is looked up by both values, so the surrogate cannot fit it from the embeddings. It is read from the graph.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from afm_tf1.encoding.rows import Rows
from afm_tf1.runtime.engine import Engine


def _select_terms(_: Engine, network: Any) -> Any:
    return network.statisticsTerms


def _fetch_terms(engine: Engine, rows: Rows, pair_count: int) -> np.ndarray:
    """S x N. The unused pairs are the last ones."""
    terms = np.empty((pair_count, len(rows)), np.float32)
    for microbatch, values in engine.fetch(rows, _select_terms) if pair_count else ():
        terms[:, microbatch.rows] = values.T[:pair_count]
    return terms


def _stack_predictors(embedding: np.ndarray, pair: np.ndarray) -> np.ndarray:
    return np.hstack([*embedding[pair], np.ones((embedding.shape[1], 1))])


@dataclass(frozen=True)
class PairStatistics:
    """For a model without target statistics, S is 0."""

    pairs: np.ndarray  # S x 2
    main_effects: list[np.ndarray]  # for each pair, the linear fit of its term to its two fields' vectors

    @classmethod
    def fit(cls, engine: Engine, rows: Rows, embedding: np.ndarray) -> PairStatistics:
        """On `rows` whose fields are independent, and their F x N x K `embedding`."""
        names = {"statistics/pairs"} & engine.weights.keys()
        pairs = engine.get_state(names).get("statistics/pairs", np.empty((0, 2))).astype(int)
        pairs = pairs[pairs[:, 1] < len(embedding)]
        fits = zip(pairs, _fetch_terms(engine, rows, len(pairs)), strict=True)
        return cls(pairs, [np.linalg.lstsq(_stack_predictors(embedding, pair), y, 1e-4)[0] for pair, y in fits])

    def compute_interactions(self, engine: Engine, rows: Rows, embedding: np.ndarray) -> np.ndarray:
        """S x N: the terms without their main effects."""
        terms = _fetch_terms(engine, rows, len(self.pairs))
        for term, pair, coefficients in zip(terms, self.pairs, self.main_effects, strict=True):
            term -= _stack_predictors(embedding, pair) @ coefficients
        return terms

    def compute_shares(self, engine: Engine, rows: Rows, embedding: np.ndarray) -> np.ndarray:
        """F x N: half of each of a field's interactions."""
        membership = (np.arange(len(embedding))[:, None, None] == self.pairs).mean(axis=2)
        return membership @ self.compute_interactions(engine, rows, embedding)
