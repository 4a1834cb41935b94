"""Times recommend against brute force on ml-100k, then recommend and export on simulated input.

    python benchmarks/recommending.py DATA_DIRECTORY

The directory holds ml-100k/ with train.csv.gz, users.csv and items.csv.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from afm_tf1 import AFMRegressor

TOP = 10


def measure_time(job: Callable[..., Any], *arguments: Any, runs: int = 3) -> tuple[Any, str]:
    """The result, and the seconds of the first run, which builds the graph, and of the best."""
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        result = job(*arguments)
        seconds.append(time.perf_counter() - start)
    return result, f"first {seconds[0]:.3f} s" + (f", best {min(seconds):.3f} s" if runs > 1 else "")


def rank_by_brute_force(model: AFMRegressor, users: pd.DataFrame, items: pd.DataFrame) -> np.ndarray:
    scores = model.predict(users.merge(items, how="cross")).reshape(len(users), -1)
    return -np.sort(np.partition(-scores, TOP, axis=1)[:, :TOP], axis=1).ravel()


def benchmark_movielens(directory: Path) -> None:
    log, users, items = (pd.read_csv(directory / name) for name in ("train.csv.gz", "users.csv", "items.csv"))
    ratings = log.pop("rating")
    for params in {}, {"use_target_statistics": False}, {"embedding_size": 64, "epoch": 2, "validation_fraction": 0}:
        model = AFMRegressor(random_state=0, **params).fit(log, ratings)
        chosen = {name: model.params_[name] for name in ("embedding_size", "members", "use_target_statistics")}
        print(f"ml-100k, {len(users)} x {len(items)}, {chosen}")
        best, seconds = measure_time(model.recommend, users, items, TOP)
        print("  recommend:", seconds)
        print("  recommend, without the training log:", measure_time(model.recommend, users, items, TOP, log)[1])
        expected, seconds = measure_time(rank_by_brute_force, model, users, items)
        print(f"  brute force: {seconds}; largest difference {np.abs(best['prediction'] - expected).max():.1e}")


def benchmark_simulated(user_count: int, item_count: int) -> None:
    rng = np.random.default_rng(0)

    def simulate_table(name: str, count: int) -> pd.DataFrame:
        columns = {"id": np.arange(count), "group": rng.integers(20, size=count), "amount": rng.random(count)}
        return pd.DataFrame(columns).add_prefix(f"{name}_")

    users, items = simulate_table("user", user_count), simulate_table("item", item_count)
    rows = np.arange(2 * max(user_count, item_count))
    log = pd.concat(
        [side.iloc[rng.permutation(rows) % len(side)].reset_index(drop=True) for side in (users, items)], axis=1
    )
    model = AFMRegressor(categorical=["user_id", "item_id"], validation_fraction=0, epoch=1, random_state=0)
    model.fit(log, rng.normal(size=len(log)))
    print(f"simulated, {user_count:,} x {item_count:,}, {model.encoder_.feature_size:,} features")
    print("  recommend:", measure_time(model.recommend, users, items, TOP, runs=1)[1])
    print("  recommend, one context:", measure_time(model.recommend, users[:1], items, TOP)[1])
    with tempfile.TemporaryDirectory() as directory:
        print("  export:", measure_time(model.export, Path(directory, "1"), runs=1)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the data directory")
    benchmark_movielens(parser.parse_args().data / "ml-100k")
    for shape in (100, 100), (10_000, 10_000), (200_000, 50), (50, 200_000):
        benchmark_simulated(*shape)
