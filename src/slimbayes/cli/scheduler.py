"""The connection to the Dask scheduler of --scheduler."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from joblib import parallel_config

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def use_scheduler(address: str | None) -> Iterator[None]:
    """Send the tasks that start inside the block to the scheduler at `address`, if given."""
    if address is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--scheduler needs Dask: install slimbayes[dask].") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise ValueError(f"No Dask scheduler answers at {address} ({error}).") from error
    with client, parallel_config(backend="dask"):
        yield
