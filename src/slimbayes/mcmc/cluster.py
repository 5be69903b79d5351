"""Tasks on a Dask cluster.

joblib's Dask backend neither cancels submitted tasks nor honours `n_jobs`, and it runs tasks
locally if the cluster has one thread. Tasks are therefore submitted to its client directly.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from joblib.parallel import get_active_backend

Result = TypeVar("Result")


def get_dask_backend() -> Any:
    """Return joblib's active backend if it is Dask's and this thread is not a Dask task."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client, get_worker

    backend, _ = get_active_backend()
    if not isinstance(getattr(backend, "client", None), Client):
        return None
    try:
        get_worker()
    except ValueError:
        return backend
    return None


def run_on_cluster(
    backend: Any, tasks: Sequence[Callable[[], Result]], n_jobs: int | None
) -> list[Result]:
    """Run the tasks, at most `n_jobs` at a time if it is positive. Cancel them on any exception."""
    from distributed import as_completed

    client = backend.client
    backend.effective_n_jobs(-1)  # Raises TimeoutError if the cluster gets no worker.
    max_running = n_jobs if n_jobs is not None and n_jobs > 0 else len(tasks)
    futures, running = [], as_completed(loop=client.loop)
    try:
        for index, task in enumerate(tasks):
            if index >= max_running:
                _raise_if_failed(next(running))
            futures.append(client.submit(task, pure=False, **backend.submit_kwargs))
            running.add(futures[-1])
        for future in running:
            _raise_if_failed(future)
        return list(client.gather(futures))
    except BaseException:
        client.cancel(futures)
        raise


def is_dask_task_cancelled() -> bool:
    """Return whether the scheduler has cancelled the Dask task that this thread is running."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _raise_if_failed(future: Any) -> None:
    if future.status != "finished":
        future.result()
