"""The gain of each optimization in docs/code.md: a workload's time without it, divided by its time with it.

    python benchmarks/optimizations.py [WORD_IN_NAME ...]

An optimization is disabled by a text substitution in a temporary copy of the package. A process of each copy runs the
workload in alternation, on simulated rows.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_best_seconds, simulate_ids

ROOT = Path(__file__).parents[1]
MIN_ROUND_COUNT, MIN_SECONDS = 5, 15  # a short workload gets more rounds
OPTIMIZATIONS = {  # the file, its text, the replacement, and the workload
    "neutral operands": ("runtime/rewrites.py", "if is_neutral and", "if False and", "train 4"),
    "elementwise layout": ("runtime/rewrites.py", "PAIR_RULES, ELEMENTWISE_RULES)", "PAIR_RULES)", "train 22"),
    "flat matmul": ("runtime/pair_rewrites.py", '"BatchMatMulV2": _flatten_matmul,', "", "train 4"),
    "wide bias": ("runtime/pair_rewrites.py", '"AddV2": _widen_bias,', "", "score_subclass 12"),
    "early projection": ("runtime/pair_rewrites.py", '"MatMul": _project_before_pooling,', "", "train 22"),
    "pair gradient": ("runtime/pair_rewrites.py", "(_attach_pair_gradient(", "((lambda x, *_: x)(", "train 22"),
    "sparse segment sum": ("runtime/rewrites.py", "if C == 1 and weights", "if weights", "train 4"),
    "weighted field sums": (
        "runtime/rewrites.py",
        '.type == "Mul":\n        vec',
        '.type == "":\n        vec',
        "train_sums 22",
    ),
    "packed indices": (
        "runtime/rewrites.py",
        "tf.bitcast(pairs, tf.int32)",
        "tf.stack([segment_ids, tf.range(row_count)], 1)",
        "train_sums 22",
    ),
    "functions": ("runtime/engine.py", "uses_functions = not", "uses_functions = False and not", "train 4"),
    "dense update": ("runtime/gradients.py", "ROWS_PER_ENTRY = 2", "ROWS_PER_ENTRY = 0", "train 10"),
    "pairless FM": ("runtime/engine.py", "builds_pairs = attention or", "builds_pairs = True or", "train_fm 10"),
    "distinct cells": ("tuning/fitted_model.py", "CELL_ROWS = 500", "CELL_ROWS = 10**9", "table 10"),
    "shared pair loop": ("extensions.py", "if self.builds_pairs and not", "if False and not", "first_update 22"),
    "engine cache": ("tuning/engine_cache.py", "if cached.key == key:\n", "if False:\n", "search 10"),
    "Grappler off": ("runtime/engine.py", "disable_meta_optimizer = True", "disable_meta_optimizer = 0", "search 10"),
    "oneDNN": ("backend.py", 'ONEDNN_OPTS", "1"', 'ONEDNN_OPTS", "0"', "train 22"),
    "system allocator": ("backend.py", 'ALLOCATOR", "1")', 'ALLOCATOR", "0")', "score 39"),
    "retained memory": ("runtime/engine.py", "NARROW_FIELDS = 48", "NARROW_FIELDS = 999", "train 130"),
    "malloc threshold": ("backend.py", "bytes(30 * 2**20)", "", "dicts 22"),
    "transposed scoring": (
        "runtime/engine.py",
        "is_transposed = attention and",
        "is_transposed = False and",
        "score 22",
    ),
    "cell cache": ("encoding/cell_cache.py", "MAX_ROWS = 256", "MAX_ROWS = 0", "dict 22"),
    "deferred Keras": ("backend.py", "sys.modules.setdefault(name, None)", "import keras", "import 0"),
}


@cache
def create_workload(task, field_count):
    from afm_tf1 import AFM, AFMClassifier  # noqa: PLC0415

    if task == "import":
        return partial(subprocess.run, [sys.executable, "-Pc", "from afm_tf1 import AFM"], check=True)
    Xi, Xv, y = simulate_ids(max(1024, 4_000_000 // field_count**2), field_count)
    if task in ("train", "train_fm", "score", "score_subclass"):
        model_class, K = (type("Subclass", (AFM,), {}), 8) if task == "score_subclass" else (AFM, 16)
        model = model_class(1000 * field_count, field_count, K, K, epoch=1, use_attention=task != "train_fm")
        return (
            partial(model.predict, np.tile(Xi, (4, 1)), np.tile(Xv, (4, 1)))
            if task.startswith("score")
            else partial(model.fit, Xi, Xv, y)
        )
    if task == "train_sums":  # each field is the sum of two features, as a number is
        model = AFM(1000 * field_count, field_count, epoch=1, use_attention=False)
        return partial(
            model.fit, np.dstack([Xi, Xi[::-1]]).repeat(4, 0), np.dstack([Xv, Xv]).repeat(4, 0) / 2, y.repeat(4)
        )
    X = pd.DataFrame(Xi % 50).astype(dict.fromkeys(range(0, field_count, 2), str))  # categories and numbers
    X = X.add_prefix("column_")
    if task == "search":
        return partial(AFMClassifier().fit, X[:400], y[:400])
    model = AFMClassifier(epoch=1, validation_fraction=0, members=1 if task == "table" else 4)
    with get_context("spawn").Pool(1) as pool:  # as in a server, this process has not trained
        model = pool.apply(model.fit, (X[:2000], y[:2000]))
    if task == "first_update":
        return lambda: pickle.loads(pickle.dumps(model)).partial_fit(X[:500], y[:500])
    if task in ("dict", "dicts"):  # one, or 32 as a server's batch
        records, size = X[:3200].to_dict("records"), 1 if task == "dict" else 32
        return lambda: [model.predict_proba(records[start : start + size]) for start in range(0, 3200, 32)]
    return partial(model.predict_proba, pd.concat([X] * 4))


def serve_requests():
    for line in sys.stdin:
        task, field_count = line.split()
        print(measure_best_seconds(create_workload(task, int(field_count)), 1), flush=True)


def start_worker(package_parent):
    environment = os.environ | {"PYTHONPATH": str(package_parent), "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, __file__, "--worker"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def time_workload(worker, workload):
    print(workload, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def measure_gain(name):
    file_name, text, replacement, workload = OPTIMIZATIONS[name]
    with tempfile.TemporaryDirectory() as directory:
        path = shutil.copytree(ROOT / "afm_tf1", Path(directory, "afm_tf1")) / file_name
        assert text in path.read_text(), f"{file_name} does not contain {text!r}"
        path.write_text(path.read_text().replace(text, replacement))
        with start_worker(directory) as variant, start_worker(ROOT) as baseline:  # both new, for equal heaps
            rounds = []  # the first is a warm-up
            while len(rounds) <= MIN_ROUND_COUNT or np.sum(rounds[1:]) < MIN_SECONDS:
                rounds.append([time_workload(x, workload) for x in (variant, baseline)])
    low, median, high = np.percentile([without / with_it for without, with_it in rounds[1:]], [25, 50, 75])
    return f"{workload}: {median:.2f}, quartiles {low:.2f} and {high:.2f} over {len(rounds) - 1} rounds"


def main(words):
    for name in [name for name in OPTIMIZATIONS if not words or any(word in name for word in words)]:
        print(f"{name:20}", measure_gain(name), flush=True)


if __name__ == "__main__":
    serve_requests() if sys.argv[1:] == ["--worker"] else main(sys.argv[1:])
