"""TensorFlow, imported once with the process settings that suit this graph. Existing variables take precedence."""

import ctypes
import os
import platform
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # warnings and errors still show
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # faster thin matrix products
# oneDNN's allocator reuses buffers across threads, which causes cache misses. malloc has an arena per thread.
os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
# glibc returns freed memory to the system, until it has freed one larger block. This one ends those page faults.
bytes(30 * 2**20)
# Each Session keeps its own kernel threads, so that our one-thread setting never reaches the host program.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")


@contextmanager
def _discard_stderr_on_success() -> Iterator[None]:
    """TensorFlow's C++ logs to descriptor 2 while it loads, at any log level.

    A child process buffers that output, so that it is still printed if the block raises or aborts this process.
    """
    program = "import sys; sys.stderr.buffer.write(sys.stdin.buffer.read())"
    with subprocess.Popen([sys.executable, "-IS", "-c", program], stdin=subprocess.PIPE, process_group=0) as buffer:
        assert buffer.stdin
        stderr = os.dup(2)
        os.dup2(buffer.stdin.fileno(), 2)
        try:
            yield
            buffer.kill()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


@contextmanager
def _defer_keras_import() -> Iterator[None]:
    """Make TensorFlow skip its optional import of Keras. Keras still loads when the host program uses it."""
    name = "keras.src.optimizers"
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # None makes an import fail
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]


with (
    _discard_stderr_on_success() if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3" else nullcontext(),
    _defer_keras_import(),
):
    try:
        import tensorflow.compat.v1 as tf
    except Exception as error:  # Python would report an AttributeError as a name that afm_tf1 lacks
        raise ImportError(f"cannot import TensorFlow: {type(error).__name__}: {error}") from error

__all__ = [
    "ForkSafeSession",
    "build_in_graph",
    "create_graph",
    "create_session_config",
    "retain_freed_memory",
    "tf",
]
MALLOPT_SETTINGS = {-1: 2**30, -2: 2**26, -3: 2**26}  # in bytes: M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD


def retain_freed_memory() -> None:
    """For a wide model, whose tensors fill whole heaps of glibc's malloc, which it would unmap after each run."""
    is_configured = any(name.startswith(("MALLOC_T", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_configured:
        for parameter, byte_count in MALLOPT_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, byte_count)


def create_session_config() -> tf.ConfigProto:
    """For a Session that runs once or twice: on the CPU, in the calling thread, and without Grappler."""
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1, device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def create_graph(seed: int | None = 0) -> tf.Graph:
    """Always seeded, since TensorFlow refuses an unseeded random op under op determinism. None draws a new seed."""
    graph = tf.Graph()
    graph.seed = secrets.randbits(31) if seed is None else seed
    return graph


@contextmanager
def build_in_graph(graph: tf.Graph) -> Iterator[None]:
    """Add ops to `graph`. Its Variables are resource Variables, also after `tf.disable_v2_behavior()`."""

    def create_resource_variable(create: Any, **arguments: Any) -> tf.Variable:
        return create(**arguments | {"use_resource": True})

    with graph.as_default(), tf.variable_creator_scope(create_resource_variable):
        yield


class ForkSafeSession(tf.Session):
    """A forked child never releases its parent's Session: that would join threads which only the parent has."""

    _get_process_id = staticmethod(os.getpid)  # at interpreter shutdown, __del__ may run after `os` is cleared

    def __init__(self, target: str = "", config: tf.ConfigProto | None = None) -> None:
        self._process_id = self._get_process_id()
        super().__init__(target, config=config)

    @property
    def is_inherited(self) -> bool:
        return self._get_process_id() != self._process_id

    def close(self) -> None:
        if not self.is_inherited:
            super().close()

    def __del__(self) -> None:
        if not self.is_inherited:
            super().__del__()
