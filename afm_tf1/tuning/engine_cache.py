"""Trains many models in a few graphs. For a small table, building a graph takes as long as training it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from afm_tf1.model import AFM
from afm_tf1.parameters import (
    L2_PARAMETERS,
    TRAINER_PARAMETERS,
    ExtensionParameters,
    GraphParameters,
    Parameters,
    get_parameter_values,
)
from afm_tf1.runtime.engine import Engine
from afm_tf1.runtime.parallel import CORE_COUNT
from afm_tf1.runtime.variables import State

type Hyperparameters = dict[str, Any]


@dataclass(eq=False)
class CachedEngine:
    key: Hyperparameters
    engine: Engine
    seed: int
    initial_state: State  # of a new model with that seed


class EngineCache:
    """For the models of one task, which all have the same features and loss."""

    def __init__(self, create_model: Callable[[Hyperparameters], AFM]) -> None:
        self._create_model, self._lock = create_model, threading.Lock()
        self._idle = deque[CachedEngine](maxlen=CORE_COUNT)

    @contextmanager
    def borrow_engine(self, hyperparameters: Hyperparameters) -> Iterator[Engine]:
        """In the initial state of such a model, and on one core, so that several can train in parallel."""
        key, seed = _get_cache_key(hyperparameters), hyperparameters["random_seed"]
        if not (cached := self._pop(key)) or cached.seed != seed:
            engine = self._create_model(hyperparameters | {"verbose": False}).engine
            cached = CachedEngine(key, cached.engine if cached else engine, seed, engine.get_state())
            del engine
        cached.engine.reset(to_graph_parameters(hyperparameters), cached.initial_state, core_count=1)
        yield cached.engine
        with self._lock:
            self._idle.append(cached)

    @contextmanager
    def borrow_engine_for(self, model: AFM) -> Iterator[Engine]:
        """For the final model: a cached engine whose state `model` receives at the end, or else its own."""
        key = _get_cache_key(get_parameter_values(model))
        self._idle = deque((cached for cached in self._idle if cached.key == key), CORE_COUNT)  # frees the others
        if not (cached := self._pop(key)):
            yield model.engine
            return
        cached.engine.reset(model, model.engine.get_state(), model.engine.core_count)
        with copy_state_on_exit(cached.engine, model) as engine:
            yield engine
        self._idle.append(cached)

    def _pop(self, key: Hyperparameters) -> CachedEngine | None:
        with self._lock:
            for cached in self._idle:
                if cached.key == key:
                    self._idle.remove(cached)
                    return cached
        return None


@contextmanager
def copy_state_on_exit(engine: Engine, model: AFM) -> Iterator[Engine]:
    try:
        yield engine
    finally:
        model.engine.set_state(engine.get_state())


def to_graph_parameters(hyperparameters: Hyperparameters) -> GraphParameters:
    names = [item.name for item in fields(GraphParameters)]
    return GraphParameters(**{name: hyperparameters[name] for name in names if name in hyperparameters})


def _get_cache_key(hyperparameters: Hyperparameters) -> Hyperparameters:
    """The values that are built into the graph. Of an L2 strength, that is only whether it is nonzero."""
    defaults = get_parameter_values(Parameters()) | get_parameter_values(ExtensionParameters())
    key = {name: hyperparameters.get(name, x) for name, x in defaults.items() if name not in TRAINER_PARAMETERS}
    return key | {name: bool(key[name]) for name in L2_PARAMETERS.values()}
