"""AFMRecommender with its defaults on logs with times, beside simple baselines.

    python benchmarks/next_item.py DATA_DIRECTORY PART... [--seeds 0 1 2] [--sasrec PYTHON]

The directory holds beauty/log.csv.gz, ml-100k/log.csv.gz and retail/log.parquet. The parts are beauty, ml-100k, retail
and scaling. NDCG at 10 is over the whole catalog, and is computed here from the lists that `recommend` returns.
PYTHON is an interpreter that has `rectools[torch]`.
"""

import argparse
import resource
import subprocess
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from positives import TOP, compute_ndcg
from scipy import sparse
from timing import simulate_walks

from afm_tf1 import AFMRecommender

BASKET_ITEMS = 3  # of an invoice, from which the others are predicted


def fit_timed(log, seed, **parameters):
    start, cpu_start = time.perf_counter(), time.process_time()
    model = AFMRecommender(random_state=seed, **parameters).fit(log)
    chosen = {name: model.params_[name] for name in ("use_history", "popularity_weight")}
    seconds = f"{time.perf_counter() - start:.0f} s, {time.process_time() - cpu_start:.0f} s of CPU"
    print(f"seed {seed}: {chosen}, best epoch {model.best_epoch_}, {seconds}", flush=True)
    return model


def rank_by(scores, column):
    ranked = scores.sort_values(column, ascending=False, kind="stable")
    return ranked.assign(rank=ranked.groupby("user").cumcount() + 1).query(f"rank <= {TOP}")


def evaluate_last_item(path, seed):
    """The test is each user's last row, after a stable sort by time."""
    log = pd.read_csv(path).sort_values("time", kind="stable")
    is_train = log.duplicated("user", keep="last")
    model = fit_timed(log[is_train], seed, time_column="time")
    if args.sasrec and seed == args.seeds[0]:
        evaluate_sasrec(log[is_train], log[~is_train])
    history = pd.DataFrame({"user": -1, "item": log["item"][:5]})
    latency = min(timeit.repeat(lambda: model.recommend(history=history), number=20, repeat=10)) / 20
    return {"ndcg": compute_ndcg(model.recommend(), log[~is_train]), "fresh history, ms": 1000 * latency}


def evaluate_sasrec(train, test):
    with tempfile.TemporaryDirectory() as directory:
        train.to_csv(log_path := Path(directory, "log.csv"), index=False)
        script, output_path = Path(__file__).with_name("sasrec.py"), Path(directory, "top.csv")
        subprocess.run([args.sasrec, script, log_path, output_path, str(args.sasrec_seconds)], check=True)
        print(f"SASRec: ndcg {compute_ndcg(pd.read_csv(output_path), test):.4f}", flush=True)


def evaluate_scaling(_, seed):
    """Three epochs, with the search and the refit, on simulated users who walk among 10,000 items."""
    results = {}
    for row_count in 100_000, 1_000_000:
        log = simulate_walks(row_count, 10_000, walk_length=20, step_probability=0.1, seed=seed)
        start = time.perf_counter()
        fit_timed(log, seed, time_column="time", epoch=3)
        results[f"{row_count:,}, s"] = time.perf_counter() - start
    return results | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def evaluate_retail(path, seed):
    """The export as it is. The test is the purchases of its last four weeks."""
    names = {"CustomerID": "user", "StockCode": "item"}
    export = pd.read_parquet(path)
    is_train = export["InvoiceDate"] < export["InvoiceDate"].max() - pd.Timedelta(weeks=4)
    model = fit_timed(export[is_train], seed, user="CustomerID", item="StockCode", exclude_seen=False)
    purchases = export.rename(columns=names).dropna(subset=["user", "InvoiceNo"]).query("Quantity > 0")
    purchases = purchases.drop_duplicates(["InvoiceNo", "item"]).astype({"user": int, "InvoiceNo": int})
    train, test = purchases[is_train[purchases.index]], purchases[~is_train[purchases.index]]

    later = test[test["user"].isin(train["user"])]
    bought = train[::-1].groupby(["user", "item"], sort=False).size().reset_index(name="count")  # ties: latest first
    results = {
        "next weeks": compute_ndcg(model.recommend().rename(columns=names), later),
        "buy again": compute_ndcg(rank_by(bought, "count"), later),
    }

    # Each test invoice is an anonymous visitor, of whom three random items are known.
    lines = test[test["item"].isin(train["item"])].sample(frac=1, random_state=0)
    lines = lines[lines.groupby("InvoiceNo")["item"].transform("size") > BASKET_ITEMS]
    lines = pd.DataFrame({"user": -lines["InvoiceNo"], "item": lines["item"]})
    is_given = lines.groupby("user").cumcount() < BASKET_ITEMS
    history = lines[is_given].rename(columns={name: original for original, name in names.items()})
    best = model.recommend(history=history, exclude_seen=True).rename(columns=names)
    results["invoice"] = compute_ndcg(best, lines[~is_given])
    for name, exponent in ("co-occurrence", 0), ("cosine co-occurrence", 0.5):
        results[name] = compute_ndcg(rank_by_cooccurrence(train, lines[is_given], exponent), lines[~is_given])
    return results


def rank_by_cooccurrence(train, baskets, exponent):
    """By the invoices that two items share, divided by their own counts to the power of `exponent`."""
    item, items = pd.factorize(train["item"])
    invoices = sparse.csr_array((np.ones(len(train)), (pd.factorize(train["InvoiceNo"])[0], item)))
    invoices = invoices @ sparse.diags_array(invoices.sum(axis=0) ** -float(exponent))
    user, users = pd.factorize(baskets["user"])
    given = sparse.csr_array((np.ones(len(user)), (user, items.get_indexer(baskets["item"]))), (len(users), len(items)))
    best = np.argsort(np.where(given.toarray(), np.inf, -(given @ invoices.T @ invoices).toarray()))[:, :TOP]
    ranks = np.tile(np.arange(TOP) + 1, len(users))
    return pd.DataFrame({"user": users.repeat(TOP), "item": items[best.ravel()], "rank": ranks})


PARTS = {
    "beauty": (evaluate_last_item, "log.csv.gz"),
    "ml-100k": (evaluate_last_item, "log.csv.gz"),
    "retail": (evaluate_retail, "log.parquet"),
    "scaling": (evaluate_scaling, ""),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the data directory")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sasrec", metavar="PYTHON", help="also run SASRec, once")
    parser.add_argument("--sasrec_seconds", type=int, default=3600, help="stop its training after this time")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "skipped|nothing is known")
    for part in args.parts:
        evaluate, file_name = PARTS[part]
        runs = pd.DataFrame([evaluate(args.data / part / file_name, seed) for seed in args.seeds], args.seeds)
        print(part, runs.round(4), "mean", runs.mean().round(4).to_dict(), sep="\n", flush=True)
