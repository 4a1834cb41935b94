"""Runs the jobs of concurrent requests in one thread, and joins those that are waiting into batches."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

MAX_BATCH_ROWS = 10_000


@dataclass(frozen=True)
class Job:
    score: Callable[[list[Any]], list[Any]]  # a result for each row
    rows: list[Any]
    group: Hashable = None  # only jobs with equal `score` and `group` are joined


class Batcher:
    """A job never waits for others to arrive: a batch is what arrived while the previous one ran."""

    def __init__(self) -> None:
        self._queue = deque[tuple[Job, asyncio.Future]]()
        self._executor = ThreadPoolExecutor(1, "afm-serve")
        self._consumer: asyncio.Task | None = None

    async def run_job(self, job: Job) -> list[Any]:
        self._queue.append((job, future := asyncio.get_running_loop().create_future()))
        if not self._consumer or self._consumer.done():
            self._consumer = asyncio.create_task(self._consume_queue())
        return await future

    async def _consume_queue(self) -> None:
        while self._queue:
            jobs, futures = zip(*self._pop_batch(), strict=True)
            results = await asyncio.get_running_loop().run_in_executor(self._executor, _run_batch, jobs)
            for future, result in zip(futures, results, strict=True):
                if not future.cancelled():
                    (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    def _pop_batch(self) -> list[tuple[Job, asyncio.Future]]:
        """The oldest job, and the others that it can be joined with."""
        first, _ = oldest = self._queue.popleft()
        batch, row_count = [oldest], len(first.rows)
        for _ in range(len(self._queue)):
            job, _ = entry = self._queue.popleft()
            if (job.score, job.group) == (first.score, first.group) and row_count + len(job.rows) <= MAX_BATCH_ROWS:
                batch.append(entry)
                row_count += len(job.rows)
            else:
                self._queue.append(entry)
        return batch


def _run_batch(jobs: tuple[Job, ...]) -> list[list[Any] | Exception]:
    """Each job's result or error. A batch that fails is halved, until the failing jobs are alone."""
    try:
        results = iter(jobs[0].score([row for job in jobs for row in job.rows]))
    except Exception as error:
        return [error] if len(jobs) == 1 else _run_batch(jobs[: len(jobs) // 2]) + _run_batch(jobs[len(jobs) // 2 :])
    return [list(islice(results, len(job.rows))) for job in jobs]
