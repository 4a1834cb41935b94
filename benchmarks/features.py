"""Seconds for many classes, target statistics, drift and histories, in Python, as commands, served and in ONNX.

    python benchmarks/features.py [KIND ...]

The rows are simulated. Each model trains for two epochs without a search, and commands are timed without start-up.
"""

import json
import sys
import tempfile
from contextlib import chdir
from urllib.request import urlopen

import numpy as np
import onnxruntime
from interfaces import run_timed, simulate_table
from reading import run_in_process
from timing import simulate_walks, start_server

from afm_tf1 import AFMClassifier, AFMRecommender

TABLE_SHAPES, LOG_SHAPES = [(2000, 7), (150_000, 13)], [(5000, 300), (200_000, 20_000)]  # rows, and columns or items
SETTINGS = {"epoch": 2, "validation_fraction": 0, "random_state": 0}
TABLE_KINDS = {"binary": (2, {}), "classes": (12, {}), "statistics": (2, {"use_target_statistics": True})}


def time_command(command):
    arguments = command.split()
    run_timed(f"afm {arguments[0]}", run_in_process, *arguments)


def time_repeated(name, action, inputs):
    """After one call that is not timed."""
    action(inputs[0])
    run_timed(f"{len(inputs)} x {name}", lambda: [action(x) for x in inputs])


def time_requests(method, bodies_by_name):
    with start_server(".", "-m", "afm_tf1", "serve", "--model", "m.afm") as (_, url):
        for name, bodies in bodies_by_name.items():
            time_repeated(
                name, lambda body: urlopen(f"{url}/m:{method}", body).read(), [json.dumps(x).encode() for x in bodies]
            )


def time_table(row_count, column_count, class_count, settings):
    X, y = simulate_table(row_count, column_count)
    y = y + 2 * (X["c0"].factorize()[0] % (class_count // 2))
    X.to_csv("log.csv", index=False)
    model = run_timed("fit", AFMClassifier(**SETTINGS, **settings).fit, X, y)
    run_timed("predict", model.predict_proba, X)
    records = X[:2000].to_dict("records")
    time_repeated("one dict", model.predict_proba, [[record] for record in records[:100]])
    run_timed("explain 400", lambda: model.explain(X[:400], target=1))
    run_timed("drift", model.drift, X)
    run_timed("save", model.save, "m.afm")
    time_command("predict --model m.afm --data log.csv --output out.csv")
    time_command("drift --model m.afm --data log.csv")
    time_command("export --model m.afm --output m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    for size, count in (1, 100), (2000, 1):
        feed = {name: X[name][:size].to_numpy() for name in X}
        time_repeated(f"ONNX {size}", lambda feed: session.run(None, feed), [feed] * count)
    single_rows = [{"instances": [record]} for record in records[:100]]
    time_requests("predict", {"request 1": single_rows, "request 2000": [{"instances": records}]})


def time_histories(row_count, item_count):
    log = simulate_walks(row_count, item_count, walk_length=25, step_probability=0.2)
    items = log["item"].to_numpy().reshape(-1, 25)
    model = run_timed("fit", AFMRecommender(user="user", item="item", time_column="time", **SETTINGS).fit, log)
    fresh = log[log["time"] < 5].assign(user=lambda rows: rows["user"] + len(items))
    fresh.to_csv("fresh.csv", index=False)
    run_timed("recommend for all", model.recommend, np.arange(len(items)))
    run_timed("all fresh histories", lambda: model.recommend(history=fresh))
    time_repeated(
        "one history", lambda rows: model.recommend(history=rows), [fresh[i : i + 5] for i in range(0, 500, 5)]
    )
    run_timed("explain 400", model.explain, log[:400])
    run_timed("similar items", model.similar_items, log["item"].unique()[:5000])
    run_timed("save", model.save, "m.afm")
    time_command("recommend --model m.afm --history fresh.csv --output top.csv")
    time_requests("recommend", {"request": [{"history": row[:5].tolist()} for row in items[:100]]})


if __name__ == "__main__":
    for kind in sys.argv[1:] or [*TABLE_KINDS, "histories"]:
        for shape in TABLE_SHAPES if kind in TABLE_KINDS else LOG_SHAPES:
            print("{}, {:,} x {:,}: ".format(kind, *shape), end="")
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                time_table(*shape, *TABLE_KINDS[kind]) if kind in TABLE_KINDS else time_histories(*shape)
            print()
