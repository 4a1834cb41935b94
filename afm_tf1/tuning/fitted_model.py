"""The encoder, target and model that score raw rows."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from afm_tf1.datasets import split_range
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.limits import CHUNK_ROWS
from afm_tf1.encoding.table import Table, is_records
from afm_tf1.model import AFM
from afm_tf1.parameters import get_parameter_values
from afm_tf1.runtime.fast_paths import can_score_distinct_cells, score_distinct_cells
from afm_tf1.runtime.parallel import run_parallel
from afm_tf1.runtime.variables import strip_member_suffix
from afm_tf1.tuning.background import BackgroundSample
from afm_tf1.tuning.targets import Target

MIN_DISTINCT_CELL_ROWS = 500  # with fewer rows, cells repeat too rarely to justify a separate run


@dataclass(frozen=True)
class FittedModel:
    encoder: FeatureEncoder
    target: Target
    model: AFM
    background: BackgroundSample | None = None  # a file of format version 1 has none

    def raw_scores(self, X: Any, unseen: Counter[str] | None) -> np.ndarray:
        """A long table is split into chunks that run in parallel, so that encoding also uses every core."""
        if is_records(X) and len(X) < MIN_DISTINCT_CELL_ROWS:  # the encoder has a cache for these
            return self.target.to_raw_score(self._score_chunk(X, unseen))
        chunks = [X if self.encoder.is_sparse else Table(X, len(self.encoder.input_names_))]
        if isinstance(table := chunks[0], Table) and len(table) > CHUNK_ROWS:
            chunks = [table[rows] for rows in split_range(len(table), -(-len(table) // CHUNK_ROWS))]
        counters = [None if unseen is None else Counter[str]() for _ in chunks]
        scores = run_parallel([partial(self._score_chunk, *job) for job in zip(chunks, counters, strict=True)])
        if unseen is not None:
            for counter in counters:
                unseen.update(counter)
        return self.target.to_raw_score(np.concatenate(scores))

    def select_target(self, label: Any) -> FittedModel:
        """The model of the raw score of the class `label`. With one score for each row, `label` may be None."""
        if self.target.output_size > 1:
            return ClassSelector(self).select_class(self.target.find_class(label))
        if label is not None and self.target.find_class(label) == 0:
            raise ValueError(f"`target` must be the positive class, since the score of {label!r} is its negation")
        return self

    def _score_chunk(self, X: Any, unseen: Counter[str] | None) -> np.ndarray:
        if self.encoder.is_single or len(X) < MIN_DISTINCT_CELL_ROWS or not can_score_distinct_cells(self.model.engine):
            return self.model.raw_scores(self.encoder.encode(X, unseen))
        return score_distinct_cells(self.model.engine, self.encoder.encode_cells(X, unseen))


class ClassSelector:
    """Presents one class at a time of a multiclass model as a model with one score. All classes share one copy."""

    def __init__(self, fitted: FittedModel) -> None:
        parameters: dict[str, Any] = get_parameter_values(fitted.model) | {"selects_class": True}
        self._model = model = type(fitted.model)(**parameters)
        model.set_weights(fitted.model.get_weights())
        background = fitted.background
        assert background
        self._views = [
            FittedModel(fitted.encoder, Target(), model, replace(background, lift=x)) for x in background.lift
        ]

    def select_class(self, class_index: int) -> FittedModel:
        """Valid until the next call."""
        names = [name for name in self._model.weights if strip_member_suffix(name) == "class_index"]
        self._model.set_weights(dict.fromkeys(names, np.array(class_index)))
        return self._views[class_index]
