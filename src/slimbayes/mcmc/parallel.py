"""Parallel tasks on joblib's active backend, with cooperative cancellation."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import ThreadingBackend, get_active_backend
from threadpoolctl import ThreadpoolController

from slimbayes.mcmc.cluster import get_dask_backend, is_dask_task_cancelled, run_on_cluster
from slimbayes.mcmc.signals import defer_signals, handle_pending_signal

Item = TypeVar("Item")
Result = TypeVar("Result")


class _CancellationToken:
    """Cancels the tasks of one `run_tasks` call, and the tasks that they start."""

    def __init__(self, parent: _CancellationToken | None = None) -> None:
        self.parent = parent
        self.event = threading.Event()

    def is_cancelled(self) -> bool:
        return self.event.is_set() or (self.parent is not None and self.parent.is_cancelled())

    def __reduce__(self) -> tuple[Any, ...]:
        return _CancellationToken, ()  # joblib's process backends terminate their workers.


class _DaskCancellationToken(_CancellationToken):
    """Dask cannot terminate a running task, so the task polls its own state on the worker."""

    def is_cancelled(self) -> bool:
        return is_dask_task_cancelled()

    def __reduce__(self) -> tuple[Any, ...]:
        return _DaskCancellationToken, ()


_current_token: ContextVar[_CancellationToken | None] = ContextVar("token", default=None)


def check_cancelled() -> None:
    """Raise if the task was cancelled or Ctrl-C is pending. Call it between kernel calls."""
    handle_pending_signal()
    token = _current_token.get()
    if token is not None and token.is_cancelled():
        raise CancelledError


def is_inside_task() -> bool:
    return _current_token.get() is not None


def run_tasks(
    function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int | None
) -> list[Result]:
    """Apply `function` to each item, on threads unless `joblib.parallel_config` sets a backend.

    Nested calls run sequentially. In another process `function` receives a copy of its item, so
    it must return whatever it modifies.
    """
    token = _CancellationToken(_current_token.get())
    try:
        if not is_inside_task() and (backend := get_dask_backend()) is not None:
            task = partial(_run_task, function, _DaskCancellationToken())
            with defer_signals(False):
                return run_on_cluster(backend, [partial(task, item) for item in items], n_jobs)
        if is_inside_task() or n_jobs == 1:
            return [_run_task(function, token, item) for item in items]
        with limit_blas_threads(), defer_signals(False):
            task = partial(_run_task, function, token)
            if isinstance(get_active_backend(prefer="threads")[0], ThreadingBackend):
                return _run_on_threads(task, list(items), effective_n_jobs(n_jobs))
            parallel = Parallel(n_jobs, batch_size=1, max_nbytes=None)
            return list(parallel(map(delayed(task), items)))
    finally:
        token.event.set()


def _run_on_threads(
    task: Callable[[Item], Result], items: list[Item], thread_count: int
) -> list[Result]:
    """Raise as soon as a task fails. joblib would poll for the results every 10 ms."""
    if min(thread_count, len(items)) <= 1:
        return [task(item) for item in items]
    with ThreadPool(min(thread_count, len(items))) as pool:
        results = dict(pool.imap_unordered(lambda i: (i, task(items[i])), range(len(items))))
    return [results[index] for index in range(len(items))]


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread: chains use the cores, and rounding depends on the thread count."""
    blas = _get_blas_controller()
    is_threaded = any(library.num_threads > 1 for library in blas.lib_controllers)
    return blas.limit(limits=1) if is_threaded else nullcontext()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _run_task(function: Callable[[Item], Result], token: _CancellationToken, item: Item) -> Result:
    previous = _current_token.set(token)
    try:
        check_cancelled()
        with limit_blas_threads(), defer_signals():
            return function(item)
    finally:
        _current_token.reset(previous)
