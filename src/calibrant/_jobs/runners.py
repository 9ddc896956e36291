"""Running tasks in order, in this process or on a Dask cluster."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from calibrant import __version__
from calibrant._errors import CalibrantError, check_whole, first_line, require
from calibrant._jobs.options import Workers

CONNECT_SECONDS = 10
WORKER_SECONDS = 600
Task: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]


class Runner:
    """Runs tasks one by one in this process."""

    local = True

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[int, Any]]:
        """Each task's number and result, exactly once, as it finishes."""
        for index, (function, arguments) in enumerate(tasks):
            yield index, function(*arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result of one task."""
        return next(self.run([(function, arguments)]))[1]


class DaskRunner(Runner):
    """Runs a few tasks for each worker at a time. Dask redoes the task of a worker that dies."""

    local = False

    def __init__(self, client: Any) -> None:
        self._client = client

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[int, Any]]:
        """Each task's number and result, exactly once. After a failure, the tasks under way still finish."""
        distributed = require("distributed", "cluster")
        waiting, running, failure = enumerate(tasks), dict[Any, int](), None
        while True:
            room = sum(self._client.nthreads().values()) + 1 - len(running)
            for _, (index, (function, arguments)) in zip(range(0 if failure else room), waiting, strict=False):
                running[self._client.submit(_guarded, __version__, function, _Whole(arguments), pure=False)] = index
            if not running:
                break
            try:
                done = distributed.wait(list(running), timeout=5, return_when="FIRST_COMPLETED").done
                results = [(running.pop(future), future.result()) for future in done]
            except TimeoutError:
                self.wait_for_a_worker()
                continue
            except Exception as error:  # Dask raises many kinds for a lost scheduler or a task that kills workers
                raise CalibrantError(
                    f"the cluster could not finish a shard ({first_line(error)}); see the workers' logs"
                ) from error
            for index, result in results:
                if isinstance(result, CalibrantError):
                    failure = failure or result
                else:
                    yield index, result
        if failure:
            raise CalibrantError(f"on a worker: {failure}")

    def wait_for_a_worker(self) -> None:
        """Return once the cluster has a worker."""
        try:
            self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except (OSError, RuntimeError) as error:
            raise CalibrantError(
                f"the cluster has had no worker for {WORKER_SECONDS} s, or is gone; start one with `dask worker`"
            ) from error


class _Whole:
    """Arguments that Dask is not to search for keys of other tasks."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments


def _guarded(version: str, function: Callable[..., Any], whole: _Whole) -> Any:
    if version != __version__:
        return CalibrantError(f"it has Calibrant {__version__}, not {version}; install the same release everywhere")
    try:
        return function(*whole.arguments)
    except CalibrantError as error:
        return CalibrantError(str(error))


def in_order(results: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    """Results by task number, so that sums do not depend on which worker was quicker."""
    early: dict[int, Any] = {}
    wanted = 0
    for index, result in results:
        early[index] = result
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


@contextmanager
def runner_for(where: Workers) -> Iterator[Runner]:
    """This process, a new cluster on loopback, or an existing one."""
    if where.workers is None and where.scheduler is None:
        yield Runner()
        return
    if where.workers is not None and where.scheduler is not None:
        raise CalibrantError("give --workers to start a local cluster or --scheduler to use one, not both")
    distributed = require("distributed", "cluster")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        address = where.scheduler
        if where.workers is not None:
            check_whole("--workers", where.workers)
            threads = str(max((os.cpu_count() or 1) // where.workers, 1))
            limits = {f"{library}_NUM_THREADS": threads for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
            stack.enter_context(require("dask", "cluster").config.set({"distributed.nanny.pre-spawn-environ": limits}))
            address = stack.enter_context(
                distributed.LocalCluster(
                    n_workers=where.workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            client = stack.enter_context(distributed.Client(address, timeout=CONNECT_SECONDS))
        except (OSError, ValueError) as error:
            raise CalibrantError(
                f"cannot reach a Dask scheduler at {where.scheduler}; "
                "check the address, and that `dask scheduler` runs there"
            ) from error
        runner = DaskRunner(client)
        runner.wait_for_a_worker()
        yield runner
