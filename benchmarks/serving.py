"""The default coupon model behind `afm serve` and in ONNX Runtime, beside CatBoost and LightGBM.

    python benchmarks/serving.py DATA_DIRECTORY

It needs `wrk`, the extras [serve] and [onnx], catboost and lightgbm, and it reads memory from Linux's /proc.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import catboost
import lightgbm
import sets
from timing import measure_best_seconds, start_server

from afm_tf1 import AFMClassifier

SECONDS, MEMORY_REQUESTS = 10, 100_000
CATBOOST_SERVER = """
import sys, catboost, uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

model = catboost.CatBoostClassifier().load_model("coupon.cbm")
names = model.feature_names_

async def predict(request):
    rows = [[row[name] for name in names] for row in (await request.json())["instances"]]
    return JSONResponse({"predictions": model.predict_proba(rows, thread_count=1)[:, 1].tolist()})

app = Starlette(routes=[Route("/v1/models/coupon:predict", predict, methods=["POST"])])
uvicorn.run(app, port=int(sys.argv[-1]), log_level="critical", access_log=False)
"""
ONNX_PROCESS = """
import json, re, timeit, numpy as np, onnxruntime

session, (row,) = onnxruntime.InferenceSession("coupon.onnx"), json.load(open("body.json"))["instances"]
types = {x.name: object if x.type == "tensor(string)" else float for x in session.get_inputs()}
run = lambda: session.run(None, {name: np.array([row[name]], dtype) for name, dtype in types.items()})
seconds = min(timeit.repeat(run, number=1, repeat=1000))
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
WRK_SCRIPT = 'wrk.method = "POST"\nwrk.body = io.open("body.json"):read("*a")\n'


def run_wrk(directory, url, connection_count, seconds):
    """Returns the number of requests, and a summary."""
    command = [
        "wrk",
        "-t1",
        f"-c{connection_count}",
        f"-d{seconds}s",
        "--latency",
        "-s",
        "post.lua",
        f"{url}/coupon:predict",
    ]
    output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"(?m)^\s*((?:50%|99%|Requests/sec|Non-2xx|Socket errors).*)", output)
    return int(re.search(r"(\d+) requests in", output)[1]), "; ".join(" ".join(line.split()) for line in lines)


def read_resident_megabytes(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1024


X, y = sets.read(sys.argv[1], "coupon", "train")
text_columns = list(X.select_dtypes("str"))
X = X.fillna(dict.fromkeys(text_columns, ""))
with tempfile.TemporaryDirectory() as name:
    directory, model = Path(name), AFMClassifier().fit(X, y)
    model.save(directory / "coupon.afm")
    model.export(directory / "coupon.onnx")
    trees = catboost.CatBoostClassifier(cat_features=text_columns, verbose=False, allow_writing_files=False)
    trees.fit(X, y).save_model(directory / "coupon.cbm")
    (directory / "body.json").write_text(json.dumps({"instances": X[:1].to_dict("records")}))
    (directory / "post.lua").write_text(WRK_SCRIPT)

    servers = {"CatBoost": ["-c", CATBOOST_SERVER], "afm serve": ["-m", "afm_tf1", "serve", "--model", "coupon.afm"]}
    for server, arguments in servers.items():
        with start_server(directory, *arguments) as (process, url):
            run_wrk(directory, url, 64, 2)
            for connection_count in 1, 64:
                print(server, connection_count, run_wrk(directory, url, connection_count, SECONDS)[1], flush=True)
            request_count = 0
            while server == "afm serve" and request_count < MEMORY_REQUESTS:
                count, summary = run_wrk(directory, url, 64, SECONDS)
                request_count += count
                print(f"{request_count:,} further requests: {read_resident_megabytes(process)} MB; {summary}")

    output = subprocess.run([sys.executable, "-c", ONNX_PROCESS], cwd=directory, capture_output=True, check=True).stdout
    seconds, kilobytes = map(float, output.split())
    frame = X.astype(dict.fromkeys(text_columns, "category"))
    booster, row = lightgbm.LGBMClassifier(verbose=-1).fit(frame, y), frame[:1]
    peer_seconds = measure_best_seconds(lambda: booster.predict_proba(row), 300)
    print(f"ONNX: {seconds * 1e3:.2f} ms, {kilobytes / 1024:.0f} MB; LightGBM: {peer_seconds * 1e3:.2f} ms")
