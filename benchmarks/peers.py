"""The speed of afm_tf1 beside DeepCTR, DeepCTR-Torch, FuxiCTR and torchfm, each installed into its own environment."""

import argparse
import json
import os
import sys
import tempfile
import venv
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen, run

import numpy as np
import sets

import afm_tf1  # its names load TensorFlow only on use: a child's peak memory starts from its parent's

TORCH = ["torch==2.13.0", "pandas", "scikit-learn", "tqdm"]
PEERS = {  # lists of pip arguments
    "deepctr": [["tensorflow", "tf-keras", "deepctr==0.9.4", "pandas", "scikit-learn"]],
    "deepctr_torch": [TORCH, ["--no-deps", "deepctr-torch==0.3.0"]],
    "fuxictr": [[*TORCH, "h5py", "polars", "pyarrow", "pyyaml"], ["--no-deps", "fuxictr==2.3.10"]],
    "torchfm": [[*TORCH, "torchfm==0.7.0"]],
}
SHAPES = [(3, 16, 1024), (10, 16, 1024), (22, 16, 1024), (39, 16, 1024), (6, 32, 512), (15, 8, 4096), (30, 10, 256)]
SHAPES += [(17, 12, 512), (8, 20, 2048), (12, 24, 768), (27, 8, 1536), (19, 14, 640), (5, 12, 3000)]
CANDIDATE_COUNT, ROUND_COUNT = 2, 5
ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}  # as afm_tf1 sets it; TensorFlow chooses it only on some processors
# For the time to AUC: batch size, optimizer, learning rate and, for afm_tf1, temperature.
AFM_SETTINGS = [(1024, "adagrad", 0.2, 1.0), (1700, "adagrad", 0.35, 0.1)]
PEER_SETTINGS = [(1024, "adam", 0.01), (1024, "adam", 0.03), (4096, "adam", 0.06), (1024, "adagrad", 0.3)]


def prepare_environment(library):
    if library == "afm_tf1":
        return sys.executable
    python = Path(args.environments, library, "bin", "python")
    if not python.exists():
        venv.create(python.parents[1], with_pip=True)
        for packages in PEERS[library]:
            run([python, "-m", "pip", "install", "-q", *packages], check=True)
    return python


@contextmanager
def start_peer_process(library, benchmark, **arguments):
    """Yields a function that sends `task`, if given, to the peer process, and returns its next result."""
    script = Path(__file__).with_name("peer_process.py")
    command = [prepare_environment(library), script, library, benchmark, json.dumps(arguments)]
    with (
        tempfile.TemporaryFile("w+") as log,
        Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True, env=os.environ | ONEDNN) as process,
    ):

        def request(task=None):
            if task:
                print(task, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                sys.exit(log.read())
            return json.loads(line)

        yield request


def run_peer_process(library, benchmark, **arguments):
    with start_peer_process(library, benchmark, **arguments) as request:
        return request()


def compare_rates_by_shape():
    for field_count, k, batch_size in [shape for shape in SHAPES if not args.fields or shape[0] in args.fields]:
        with ExitStack() as stack:
            shape = {"field_count": field_count, "k": k, "batch_size": batch_size}
            request = {
                library: stack.enter_context(start_peer_process(library, "rates", **shape))
                for library in ("afm_tf1", *PEERS)
            }
            print(shape, flush=True)
            compare_rates(request)


def compare_rates(request):
    """After one pass of every peer, the fastest alternate with afm_tf1, so that host load affects all equally."""
    for send in request.values():
        send("memory")  # waits until it has started
    first_results = {(library, task): request[library](task) for library in request for task in ("adagrad", "score")}
    memory = {library: round(request[library]("memory")) for library in request}
    first_results |= {(library, "adam"): request[library]("adam") for library in request if library != "afm_tf1"}
    for kind, tasks in {"training": ("adagrad", "adam"), "scoring": ("score",)}.items():
        peers = [(library, task) for library in PEERS for task in tasks]
        candidates = [("afm_tf1", tasks[0]), *sorted(peers, key=first_results.get)[-CANDIDATE_COUNT:]]
        rounds = np.array([[request[library](task) for library, task in candidates] for _ in range(ROUND_COUNT)])
        medians = np.median(rounds, axis=0)
        best = 1 + medians[1:].argmax()
        ratios = rounds[:, 0] / rounds[:, best]
        print(
            f"  {kind}: afm_tf1 {medians[0]:,.0f} rows/s, {candidates[best]} {medians[best]:,.0f}:"
            f" {medians[0] / medians[best]:.2f}x (rounds {ratios.min():.1f}x to {ratios.max():.1f}x)"
        )
    print(f"  peak MB: {memory}", flush=True)


def write_encoded_set(name, directory):
    """Write the set for the peer processes, as one id per column, numbered from 0 in each. Returns the path."""
    X, y = sets.read(args.data_directory, name, "train")
    X_valid, y_valid = sets.read(args.data_directory, name, "validation")
    encoder = afm_tf1.FeatureEncoder().fit(X)
    ids = np.concatenate([encoder.transform(part)[0] for part in (X, X_valid)])
    ids = np.stack([np.unique(column, return_inverse=True)[1] for column in ids.T], axis=1).astype(np.int32)
    labels = {"y": y.astype(np.float32), "y_valid": y_valid.astype(np.float32)}
    np.savez(path := f"{directory}/{name}.npz", X=ids[: len(y)], X_valid=ids[len(y) :], sizes=ids.max(0) + 1, **labels)
    return path


def compare_time_to_auc():
    """Every peer runs once with each setting. The fastest two then alternate with afm_tf1, in new processes."""

    def measure_seconds(library, settings):
        outcome = run_peer_process(
            library, "time_to_auc", data_path=data_path, k=16, settings=settings, target_auc=0.968, timeout=15
        )
        print(f"{library:14}{settings}: {outcome}", flush=True)
        return outcome["seconds"] if outcome["auc"] >= 0.968 else np.inf

    with tempfile.TemporaryDirectory() as directory:
        data_path = write_encoded_set("frappe", directory)
        first_results = {
            (library, settings): measure_seconds(library, settings) for library in PEERS for settings in PEER_SETTINGS
        }
        candidates = [
            *(("afm_tf1", settings) for settings in AFM_SETTINGS),
            *sorted(first_results, key=first_results.get)[:2],
        ]
        medians = np.median([[measure_seconds(*candidate) for candidate in candidates] for _ in range(5)], axis=0)
    for candidate, median in zip(candidates, medians, strict=True):
        print(f"median {candidate}: {median:.2f} s")
    print(f"{medians[-2:].min() / medians[:-2].min():.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {"rates": compare_rates_by_shape, "race": compare_time_to_auc}
    parser.add_argument("benchmark", choices=benchmarks, help="rows per second, or the time to a validation AUC")
    parser.add_argument("environments", help="a directory for the peers' environments")
    parser.add_argument("data_directory", nargs="?", help="required for race")
    parser.add_argument("--fields", nargs="+", type=int, help="for rates: only the shapes with these field counts")
    args = parser.parse_args()
    benchmarks[args.benchmark]()
