"""Running tasks in order, in this process or on a Dask cluster."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from calibrant._base import VERSION, usable_cpus
from calibrant._base.errors import CalibrantError, first_line, import_optional
from calibrant._base.options import ClusterOptions

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_SECONDS = 10
WORKER_SECONDS = 600
T = TypeVar("T")
Task: TypeAlias = Callable[[], T]  # one that can be pickled, such as a partial of a module's function


class Runner:
    """Runs tasks one by one in this process."""

    local = True

    def run(self, tasks: Iterable[Task[T]]) -> Iterator[tuple[int, T]]:
        """Yield each task's number and result, exactly once, as it finishes."""
        for index, task in enumerate(tasks):
            yield index, task()

    def call(self, task: Task[T]) -> T:
        """Run one task and return its result."""
        return next(self.run([task]))[1]


class DaskRunner(Runner):
    """Runs a few tasks for each worker at a time. Dask redoes the task of a worker that dies."""

    local = False

    def __init__(self, client: Client) -> None:
        self._client = client

    def run(self, tasks: Iterable[Task[T]]) -> Iterator[tuple[int, T]]:
        """Yield each task's number and result, exactly once. After a failure, the tasks under way still finish."""
        distributed = import_optional("distributed", "cluster")
        waiting = enumerate(tasks)
        failure = None
        running: dict[Future, int] = {}
        while True:
            # Keep one task for each thread of the cluster, and one more in the queue.
            room = sum(self._client.nthreads().values()) + 1 - len(running)
            for index, task in islice(waiting, 0 if failure else max(room, 0)):
                running[self._client.submit(partial(_run_on_worker, VERSION, task), pure=False)] = index
            if not running:
                break
            try:
                done = distributed.wait(list(running), timeout=5, return_when="FIRST_COMPLETED").done
            except TimeoutError:
                self.wait_for_a_worker()
                continue
            except Exception as error:  # Dask raises many kinds for a lost scheduler
                raise _cluster_error(error) from error
            for future in done:
                try:
                    result = future.result()
                except Exception as error:  # and for a task that kills its workers
                    result = _cluster_error(error)
                index = running.pop(future)
                if isinstance(result, CalibrantError):
                    failure = failure or result
                else:
                    yield index, result
        if failure:
            raise failure

    def wait_for_a_worker(self) -> None:
        """Wait until the cluster has a worker, and stop with an error if none comes."""
        try:
            self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except (OSError, RuntimeError) as error:
            raise CalibrantError(
                f"the cluster has had no worker for {WORKER_SECONDS} s, or is gone; start one with `dask worker`"
            ) from error


def _cluster_error(error: Exception) -> CalibrantError:
    return CalibrantError(f"the cluster could not finish a shard ({first_line(error)}); see the workers' logs")


def _run_on_worker(version: str, task: Task[T]) -> T | CalibrantError:
    """Run a task on a worker, unless the worker's release is not the caller's `version`.

    An error is returned as a value, so that it is not taken for a failure of the cluster.
    """
    if version != VERSION:
        return CalibrantError(f"a worker has Calibrant {VERSION}, not {version}; install the same release everywhere")
    try:
        return task()
    except CalibrantError as error:
        return type(error)(f"on a worker: {error}")
    except Exception as error:
        return CalibrantError(f"on a worker: {type(error).__name__}: {first_line(error)}")


def in_order(results: Iterable[tuple[int, T]]) -> Iterator[T]:
    """Yield results in the order of their tasks, so that sums do not depend on which worker was quicker."""
    early: dict[int, T] = {}
    wanted = 0
    for index, result in results:
        early[index] = result
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


def _restore_environment(environment: dict[str, str | None]) -> None:
    """Set these environment variables, and remove those whose value is None."""
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    """Ignore Ctrl-C, so that workers which start meanwhile leave it to the process that stops them."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is not None:
            previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield


def _start_local_cluster(workers: int, stack: ExitStack) -> object:
    """Start workers on loopback, which share out the CPUs and last as long as `stack`."""
    threads = str(max(usable_cpus() // workers, 1))
    limits = {f"{library}_NUM_THREADS": threads for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
    # Dask hands these to a worker by setting them in this process, each time that it starts one.
    before = {name: os.environ.get(name) for name in (*limits, "PYTHONHASHSEED")}
    stack.callback(_restore_environment, before)
    stack.enter_context(import_optional("dask", "cluster").config.set({"distributed.nanny.pre-spawn-environ": limits}))
    loopback = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    private = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": loopback}
    size = {"n_workers": workers, "threads_per_worker": 1, "memory_limit": 0}
    try:
        with _ignoring_interrupts():
            cluster = import_optional("distributed", "cluster").LocalCluster(
                **size, **private, silence_logs=logging.CRITICAL
            )
    except RuntimeError as error:
        raise CalibrantError(
            f'the workers did not start ({first_line(error)}); in a script, call run under `if __name__ == "__main__":`'
        ) from error
    _restore_environment(before)
    return stack.enter_context(cluster)


@contextmanager
def open_runner(options: ClusterOptions) -> Iterator[Runner]:
    """Yield the runner that the options ask for: this process, a new cluster on loopback, or an existing cluster."""
    if options.workers is None and options.scheduler is None:
        yield Runner()
        return
    distributed = import_optional("distributed", "cluster")
    with ExitStack() as stack:
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        address: object = options.scheduler
        if options.workers is not None:
            address = _start_local_cluster(options.workers, stack)
        try:
            client = stack.enter_context(distributed.Client(address, timeout=CONNECT_SECONDS))
        except (OSError, ValueError) as error:
            raise CalibrantError(
                f"cannot reach a Dask scheduler at {options.scheduler}; "
                "check the address, and that `dask scheduler` runs there"
            ) from error
        runner = DaskRunner(client)
        runner.wait_for_a_worker()
        yield runner
