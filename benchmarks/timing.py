"""Timing, processes and simulated rows, shared by the benchmarks."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd


def measure_best_seconds(action, repeat_count=3):
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start)
    return min(durations)


def simulate_ids(row_count, field_count, ids_per_field=1000):
    """Xi, Xv and y, all uniformly random."""
    rng = np.random.default_rng(0)
    Xi = (rng.integers(ids_per_field, size=(row_count, field_count)) + ids_per_field * np.arange(field_count)).astype(
        np.int32
    )
    return Xi, np.ones(Xi.shape, np.float32), rng.integers(2, size=row_count).astype(np.float32)


def simulate_walks(row_count, item_count, walk_length, step_probability, seed=0):
    """A log in which each user starts at a random item, and moves on by steps of geometric length."""
    rng, shape = np.random.default_rng(seed), (row_count // walk_length, walk_length)
    item = rng.integers(item_count, size=(shape[0], 1)) + rng.geometric(step_probability, shape).cumsum(axis=1)
    user, step = np.indices(shape).reshape(2, -1)
    return pd.DataFrame({"user": user, "item": item.ravel() % item_count, "time": step})


def run_command(*arguments):
    """Run `afm` in a new process. Returns its output, its duration in seconds and its peak memory in MB."""
    start, command = time.perf_counter(), [sys.executable, "-m", "afm_tf1", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return output, time.perf_counter() - start, usage.ru_maxrss / 1024


@contextmanager
def start_server(directory, *arguments):
    """Run Python with `arguments` and a free port. Yields the process, and the URL of its models."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, *arguments, "--port", str(port)], cwd=directory) as process:
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if not client.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield process, f"http://127.0.0.1:{port}/v1/models"
        finally:
            process.terminate()
