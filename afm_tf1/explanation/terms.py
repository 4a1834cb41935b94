"""Reads the terms of a score from the graph that computes it. N is rows, F fields, P pairs, K the embedding size."""

from functools import cache
from math import comb
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from afm_tf1.backend import tf
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.rows import Rows
from afm_tf1.runtime.builder import get_members
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.pair_rewrites import compute_gradients

MAX_PAIR_VALUES = 7_500_000  # rows x pairs; limits a sample, and the padding of a dense result
NOT_ADDITIVE = "this {}'s score is not a sum of field and pair terms, so explain cannot decompose it"


class Terms(NamedTuple):
    """In the graph's unit. `pairs` and `attention` are CSR arrays if dense ones would be mostly padding."""

    bias: float
    linear: np.ndarray  # F x N
    pairs: Any  # P x N
    attention: Any  # P x N


def fetch_terms(engine: Engine, rows: Rows, field_counts: np.ndarray) -> Terms:
    """Raise ValueError if the terms do not sum to the score, which an edited model can cause."""
    pairs, attention = _fetch_pair_tensors(engine, rows, field_counts)
    bias = float(fetch_field_tensor(engine, rows.take(slice(0, 1)), 1, "yBias")[0, 0])
    linear = fetch_field_tensor(engine, rows, int(field_counts.max(initial=1)), "yFirstOrder")
    checked = np.unique(np.linspace(0, len(rows) - 1, 2000).astype(int))
    error = fetch_field_tensor(engine, rows.take(checked), 1, "out")[0] - np.float64(bias)
    error -= linear[:, checked].sum(axis=0, dtype=float) + pairs[:, checked].sum(axis=0, dtype=float)
    if (abs(error) > 1e-4 * (1 + abs(linear[:, checked]).sum(axis=0) + abs(pairs[:, checked]).sum(axis=0))).any():
        raise ValueError(NOT_ADDITIVE.format(type(engine.model).__name__))
    return Terms(bias, linear, pairs, attention)


def count_fields(encoder: FeatureEncoder, rows: Rows) -> np.ndarray:
    return rows.lengths if encoder.is_sparse else np.full(len(rows), encoder.field_size)


def get_pair_mask(field_count: int, kept_field_count: int) -> np.ndarray:
    """For each pair of `field_count` fields, whether both are among the first `kept_field_count`."""
    return np.triu_indices(field_count, 1)[1] < kept_field_count


def _build_tensors(engine: Engine, network: Any) -> dict[str, tf.Tensor]:
    """A pair's term is its attention times the score's gradient in that attention, for any pooling."""
    if not hasattr(network, "yFirstOrder"):
        raise ValueError(NOT_ADDITIVE.format(type(engine.model).__name__))
    attention = [member.attentionOut for member in get_members(network)]
    gradients = compute_gradients(network.out, attention)
    terms = tf.add_n([weight * gradient for weight, gradient in zip(attention, gradients, strict=True)])
    tensors = {name: getattr(network, name) for name in ("embedding", "yFirstOrder", "yBias", "out")}
    return tensors | {"pairs": [terms, network.attentionOut]}


@cache  # the engine caches by function identity
def _create_selector(name: str) -> Any:
    return lambda engine, network: engine.get_or_build(_build_tensors, network)[name]


def fetch_field_tensor(engine: Engine, rows: Rows, field_count: int, name: str) -> np.ndarray:
    """F x N, or F x N x K. Sparse rows run in networks of several field counts, so the result is zero-padded."""
    outputs = engine.fetch(rows, _create_selector(name))
    result = np.zeros((field_count, len(rows), *outputs[0][1].shape[2:]), np.float32)
    for microbatch, tensor in outputs:
        result[: microbatch.field_size, microbatch.rows] = tensor[:, :field_count].swapaxes(0, 1)
    return result


def _fetch_pair_tensors(engine: Engine, rows: Rows, field_counts: np.ndarray) -> Any:
    """The pair terms and the attention, each P x N."""
    F, paired_rows = int(field_counts.max()), np.flatnonzero(field_counts > 1)
    shape = comb(F, 2), len(rows)
    blocks = []
    for microbatch, tensors in engine.fetch(rows.take(paired_rows), _create_selector("pairs")):
        values = np.reshape(tensors, (2, len(tensors[0]), -1)).swapaxes(1, 2)
        pair, row = np.ix_(get_pair_mask(F, microbatch.field_size), paired_rows[microbatch.rows])
        blocks.append((values[:, get_pair_mask(microbatch.field_size, F)], pair, row))
    # In a dense result, one long sparse row would cost every row a value for each of its pairs.
    if shape[0] * shape[1] > MAX_PAIR_VALUES + 2 * field_counts @ (field_counts - 1):
        entries = (np.broadcast_arrays(*values, pair, row) for values, pair, row in blocks)
        *tensors, pair, row = (np.concatenate(arrays, axis=None) for arrays in zip(*entries, strict=True))
        return [sparse.csr_array((values, (pair, row)), shape) for values in tensors]
    result = np.zeros((2, *shape), np.float32)
    for values, pair, row in blocks:
        result[:, pair, row] = values
    return result
