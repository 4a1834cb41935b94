"""One model's Graph and Session: its Variables, its networks, and running them on rows."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import comb
from typing import Any

import numpy as np

from afm_tf1.backend import ForkSafeSession, build_in_graph, create_graph, retain_freed_memory, tf
from afm_tf1.datasets import Examples
from afm_tf1.encoding.rows import Rows
from afm_tf1.graph import Network, Weights
from afm_tf1.log import get_logger
from afm_tf1.parameters import L2_PARAMETERS, LEARNING_RATES, GraphParameters
from afm_tf1.runtime.builder import (
    SIMD_WIDTH,
    Feed,
    GraphBuilder,
    GraphSpec,
    feed_examples,
    feed_rows,
    optimize_network,
    pad_to_simd_width,
)
from afm_tf1.runtime.fast_paths import compare_pairless_fm, is_fast_path_valid
from afm_tf1.runtime.functions import Tensors, build_loop, define_serial_function
from afm_tf1.runtime.microbatch import MAX_MICROBATCHES_PER_RUN, Microbatch, split_rows
from afm_tf1.runtime.optimizers import Optimizer
from afm_tf1.runtime.parallel import CORE_COUNT, get_core_limit, run_parallel
from afm_tf1.runtime.transposed import can_transpose
from afm_tf1.runtime.variables import State, VariableStore, is_table

COUNTER_PREFIX = "counters/"  # in the state, so that a weight may have a counter's name
LARGE_GRAPH_FIELDS = 64  # with more, building the pair loop takes seconds
MAX_NARROW_FIELDS = 48  # with more, malloc's default settings lower the throughput
POOL_SIZES = sorted({min(thread_count, CORE_COUNT) for thread_count in (2, 4, 8)})
IN_CALLING_THREAD = tf.RunOptions(inter_op_thread_pool=-1)


def create_local_config() -> tf.ConfigProto:
    """Each op runs on one thread. Giving each core different rows is faster than splitting small ops."""
    config = tf.ConfigProto(intra_op_parallelism_threads=1, device_count={"GPU": 0})
    for thread_count in POOL_SIZES:
        config.session_inter_op_thread_pool.add(num_threads=thread_count)
    # Grappler would take three times as long as building the graph, to make a step a few percent faster.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


class Session(ForkSafeSession):
    """Runs in the calling thread by default."""

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = IN_CALLING_THREAD, run_metadata: Any = None
    ) -> Any:
        if self.is_inherited:  # the pools' threads exist only in the parent process
            options = tf.RunOptions() if options is None else copy.deepcopy(options)
            options.MergeFrom(IN_CALLING_THREAD)
        return super().run(fetches, feed_dict, options, run_metadata)

    def make_callable(self, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        """With a `feed_list`, even an empty one, TensorFlow's callable goes through `run`."""
        return super().make_callable(fetches, feed_list or [], accept_options)

    def run_in_pool(self, fetches: Any, feed: Feed) -> Any:
        """Run independent ops in parallel, in the largest thread pool that the core limit allows."""
        pool_index = sum(size <= get_core_limit() for size in POOL_SIZES) - 1
        return self.run(fetches, feed, tf.RunOptions(inter_op_thread_pool=pool_index))


@dataclass(frozen=True)
class Placement:
    """Where the Variables are stored and the Session runs. The default is this process, with no server."""

    devices: Sequence[str] = ("",)
    target: str = ""
    config: tf.ConfigProto = field(default_factory=create_local_config)


class Engine:
    """The networks of all `GraphSpec`s share one set of Variables, and are built on first use."""

    def __init__(self, builder: GraphBuilder, placement: Placement | None = None) -> None:
        placement = placement or Placement()
        self.builder = builder
        # For the parameters. A reference to the user's model would be a cycle, and keep the Session open.
        self.model = model = builder.create_network()
        if model.field_size > MAX_NARROW_FIELDS:
            retain_freed_memory()
        self.graph, self.variables = create_graph(model.random_seed), VariableStore(placement.devices)
        with build_in_graph(self.graph):
            self.weights = self._create_sharded_weights() if placement.target else self._create_local_weights()
            counter_shapes = {
                "feature_count": [model.feature_size, 1],  # the total weight of the training rows with each feature
                "row_count": [],  # the total weight of all training rows
                "fit_count": [],
                "step_count": [],
            }
            self.counters = {
                name: self.variables.add(tf.zeros(shape), COUNTER_PREFIX + name, is_sharded=bool(shape))
                for name, shape in counter_shapes.items()
            }
            self.optimizer = Optimizer(model.optimizer_type, self.variables, list(self.weights))
            self.learning_rate = tf.Variable(self._resolve_learning_rate(model.learning_rate), trainable=False)
            strengths = {weight: float(getattr(model, name)) for weight, name in L2_PARAMETERS.items()}
            self.l2 = {weight: tf.Variable(l2, trainable=False) for weight, l2 in strengths.items() if l2}
            self.sess = Session(placement.target, placement.config)
            if placement.target:  # the chief sets the shared state
                self.sess.run([variable.initializer for variable in (self.learning_rate, *self.l2.values())])
            else:
                self.sess.run(tf.global_variables_initializer())
        weakref.finalize(self, self.sess.close)
        self.core_count = 1 if placement.target else CORE_COUNT  # that a training step is split for
        self.is_large = model.field_size > LARGE_GRAPH_FIELDS
        # A function cannot reach a cluster's Variables, and takes too long to instantiate for a large graph.
        self.uses_functions = not placement.target and not self.is_large
        self.build_lock = threading.RLock()
        self._cache: dict[tuple, Any] = {}

    def _create_local_weights(self) -> Weights:
        weights = self.builder.create_network()._initWeights()
        if omitted := [v for v in tf.global_variables() if all(v is not weight for weight in weights.values())]:
            raise ValueError(
                f"{type(self.model).__name__}._initWeights must return its Variable {omitted[0].op.name!r}"
            )
        for name, weight in weights.items():
            if is_table(name) and weight.shape.as_list()[:-1] != [self.model.feature_size]:
                raise ValueError(f"the prefix of {name!r} marks a table of featureSize rows: rename that weight")
            self.variables.register(name, [weight], tuple(weight.shape.as_list()))
        return weights

    def _create_sharded_weights(self) -> Weights:
        with build_in_graph(create_graph()):
            weights = self.builder.create_network()._initWeights()
        return {
            name: self.variables.add(tf.zeros(v.shape), name, is_table(name), v.trainable)
            for name, v in weights.items()
        }

    def get_state(self, names: Iterable[str] | None = None) -> State:
        """Weights, optimizer slots and counters: all that is needed to continue training."""
        return self.variables.read(self.sess, self.variables.shapes if names is None else names)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.variables.write(self.sess, state)

    def get_counters(self, names: Sequence[str]) -> State:
        return dict(zip(names, self.get_state(COUNTER_PREFIX + name for name in names).values(), strict=True))

    def set_counters(self, counters: Mapping[str, np.ndarray]) -> None:
        self.set_state({COUNTER_PREFIX + name: value for name, value in counters.items()})

    def assign(self, variable: tf.Variable, value: Any) -> None:
        """Set a Variable that is not part of the state."""
        self.sess.run(variable.initializer, {variable.initializer.inputs[1]: value})

    def set_learning_rate(self, learning_rate: float | None) -> None:
        self.assign(self.learning_rate, self._resolve_learning_rate(learning_rate))

    def _resolve_learning_rate(self, learning_rate: float | None) -> float:
        return float(learning_rate or LEARNING_RATES[self.model.optimizer_type])

    def reset(self, parameters: GraphParameters, state: State, core_count: int) -> None:
        """Load the `state` and `parameters` of a model whose graph differs only in learning rate and L2 strengths."""
        self.core_count = core_count
        self.set_state(state)
        self.set_learning_rate(parameters.learning_rate)
        for weight, strength in self.l2.items():
            self.assign(strength, getattr(parameters, L2_PARAMETERS[weight]))

    def get_or_build(self, build: Callable[..., Any], *arguments: Any) -> Any:
        """The cached result of `build(engine, *arguments)`, which adds ops to the graph."""
        if (key := (build, *arguments)) not in self._cache:
            with self.build_lock, build_in_graph(self.graph):
                if key not in self._cache:
                    self._cache[key] = build(self, *arguments)
        return self._cache[key]

    def get_network(self, spec: GraphSpec) -> Network:
        return self.get_or_build(_build_network, spec)

    def get_spec(self, attention: bool) -> GraphSpec:
        builds_pairs = attention or not is_fast_path_valid(self, compare_pairless_fm)
        return GraphSpec(self.model.field_size, attention, builds_pairs)

    def get_scoring_spec(self, attention: bool) -> GraphSpec:
        is_transposed = attention and self.get_or_build(can_transpose)
        return self.get_spec(attention)._replace(is_transposed=bool(is_transposed))

    def get_depth(self, attention: bool, is_transposed: bool = False) -> int:
        """The floats that the graph holds for each feature or pair. A transposed one holds both operands."""
        depth = max(self.model.embedding_size, self.model.attention_size * attention, *self.model.score_shape)
        return depth * (1 + is_transposed)

    def specialize_spec(self, spec: GraphSpec, rows: Rows) -> GraphSpec:
        one_hot = not self.is_large and rows.is_one_hot(spec.field_size)  # a large graph is not built twice
        return spec._replace(one_hot=one_hot, multi_valued=rows.field is not None and not one_hot)

    def split_rows(self, rows: Rows, spec: GraphSpec, max_per_run: int = 1) -> list[tuple[Microbatch, Network]]:
        spec = self.specialize_spec(spec, rows)
        depth = self.get_depth(spec.attention, spec.is_transposed)
        parts = split_rows(rows, spec.field_size, depth, spec.builds_pairs, max_per_run)
        return [(part, self.get_network(spec._replace(field_size=part.field_size))) for part in parts]

    def allocate_scores(self, row_count: int) -> np.ndarray:
        return np.empty((row_count, *self.model.score_shape), np.float32)

    def score(self, rows: Rows, attention: bool) -> np.ndarray:
        """Raw scores: N, or N x classes."""

        def score_part(part: Microbatch, network: Network) -> None:
            scores[part.rows] = self.run_microbatches(network.out, feed_rows(network, rows.take(part.rows)), part.count)

        scores = self.allocate_scores(len(rows))
        max_per_run = MAX_MICROBATCHES_PER_RUN if self.uses_functions else 1
        parts = self.split_rows(rows, self.get_scoring_spec(attention), max_per_run)
        run_parallel([partial(score_part, *part) for part in parts])
        return scores

    def run_microbatches(self, output: tf.Tensor, feed: Feed, count: int, tables: Feed | None = None) -> np.ndarray:
        """Raw scores from the tensor `output`, in one run of `count` microbatches. Each array in `feed` has N rows.

        Each tensor in `tables` takes the rows of its array at the indices that are first in `feed`.
        """
        row_count, tables = len(next(iter(feed.values()))), tables or {}
        feed = {tensor: pad_to_simd_width(array) for tensor, array in feed.items()}
        if count > 1 or tables:
            placeholders, output = self.get_or_build(_build_microbatch_loop, output, tuple(feed), tuple(tables))
            microbatch_size = -(-row_count // (SIMD_WIDTH * count)) * SIMD_WIDTH
            feed |= zip(placeholders, [microbatch_size, *tables.values()], strict=True)
        return self.sess.run(output, feed)[:row_count].reshape(-1, *self.model.score_shape)

    def compute_loss(self, examples: Examples, attention: bool) -> float:
        """The graph's own loss, as a weighted mean over the rows."""

        def compute_part(part: Microbatch, network: Network) -> float:
            return self.sess.run(network.loss, feed_examples(network, examples.take(part.rows), total_weight))

        total_weight = examples.weight.sum() or 1.0
        parts = self.split_rows(examples.rows, self.get_spec(attention))
        return float(sum(run_parallel([partial(compute_part, *part) for part in parts])))

    def fetch(self, rows: Rows, build_fetches: Callable[[Engine, Network], Any]) -> list[tuple[Microbatch, Any]]:
        """For each microbatch, the values of `build_fetches` on a network that has all of the blog's tensors."""

        def fetch_part(part: Microbatch, network: Network) -> tuple[Microbatch, Any]:
            fetches = self.get_or_build(build_fetches, network)
            return part, self.sess.run(fetches, feed_rows(network, rows.take(part.rows)))

        parts = self.split_rows(rows, GraphSpec(self.model.field_size, self.model.use_attention))
        return run_parallel([partial(fetch_part, *part) for part in parts])


def _build_network(engine: Engine, spec: GraphSpec) -> Network:
    if spec.builds_pairs and not spec.is_transposed and (F := spec.field_size) > LARGE_GRAPH_FIELDS:
        get_logger(engine.model.verbose).info(f"Building a large graph: {F} fields, {comb(F, 2):,} pairs")
    return optimize_network(engine.builder.build_network(spec, engine.weights))


def _build_microbatch_loop(_: Engine, output: tf.Tensor, inputs: Tensors, lookups: Tensors) -> tuple[Tensors, Any]:
    """Placeholders for the rows in a microbatch and for each lookup's table, and `output` computed by microbatch."""
    call, size = define_serial_function([*inputs, *lookups], [output]), tf.placeholder(tf.int32, [])
    tables = [tf.placeholder(lookup.dtype, [None, lookup.shape[-1]]) for lookup in lookups]

    def run_microbatch(i: tf.Tensor) -> Tensors:
        rows = [x[i * size : (i + 1) * size] for x in inputs]
        return call([*rows, *(tf.gather(table, rows[0]) for table in tables)])

    count = -(-tf.shape(inputs[0])[0] // size)
    return [size, *tables], build_loop(count, run_microbatch, [size, *inputs, *tables])[0]
