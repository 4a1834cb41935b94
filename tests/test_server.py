"""`afm serve` as a real process on a free loopback port, and its batching and request parsing in this process."""

import asyncio
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from afm_tf1 import AFMClassifier, AFMRecommender, AFMRegressor
from afm_tf1.demo import demo_clicks, demo_plays
from afm_tf1.serving.batching import Batcher, Job
from afm_tf1.serving.service import create_service

FAST_PARAMS = {"epoch": 1, "validation_fraction": 0, "use_attention": False}
X = demo_clicks(400)
Y = X.pop("click")
ROW = X[:1].to_dict("records")[0]
PREDICT = "/v1/models/clicks:predict"


class Server:
    def __init__(self, path, process):
        self.path, self.process = path, process
        self.host, port = re.fullmatch(r"Serving http://(.*):(\d+)/.*\n", process.stderr.readline()).groups()
        self.port = int(port)

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, path, body=None):
        with self.connect() as connection:
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, text)
            return (response := connection.getresponse()).status, json.load(response)

    def send_headers(self, connection, length):
        connection.putrequest("POST", PREDICT)
        connection.putheader("Content-Length", length)
        connection.endheaders()


@contextmanager
def start_server(model, path):
    model.save(path)
    command = [sys.executable, "-m", "afm_tf1", "serve", "--model", path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(path, process)
        finally:
            process.kill()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def find_documented_requests(name):
    page = (Path(__file__).parent.parent / "docs/serving.md").read_text(encoding="utf-8")
    commands = (shlex.split(command) for command in re.findall(r"^curl \S+(?: -d '[^']*')?", page, re.MULTILINE))
    return [(urlsplit(url).path, *data[1:]) for _, url, *data in commands if f"/{name}" in url]


def check_documented_requests(server, model):
    statuses, bodies = zip(*(server.request(*x) for x in find_documented_requests("clicks")), strict=True)
    assert statuses == (200,) * 4 and server.host == "127.0.0.1"
    instances = json.loads(find_documented_requests("clicks")[0][1])["instances"]
    assert_allclose(bodies[0]["predictions"], model.predict_proba(instances)[:, 1], atol=1e-6)
    columns = pd.DataFrame({"city": ["Lima", None], "price": [19.9, 5]}).reindex(columns=X.columns)
    assert_allclose(bodies[1]["outputs"], model.predict_proba(columns)[:, 1], atol=1e-6)
    assert bodies[2]["metadata"]["inputs"]["price"] == "number" and bodies[2]["metadata"]["classes"] == [0, 1]
    assert bodies[3]["model_version_status"][0]["state"] == "AVAILABLE"


def check_invalid_requests(server):
    for body, expected_status, message in [
        ({"instances": [ROW, ROW | {"price": "secret"}]}, 400, "row 1, column 'price'"),
        ({"instances": [{"City": "secret"}]}, 400, "did you mean 'city'"),
        ({"instances": [{"city": {"secret": 1}}]}, 400, "column 'city'"),
        ({"instances": [{"city": "\ud800"}]}, 400, "column 'city'"),
        ({"instances": []}, 400, "one or more instances"),
        ({"instances": [{}] * 10_001}, 413, "limit is 10,000"),
        ("{", 400, "not valid JSON"),
        ("[" * 1_000_000, 400, "not valid JSON"),
    ]:
        status, response = server.request(PREDICT, body)
        assert status == expected_status and message in response["error"]
    assert server.request("/v1/models/other:predict", {})[0] == 404
    assert server.request(PREDICT)[0] == 405
    assert server.request("/v1/models/clicks:recommend", {})[0] == 400
    with server.connect() as connection:
        server.send_headers(connection, 2**23 + 1)
        assert connection.getresponse().status == 413
    with ExitStack() as stack:  # bodies that never arrive fill the queue
        for _ in range(8):
            server.send_headers(stack.enter_context(server.connect()), 2**23)
        wait_until(lambda: server.request(PREDICT, {"instances": [ROW]})[0] == 503)
    wait_until(lambda: server.request(PREDICT, {"instances": [ROW]})[0] == 200)


def check_concurrent_requests(server, model):
    rows = [row | ({"price": "secret"} if i % 5 == 0 else {}) for i, row in enumerate(X[:100].to_dict("records"))]
    with ThreadPoolExecutor(20) as executor:
        responses = list(executor.map(lambda row: server.request(PREDICT, {"instances": [row]}), rows))
    assert [status for status, _ in responses] == [400, 200, 200, 200, 200] * 20
    expected = model.predict_proba(X[:100])[np.arange(100) % 5 > 0, 1]
    assert_allclose([body["predictions"][0] for status, body in responses if status == 200], expected, atol=1e-6)


def check_reloading(server):
    def predict_row():
        status, body = server.request(PREDICT, {"instances": [ROW]})
        assert status == 200
        return body["predictions"][0]

    previous = predict_row()
    server.path.write_bytes(server.path.read_bytes()[:1000])
    assert "still serving version 1" in server.process.stderr.readline() and predict_row() == previous
    (replacement := AFMRegressor(**FAST_PARAMS).fit(X, 100 + Y)).save(server.path)
    wait_until(lambda: predict_row() != previous)
    assert predict_row() == pytest.approx(replacement.predict([ROW])[0])


def check_shutdown(server):
    body = json.dumps({"instances": [ROW]}).encode()
    with server.connect() as connection:
        server.send_headers(connection, len(body))
        server.request("/v1/models/clicks")  # by its reply, the server has read those headers
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        connection.send(body)
        assert connection.getresponse().status == 200
    assert server.process.wait(60) == 0
    assert not re.search("secret|Traceback", server.process.stderr.read())


def test_a_classifier_from_start_to_shutdown(tmp_path):
    """One test, since each server takes seconds to start."""
    with start_server(model := AFMClassifier(**FAST_PARAMS).fit(X, Y), tmp_path / "clicks.afm") as server:
        check_documented_requests(server, model)
        check_invalid_requests(server)
        check_concurrent_requests(server, model)
        check_reloading(server)
        check_shutdown(server)


def test_a_recommender_answers_as_recommend_does(tmp_path):
    log = demo_plays(4000)[0][["user", "item"]].assign(time=np.arange(4000))
    model = AFMRecommender(**FAST_PARAMS, time_column="time", embedding_size=8).fit(log)
    with start_server(model, tmp_path / "shop.afm") as server:
        (_, known), (_, anonymous), (_, scored) = (server.request(*x) for x in find_documented_requests("shop"))
        timed = [{"item": 50, "time": 5000}, {"item": 7, "time": 5001}]
        requests = [{"user": 196, "history": timed, "candidates": [1, 2, 3]}, {}, {"top": "3"}, {"histroy": []}]
        requests.append({"history": [*timed, 8]})
        assert (
            server.request("/v1/models/shop:recommend", {"user": "", "history": [50, 7], "exclude": [12]})[1]
            == anonymous
        )
        (_, ordered), (_, blank), *errors = (server.request("/v1/models/shop:recommend", x) for x in requests)
    basket, excluded = (pd.DataFrame({"user": -1, "item": items}) for items in ([50, 7], [12]))
    for response, expected in [
        (known, model.recommend([196])),
        (anonymous, model.recommend(history=basket, exclude=excluded)),
        (ordered, model.recommend(history=pd.DataFrame(timed).assign(user=196), candidates=[1, 2, 3])),
    ]:
        assert response["items"] == expected["item"].tolist()
        assert_allclose(response["scores"], expected["score"], atol=1e-6)
    assert_allclose(scored["predictions"], model.predict(pd.DataFrame({"user": [196], "item": [50]})), atol=1e-6)
    model.export(tmp_path / "shop.onnx")  # which compares the file with the model
    assert len(blank["items"]) == 10 and [status for status, _ in errors] == [400, 400, 400]


def run_concurrently(jobs):
    async def gather_results():
        batcher = Batcher()
        return await asyncio.gather(*map(batcher.run_job, jobs), return_exceptions=True)

    return asyncio.run(gather_results())


def test_waiting_jobs_are_one_batch_and_an_invalid_one_fails_alone():
    batches = []

    def invert_rows(rows):
        batches.append(rows)
        return [1 / row for row in rows]

    results = run_concurrently([Job(invert_rows, rows) for rows in ([1, 2], [0], [4])])
    assert batches[0] == [1, 2, 0, 4]
    assert results[0] == [1, 0.5] and isinstance(results[1], ZeroDivisionError) and results[2] == [0.25]


def test_an_array_in_one_request_does_not_change_how_another_is_split():
    tags = pd.DataFrame({"tags": ["a,b", "b,c", "c"] * 20})
    model = AFMClassifier(**FAST_PARAMS, multi_value="tags").fit(tags, [0, 1, 2] * 20)
    service = create_service(model)
    results = run_concurrently([service.create_predict_job([{"tags": cell}]) for cell in ("a,b", ["a", "b"])])
    assert_allclose(np.vstack(results), model.predict_proba(tags.iloc[[0, 0]]), atol=1e-6)


def test_sparse_instances():
    matrix = sparse.random_array((60, 12), density=0.3, rng=0, format="csr")
    service = create_service(model := AFMRegressor(**FAST_PARAMS).fit(matrix, np.arange(60)))
    instances = [{"ids": matrix[[i]].indices.tolist(), "values": matrix[[i]].data.tolist()} for i in range(5)]
    assert_allclose(run_concurrently([service.create_predict_job(instances)])[0], model.predict(matrix[:5]), rtol=1e-5)
    with pytest.raises(ValueError, match="'ids' must hold integers"):
        service.create_predict_job([{"ids": [-1], "values": [1]}])
