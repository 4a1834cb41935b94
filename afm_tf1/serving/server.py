"""An HTTP server for one model file, with TensorFlow Serving's REST API. Its log holds nothing of any request."""

import asyncio
import gc
import json
import socket
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import quote

from afm_tf1.estimators import load
from afm_tf1.log import get_logger
from afm_tf1.serving.batching import Batcher
from afm_tf1.serving.service import TableService, TooLargeError, create_service, read_instances

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route
except ImportError as error:
    raise ImportError(f'afm serve needs {error.name}: in the clone, run pip install ".[serve]"') from None

MAX_BODY_BYTES = 8 * 2**20
MAX_QUEUED_REQUESTS, MAX_QUEUED_BYTES = 512, 64 * 2**20  # being received, waiting or running
BODY_TIMEOUT, SHUTDOWN_TIMEOUT, RELOAD_INTERVAL = 30, 60, 0.5  # seconds

logger = get_logger(verbose=True)


class ModelServer:
    """A request is answered wholly by the model that was current when its body had arrived."""

    def __init__(self, path: Path) -> None:
        self.path, self.version, self._batcher = path, 1, Batcher()
        self._queued_bytes: dict[object, int] = {}  # by request
        self._file_status = self._get_file_status()
        self.service = self._load_service()

    def _get_file_status(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
        return None

    def _load_service(self) -> TableService:
        service = create_service(load(self.path))
        job = service.create_warm_up_job()
        job.score(job.rows)
        return service

    async def _watch_file(self) -> None:
        while True:
            await asyncio.sleep(RELOAD_INTERVAL)
            if (status := self._get_file_status()) == self._file_status:
                continue
            self._file_status = status
            try:
                self.service = await asyncio.to_thread(self._load_service)
            except Exception as error:
                logger.warning(f"warning: still serving version {self.version}, since the new file failed: {error}")
            else:
                self.version += 1
                logger.info(f"Loaded version {self.version} of {self.path}")

    def create_app(self) -> Starlette:
        @asynccontextmanager
        async def run_watcher(_: Starlette) -> AsyncIterator[None]:
            watcher = asyncio.create_task(self._watch_file())
            yield
            watcher.cancel()

        def create_route(suffix: str, method: str, handler: Callable[[Request], Any]) -> Route:
            async def respond(request: Request) -> Response:
                if (name := request.path_params["name"]) != self.path.stem:
                    if name.rpartition(":")[0] == self.path.stem and method == "GET":
                        raise HTTPException(405, "send :predict and :recommend as POST")
                    raise HTTPException(404, f"this server has only the model {self.path.stem!r}")
                try:
                    return JSONResponse(await handler(request))
                except HTTPException:
                    raise
                except ValueError as error:
                    raise HTTPException(413 if isinstance(error, TooLargeError) else 400, str(error)) from None
                except Exception as error:  # its message could hold a cell or a path
                    logger.warning(f"warning: a request failed with {type(error).__name__}")
                    raise HTTPException(500, "internal error") from None

            return Route("/v1/models/{name}" + suffix, respond, methods=[method])

        routes = [
            create_route(":predict", "POST", self._predict),
            create_route(":recommend", "POST", self._recommend),
            create_route("/metadata", "GET", self._get_metadata),
            create_route("", "GET", self._get_status),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _format_error}, lifespan=run_watcher)

    @contextmanager
    def _enqueue_request(self, request: Request) -> Iterator[None]:
        if len(self._queued_bytes) >= MAX_QUEUED_REQUESTS:
            raise HTTPException(503, f"{MAX_QUEUED_REQUESTS} requests are in the queue, which is the limit")
        self._queued_bytes[id(request)] = 0
        try:
            yield
        finally:
            del self._queued_bytes[id(request)]

    async def _read_json(self, request: Request) -> dict[str, Any]:
        body, declared_size = bytearray(), int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                self._reserve_bytes(request, declared_size)
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > declared_size:  # a chunked body declares none
                        self._reserve_bytes(request, len(body))
        except TimeoutError, ClientDisconnect:
            raise HTTPException(408, f"the body did not arrive within {BODY_TIMEOUT} seconds") from None
        try:
            parsed = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise ValueError("the body must be a JSON object")
        return parsed

    def _reserve_bytes(self, request: Request, byte_count: int) -> None:
        if byte_count > MAX_BODY_BYTES:
            raise TooLargeError(f"the body is larger than {MAX_BODY_BYTES:,} bytes, which is the limit")
        self._queued_bytes[id(request)] = byte_count
        if sum(self._queued_bytes.values()) > MAX_QUEUED_BYTES:
            raise HTTPException(503, f"the queue would exceed {MAX_QUEUED_BYTES:,} bytes, which is the limit")

    async def _predict(self, request: Request) -> dict[str, Any]:
        with self._enqueue_request(request):
            body = await self._read_json(request)
            predictions = await self._batcher.run_job(self.service.create_predict_job(read_instances(body)))
        return {"predictions" if "instances" in body else "outputs": predictions}

    async def _recommend(self, request: Request) -> dict[str, Any]:
        with self._enqueue_request(request):
            body = await self._read_json(request)
            return (await self._batcher.run_job(self.service.create_recommend_job(body)))[0]

    async def _get_status(self, _: Request) -> dict[str, Any]:
        status = {"error_code": "OK", "error_message": ""}
        return {"model_version_status": [{"version": str(self.version), "state": "AVAILABLE", "status": status}]}

    async def _get_metadata(self, _: Request) -> dict[str, Any]:
        model_spec = {"name": self.path.stem, "signature_name": "", "version": str(self.version)}
        return {"model_spec": model_spec, "metadata": self.service.describe_model()}


async def _format_error(_: Request, error: Any) -> Response:
    """As ASCII, since a message may repeat a lone surrogate from the request."""
    return Response(json.dumps({"error": error.detail}), error.status_code, error.headers, "application/json")


def serve_model(path: Path, host: str, port: int) -> None:
    """Until SIGINT or SIGTERM, after which the requests in flight are finished."""
    warnings.simplefilter("ignore")  # the estimator's warnings quote cells
    gc.freeze()  # otherwise each full collection scans TensorFlow's modules, and stalls requests for 100 ms
    app, is_ipv6 = ModelServer(path).create_app(), ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on its own sockets
    address, port = listener.getsockname()[:2]
    if not ip_address(address).is_loopback:
        logger.warning("warning: this server has no authentication, so anyone who can reach it can use the model")
    logger.info(f"Serving http://{f'[{address}]' if is_ipv6 else address}:{port}/v1/models/{quote(path.stem)}")
    config = uvicorn.Config(app, log_level="critical", access_log=False, timeout_graceful_shutdown=SHUTDOWN_TIMEOUT)
    with listener, suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has shut down
        uvicorn.Server(config).run([listener])
